"""Every architecture and its variants, on tiny random checkpoints, against transformers."""

import numpy as np
import pytest
import torch
from eager_reference import assert_close, assert_greedy, run_eager
from in_process import BACKENDS, create_app_client, post_npz
from server_process import post_json
from tiny_models import ARCHITECTURES, VOCAB_SIZE, create_tiny_checkpoint

PROMPT = np.random.default_rng(0).integers(VOCAB_SIZE, size=150).tolist()
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 4.0,
    "attention_factor": 1.0,
    "original_max_position_embeddings": 512,
}
SECOND_LAYER_WINDOW = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
VARIANTS = {architecture: (architecture, {}) for architecture in ARCHITECTURES} | {
    "llama with llama3 rope": ("llama", {"rope_parameters": LLAMA3}),
    "llama with linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}}),
    "llama with yarn rope": ("llama", {"rope_parameters": YARN}),
    "llama with biases, tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama with odd widths": (
        "llama",
        {
            "hidden_size": 51,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "head_dim": 10,
            "intermediate_size": 77,
        },
    ),
    "llama in float16 shards": ("llama", {"dtype": torch.float16, "shard_size": "40KB"}),
    "llama in bfloat16, gelu": ("llama", {"dtype": torch.bfloat16, "hidden_act": "gelu", "vocab_size": 403}),
    "mistral with a window": ("mistral", {"sliding_window": 37, "head_dim": 80}),
    "qwen2 with a window": ("qwen2", SECOND_LAYER_WINDOW | {"hidden_size": 84, "num_attention_heads": 14}),
    "qwen3 with heads of 128": ("qwen3", SECOND_LAYER_WINDOW | {"head_dim": 128, "attention_bias": True}),
    "gpt2 with heads of 9": ("gpt2", {"hidden_size": 45, "num_attention_heads": 5, "n_inner": 101}),
    "gpt2 with other scales": ("gpt2", {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox with sequential residual": (
        "gpt_neox",
        {"use_parallel_residual": False, "rotary_pct": 1.0, "attention_bias": False},
    ),
    "gpt_neox with heads of 21": ("gpt_neox", {"hidden_size": 63, "num_attention_heads": 3, "rotary_pct": 0.25}),
    "gpt_neox with heads of 256": ("gpt_neox", {"hidden_size": 256, "num_attention_heads": 1}),
}


@pytest.fixture(scope="module", params=VARIANTS)
def model(request, tmp_path_factory):
    architecture, config = VARIANTS[request.param]
    return create_tiny_checkpoint(tmp_path_factory.mktemp(architecture), architecture, **config)


@pytest.mark.parametrize("kernels", BACKENDS)
def test_float32_matches_transformers(model, kernels):
    with create_app_client(model, kernels=kernels) as client:
        generated = post_json(client, "/generate", prompt=PROMPT, max_tokens=8, logprobs=0, ignore_eos=True)
        ids = PROMPT + generated["token_ids"]
        analysis = post_npz(client, prompt=ids, logprobs=0)
    reference = run_eager(model, ids)
    assert_greedy(generated, reference, VOCAB_SIZE)
    assert_close(analysis["logprobs"][1:], reference.scores(ids), 1e-3)
    weights = analysis["weights"].reshape(reference.maps.shape)
    assert_close(weights, reference.maps, 1e-4)
    assert not (weights * ~reference.visible[:, None]).any()


@pytest.mark.bit_exact
@pytest.mark.parametrize(("dtype", "max_mean_error"), [("bfloat16", 0.02), ("int8", 0.08)])
def test_low_precision_error_is_bounded_on_cpu_kernels(model, dtype, max_mean_error):
    with create_app_client(model, dtype=dtype) as client:
        logprobs = post_json(client, "/attention", prompt=PROMPT, heads=[], logprobs=0)["logprobs"]
    assert np.abs(logprobs[1:] - run_eager(model, PROMPT).scores(PROMPT)).mean() <= max_mean_error


@pytest.mark.parametrize("kernels", BACKENDS)
def test_attention_matches_at_the_end_of_a_32k_context(tmp_path, kernels):
    """With a sliding window the last row depends on the last tokens alone, so the reference needs only those."""
    max_model_len, tail_length = 32768, 100
    model = create_tiny_checkpoint(tmp_path, "mistral", sliding_window=40, max_position_embeddings=max_model_len)
    ids = np.random.default_rng(1).integers(VOCAB_SIZE, size=max_model_len).tolist()
    with create_app_client(model, kernels=kernels) as client:
        weights = post_npz(client, prompt=ids, rows="last")["weights"]
    reference = run_eager(model, ids[-tail_length:], start=max_model_len - tail_length)
    assert_close(weights[:, 0, -tail_length:], reference.maps[:, :, -1].reshape(-1, tail_length), 1e-4)
    assert not weights[..., :-40].any()
