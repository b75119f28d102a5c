"""The histogram that records a whole step's observations at once."""

import pytest
from prometheus_client import Histogram

from clearhead_service.metrics import SECONDS, BatchHistogram


def get_sample_values(histogram):
    return [sample.value for sample in histogram.collect()[0].samples if not sample.name.endswith("_created")]


@pytest.mark.parametrize("amount", [0, 0.001, 0.3, 60, 61])
def test_repeated_observation_equals_single_observations(amount):
    batched, expected = (cls("seconds", "", buckets=SECONDS, registry=None) for cls in (BatchHistogram, Histogram))
    batched.observe_repeatedly(amount, 3)
    for _ in range(3):
        expected.observe(amount)
    assert get_sample_values(batched) == pytest.approx(get_sample_values(expected))
