"""Encoders, encoder-decoders and sparse patterns on the Triton backend, against transformers and the SDPA backend."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from encoder_models import ENCODER_DECODERS, ENCODERS, PAD, create_encoder_checkpoint
from engine_cases import (
    PROMPT,
    assert_results_match,
    collect_results,
    create_capture_request,
    create_generation_capture,
    run_to_completion,
)
from stack_cases import CAPACITY, Case, assert_batch_invariant, assert_matches_transformers, create_cases, run_cases
from tiny_models import VOCAB_SIZE, create_tiny_checkpoint
from transformers import AutoModel
from triton_support import create_backend, forbid_compilation, load_triton_runner, require_gpu

from clearhead_model.backends.sdpa import SdpaBackend
from clearhead_model.capture.query import AttentionQuery
from clearhead_model.interventions import Interventions, SparsePattern
from clearhead_model.loader.checkpoint import Checkpoint
from clearhead_model.models.transformer import Transformer
from clearhead_model.params import PoolingParams
from clearhead_model.runner.model_runner import ModelRunner
from clearhead_service.engine.request import EngineRequest

pytestmark = pytest.mark.slow

FAMILIES = [*ENCODERS, *ENCODER_DECODERS, "llama"]
STRIDED = Interventions(frozenset({(0, 1)}), window=9, sinks=2, pattern=SparsePattern("strided", 3))


@pytest.fixture(scope="module")
def get_directory(tmp_path_factory):
    @cache
    def create_checkpoint(family, **config):
        create = create_tiny_checkpoint if family == "llama" else create_encoder_checkpoint
        return Path(create(tmp_path_factory.mktemp(family), family, **config))

    return create_checkpoint


def load_triton_model(directory, dtype=torch.float32):
    return load_triton_runner(directory, dtype, CAPACITY).model


def load_sdpa_model(directory, capacity=CAPACITY):
    source = Checkpoint(directory)
    return Transformer(source, SdpaBackend(source.config, capacity, torch.device("cpu"), torch.float32))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("t5", {"num_layers": 1, "num_decoder_layers": 1, "num_heads": 2}),
        ("bert", {"num_hidden_layers": 1, "num_attention_heads": 2}),
    ],
    ids=["t5", "bert"],
)
def test_one_layer_matches_transformers(get_directory, family, config):
    directory = get_directory(family, **config)
    assert_matches_transformers(load_triton_model(directory), directory, [Case(13, 5, STRIDED, pair_start=6)])


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_float32_matches_transformers(get_directory, family):
    assert_matches_transformers(load_triton_model(get_directory(family)), get_directory(family))


@pytest.mark.cuda
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_as_close_to_float32_as_sdpa(get_directory, family):
    source = Checkpoint(directory := get_directory(family))
    sdpa_model = Transformer(source, SdpaBackend(source.config, CAPACITY, torch.device("cuda"), torch.bfloat16))
    expected, sdpa_logits, triton_logits = (
        torch.cat([result["logits"] for result in run_cases(model, create_cases(source.config), 100)], 1)
        for model in (load_sdpa_model(directory), sdpa_model, load_triton_model(directory, torch.bfloat16))
    )
    # SDPA keeps its head in float32, and so rounds one matrix less.
    assert (triton_logits - expected).abs().mean() < 2 * (sdpa_logits - expected).abs().mean()


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *(require_gpu(family, torch.bfloat16) for family in ("bert", "t5", "marian", "llama")),
        require_gpu("flan-t5", torch.float32),
    ],
    ids=str,
)
def test_bits_depend_on_neither_batch_nor_chunks(get_directory, family, dtype):
    assert_batch_invariant(load_triton_model(get_directory(family), dtype))


@pytest.mark.exhaustive
def test_source_of_several_segments_matches_sdpa(get_directory):
    """The last decoder step splits its cross-attention into segments, and not its self-attention."""
    directory = get_directory("t5", num_layers=1, num_decoder_layers=1, num_heads=2)
    source, capacity = Checkpoint(directory), replace(CAPACITY, max_model_len=576)
    cases = [Case(570, 4, Interventions(sinks=1, pattern=SparsePattern("axial", 3, 64)))]
    (actual,) = run_cases(Transformer(source, create_backend(source.config, capacity)), cases, 100)
    (expected,) = run_cases(load_sdpa_model(directory, capacity), cases, 100)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def create_source_requests(config):
    """Sources of every task, so that some steps have a pass of each stack."""
    source, pooling = PROMPT[:7], PoolingParams(("mean", "cls"))

    def create_query(kind, layer_index, rows):
        return AttentionQuery([(config.attention_layers[kind][layer_index], 1)], rows, source_length=len(source))

    requests = [
        create_capture_request([], create_query("encoder", index, [[0], [6]]), config, source=source)
        for index in (0, -1)
    ]
    if config.architecture == "encoder":
        requests += [EngineRequest("pool", [], source=PROMPT[:length], pooling=pooling) for length in (1, 70)]
        if config.has_lm_head:
            requests.append(EngineRequest("score", [], logprobs=2, source=source, mask_positions=[1, 5]))
        return requests
    generate = partial(EngineRequest, "generate", [PAD], 4, logprobs=1)
    return [
        generate(source=source, capture=create_generation_capture(create_query("cross", -1, []), config)),
        *requests,
        create_capture_request([PAD, 9, 8], create_query("cross", 0, [[2]]), config, source=source),
        *(generate(source=PROMPT[start : start + 70], interventions=STRIDED) for start in (1, 2, 3)),
    ]


def run_source_requests(runner):
    requests, results = create_source_requests(runner.model.config), []
    for request, outputs in zip(requests, run_to_completion(runner, requests), strict=True):
        token_ids, values = collect_results(request, outputs)
        results.append((token_ids, values if request.pooling is None else outputs[-1].pooled))
        assert np.size(results[-1][1])
    return results


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["bert", "t5", "bart"])
def test_overlapped_steps_match_sdpa(get_directory, family):
    directory, capacity = get_directory(family), replace(CAPACITY, max_num_batched_tokens=128, max_model_len=127)
    assert_results_match(
        run_source_requests(load_triton_runner(directory, capacity=capacity)),
        run_source_requests(ModelRunner(load_sdpa_model(directory, capacity), capacity, VOCAB_SIZE)),
    )


@pytest.mark.cuda
@pytest.mark.parametrize(("family", "model_class"), [("bert", AutoModel), ("t5", None), ("marian", None)])
def test_warm_backend_compiles_nothing(get_directory, family, model_class, monkeypatch):
    runner = load_triton_runner(get_directory(family, model_class=model_class), torch.bfloat16, CAPACITY)
    backend, model = runner.model.backend, runner.model
    backend.warm_up(model.forward, model.head, thread_count=2)
    graph_keys = set(backend.graphs.replays)
    forbid_compilation(monkeypatch)
    run_source_requests(runner)
    assert set(backend.graphs.replays) == graph_keys
