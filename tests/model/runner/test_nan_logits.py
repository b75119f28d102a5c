"""A model that produces NaN or minus infinity for some inputs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from engine_cases import load_sdpa_runner, run_to_completion
from in_process import BACKENDS, create_app_client
from server_process import post_json
from tiny_models import create_tiny_checkpoint

from clearhead_model.loader.checkpoint import Checkpoint
from clearhead_model.runner.io import TokenLogprobs
from clearhead_service.engine.request import EngineRequest
from clearhead_service.processing.logprobs import format_logprobs

NAN_TOKEN_ID = 399


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """NaN is injected after the loader's check, which refuses it in a file."""
    read = Checkpoint.read

    def read_with_nan(checkpoint, name, *shape):
        tensor = read(checkpoint, name, *shape)
        return tensor.index_fill(0, torch.tensor(NAN_TOKEN_ID), torch.nan) if name == "embed_tokens.weight" else tensor

    directory = tmp_path_factory.mktemp("nan")
    create_tiny_checkpoint(directory, tie_word_embeddings=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoint, "read", read_with_nan)
        yield directory


@pytest.mark.parametrize("kernels", BACKENDS)
def test_nan_affects_neither_other_requests_nor_a_reused_page(model, kernels):
    finite_body = {"prompt": [5, 6, 7], "max_tokens": 80, "ignore_eos": True, "logit_bias": {NAN_TOKEN_ID: -1e9}}
    nan_body = {"prompt": [NAN_TOKEN_ID] * 63}
    with create_app_client(model, kernels=kernels) as client, ThreadPoolExecutor(4) as pool:
        expected = post_json(client, "/generate", **finite_body)["token_ids"]
        responses = list(pool.map(lambda body: client.post("/generate", json=body), [nan_body, finite_body] * 4))
        assert {(response.status_code, "finite" in response.text) for response in responses[::2]} == {(503, True)}
        assert [response.json()["token_ids"] for response in responses[1::2]] == [expected] * 4
        client.post("/generate", json=nan_body)
        assert post_json(client, "/generate", **finite_body)["token_ids"] == expected


@pytest.mark.parametrize("kernels", BACKENDS)
def test_nan_is_never_reported_as_a_logprob(model, kernels):
    with create_app_client(model, kernels=kernels) as client:
        response = client.post("/attention", json={"prompt": [NAN_TOKEN_ID, 5], "heads": [], "logprobs": 0})
    assert response.status_code == 503
    assert "not a number" in response.text


def test_logprob_of_minus_infinity_is_formatted_as_a_number():
    assert format_logprobs(None, [TokenLogprobs(-torch.inf, [])])["logprobs"] == [-9999]


def test_nan_logprob_does_not_fail_a_request_without_logprobs(model, monkeypatch):
    runner = load_sdpa_runner(model)
    compute_logits = runner.model.compute_logits
    # The last row of the embedding is padding: sampling skips it, and logprobs do not.
    monkeypatch.setattr(
        runner.model, "compute_logits", lambda *args: compute_logits(*args).index_fill_(1, torch.tensor(-1), torch.nan)
    )
    plain, scored = run_to_completion(
        runner, [EngineRequest("generate", [5], 1), EngineRequest("generate", [5], 1, logprobs=0)]
    )
    assert (plain[-1].error, plain[-1].finish_reason) == (None, "length")
    assert "not a number" in str(scored[-1].error)
