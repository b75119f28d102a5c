"""Select the rows of a step: up to a fixed cost, and fairly between tenants and between their calls."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from math import inf
from operator import attrgetter
from typing import Literal

from clearhead_model.backends.base import Capacity
from clearhead_model.config import PAGE_SIZE

from .allocator import MIN_LOAD_RATIO, Allocator, CachedPages
from .cost import MIN_STEP_COST, STEP_COST, CostModel, PrefillChunk
from .fair_share import FairShare
from .kv_cache import KVCacheManager
from .request_state import RequestGroup, RequestState

MAX_DRAFT_ROWS = 48  # in a step: beyond them it is bound by arithmetic, and a draft token costs as much as a token

TurnEnd = Literal["complete", "not_admitted", "step_full"]


@dataclass
class StepPlan:
    decodes: dict[RequestState, float] = field(default_factory=dict)  # the cost of each
    rows_per_decode: int = 1
    chunks: dict[RequestState, PrefillChunk] = field(default_factory=dict)
    preemption_count: int = 0
    free_row_count: int = 0  # these two remain for prompts
    free_cost: float = 0.0

    def add_chunk(self, state: RequestState, chunk: PrefillChunk) -> None:
        self.chunks[state] = chunk
        self.free_row_count -= chunk.row_count
        self.free_cost -= chunk.cost

    def remove_preempted(self, state: RequestState) -> None:
        self.preemption_count += 1
        if self.decodes.pop(state, None) is not None:
            self.free_row_count += self.rows_per_decode
        if chunk := self.chunks.pop(state, None):
            self.free_row_count += chunk.row_count
            self.free_cost += chunk.cost


def will_provide_pages(previous: RequestState, state: RequestState, cached: CachedPages) -> bool:
    """Return whether `previous` is about to cache the source of `state`, or the page after its cached prefix."""
    if not state.token_ids or previous.num_output_tokens:
        return False
    if state.source and previous.source and not (cached.source or state.source.needs_rows or previous.source.is_cached):
        return previous.source.page_hashes == state.source.page_hashes
    index = len(cached.prefix)
    page_count = min(state.first_required_position, len(previous.request.prompt)) // PAGE_SIZE
    return index < page_count and previous.get_page_hash(index) == state.get_page_hash(index)


class StepPlanner:
    """Decode rows and prompts are each entitled to half of a step, and may use what the other leaves.

    A source may cost several steps. Decode rows then get that many steps before the next such source.
    """

    def __init__(
        self, kv_cache: KVCacheManager, capacity: Capacity, costs: CostModel, max_tokens_per_step: int
    ) -> None:
        self.capacity, self.costs, self.max_tokens_per_step = capacity, costs, max_tokens_per_step
        self.allocator = Allocator(kv_cache, capacity.max_num_seqs, self._requeue_request)
        self._prefill_share, self._decode_share = FairShare(STEP_COST / 2), FairShare(STEP_COST / 4)
        self._prefill_queue: dict[RequestGroup, float] = {}  # by turn: the cost of the requests not yet prefilled
        self._deferred_group: RequestGroup | None = None  # whose turn came when its source no longer fit in the step
        self._owed_step_count = 0  # to decode rows
        self._plan = StepPlan()  # while it is being made
        self._budget, self._planned_cost = STEP_COST, 0.0

    def update_queue(self, group: RequestGroup, has_had_turn: bool = False) -> None:
        """Call this whenever a request of `group` arrives, finishes or advances through its prompt."""
        state = next(iter(group.prefilling or group.waiting), None)
        if has_had_turn or not state:
            self._prefill_queue.pop(group, None)
        if state:
            cost = state.prefill_steps * STEP_COST / 2 + state.remaining_steps * state.decode_cost
            self._prefill_queue[group] = cost * (len(group.waiting) + len(group.prefilling))

    def plan_step(self) -> StepPlan:
        """Allocate the pages for the step too."""
        decodes = {
            state: state.decode_cost + state.num_computed_tokens * state.decode_key_cost
            for state in self.allocator.running
            if state.is_decoding and not state.group.is_paused
        }
        max_draft_rows = min(MAX_DRAFT_ROWS, self.capacity.max_num_batched_tokens // 4)
        token_count = min(self.max_tokens_per_step, 1 + max_draft_rows // (len(decodes) or 1))
        self._plan = plan = StepPlan(decodes, token_count)
        self.allocator.append_pages(
            [
                state
                for state in decodes
                if (slot_count := len(state.page_table) * PAGE_SIZE) < state.num_computed_tokens + token_count
                and slot_count < state.max_computed_tokens
            ]
        )
        self._owed_step_count = max(0, self._owed_step_count - 1) if decodes else 0
        if self._prefill_queue:
            plan.free_row_count = self.capacity.max_num_batched_tokens - token_count * len(decodes)
            plan.free_cost = self._budget - min(sum(decodes.values()), self._budget / 2)
            self._plan_prefill(plan)
        prefill_cost, decode_cost = sum(chunk.cost for chunk in plan.chunks.values()), sum(decodes.values())
        decode_budget = max(self._budget - prefill_cost, self._budget / 4)
        if decode_cost > decode_budget:
            plan.decodes = self._select_decodes(decodes, decode_budget)
        self._plan, self._planned_cost = StepPlan(), prefill_cost + min(decode_cost, decode_budget)
        return plan

    def record_duration(self, seconds: float) -> None:
        """Reduce the budget while steps take longer than their cost, as they do when the cores are contended."""
        if seconds > STEP_COST or self._planned_cost > self._budget / 2:
            affordable_cost = self._planned_cost * STEP_COST / max(seconds - self.costs.weight_read_cost, 1e-6)
            self._budget = max(MIN_STEP_COST, min(affordable_cost, 1.25 * self._budget, STEP_COST))

    def _select_decodes(self, costs: dict[RequestState, float], budget: float) -> dict[RequestState, float]:
        by_group: defaultdict[RequestGroup, list[RequestState]] = defaultdict(list)
        for state in sorted(costs, key=attrgetter("last_token_time")):
            by_group[state.group].append(state)
        group_costs = {group: sum(map(costs.__getitem__, states)) for group, states in by_group.items()}
        turns = chain.from_iterable(zip_longest(*by_group.values()))  # one request of each group, then the next
        selected: dict[RequestState, float] = {}
        for state in self._decode_share.order_claims({state: group_costs[state.group] for state in turns if state}):
            if selected and costs[state] > budget:
                break
            selected[state] = costs[state]
            budget -= costs[state]
            self._decode_share.charge_claim(state, costs[state])
        return selected

    def _plan_prefill(self, plan: StepPlan) -> None:
        """If several groups wait, each gets at most half of what is free."""
        sizes = {group: size for group, size in self._prefill_queue.items() if not group.is_paused}
        divisor = min(len(sizes), 2) or 1
        max_row_count, max_cost = max(PAGE_SIZE, plan.free_row_count // divisor), plan.free_cost / divisor
        deferred, self._deferred_group, max_load = self._deferred_group, None, inf
        order = self._prefill_share.order_claims(sizes)  # a generator, which reads `sizes` on first use
        if deferred and deferred in sizes:
            order = chain([deferred], order)
        while plan.free_row_count > 0 and plan.free_cost > 0 and (group := next(order, None)):
            del sizes[group]
            turn_end = self._plan_turn(plan, group, max_row_count, max_cost)
            if turn_end == "step_full":
                return
            if turn_end == "not_admitted":
                # Only much smaller requests may pass it, or they would take each page that is freed.
                max_load = min(max_load, self.allocator.compute_admission_load(group) / MIN_LOAD_RATIO)
                sizes = self._filter_groups(sizes, max_load)
                order = self._prefill_share.order_claims(sizes)

    def _plan_turn(self, plan: StepPlan, group: RequestGroup, max_row_count: int, max_cost: float) -> TurnEnd:
        """Add chunks of `group` within the limits. Only its first source may exceed them, as it cannot be split."""
        row_floor, cost_floor = max(0, plan.free_row_count - max_row_count), max(0, plan.free_cost - max_cost)
        prefilling, is_first = iter(list(group.prefilling)), True
        while plan.free_row_count > row_floor and plan.free_cost > cost_floor:
            if (state := next(prefilling, None)) is None:
                if not group.waiting or (cached := self._find_cached_pages(group.waiting[0])) is None:
                    break
                state = group.waiting[0]
                if not self.allocator.admit_request(state, cached):
                    return "not_admitted"
            row_limit, cost_limit = plan.free_row_count - row_floor, plan.free_cost - cost_floor
            if source := state.pending_source:
                chunk = self.costs.plan_source_chunk(source, cost_limit)
                if not is_first and (chunk.row_count > row_limit or chunk.cost > cost_limit):
                    break
                if self._owed_step_count and plan.decodes and chunk.cost > cost_limit:
                    break
            else:
                chunk = self.costs.plan_chunk(state, row_limit, cost_limit)
            if chunk.row_count > plan.free_row_count or (plan.chunks and chunk.cost > plan.free_cost):
                self._deferred_group = group if source else None
                return "step_full"
            if chunk.row_count:
                plan.add_chunk(state, chunk)
                self._prefill_share.charge_claim(group, chunk.cost)
            if source:
                self._owed_step_count += int(chunk.cost / self._budget)
            if not chunk.is_last:
                break
            is_first = False
        return "complete"

    def _find_cached_pages(self, state: RequestState) -> CachedPages | None:
        """Return None if the request must wait for the output of a step: its own, or pages that it can share."""
        cached, previous = self.allocator.find_cached_pages(state), state.group.last_admitted
        if state.awaits_output or (previous and will_provide_pages(previous, state, cached)):
            return None
        return cached

    def _filter_groups(self, sizes: dict[RequestGroup, float], max_load: float) -> dict[RequestGroup, float]:
        oldest, compute_load = self.allocator.find_oldest(), self.allocator.compute_admission_load
        return {
            group: size
            for group, size in sizes.items()
            if group.prefilling or group.waiting[0] is oldest or compute_load(group) < max_load
        }

    def _requeue_request(self, state: RequestState) -> None:
        self._plan.remove_preempted(state)
        self.costs.update_prefill_steps(state)
        self.update_queue(state.group)
