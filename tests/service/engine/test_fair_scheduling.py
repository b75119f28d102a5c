"""Steps have a bounded cost, and requests and tenants get fair shares of steps, slots and pages."""

from math import inf
from types import SimpleNamespace

import pytest
from fake_engine import STEP_VALUES, EngineHarness, create_generation_capture, create_prompt_capture, create_request

from clearhead_model.config import PAGE_SIZE
from clearhead_model.interventions import Interventions
from clearhead_service.engine.cost import STEP_COST

SLOT_COUNT = PAGE_SIZE  # of a default EngineHarness


def create_prompt(seed, length):
    return [seed % 90 + 1, seed // 90 + 1, *[3] * length][:length]


def submit_one_large_call(harness, tenant=0):
    return [harness.submit_requests(*(create_request([1, 2], 1000, tenant=tenant) for _ in range(4 * SLOT_COUNT)))]


def submit_many_calls(harness, tenant=0):
    return [harness.submit_requests(create_request([1, 2], 1000, tenant=tenant)) for _ in range(4 * SLOT_COUNT)]


def submit_long_prompts(harness, tenant=0):
    return [harness.submit_requests(create_request(create_prompt(seed, 1500), 1, tenant=tenant)) for seed in range(40)]


def submit_cache_fillers(harness, tenant=0):
    return [harness.submit_requests(create_request(create_prompt(seed, 990), 500, tenant=tenant)) for seed in range(8)]


def submit_heavy_captures(harness, tenant=0):
    captures = [create_prompt_capture([(0, 64)] * 1000, value_count=STEP_VALUES / 4) for _ in range(8)]
    return [
        harness.submit_requests(create_request([1] * 64, 0, capture=capture, tenant=tenant)) for capture in captures
    ]


LOADS = submit_one_large_call, submit_many_calls, submit_long_prompts, submit_cache_fillers, submit_heavy_captures


@pytest.mark.parametrize("tenant", [0, 1])
@pytest.mark.parametrize("submit_load", LOADS)
def test_one_token_request_finishes_within_two_steps(submit_load, tenant):
    harness = EngineHarness(64)
    submit_load(harness)
    for _ in range(8):
        harness.run_steps(7)
        call = harness.submit_requests(create_request([9] * 20, 1, tenant=tenant))
        harness.run_steps(2)
        assert call.is_finished


@pytest.mark.parametrize("submit_first", [submit_one_large_call, submit_many_calls])
@pytest.mark.parametrize("submit_second", [submit_one_large_call, submit_many_calls])
def test_tenants_share_the_slots(submit_first, submit_second):
    harness = EngineHarness(256)
    submit_first(harness, tenant=0)
    harness.run_steps(5)
    submit_second(harness, tenant=1)
    harness.run_steps(5)
    tenants = [harness.scheduler.states[request.request_id].tenant for request in harness.steps[-1]]
    assert len(tenants) == SLOT_COUNT
    assert min(tenants.count(0), tenants.count(1)) >= SLOT_COUNT // 3


def test_calls_of_one_tenant_share_the_slots():
    harness = EngineHarness(256)
    (first,) = submit_one_large_call(harness)
    harness.run_steps(5)
    (second,) = submit_one_large_call(harness)
    harness.run_steps(5)
    assert min(len(first.group.running), len(second.group.running)) >= SLOT_COUNT // 3


def test_tenants_share_prompt_rows_whatever_their_number_of_calls():
    harness = EngineHarness(1024, step_rows=100)
    window = Interventions(window=9)  # so that all rows cost the same
    *many, one = (
        harness.submit_requests(create_request(create_prompt(seed, 1500), 1, interventions=window, tenant=seed // 40))
        for seed in range(41)
    )
    harness.run_steps(30)
    assert harness.count_rows(one) == pytest.approx(harness.count_rows(*many), rel=0.2)


def test_equal_requests_beyond_the_slots_are_not_preempted():
    harness = EngineHarness(256)
    calls = [harness.submit_requests(create_request([1, 2], 20)) for _ in range(3 * SLOT_COUNT)]
    harness.run_to_completion()
    assert harness.count_rows(*calls) == len(calls) * 21


def test_short_requests_cannot_starve_one_that_needs_the_whole_cache():
    harness = EngineHarness(17)
    harness.submit_requests(create_request([5], 3))
    large = harness.submit_requests(create_request([1] * 1000, 20))
    for step_index in range(80):
        while len(harness.scheduler.states) < 20:
            harness.submit_requests(create_request([step_index + 1] * 30, 2))
        harness.run_step()
    assert large.is_finished


def test_brief_pauses_do_not_cost_a_stream_its_pages():
    harness = EngineHarness(8)
    stream, other = (harness.submit_requests(create_request([token] * 270, 10)) for token in (1, 2))
    while not stream.is_finished:
        harness.scheduler.set_paused(0, bool(stream.results[0].token_ids) and not stream.group.is_paused)
        stream.states[0].last_token_time = inf
        harness.run_step()
    assert (harness.count_rows(stream), harness.count_rows(other)) == (279, 0)


def test_budget_shrinks_while_steps_overrun_and_then_recovers():
    harness = EngineHarness(256, max_num_batched_tokens=8 * PAGE_SIZE, step_rows=200)
    harness.submit_requests(create_request([1] * 4000, 1, interventions=Interventions(window=9)))
    row_counts = []
    for seconds in [2 * STEP_COST, STEP_COST, *[STEP_COST / 4] * 6]:
        harness.run_step()
        harness.scheduler.planner.record_duration(seconds + harness.scheduler.planner.costs.weight_read_cost)
        row_counts += [len(request.chunk.token_ids) for request in harness.steps[-1]]
    assert (row_counts[0], row_counts[-1]) == (192, 192)
    assert max(row_counts[1:3]) <= 96


def test_blocks_of_one_page_are_spread_over_steps():
    harness = EngineHarness(4)
    harness.submit_requests(
        create_request([1] * 64, 0, capture=create_prompt_capture([(0, 64)] * 40, value_count=STEP_VALUES / 4))
    )
    harness.run_to_completion()
    assert max(len(request.block_indices) for step in harness.steps for request in step) == 3


def test_blocks_at_consecutive_positions_compute_no_row_twice():
    harness = EngineHarness(4)
    capture = create_prompt_capture([(start, start + 8) for start in range(0, 128, 8)], value_count=STEP_VALUES / 2)
    call = harness.submit_requests(create_request([1] * 128, 0, capture=capture))
    harness.run_to_completion()
    assert (harness.count_rows(call), len(harness.steps)) == (128, 16)


HEAVY_FIELDS = {
    "attention": lambda: {"capture": create_generation_capture(STEP_VALUES / 2420)},
    "grammar": lambda: {"grammar": SimpleNamespace(mask_seconds=0.04)},
}


@pytest.mark.parametrize("kind", HEAVY_FIELDS)
def test_expensive_decode_rows_take_turns_and_do_not_delay_a_cheap_one(kind):
    harness = EngineHarness(64)
    heavy = harness.submit_requests(*(create_request([1] * 50, 12, **HEAVY_FIELDS[kind]()) for _ in range(30)))
    harness.run_steps(10)
    light = harness.submit_requests(create_request([2], 10))
    harness.run_steps(11)
    assert light.is_finished
    assert max(len(harness.list_scheduled(step, heavy)) for step in harness.steps) <= 10
    assert all(result.token_ids for result in heavy.results)
    harness.run_to_completion()


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_copies_compute_the_full_pages_of_their_prompt_once(is_asynchronous):
    harness = EngineHarness(64, max_num_batched_tokens=16 * PAGE_SIZE, is_asynchronous=is_asynchronous)
    call = harness.submit_requests(*(create_request([1] * (5 * PAGE_SIZE + 3), 1) for _ in range(4)))
    harness.run_to_completion()
    assert harness.count_rows(call) == 5 * PAGE_SIZE + 4 * 3
