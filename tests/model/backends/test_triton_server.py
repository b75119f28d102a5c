"""`clearhead serve` on the Triton backend, and the choice of that backend."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from server_process import Server, load_reference, post_json, post_stream
from tiny_models import VOCAB_SIZE
from triton_support import DEVICE

from clearhead_model.backends import registry
from clearhead_model.errors import ClearheadError

pytestmark = pytest.mark.slow

pytest.importorskip("fastapi", reason="the other GPU tests need only the model and the engine")

PROMPT = [5, 60, 7, 120, 9]
SOURCE = SimpleNamespace(dtype=torch.bfloat16, config=SimpleNamespace(needs_float32=False, overflows_float16=False))


@pytest.fixture(scope="module")
def client(architecture_directories):
    flags = ["--kernels", "triton", "--device", DEVICE.type, "--dtype", "float32"]
    with Server(architecture_directories["qwen3"], *flags, "--memory", "256MiB") as server:
        yield server.client


def test_tokens_logprobs_and_attention_match_transformers(client, architecture_directories):
    assert client.get("/info").json()["kernels"] == "triton"
    query = {"spans": {"start": {"tokens": [0, 2]}}, "group_cols": ["start"]}
    generated = post_json(
        client, "/generate", prompt=PROMPT, max_tokens=3, ignore_eos=True, logprobs=0, attention=query
    )
    token_ids = PROMPT + generated["token_ids"]
    expected = load_reference(architecture_directories["qwen3"])[1](torch.tensor([token_ids]), output_attentions=True)
    logprobs, weights = expected.logits[0, 4:-1].log_softmax(-1), torch.cat(expected.attentions).flatten(0, 1)
    top_tokens = logprobs[:, :VOCAB_SIZE].max(-1)
    assert generated["token_ids"] == top_tokens.indices.tolist()
    np.testing.assert_allclose(generated["logprobs"], top_tokens.values, atol=1e-4)
    span_sums = np.array(generated["attention"]["weights"])[..., 0]
    np.testing.assert_allclose(span_sums, weights[:, 4:-1, :2].sum(-1), atol=1e-5)
    np.testing.assert_allclose(post_json(client, "/attention", prompt=token_ids)["weights"], weights, atol=1e-5)


def test_output_follows_a_json_schema(client):
    response = post_json(client, "/generate", prompt=PROMPT, temperature=1, seed=0, json_schema={"enum": [7, 81]})
    assert response["finish_reason"] == "stop"
    assert json.loads(response["text"]) in (7, 81)


@pytest.mark.cuda
def test_concurrent_streams_equal_sequential_streams(client):
    options = [
        {"logprobs": 3, "repetition_penalty": 1.2, "presence_penalty": 0.4},
        {"json_schema": {"type": "array", "items": {"type": "boolean"}}},
        {"ablate": ["0.1"], "window": 30, "stop": ["the"]},
        {"attention": {"combine_heads": "layer_mean", "top_cols": 3}},
        {"attention": {"spans": {"start": {"tokens": [0, 2]}}, "group_cols": ["start"]}},
    ]

    def stream_events(seed):
        body = {"prompt": PROMPT * (1 + 3 * seed), "temperature": 1, "seed": seed, "max_tokens": 80}
        return [event | {"usage": None} for event in post_stream(client, "/generate", **body, **options[seed % 5])]

    expected = list(map(stream_events, range(40)))
    with ThreadPoolExecutor(40) as pool:
        assert list(pool.map(stream_events, range(40))) == expected


def test_triton_is_needed_only_when_requested(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(registry, "find_spec", lambda _name: None)
    assert registry.select_backend(SOURCE, "auto", "float32").kernels == "torch"
    with pytest.raises(ClearheadError, match="needs the triton package"):
        registry.select_backend(SOURCE, "auto", "float32", "triton")


@pytest.mark.parametrize(
    ("is_interpreted", "dtype", "kernels", "message"),
    [
        (False, "auto", "triton", "--device cpu with TRITON_INTERPRET=1"),
        (True, "bfloat16", "triton", "interpreter cannot multiply in --dtype bfloat16"),
        (True, "int8", "triton", "int8 needs the CPU kernels"),
        (True, "float16", "auto", "float16 needs a GPU"),
    ],
)
def test_unsupported_combination_is_rejected(monkeypatch, is_interpreted, dtype, kernels, message):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(is_interpreted)))
    with pytest.raises(ClearheadError, match=message):
        registry.select_backend(SOURCE, "cpu", dtype, kernels)
