"""Turn requests into steps, and the model runner's outputs into the requests' outputs."""

import time
from collections.abc import Sequence
from itertools import groupby

from clearhead_model.backends.base import MAX_NUM_SEQS
from clearhead_model.config import PAGE_SIZE, ModelConfig
from clearhead_model.runner.input_batch import SourceChunk, get_placeholder
from clearhead_model.runner.io import ModelRunnerOutput, NewRequest, ScheduledRequest, SchedulerOutput

from ..metrics import Metrics
from .planner import StepPlanner
from .request import EngineOutput, EngineRequest
from .request_state import RequestGroup, RequestState
from .source_state import SourceState

PLACEHOLDERS = tuple(map(get_placeholder, range(MAX_NUM_SEQS)))


def count_times(times: list[float]) -> list[tuple[float, int]]:
    """Return each distinct time with its count. A histogram is too slow to update for every token."""
    return [(value, len(list(run))) for value, run in groupby(sorted(times))]


class Scheduler:
    """A step may be scheduled before the output of the previous one has been applied, but not earlier.

    The device runs steps in order, so a page that is released can be given to the next step at once.
    """

    def __init__(self, planner: StepPlanner, config: ModelConfig, metrics: Metrics) -> None:
        self.planner, self.allocator, self.config, self.metrics = planner, planner.allocator, config, metrics
        self.states: dict[int, RequestState] = {}  # unfinished, by request ID
        self._finished_request_ids: list[int] = []  # whose state the model runner still holds

    def add_requests(self, group_id: int, requests: Sequence[EngineRequest], arrival_time: float) -> None:
        """The requests of one call get consecutive IDs from `group_id`, which must exceed all earlier IDs."""
        group = RequestGroup(group_id, requests[0].tenant, arrival_time)
        for request_id, request in enumerate(requests, group_id):
            self.states[request_id] = state = RequestState(request_id, request, group, self.config)
            self.planner.costs.update_decode_costs(state, request.grammar.mask_seconds if request.grammar else 0)
            self.planner.costs.update_prefill_steps(state)
            group.waiting.append(state)
        self.allocator.add_group(group)
        self.planner.update_queue(group)

    def finish_request(self, request_id: int) -> None:
        """Free the request's resources, unless it has already finished."""
        if state := self.states.pop(request_id, None):
            self.allocator.remove_request(state)
            self.planner.update_queue(state.group)
            if state.num_cached_tokens is not None:
                self._finished_request_ids.append(request_id)

    def set_paused(self, group_id: int, is_paused: bool) -> None:
        if group := self.allocator.groups.get(group_id):
            group.is_paused = is_paused

    def schedule_step(self) -> SchedulerOutput:
        plan = self.planner.plan_step()
        max_token_count = plan.rows_per_decode
        requests = [
            state.schedule_decode(placeholder, max_token_count)
            for state, placeholder in zip(plan.decodes, PLACEHOLDERS, strict=False)
        ]
        new_requests: Sequence[NewRequest] = ()
        if new_states := [state for state in plan.chunks if state.num_cached_tokens is None]:
            new_requests = self._start_requests(new_states)
        sample_count = len(requests)
        for state, chunk in plan.chunks.items():
            requests.append(state.schedule_prefill(chunk.row_count, chunk.block_count, PLACEHOLDERS[sample_count]))
            sample_count += requests[-1].max_token_count
            self.planner.costs.update_prefill_steps(state)
        for group in {state.group: None for state in plan.chunks}:
            self.planner.update_queue(group, has_had_turn=True)
        if plan.preemption_count:
            self.metrics.preemptions.inc(plan.preemption_count)
        finished_request_ids, self._finished_request_ids = self._finished_request_ids, []
        return SchedulerOutput(requests, new_requests, finished_request_ids)

    def update_from_output(self, step: SchedulerOutput, output: ModelRunnerOutput) -> list[tuple[int, EngineOutput]]:
        """Return each output with the ID of its group."""
        results, now, states, errors = [], time.monotonic(), self.states, output.errors
        previous_token_times: list[float] = []
        for scheduled in step.requests:
            if (state := states.get(scheduled.request_id)) is None:
                continue  # it was aborted, or the previous step finished it
            if not errors and (result := state.append_inner_token(scheduled, output)) is not None:
                previous_token_times.append(state.last_token_time)
                state.last_token_time = now
            elif (result := self._update_request(state, scheduled, output, now)) is None:
                continue
            results.append((state.group.group_id, result))
        if draft_counts := output.draft_counts:
            self.metrics.draft_tokens.inc(sum(draft_counts.values()))
            accepted_count = sum(len(output.token_ids.get(request_id, ())[1:]) for request_id in draft_counts)
            self.metrics.accepted_draft_tokens.inc(accepted_count)
        for request_id, mask_seconds in output.mask_seconds.items():
            if state := states.get(request_id):
                self.planner.costs.update_decode_costs(state, mask_seconds)
        for previous_time, count in count_times(previous_token_times):
            self.metrics.between_token_time.observe_repeatedly(now - previous_time, count)
            self.metrics.generated_tokens.inc(count)
        return results

    def _start_requests(self, states: Sequence[RequestState]) -> list[NewRequest]:
        prompt_count = cached_count = 0
        for state in states:
            source_length = len(state.request.source)
            state.num_cached_tokens = state.num_computed_tokens + (0 if state.pending_source else source_length)
            prompt_count += source_length + len(state.token_ids)
            cached_count += state.num_cached_tokens
        self.metrics.prompt_tokens.inc(prompt_count)
        self.metrics.cached_tokens.inc(cached_count)
        for arrival_time, count in count_times([state.group.arrival_time for state in states]):
            self.metrics.queue_time.observe_repeatedly(time.monotonic() - arrival_time, count)
        return [state.create_new_request() for state in states]

    def _update_request(
        self, state: RequestState, scheduled: ScheduledRequest, output: ModelRunnerOutput, now: float
    ) -> EngineOutput | None:
        if error := output.errors.get(state.request_id):
            result: EngineOutput | None = EngineOutput(state.request_index, error=error)
        elif state.source and isinstance(scheduled.chunk, SourceChunk):
            result = self._complete_source(state, state.source, scheduled, output)
        else:
            result, stop = state.update_from_output(scheduled, output), scheduled.num_computed_tokens
            if result and (token_count := len(result.token_ids)):
                self._record_tokens(state, token_count, now)
                stop += token_count - 1
            self._cache_pages(state, scheduled, stop)
        if result and (result.finish_reason or result.error):
            self.finish_request(state.request_id)
        return result

    def _record_tokens(self, state: RequestState, token_count: int, now: float) -> None:
        is_first = state.num_output_tokens == token_count
        histogram = self.metrics.first_token_time if is_first else self.metrics.between_token_time
        histogram.observe_repeatedly((now - state.last_token_time) / token_count, token_count)
        self.metrics.generated_tokens.inc(token_count)
        state.last_token_time = now

    def _complete_source(
        self, state: RequestState, source: SourceState, scheduled: ScheduledRequest, output: ModelRunnerOutput
    ) -> EngineOutput | None:
        if not source.is_last_chunk(scheduled):
            return None
        if source.page_hashes and scheduled.preemption_count == state.preemption_count:
            self.allocator.cache_source(source)
        return state.build_source_output(output)

    def _cache_pages(self, state: RequestState, scheduled: ScheduledRequest, stop: int) -> None:
        """Add the pages that the step filled, up to position `stop`, unless the request has since lost them."""
        if scheduled.preemption_count == state.preemption_count:
            for index in range(scheduled.chunk.start // PAGE_SIZE, stop // PAGE_SIZE):
                self.allocator.kv_cache.cache_page(
                    state.page_table[index], state.get_page_hash(index), state.cache_layer_count
                )
