"""Speculative decoding changes no bit of any response, and drafts only what is worth a row."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from encoder_models import create_encoder_checkpoint
from engine_cases import CAPACITY
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import create_app_client
from raw_http import read_metric
from tiny_models import create_tiny_checkpoint

from clearhead_model.loader.checkpoint import Checkpoint
from clearhead_model.params import SamplingParams
from clearhead_model.runner.drafter import Draft, NgramDrafter
from clearhead_model.runner.input_batch import Chunk
from clearhead_model.runner.io import NewRequest, ScheduledRequest
from clearhead_model.runner.request_state import RunnerRequest
from clearhead_model.runner.spec_decode import Speculator, StepTimer
from clearhead_service.engine.async_engine import OutputCollector
from clearhead_service.errors import RequestError
from clearhead_service.grammar.matcher import SchemaGrammar

SCHEMA = {
    "type": "object",
    "properties": {"a long property name": {"enum": ["first choice", "second"]}, "another name": {"type": "boolean"}},
    "required": ["a long property name", "another name"],
    "additionalProperties": False,
}
FEW_TOKENS = {str(token_id): 9 for token_id in (70, 71, 72)}  # so that a random model repeats itself

bodies = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.integers(70, 72), min_size=1, max_size=9).map(lambda token_ids: token_ids * 7),
        "max_tokens": st.sampled_from([2, 3, 20, 90]),
        "seed": st.integers(0, 9),
        "stream": st.booleans(),
    },
    optional={
        "logit_bias": st.sampled_from([FEW_TOKENS, FEW_TOKENS | {"1": 6, "2": 6}]),  # 1 or 2 is the end token
        "temperature": st.sampled_from([0.3, 1]),
        "top_k": st.just(2),
        "repetition_penalty": st.just(1.1),
        "frequency_penalty": st.just(0.1),
        "min_tokens": st.just(2),
        "logprobs": st.just(2),
        "stop": st.sampled_from(["dde", "fef"]),
        "json_schema": st.just(SCHEMA),
        "attention": st.sampled_from([{}, {"group_cols": ["prompt"], "combine_heads": "mean"}, {"top_cols": 2}]),
        "ablate": st.just(["1.0"]),
        "window": st.just(9),
        "pattern": st.just({"type": "strided", "stride": 3}),
    },
)


def parse_events(response):
    assert response.status_code == 200, response.text
    return [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n") if "{" in event]


def post_generation(client, body):
    events = parse_events(client.post("/generate", json=body))
    del events[-1]["usage"]["cached_tokens"]  # it depends on the order in which the requests arrive
    return events


@pytest.mark.bit_exact
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_speculation_changes_no_bit(tmp_path, monkeypatch, family):
    model = (create_tiny_checkpoint if family == "llama" else create_encoder_checkpoint)(tmp_path, family)
    monkeypatch.setattr(StepTimer, "record_step", lambda timer, *_: setattr(timer, "base_seconds", 1))  # rows are free
    with ExitStack() as stack:
        enabled, disabled = (stack.enter_context(create_app_client(model, speculation=flag)) for flag in (True, False))
        pool = stack.enter_context(ThreadPoolExecutor(3))

        @settings(max_examples=25)
        @given(st.lists(bodies, min_size=1, max_size=3))
        def check_responses(batch):
            batch = [
                {name: value for name, value in body.items() if family == "llama" or name != "json_schema"}
                for body in batch
            ]
            responses = list(pool.map(lambda body: post_generation(enabled, body), batch))
            assert responses == [post_generation(disabled, body) for body in batch]

        check_responses()
        assert (
            200 < read_metric(enabled, "accepted_draft_tokens_total") < read_metric(enabled, "draft_tokens_total") - 200
        )
        assert read_metric(disabled, "draft_tokens_total") == 0


@pytest.mark.bit_exact
def test_tokens_that_a_grammar_forces_are_drafts(tmp_path, monkeypatch):
    monkeypatch.setattr(NgramDrafter, "propose_draft", lambda *_: Draft([], []))
    with create_app_client(create_tiny_checkpoint(tmp_path)) as client:
        (response,) = post_generation(client, {"prompt": "A", "json_schema": SCHEMA})
        assert read_metric(client, "accepted_draft_tokens_total") > len(response["token_ids"]) / 2


@pytest.mark.bit_exact
def test_tokens_before_a_failed_draft_row_are_streamed(tmp_path, monkeypatch):
    compute_bitmask = SchemaGrammar.compute_bitmask

    def fail_after_five_tokens(grammar):
        if len(grammar.token_ids) == 5:
            raise RequestError("the grammar failed", "json_schema")
        return compute_bitmask(grammar)

    monkeypatch.setattr(SchemaGrammar, "compute_bitmask", fail_after_five_tokens)
    monkeypatch.setattr(StepTimer, "record_step", lambda timer, *_: setattr(timer, "base_seconds", 1))
    body = {"prompt": "A", "json_schema": SCHEMA, "stream": True, "logprobs": 1, "attention": {}}
    with create_app_client(create_tiny_checkpoint(tmp_path)) as client:
        *events, failure = parse_events(client.post("/generate", json=body))
        assert read_metric(client, "accepted_draft_tokens_total") > 0
    assert [len(event["token_ids"]) for event in events] == [1] * 5
    assert failure["error"]["message"] == "the grammar failed"


@pytest.mark.bit_exact
def test_backlog_of_a_stream_counts_each_attention_row(tmp_path, monkeypatch):
    read_outputs, row_counts = OutputCollector.read_outputs, []

    async def record_row_count(collector, max_count):
        outputs = await read_outputs(collector, max_count)
        row_counts.append(sum(len(output.attention) for output in outputs))
        return outputs

    monkeypatch.setattr(OutputCollector, "read_outputs", record_row_count)
    monkeypatch.setattr("clearhead_service.processing.generation_plan.MAX_BACKLOG", 2)
    monkeypatch.setattr(StepTimer, "record_step", lambda timer, *_: setattr(timer, "base_seconds", 1))
    body = {"prompt": [70] * 9, "logit_bias": {"70": 100}, "max_tokens": 30, "stream": True, "attention": {}}
    with create_app_client(create_tiny_checkpoint(tmp_path)) as client:
        post_generation(client, body)
        assert read_metric(client, "accepted_draft_tokens_total") > 20
    assert (max(row_counts), sum(row_counts)) == (2, 30)


@pytest.mark.bit_exact
def test_slow_grammar_computes_one_mask_per_step(tmp_path, monkeypatch):
    monkeypatch.setattr(SchemaGrammar, "mask_seconds", property(lambda _: 0.02, lambda *_: None), raising=False)
    with create_app_client(create_tiny_checkpoint(tmp_path)) as client:
        post_generation(client, {"prompt": "A", "json_schema": SCHEMA})
        assert read_metric(client, "accepted_draft_tokens_total") == 0 < read_metric(client, "draft_tokens_total")


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30))
def test_draft_continues_the_latest_longest_match(token_ids):
    def count_matches(stop):
        return max(
            length
            for length in range(min(stop, 6) + 1)
            if token_ids[stop - length : stop] == token_ids[len(token_ids) - length :]
        )

    stop = max(range(len(token_ids)), key=lambda stop: (count_matches(stop), stop))
    expected = (token_ids[stop:] * 4)[:4] if count_matches(stop) else []
    assert NgramDrafter(token_ids).propose_draft(4).token_ids == expected


def count_drafts(config, request_count, prompt, wrong_token_count=0):
    """A step takes as long as ten rows besides its rows. Return each request's draft length."""
    speculator, states, requests = Speculator(config, CAPACITY), {}, []
    for request_id in range(request_count):
        states[request_id] = state = RunnerRequest(NewRequest(request_id, prompt, None, 2, SamplingParams()), 400)
        for _ in range(wrong_token_count):
            predicted_ids = state.drafter.propose_draft(1).token_ids
            state.drafter.append_tokens([1 - predicted_ids[0] if predicted_ids else 0])
        requests.append(ScheduledRequest(request_id, Chunk(prompt[-1:], len(prompt) - 1, [0]), max_token_count=12))
    timer = speculator.timer
    timer.base_seconds = 10 * timer.seconds_per_work * timer.count_row_work(requests[0])
    return sum(map(len, speculator.select_drafts(requests, states).values())) / request_count


def test_draft_length_follows_the_acceptance_rate_and_the_cost_of_a_row(tmp_path):
    config = Checkpoint(Path(create_tiny_checkpoint(tmp_path))).config
    assert count_drafts(config, 1, [0, 1] * 20) > count_drafts(config, 8, [0, 1] * 20) > 0
    assert count_drafts(config, 60, [0, 1] * 20) == 0
    assert count_drafts(config, 1, list(range(40))) == 0
    assert count_drafts(config, 1, [0, 1] * 20, wrong_token_count=400) == 0
