"""Which requests are running. A running request holds a slot in the batch, and pages for all its tokens."""

import time
from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from math import inf
from operator import attrgetter, itemgetter
from typing import NamedTuple

from clearhead_model.config import PAGE_SIZE, count_pages

from .kv_cache import KVCacheManager
from .request_state import RequestGroup, RequestState
from .source_state import SourceState

PAUSE_TIMEOUT_SECONDS = 1.0  # after which a paused request is the first to be preempted
MIN_LOAD_RATIO = 2  # of a preempted request to the one that replaces it, so that the two never alternate
SOURCE_LAYER_COUNT = 1  # stands for all layers, since a source is cached only after a full pass

get_request_id = attrgetter("request_id")


class CachedPages(NamedTuple):
    source: list[int]  # all of its pages, or none
    prefix: list[int]  # of the decoder's tokens


def is_stalled(state: RequestState) -> bool:
    """A stream with large events pauses briefly after each token, which must not cost it its pages."""
    return state.group.is_paused and time.monotonic() - state.last_token_time >= PAUSE_TIMEOUT_SECONDS


class Allocator:
    """When slots or pages run out, the request with the highest load is preempted, and later recomputed.

    A load is the request's remaining steps x its group's pages x its tenant's running groups. So short requests pass
    long ones, and groups and tenants converge on equal shares. The oldest request is exempt, and may preempt any other:
    every request becomes the oldest in time, and then finishes.
    """

    def __init__(
        self, kv_cache: KVCacheManager, max_num_seqs: int, on_preemption: Callable[[RequestState], None]
    ) -> None:
        self.kv_cache, self.max_num_seqs, self.on_preemption = kv_cache, max_num_seqs, on_preemption
        self.pages_per_slot = kv_cache.page_count / max_num_seqs  # the least that a running request counts as
        self.groups: dict[int, RequestGroup] = {}  # unfinished, oldest first
        self.running: dict[RequestState, None] = {}
        self.running_group_counts: Counter[int] = Counter()  # by tenant
        self.waiting_count = 0

    def add_group(self, group: RequestGroup) -> None:
        self.groups[group.group_id] = group
        self.waiting_count += len(group.waiting)

    def remove_request(self, state: RequestState) -> None:
        group = state.group
        if state in self.running:
            self._release_request(state)
        else:
            group.waiting.remove(state)
            self.waiting_count -= 1
        if not (group.waiting or group.running):
            del self.groups[group.group_id]

    def find_oldest(self) -> RequestState | None:
        """Return the oldest request that is not stalled."""
        for group in self.groups.values():
            if not is_stalled(state := min([*group.running, *group.waiting[:1]], key=get_request_id)):
                return state
        return None

    def compute_admission_load(self, group: RequestGroup) -> float:
        """Return the load that the group's first waiting request would have if it ran."""
        state, group_count = group.waiting[0], self.running_group_counts[group.tenant]
        page_count = max(state.required_page_count, self.pages_per_slot)
        if not group.running:
            return state.remaining_steps * page_count * (group_count + 1)
        page_count += sum(max(len(other.page_ids), self.pages_per_slot) for other in group.running)
        return state.remaining_steps * page_count * group_count

    def find_cached_pages(self, state: RequestState) -> CachedPages:
        page_hashes = map(state.get_page_hash, range(state.first_required_position // PAGE_SIZE))
        prefix = self.kv_cache.find_cached_prefix(page_hashes, state.cache_layer_count)
        if (source := state.source) is None or source.needs_rows:
            return CachedPages([], prefix)
        source_pages = self.kv_cache.find_cached_prefix(source.page_hashes, SOURCE_LAYER_COUNT)
        return CachedPages(source_pages if len(source_pages) == source.page_count else [], prefix)

    def cache_source(self, source: SourceState) -> None:
        for page_id, page_hash in zip(source.page_table, source.page_hashes, strict=True):
            self.kv_cache.cache_page(page_id, page_hash, SOURCE_LAYER_COUNT)
        source.is_cached = True

    def admit_request(self, state: RequestState, cached: CachedPages) -> bool:
        """Start the first waiting request of a group, preempting others if it may. Return whether it started."""
        kv_cache, group, cached_pages = self.kv_cache, state.group, cached.source + cached.prefix
        new_page_count = state.required_page_count - len(cached_pages)
        evictable_count = sum(page_id in kv_cache.evictable_pages for page_id in cached_pages)
        shortfall = new_page_count + evictable_count - kv_cache.available_count
        if shortfall > 0 or len(self.running) >= self.max_num_seqs:
            if not (victims := self._select_victims(state, shortfall, set(cached_pages))):
                return False
            for victim in victims:
                self._preempt_request(victim)
        for page_id in cached_pages:
            kv_cache.share_page(page_id)
        if source := state.source:
            source_pages = self._extend_pages(cached.source, source.page_count)
            state.encoded_source = source.assign_pages(source_pages, is_cached=bool(cached.source))
        state.page_table = self._extend_pages(cached.prefix, count_pages(len(state.token_ids)))
        state.num_computed_tokens = len(cached.prefix) * PAGE_SIZE
        group.waiting.remove(state)
        self.waiting_count -= 1
        self.running_group_counts[group.tenant] += not group.running
        self.running[state] = group.running[state] = group.prefilling[state] = None
        group.last_admitted = state
        return True

    def append_pages(self, states: Iterable[RequestState]) -> None:
        """Give each of `states` one more page. Any of them may be preempted instead."""
        victims = self._rank_victims()  # a generator, so it costs nothing while pages are available
        for state in states:
            while state.page_table and not self.kv_cache.available_count:
                self._preempt_request(next(victims)[0])
            if state.page_table:
                state.page_table += (self.kv_cache.allocate_page(),)

    def _extend_pages(self, cached_pages: list[int], page_count: int) -> tuple[int, ...]:
        return *cached_pages, *[self.kv_cache.allocate_page() for _ in range(page_count - len(cached_pages))]

    def _rank_victims(self) -> Iterator[tuple[RequestState, float]]:
        """Yield running requests with their loads, highest and then newest first.

        A request's load counts only its own pages, and those of the requests that its group started before it.
        """
        oldest, loads = self.find_oldest(), []
        page_counts: dict[RequestGroup, float] = {}
        for state in self.running:
            group = state.group
            page_counts[group] = page_count = page_counts.get(group, 0) + max(len(state.page_ids), self.pages_per_slot)
            if is_stalled(state):
                loads.append((state, inf))
            elif state is not oldest:
                loads.append((state, state.remaining_steps * page_count * self.running_group_counts[group.tenant]))
        loads.sort(key=itemgetter(1))
        yield from reversed(loads)

    def _select_victims(self, state: RequestState, shortfall: int, cached_pages: set[int]) -> list[RequestState]:
        """Return the requests to preempt for a slot and `shortfall` pages, or none if `state` may not have them."""
        is_oldest = state is self.find_oldest()
        min_load = 0 if is_oldest else MIN_LOAD_RATIO * self.compute_admission_load(state.group)
        victims: list[RequestState] = []
        release_counts: Counter[int] = Counter()
        for victim, load in self._rank_victims():
            if load <= min_load:
                break
            if victim.group is state.group and not is_oldest:
                continue
            victims.append(victim)
            release_counts.update(page_ids := [page_id for page_id in victim.page_ids if page_id not in cached_pages])
            shortfall -= sum(release_counts[page_id] == self.kv_cache.ref_counts[page_id] for page_id in page_ids)
            if shortfall <= 0:
                return victims
        return []

    def _preempt_request(self, state: RequestState) -> None:
        self._release_request(state)
        insort(state.group.waiting, state, key=get_request_id)
        state.preemption_count += 1
        self.waiting_count += 1
        self.on_preemption(state)

    def _release_request(self, state: RequestState) -> None:
        group = state.group
        del self.running[state], group.running[state]
        self.running_group_counts[group.tenant] -= not group.running
        group.prefilling.pop(state, None)
        self.kv_cache.release_pages(state.page_ids)
        if state.source:
            state.source.assign_pages((), is_cached=False)
        state.page_table, state.num_computed_tokens, state.is_decoding = (), 0, False
        if group.last_admitted is state:
            group.last_admitted = None
