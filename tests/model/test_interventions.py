"""Ablation and windows, against transformers with hooks and masks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from eager_reference import assert_close, assert_greedy, run_eager
from in_process import BACKENDS, create_app_client, post_npz
from server_process import post_json
from tiny_models import VOCAB_SIZE, create_tiny_checkpoint

pytestmark = pytest.mark.slow

PROMPT = np.random.default_rng(0).integers(VOCAB_SIZE, size=600).tolist()
INTERVENTIONS = [
    {},
    {"ablate": ["0.1"]},
    {"ablate": ["0.0", "0.1", "0.2", "0.3", "1.2"]},
    {"window": 1, "sinks": 0},
    {"window": 30},
    {"window": 64, "sinks": 70},
    {"window": 200, "sinks": 1, "ablate": ["1.3"]},
    {"window": 2000},
]
MODELS = {"llama": {}, "mistral": {"sliding_window": 560}, "gpt2": {}}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return create_tiny_checkpoint(tmp_path_factory.mktemp(request.param), request.param, **MODELS[request.param])


@pytest.mark.parametrize("kernels", BACKENDS)
def test_requests_with_different_interventions_share_a_batch(model, kernels):
    """The prompts are equal, so this also detects a prefix cache hit across different interventions."""
    with create_app_client(model, kernels=kernels) as client, ThreadPoolExecutor(len(INTERVENTIONS)) as pool:
        runner, distinct_counts = client.app.state.llm.engine.core.runner, []
        start_step = runner.start_step
        runner.start_step = lambda requests: (
            distinct_counts.append(len({request.chunk.interventions for request in requests})),
            start_step(requests),
        )

        def run_request(interventions):
            generated = post_json(
                client, "/generate", prompt=PROMPT, max_tokens=30, logprobs=0, ignore_eos=True, **interventions
            )
            return generated, post_npz(client, prompt=PROMPT + generated["token_ids"], logprobs=0, **interventions)

        responses = list(pool.map(run_request, INTERVENTIONS))
    assert max(distinct_counts) >= 3
    for interventions, (generated, analysis) in zip(INTERVENTIONS, responses, strict=True):
        ids = analysis["token_ids"]
        reference = run_eager(model, ids, **interventions)
        assert_greedy(generated, reference, VOCAB_SIZE)
        assert_close(analysis["logprobs"][1:], reference.scores(ids), 1e-3)
        weights = analysis["weights"].reshape(reference.maps.shape)
        assert_close(weights, reference.maps, 1e-4)
        assert not (weights * ~reference.visible[:, None]).any()
