"""The measurements of one run of a workload."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np


@dataclass(frozen=True)
class RequestTiming:
    send_time: float
    arrival_times: list[float]  # of each event that carried tokens, on the same clock as `send_time`
    token_count: int


@dataclass(frozen=True)
class RunResult:
    timings: list[RequestTiming]
    seconds: float

    @property
    def tokens_per_second(self) -> float:
        """Output tokens over wall time."""
        return sum(timing.token_count for timing in self.timings) / self.seconds

    @property
    def first_token_seconds(self) -> list[float]:
        return [timing.arrival_times[0] - timing.send_time for timing in self.timings]

    @property
    def inter_token_seconds(self) -> list[float]:
        return [later - earlier for timing in self.timings for earlier, later in pairwise(timing.arrival_times)]


def compute_percentile_ms(seconds: Sequence[float], percent: float) -> float:
    return 1000 * float(np.percentile(seconds, percent)) if seconds else float("nan")
