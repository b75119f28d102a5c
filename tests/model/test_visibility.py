"""The ranges and page masks that every backend consumes, against the dense definition of the API."""

import numpy as np
from eager_reference import build_pattern_mask
from hypothesis import given, settings
from hypothesis import strategies as st

from clearhead_model.interventions import Interventions, SparsePattern

sizes = st.sampled_from([1, 2, 3, 7, 31, 63, 64, 65, 128, 1 << 20])
patterns = st.tuples(st.sampled_from(["strided", "axial"]), sizes, sizes)


@settings(max_examples=300)
@given(st.integers(1, 330), st.booleans(), st.none() | sizes, st.sampled_from([0, 4, 70, 400]), st.none() | patterns)
def test_visibility_matches_its_definition(length, is_causal, window, sinks, pattern):
    interventions = Interventions(window=window, sinks=sinks, pattern=pattern and SparsePattern(*pattern))
    is_visible = interventions.build_visibility(range(length), None, 0 if is_causal else length)
    np.testing.assert_array_equal(is_visible[:, :length], build_pattern_mask(length, is_causal, window, sinks, pattern))
    assert not is_visible[:, length:].any()
    assert is_visible.diagonal().all()
