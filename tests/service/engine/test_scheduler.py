"""The scheduler, the KV cache and the prefix cache, against results that are computed without them."""

from dataclasses import dataclass
from math import inf

import pytest
from fake_engine import (
    DECODER,
    ENCODER,
    ENCODER_DECODER,
    LAYER_COUNT,
    STOP_TOKEN_ID,
    EngineHarness,
    create_generation_capture,
    create_prompt_capture,
    create_request,
)
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from clearhead_model.config import PAGE_SIZE
from clearhead_model.interventions import Interventions
from clearhead_model.params import PoolingParams
from clearhead_model.runner.input_batch import get_placeholder
from clearhead_service.engine.request import EngineRequest

INTERVENTIONS = [
    Interventions(),
    Interventions(frozenset({(0, 1)})),
    Interventions(window=9),
    Interventions(window=9, sinks=4),
]
SOURCES = [[1], [1] * 64, [1] * 65, [1] * 64 + [2], [1] * 127 + [2]]  # equal to prefixes of each other and of prompts


def create_random_capture(first_position, length, layer_count, value_count, kind):
    starts = sorted(2 * [*range(min(first_position, length - 1), length, 25)])
    ranges = [(start, min(start + 40, length, (start // PAGE_SIZE + 1) * PAGE_SIZE)) for start in starts]
    return create_prompt_capture(ranges, layer_count, value_count, kind)


class RandomTraffic(RuleBasedStateMachine):
    harness, config = None, DECODER

    @initialize(
        page_count=st.integers(4, 9),
        max_num_batched_tokens=st.sampled_from([2 * PAGE_SIZE, 4 * PAGE_SIZE]),
        retained_count=st.integers(0, 9),
        is_asynchronous=st.booleans(),
        step_rows=st.sampled_from([6, 50, 1000]),
        max_tokens_per_step=st.sampled_from([1, 1, 4]),
    )
    def create_harness(self, page_count, **options):
        self.harness = EngineHarness(page_count + 2 * (self.config is ENCODER_DECODER), config=self.config, **options)

    @rule(
        page_tokens=st.lists(st.integers(1, 2), min_size=3, max_size=3),
        length=st.sampled_from([1, 30, 63, 64, 65, 127, 128, 129, 190]),
        max_tokens=st.sampled_from([0, 0, 1, 3, 66, 66]),
        first_captured=st.sampled_from([None, None, None, 0, 70, 999]),
        layer_count=st.integers(1, LAYER_COUNT),
        copy_count=st.sampled_from([1, 1, 3]),
        interventions=st.sampled_from(INTERVENTIONS[:1] * 4 + INTERVENTIONS),
        tenant=st.sampled_from([0, 0, 0, 1]),
        scores_prompt=st.sampled_from([False, False, True]),
        seed=st.integers(0, 3),
        data=st.data(),
    )
    def submit_call(self, page_tokens, length, max_tokens, first_captured, layer_count, copy_count, data, **fields):
        prompt = [token_id for token_id in page_tokens for _ in range(PAGE_SIZE)][:length]
        kind, sources = "decoder", [()]
        if self.config is not DECODER:
            kind = data.draw(st.sampled_from(list(self.config.attention_layers)))
            sources = data.draw(st.lists(st.sampled_from(SOURCES), min_size=1, max_size=3))
            fields["pair_start"] = data.draw(st.sampled_from([None, None, None, 1]))
        if kind == "encoder":
            max_tokens, length = 0, min(map(len, sources))
            if self.config is ENCODER or not fields["scores_prompt"]:
                prompt, fields["scores_prompt"] = [], False
                outputs = [{}, {"mask_positions": [0, length - 1]}, {"pooling": PoolingParams(("mean",))}]
                fields |= data.draw(st.sampled_from(outputs[1:] if first_captured is None else outputs[:2]))
        if first_captured is not None and max_tokens:
            fields["capture"] = create_generation_capture(kind=kind)
        elif first_captured is not None:
            layer_count += kind == "cross"
            fields["capture"] = create_random_capture(first_captured, length, layer_count, 3000 * fields["seed"], kind)
        fields["stop_token_ids"] = frozenset({STOP_TOKEN_ID})
        requests = [create_request(prompt, max_tokens, source=source, **fields) for source in sources]
        self.harness.submit_requests(*(request for request in requests for _ in range(copy_count)))

    @rule(step_count=st.sampled_from([1, 2, 10, 40]))
    def run_steps(self, step_count):
        self.harness.run_steps(step_count)

    @precondition(lambda self: self.harness.scheduler.states)
    @rule(index=st.integers(0, 99), command=st.sampled_from(["abort", "pause", "stall", "resume"]))
    def send_command(self, index, command):
        scheduler = self.harness.scheduler
        state = list(scheduler.states.values())[index % len(scheduler.states)]
        scheduler.set_paused(state.group.group_id, command in ("pause", "stall"))
        state.last_token_time = -inf if command == "stall" else inf
        if command == "abort":
            scheduler.finish_request(state.request_id)

    @invariant()
    def check_every_page_and_request_has_one_owner(self):
        allocator = self.harness.scheduler.allocator
        kv_cache, used = allocator.kv_cache, [page_id for state in allocator.running for page_id in state.page_ids]
        assert kv_cache.ref_counts == [used.count(page_id) for page_id in range(kv_cache.page_count)]
        assert sorted([*set(used), *kv_cache.free_pages, *kv_cache.evictable_pages]) == list(range(kv_cache.page_count))
        assert {page_id: page_hash for page_hash, (page_id, _) in kv_cache.cached_pages.items()} == kv_cache.page_hashes
        assert not set(kv_cache.free_pages) & set(kv_cache.page_hashes)
        waiting = [state for group in allocator.groups.values() for state in group.waiting]
        assert allocator.waiting_count == len(waiting)
        assert not any(state.page_ids for state in waiting)
        assert self.config is not ENCODER or not kv_cache.cached_pages
        assert sorted(state.request_id for state in [*allocator.running, *waiting]) == list(
            self.harness.scheduler.states
        )

    def teardown(self):
        if self.harness:
            for group_id in self.harness.calls:
                self.harness.scheduler.set_paused(group_id, False)
            self.harness.run_to_completion()
            kv_cache = self.harness.scheduler.allocator.kv_cache
            assert kv_cache.available_count == kv_cache.page_count


@pytest.mark.slow
@pytest.mark.parametrize(("config", "example_count"), [(DECODER, 120), (ENCODER, 30), (ENCODER_DECODER, 70)])
def test_random_traffic(config, example_count):
    machine = type("Traffic", (RandomTraffic,), {"config": config})
    run_state_machine_as_test(machine, settings=settings(max_examples=example_count, stateful_step_count=40))


def count_cached_tokens(harness, request):
    call = harness.submit_requests(request)
    harness.run_to_completion()
    return call.states[0].num_cached_tokens


def test_long_prompt_delays_neither_a_running_request_nor_a_short_prompt():
    harness = EngineHarness(64)
    stream = harness.submit_requests(create_request([1], 100))
    harness.run_step()
    long, short = (harness.submit_requests(create_request(prompt, 1)) for prompt in ([2] * 2000, [3] * 5))
    while not long.is_finished:
        harness.run_step()
        assert short.is_finished
    assert len(stream.results[0].token_ids) == len(harness.steps) > 10


def test_paused_request_is_preempted_and_resumes():
    harness = EngineHarness(4)
    paused = harness.submit_requests(create_request([1] * 200, 20))
    while not paused.results[0].token_ids:
        harness.run_step()
    harness.scheduler.set_paused(paused.group.group_id, True)
    paused.states[0].last_token_time = -inf
    other = harness.submit_requests(create_request([2] * 200, 3))
    while harness.run_step():
        pass
    assert (other.is_finished, len(paused.results[0].token_ids)) == (True, 1)
    harness.scheduler.set_paused(paused.group.group_id, False)
    harness.run_to_completion()
    assert len(paused.results[0].token_ids) == 20


def test_pages_of_an_early_exit_serve_only_requests_that_need_no_more_layers():
    harness = EngineHarness(16, retained_count=16)
    captures = [create_prompt_capture([(149, 150)], layer_count) for layer_count in (1, 1, 2, 1, 2)]
    cached_counts = [count_cached_tokens(harness, create_request([1] * 150, 0, capture=one)) for one in captures]
    assert cached_counts == [0, 128, 0, 128, 128]


@pytest.mark.parametrize(("name", "values"), [("interventions", INTERVENTIONS), ("tenant", [0, 1])])
def test_pages_are_shared_only_with_equal_interventions_and_tenant(name, values):
    harness = EngineHarness(32, retained_count=32)
    for expected in 0, 128:
        for value in values:
            assert count_cached_tokens(harness, create_request([1] * 150, 2, **{name: value})) == expected


def test_cache_key_covers_a_new_intervention():
    @dataclass(frozen=True)
    class ExtendedInterventions(Interventions):
        stride: int = 1

    assert ExtendedInterventions(stride=1).cache_key != ExtendedInterventions(stride=2).cache_key


def test_next_step_starts_before_the_previous_output_is_read():
    harness = EngineHarness(4, is_asynchronous=True)
    (result,) = harness.submit_requests(create_request([1, 2], 3)).results
    harness.run_step()
    assert result.token_ids == []
    harness.run_step()
    assert [request.chunk.token_ids for request in harness.steps[-1]] == [(get_placeholder(0),)]
    assert len(result.token_ids) == 1
    harness.run_to_completion()


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_step_returns_several_tokens_and_caches_their_pages(is_asynchronous):
    harness = EngineHarness(8, retained_count=8, is_asynchronous=is_asynchronous, max_tokens_per_step=8)
    (result,) = harness.submit_requests(create_request([1], 200)).results
    harness.run_to_completion()
    assert len(harness.steps) < 100
    assert count_cached_tokens(harness, create_request([1, *result.token_ids], 1)) == 192


@pytest.mark.parametrize(("task", "max_tokens"), [("generate", 0), ("score", 1), ("capture", 0)])
def test_task_must_match_the_other_fields(task, max_tokens):
    with pytest.raises(ValueError, match=task):
        EngineRequest(task, [1], max_tokens)
