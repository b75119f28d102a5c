"""The Triton backend under the scheduler, with overlapped steps, against the SDPA backend and transformers."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from engine_cases import (
    CAPACITY,
    HEADS,
    PROMPT,
    WINDOW,
    EvenTokenGrammar,
    assert_results_match,
    collect_results,
    create_capture_request,
    create_feature_requests,
    create_generation_capture,
    load_sdpa_runner,
    measure_logprob_error,
    run_every_feature,
    run_requests,
    run_to_completion,
)
from tiny_models import ARCHITECTURES
from triton_support import forbid_compilation, load_triton_runner, require_gpu

from clearhead_model.capture.query import AttentionQuery, SpanColumns
from clearhead_model.params import SamplingParams
from clearhead_service.engine.request import EngineRequest

pytestmark = pytest.mark.slow


def create_decode_requests(config, output_length=3):
    """Short requests whose options all work without waiting for the device."""
    prompt, interventions = PROMPT[:9], replace(WINDOW, window=3, ablate=frozenset({(0, 1)}))
    penalties = SamplingParams(0.9, 40, 0.9, repetition_penalty=1.3, frequency_penalty=2.0, logit_bias={5: 2.0}, seed=1)
    all_heads, some_heads = (
        AttentionQuery(HEADS, [], SpanColumns([(0, 4), (2, 7)])),
        AttentionQuery(HEADS[::-3], [], SpanColumns([(1, 9)]), "mean"),
    )
    top_columns = AttentionQuery(HEADS[3:5], [], None, "mean", 2)
    generate, capture = partial(EngineRequest, "generate"), partial(create_generation_capture, config=config)
    return [
        generate(prompt, output_length, penalties, logprobs=2),
        generate(prompt[:1], output_length, SamplingParams(1.0, seed=2), grammar=EvenTokenGrammar()),
        generate(prompt, output_length, interventions=interventions, capture=capture(all_heads)),
        generate(prompt[:2], 2, capture=capture(top_columns)),
        generate(prompt, output_length - 1, capture=capture(some_heads)),
    ]


def run_without_prefix_cache(runner, requests):
    return list(map(collect_results, requests, run_to_completion(runner, requests)))


def test_overlapped_decode_matches_sdpa(architecture_directories):
    runners = load_triton_runner(architecture_directories["llama"]), load_sdpa_runner(architecture_directories["llama"])
    assert runners[0].is_asynchronous
    assert_results_match(
        *(run_without_prefix_cache(runner, create_decode_requests(runner.model.config)) for runner in runners)
    )


def test_early_exit_matches_sdpa(architecture_directories):
    runners = load_triton_runner(architecture_directories["gpt2"]), load_sdpa_runner(architecture_directories["gpt2"])
    query, prompt, config = AttentionQuery(HEADS[:2], [[2], [4]]), PROMPT[:5], runners[0].model.config
    assert_results_match(*(run_requests(runner, [create_capture_request(prompt, query, config)]) for runner in runners))
    assert runners[0].model.backend.kv_cache[1].isnan().all()


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_feature_matches_sdpa_on_the_cpu(architecture_directories, architecture):
    directory = architecture_directories[architecture]
    assert_results_match(
        run_every_feature(load_triton_runner(directory)), run_every_feature(load_sdpa_runner(directory))
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("dtype", "max_mean_error"),
    [(torch.float32, 1e-5), require_gpu(torch.bfloat16, 0.02), (torch.float16, 0.0025)],
    ids=str,
)
def test_logprobs_match_transformers(architecture_directories, architecture, dtype, max_mean_error):
    directory = architecture_directories[architecture]
    assert measure_logprob_error(load_triton_runner(directory, dtype), directory, 3) < max_mean_error


@pytest.mark.cuda
@pytest.mark.parametrize(("architecture", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float32)], ids=str)
def test_request_has_the_same_bits_alone_batched_and_preempted(architecture_directories, architecture, dtype):
    runner = load_triton_runner(architecture_directories[architecture], dtype)
    config = runner.model.config
    alone = [run_requests(runner, [request])[0] for request in create_feature_requests(config)]
    batched = run_every_feature(runner)
    runner.capacity = replace(CAPACITY, page_count=5, max_num_batched_tokens=128)
    for results in batched, run_every_feature(runner):
        for (token_ids, values), (expected_ids, expected_values) in zip(results, alone, strict=True):
            assert token_ids == expected_ids
            np.testing.assert_array_equal(values, expected_values)


@pytest.mark.cuda
def test_warm_backend_replays_graphs_and_never_synchronizes_the_stream(architecture_directories, monkeypatch):
    runner = load_triton_runner(architecture_directories["llama"], torch.bfloat16)
    backend, model = runner.model.backend, runner.model
    backend.warm_up(model.forward, model.head, thread_count=2)
    monkeypatch.setattr(backend, "record_launches", lambda *_: pytest.fail("a step ran outside the graphs"))
    forbid_compilation(monkeypatch)
    run_every_feature(runner)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run_without_prefix_cache(runner, create_decode_requests(model.config, 70))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(token_ids) for token_ids, _ in results] == [79, 71, 79, 4, 78]


@pytest.mark.cuda
def test_real_out_of_memory_fails_only_the_request_that_allocates(architecture_directories):
    runner = load_triton_runner(architecture_directories["llama"], torch.bfloat16)
    config, plain = runner.model.config, EngineRequest("generate", PROMPT, 5)
    expected = run_requests(runner, [plain])
    query = AttentionQuery(HEADS * 500, [[position] for position in range(64)], stats=["entropy"])
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + (4 << 20)) / torch.cuda.mem_get_info()[1]
    )
    try:
        requests = [create_capture_request(PROMPT, query, config), plain]
        failed, succeeded = run_to_completion(runner, requests)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory" in str(failed[-1].error)
    assert_results_match([collect_results(plain, succeeded)], expected)
