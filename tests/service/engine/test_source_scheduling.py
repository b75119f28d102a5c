"""Sources: each is one chunk, which is packed with others, scheduled fairly, and shared through the prefix cache."""

from dataclasses import replace

import pytest
from fake_engine import (
    ENCODER,
    ENCODER_DECODER,
    STEP_VALUES,
    EngineHarness,
    compute_expected_result,
    create_prompt_capture,
    create_request,
)

from clearhead_model.config import PAGE_SIZE
from clearhead_model.interventions import Interventions, SparsePattern
from clearhead_model.params import PoolingParams
from clearhead_service.engine.request import EngineRequest

STEP_ROWS = 8 * PAGE_SIZE
SOURCE = [1] * 150


def create_harness(config, page_count=512, **options):
    return EngineHarness(page_count, STEP_ROWS, page_count, config=config, **{"step_rows": 10_000} | options)


def create_embedding(length, token_id=1, **fields):
    return create_request([], 0, source=[token_id] * length, pooling=PoolingParams(("mean",)), **fields)


def create_translation(source=SOURCE, max_tokens=5, prompt=(1,), **fields):
    return create_request(prompt, max_tokens, source=source, **fields)


def run_call(harness, *requests):
    call = harness.submit_requests(*requests)
    harness.run_to_completion()
    return call


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_sources_of_one_call_fill_their_steps(is_asynchronous):
    harness = create_harness(ENCODER, is_asynchronous=is_asynchronous)
    run_call(harness, *(create_embedding(20, token_id) for token_id in range(500)))
    assert [len(step) for step in harness.steps] == [STEP_ROWS // 20] * 20


def test_encoder_reuses_the_same_pages_and_caches_none():
    harness = create_harness(ENCODER)
    call = run_call(harness, *[create_embedding(2 * PAGE_SIZE)] * 100)
    page_ids = {page_id for step in harness.steps for request in step for page_id in request.chunk.page_table}
    assert (page_ids, harness.count_source_chunks(call)) == (set(range(STEP_ROWS // PAGE_SIZE)), 100)


def test_two_large_calls_share_the_steps():
    harness = create_harness(ENCODER)
    calls = [harness.submit_requests(*[create_embedding(length)] * 300) for length in (30, 300)]
    harness.run_steps(20)
    fewer_rows, more_rows = sorted(map(harness.count_rows, calls))
    assert fewer_rows > more_rows / 2 > 20 * STEP_ROWS / 5


@pytest.mark.parametrize("tenant", [0, 1])
@pytest.mark.parametrize(("length", "step_rows"), [(3, 10_000), (STEP_ROWS, 10_000), (STEP_ROWS, 100)])
def test_short_source_waits_at_most_one_step_for_a_large_call(length, step_rows, tenant):
    harness = create_harness(ENCODER, step_rows=step_rows)
    harness.submit_requests(*[create_embedding(length)] * (20 * STEP_ROWS // length))
    for _ in range(4):
        harness.run_steps(2)
        call = harness.submit_requests(create_embedding(12, tenant=tenant))
        harness.run_steps(2)
        assert call.is_finished


@pytest.mark.parametrize("tenant", [0, 1])
def test_short_sources_cannot_starve_one_that_fills_a_step(tenant):
    harness = create_harness(ENCODER, step_rows=1000)
    long = harness.submit_requests(create_embedding(STEP_ROWS, tenant=tenant))
    for _ in range(8):
        for _ in range(5):
            harness.submit_requests(create_embedding(20))
        harness.run_step()
    assert long.is_finished


def test_longest_source_fits_beside_every_decode_row():
    harness = create_harness(ENCODER_DECODER, page_count=2048)
    stream_count = harness.runner.capacity.max_num_seqs - 1
    streams = harness.submit_requests(*(create_translation([seed], 20) for seed in range(stream_count)))
    harness.run_steps(3)
    long = harness.submit_requests(create_translation([1] * (STEP_ROWS - stream_count), 1))
    harness.run_steps(2)
    assert long.is_finished
    assert [len(harness.list_scheduled(step, streams)) for step in harness.steps[-2:]] == [stream_count] * 2


def test_stream_gets_a_token_for_each_step_that_long_sources_cost():
    harness = create_harness(ENCODER_DECODER, step_rows=100)
    stream = harness.submit_requests(create_translation([1], 200))
    harness.run_steps(2)
    long = harness.submit_requests(*(create_translation([seed] * 250, 1) for seed in range(5)))
    step_count = int(long.states[0].prefill_steps / 2)
    while not long.is_finished:
        harness.run_step()
    assert step_count > 3
    assert 4 * step_count <= len(stream.results[0].token_ids) <= 5 * step_count


@pytest.mark.parametrize("call_size", [1, 16])
@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_translations_are_encoded_together_and_decode_in_one_batch(is_asynchronous, call_size):
    harness = create_harness(ENCODER_DECODER, is_asynchronous=is_asynchronous)
    requests = [create_translation([seed] * 30, 8) for seed in range(16)]
    for start in range(0, 16, call_size):
        harness.submit_requests(*requests[start : start + call_size])
    harness.run_to_completion()
    assert [len(step) for step in harness.steps] == [16] * 9


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_copies_and_later_requests_share_one_encoded_source(is_asynchronous):
    harness = create_harness(ENCODER_DECODER, is_asynchronous=is_asynchronous)
    copies = run_call(harness, *(create_translation(seed=seed) for seed in range(4)))
    later = run_call(harness, create_translation(max_tokens=0, prompt=[1, 2, 3], scores_prompt=True))
    assert harness.count_source_chunks(copies, later) == 1
    assert [state.num_cached_tokens for state in copies.states + later.states] == [0, 150, 150, 150, 150]
    read_sample = harness.scheduler.metrics.registry.get_sample_value
    assert read_sample("clearhead_prompt_tokens_total") == 5 * 150 + 4 + 3
    assert read_sample("clearhead_cached_tokens_total") == 4 * 150


@pytest.mark.parametrize(
    "fields",
    [
        {"source": SOURCE[:-1]},
        {"source": SOURCE[:128]},
        {"source": [*SOURCE[:-1], 2]},
        {"pair_start": 3},
        {"tenant": 1},
        {"interventions": Interventions(pattern=SparsePattern("axial", 4))},
    ],
)
def test_different_source_shares_neither_its_pages_nor_the_decoders(fields):
    harness = create_harness(ENCODER_DECODER)
    run_call(harness, request := create_translation(prompt=[1] * 100))
    assert run_call(harness, request).states[0].num_cached_tokens == 150 + PAGE_SIZE
    assert run_call(harness, replace(request, **fields)).states[0].num_cached_tokens == 0


def test_request_for_encoder_rows_neither_reads_the_cache_nor_fills_it_after_an_early_exit():
    harness = create_harness(ENCODER_DECODER)
    capture = create_prompt_capture([(0, 10)], layer_count=1, kind="encoder")
    early_exit = create_translation(max_tokens=0, prompt=[], capture=capture)
    scoring = create_translation(max_tokens=0, prompt=[1, 2], capture=capture, scores_prompt=True)
    requests = early_exit, create_translation(), early_exit, create_embedding(150), scoring, create_translation()
    assert [harness.count_source_chunks(run_call(harness, request)) for request in requests] == [1, 1, 1, 1, 1, 0]


def test_partly_evicted_source_is_encoded_again():
    harness = create_harness(ENCODER_DECODER, page_count=5)
    run_call(harness, create_translation())
    run_call(harness, create_translation([2] * 100))
    assert harness.count_source_chunks(run_call(harness, create_translation())) == 1


def test_preempted_request_resumes_from_its_cached_source():
    harness = create_harness(ENCODER_DECODER, page_count=5)
    calls = [harness.submit_requests(create_translation([seed], 100)) for seed in (1, 2)]
    harness.run_to_completion()
    assert [call.states[0].preemption_count for call in calls] == [0, 1]
    assert harness.count_source_chunks(*calls) == 2


@pytest.mark.parametrize(("step_rows", "block_count"), [(10_000, 9), (100, 25)])
def test_step_reads_blocks_that_cost_at_least_the_repeated_forward_pass(step_rows, block_count):
    harness = create_harness(ENCODER, step_rows=step_rows)
    capture = create_prompt_capture([(0, 64)] * 60, value_count=STEP_VALUES / 10, kind="encoder")
    run_call(harness, create_request([], 0, source=[1] * 200, capture=capture, mask_positions=[5]))
    assert len(harness.steps[0][0].block_indices) == block_count
    assert [bool(request.scored_positions) for (request,) in harness.steps] == [False] * (60 // block_count) + [True]


def test_cost_covers_cross_attention_and_sparse_patterns():
    harness = create_harness(ENCODER_DECODER)
    interventions = Interventions(pattern=SparsePattern("strided", 8, PAGE_SIZE))
    short, dense, sparse = harness.submit_requests(
        create_translation([1]),
        create_translation([1] * 8000),
        create_translation([1] * 8000, 5, [1], interventions=interventions),
    ).states
    assert dense.decode_cost == sparse.decode_cost > 2 * short.decode_cost
    assert short.prefill_steps < sparse.prefill_steps < dense.prefill_steps / 2


@pytest.mark.parametrize(("forced_eos_index", "finish_reason"), [(2, "length"), (4, "stop")])
def test_forced_end_token_finishes_with_length(forced_eos_index, finish_reason):
    request, harness = create_translation(), create_harness(ENCODER_DECODER)
    end_id = compute_expected_result(request).token_ids[2]
    params = replace(
        request.sampling_params, stop_token_ids={end_id}, forced_eos_token_id=end_id, forced_eos_index=forced_eos_index
    )
    harness.scheduler.add_requests(0, [replace(request, sampling_params=params)], arrival_time=0.0)
    outputs = [output for _ in range(4) for _, output in harness.core.run_step()]
    assert [output.finish_reason for output in outputs] == [None, None, finish_reason]


@pytest.mark.parametrize(("source", "max_tokens"), [([], 0), ([1], 1)])
def test_request_without_a_prompt_needs_a_source_and_cannot_generate(source, max_tokens):
    with pytest.raises(ValueError, match="needs a prompt"):
        EngineRequest("generate" if max_tokens else "score", [], max_tokens, source=source)
