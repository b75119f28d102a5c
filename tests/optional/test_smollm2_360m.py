"""A larger real checkpoint, which is a download of 700 MB."""

import pytest
from eager_reference import compute_mean_logprob_error
from in_process import create_app_client

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.mark.parametrize(("dtype", "max_error"), [("float32", 1e-3), ("auto", 0.02)])
def test_logprobs_are_close_to_transformers(dtype, max_error):
    with create_app_client(MODEL, dtype=dtype) as client:
        assert compute_mean_logprob_error(client, MODEL) <= max_error
