"""Server processes with real checkpoints, tested against transformers."""

import numpy as np
import pytest
import torch
from eager_reference import assert_close, assert_greedy, compute_mean_logprob_error, run_eager
from in_process import create_app_client, post_npz
from server_process import GPT2, PROSE, SMOL, load_reference, post_json

pytestmark = pytest.mark.slow

FLOAT32_SERVERS = {  # GPT-2's checkpoint is float32, so that is its default
    "smol": (SMOL, "--dtype", "float32"),
    "smol-torch": (SMOL, "--dtype", "float32", "--kernels", "torch"),
    "gpt2": (GPT2,),
    "gpt2-torch": (GPT2, "--kernels", "torch"),
}


@pytest.fixture(scope="module", params=FLOAT32_SERVERS)
def arguments(request):
    """A server's arguments. Module scope makes pytest group the tests by server, so that each starts once."""
    return FLOAT32_SERVERS[request.param]


def get_prose_ids(model, token_count):
    return load_reference(model)[0].encode(PROSE[: 8 * token_count], verbose=False)[:token_count]


def test_tokens_logprobs_and_attention_match_transformers(serve, arguments):
    client, model = serve(*arguments), arguments[0]
    prompt = get_prose_ids(model, 140)
    generated = post_json(client, "/generate", prompt=prompt, max_tokens=24, logprobs=3, ignore_eos=True)
    ids = prompt + generated["token_ids"]
    reference, analysis = run_eager(model, ids), post_npz(client, prompt=ids, logprobs=0)
    assert_greedy(generated, reference)
    top_logprobs = [[entry["logprob"] for entry in entries] for entries in generated["top_logprobs"]]
    assert_close(top_logprobs, torch.tensor(reference.logprobs[len(prompt) - 1 : -1]).topk(3).values, 1e-3)
    assert analysis["logprobs"][0] is None
    assert_close(analysis["logprobs"][1:], reference.scores(ids), 1e-3)
    assert_close(analysis["weights"].reshape(reference.maps.shape), reference.maps, 1e-4)


def test_later_token_does_not_affect_earlier_positions(serve, arguments):
    client, ids = serve(*arguments), get_prose_ids(arguments[0], 90)
    before, after = (post_npz(client, prompt=prompt, logprobs=0) for prompt in (ids, [*ids[:70], 1000, *ids[71:]]))
    assert np.array_equal(before["weights"][:, :70], after["weights"][:, :70])
    assert before["logprobs"][:70] == after["logprobs"][:70]
    assert not np.array_equal(before["weights"][:, 71], after["weights"][:, 71])
    assert not np.triu(before["weights"], 1).any()


@pytest.mark.exhaustive
def test_gpt2_matches_over_its_full_context(serve):
    ids = get_prose_ids(GPT2, 1024)
    reference = run_eager(GPT2, ids)
    for arguments in FLOAT32_SERVERS["gpt2"], FLOAT32_SERVERS["gpt2-torch"]:
        client = serve(*arguments)
        assert_close(post_npz(client, prompt=ids, heads=[], logprobs=0)["logprobs"][1:], reference.scores(ids), 1e-3)
        for layers in np.arange(len(reference.maps)).reshape(-1, 3):  # all 12 layers would take 600 MB for each copy
            weights = post_npz(client, prompt=ids, heads=[f"{layer}.*" for layer in layers])["weights"]
            for layer, layer_weights in zip(layers, np.split(weights, len(layers)), strict=True):
                assert_close(layer_weights, reference.maps[layer], 1e-4)


def test_smollm2_is_close_in_its_default_dtype(serve):
    assert compute_mean_logprob_error(serve(SMOL), SMOL) <= 0.02


@pytest.mark.bit_exact
def test_smollm2_is_close_in_int8():
    with create_app_client(SMOL, dtype="int8") as client:
        assert compute_mean_logprob_error(client, SMOL) <= 0.08


@pytest.mark.parametrize("model", ["EleutherAI/pythia-70m", "distilbert/distilgpt2"])
def test_other_models_are_close_in_their_default_dtype(model):
    with create_app_client(model, dtype="auto") as client:
        assert compute_mean_logprob_error(client, model) <= 2e-3


def test_gpt2_has_its_published_induction_heads(serve):
    client, heads = serve(GPT2), {"5.1", "5.5", "6.9", "7.2", "7.10"}
    prompt = np.random.default_rng(0).integers(50000, size=50).tolist() * 2
    response = post_json(client, "/attention", prompt=prompt, stats=["induction"])
    assert {response["heads"][index] for index in np.argsort(response["stats"]["induction"])[-5:]} == heads

    def compute_repeat_loss(ablate):
        return -np.mean(
            post_json(client, "/attention", prompt=prompt, heads=[], logprobs=0, ablate=ablate)["logprobs"][51:]
        )

    assert compute_repeat_loss([]) < 1
    assert compute_repeat_loss(list(heads)) > 4


def test_gpt2_has_its_published_previous_token_head(serve):
    response = post_json(serve(GPT2), "/attention", prompt=get_prose_ids(GPT2, 100), stats=["previous"])
    assert response["heads"][np.argmax(response["stats"]["previous"])] == "4.11"


def test_gpt2_resolves_it_to_the_animal(serve):
    prompt = "The animal didn't cross the street because it was too tired"
    response = post_json(serve(GPT2), "/attention", prompt=prompt, heads=["4.3"])
    row, column = map(response["tokens"].index, (" it", " animal"))
    assert response["weights"][0][row][column] == pytest.approx(0.85, abs=0.005)
