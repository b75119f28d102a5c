"""Speculative decoding: which draft tokens are worth a row of the step.

A step of a few rows is bound by reading the weights, so a further row is cheap. The row after a draft token counts only
if the sampler selects that token itself. Since a row's bits depend on neither batch nor chunk, no result changes.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from ..backends.base import Capacity
from ..config import ModelConfig
from .drafter import Draft
from .io import ModelRunnerOutput, ScheduledRequest
from .request_state import RunnerRequest

MAX_DRAFT_LENGTH = 11
FORCED_TOKEN_PROBABILITY = 0.95  # a grammar forces bytes, and the model may split them into other tokens
MIN_COMPUTE_BOUND_ROWS = 32
SMOOTHING = 0.2  # the weight of the latest step in a measured duration


class StepTimer:
    """Fits `base_seconds + seconds_per_work * work` to recent steps, where work counts multiply-adds."""

    def __init__(self, config: ModelConfig, capacity: Capacity) -> None:
        self._row_work = config.count_row_weights("decoder")
        self._logit_work = config.vocab_size * config.hidden_size
        self._key_work = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
        self.seconds_per_work = 1 / capacity.throughput.multiply_adds
        self.base_seconds = (self._row_work + self._logit_work) / capacity.throughput.kv_cache_values

    def count_row_work(self, request: ScheduledRequest, has_logits: bool = True) -> float:
        chunk = request.chunk
        key_count = (chunk.start + chunk.stop) / 2 + (chunk.source.length if chunk.source else 0)
        return self._row_work + self._key_work * key_count + self._logit_work * has_logits

    def count_step_work(self, requests: Sequence[ScheduledRequest]) -> float:
        return sum(
            self.count_row_work(request, len(request.chunk.token_ids) == 1) * len(request.chunk.token_ids)
            for request in requests
        )

    def record_step(self, row_count: int, work: float, seconds: float) -> None:
        """A large step measures the cost of work, and a small one the rest. One slow step moves either by little."""
        if row_count >= MIN_COMPUTE_BOUND_ROWS:
            self.seconds_per_work += SMOOTHING * min(seconds / work - self.seconds_per_work, self.seconds_per_work)
        else:
            base_seconds = max(seconds - self.seconds_per_work * work, 0)
            self.base_seconds += SMOOTHING * min(base_seconds - self.base_seconds, self.base_seconds + seconds / 10)


class Speculator:
    def __init__(self, config: ModelConfig, capacity: Capacity) -> None:
        self.timer, self._max_logit_rows = StepTimer(config, capacity), capacity.max_logit_rows
        self._row_count, self._work, self._start_time = 0, 0.0, 0.0  # of the current step

    def select_drafts(
        self, requests: Sequence[ScheduledRequest], states: Mapping[int, RunnerRequest]
    ) -> dict[int, list[int]]:
        """Add draft tokens, best first, while each raises the expected tokens per second. Keys are request IDs."""
        timer, candidates = self.timer, []
        self._row_count = sum(len(request.chunk.token_ids) for request in requests)
        self._work, self._start_time = timer.count_step_work(requests), time.perf_counter()
        for request in requests:
            if request.max_token_count > 1:
                draft = propose_draft(states[request.request_id], request.max_token_count - 1)
                work = timer.count_row_work(request)
                candidates += [
                    (probability, work, request.request_id, token_id)
                    for token_id, probability in zip(*draft, strict=False)
                ]
        candidates.sort(key=lambda candidate: -candidate[0] / candidate[1])  # stable, so each draft stays a prefix
        drafts: dict[int, list[int]] = {}
        token_count: float = self._row_count
        for probability, work, request_id, token_id in candidates[: max(0, self._max_logit_rows - len(requests))]:
            seconds = timer.base_seconds + timer.seconds_per_work * self._work
            if probability * seconds <= token_count * timer.seconds_per_work * work:
                break
            drafts.setdefault(request_id, []).append(token_id)
            token_count, self._row_count, self._work = token_count + probability, self._row_count + 1, self._work + work
        return drafts

    def record_output(self, output: ModelRunnerOutput, states: Mapping[int, RunnerRequest]) -> None:
        if output.token_ids:  # other steps may exit early
            self.timer.record_step(self._row_count, self._work, time.perf_counter() - self._start_time)
        for request_id, token_ids in output.token_ids.items():
            if request_id not in output.errors:
                states[request_id].drafter.append_tokens(token_ids)


def propose_draft(state: RunnerRequest, max_length: int) -> Draft:
    """No row follows a stop token, so a draft ends before one."""
    sampler = state.sampler
    assert sampler is not None
    if sampler.grammar is not None and (forced_ids := sampler.grammar.list_forced_tokens()[:max_length]):
        draft = Draft(forced_ids, [FORCED_TOKEN_PROBABILITY ** (index + 1) for index in range(len(forced_ids))])
    else:
        draft = state.drafter.propose_draft(max_length)
    stop_token_ids = sampler.params.stop_token_ids
    return draft._replace(token_ids=list(takewhile(lambda token_id: token_id not in stop_token_ids, draft.token_ids)))


def append_draft(request: ScheduledRequest, draft: Sequence[int] | None) -> ScheduledRequest:
    if not draft:
        return request
    return replace(request, chunk=replace(request.chunk, token_ids=(*request.chunk.token_ids, *draft)))
