"""Admit a request to the queue, to the memory budget for responses, and to the engine."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Protocol

from ..engine.async_engine import AsyncEngine, OutputCollector
from ..engine.request import EngineRequest
from ..errors import RequestError, UnavailableError
from ..limits import Limits
from ..resources import get_resident_memory, trim_heap
from .context import RequestContext
from .memory_budget import MemoryBudget, Reservation
from .queue_limit import check_queue_limit
from .sizes import check_response_bytes

log = logging.getLogger("clearhead")

TRIM_THRESHOLD = 0.7  # of `limits.memory`: above it, returning freed memory to the system is worth its time


class ResponsePlan(Protocol):
    @property
    def response_bytes(self) -> int: ...


class AdmissionController:
    def __init__(self, engine: AsyncEngine, limits: Limits) -> None:
        self.engine, self.limits = engine, limits
        self.budget = MemoryBudget(limits.total_response_bytes, limits.answer_bytes)
        self._preparing: dict[RequestContext, tuple[int, int]] = {}  # the tenant and the number of sequences
        self._preparing_count = 0  # of sequences
        self._trim_threshold_bytes = get_resident_memory() + TRIM_THRESHOLD * limits.memory

    @property
    def queue_length(self) -> int:
        return self._preparing_count + self.engine.queue_length

    @contextmanager
    def hold_queue_slots(self, context: RequestContext, sequence_count: int = 1) -> Iterator[None]:
        """Count the request's sequences as waiting while it is prepared. Raise BusyError if the queue is full."""
        if reason := self.engine.failure_reason:
            raise UnavailableError(reason)
        if self.queue_length + sequence_count > self.limits.queue:
            submitted = ((collector.tenant, collector.waiting_count) for collector in self.engine.collectors.values())
            waiting = chain(self._preparing.values(), submitted)
            check_queue_limit(self.limits.queue, waiting, context.tenant, sequence_count)
        self._preparing[context] = context.tenant, sequence_count
        self._preparing_count += sequence_count
        try:
            yield
        finally:
            del self._preparing[context]
            self._preparing_count -= sequence_count

    async def admit_request[Item, Plan: ResponsePlan](
        self, context: RequestContext, create_plan: Callable[[Item], Plan], items: Sequence[Item], param: str
    ) -> list[Plan]:
        """Plan each item of a response, and reserve the memory for all. An error about their size names `param`.

        Plans are large too. Those of a long list, and those that have to wait, are dropped and created again.
        """
        limits, byte_count = self.limits, 0
        plans: list[Plan] = []

        def measure_plan(item: Item) -> None:
            nonlocal byte_count
            plans.append(create_plan(item))
            byte_count += plans[-1].response_bytes
            check_response_bytes(limits, byte_count, param)
            if len(items) > 1 and byte_count > limits.small_request_bytes:
                plans.clear()

        await context.map_in_worker(measure_plan, items)
        reservation = self.reserve_memory(context, byte_count)
        if not reservation.granted.is_set():
            plans.clear()
            await reservation.granted.wait()
        context.size = max(context.size, byte_count)
        if byte_count > limits.small_request_bytes and (
            get_resident_memory() + self.budget.reserved_bytes > self._trim_threshold_bytes
        ):  # what earlier responses left in the allocator would add to this reservation
            await context.executors.large_worker.run_function(context.tenant, 0, trim_heap)
        return plans or await context.map_in_worker(create_plan, items)

    def reserve_memory(self, context: RequestContext, byte_count: int) -> Reservation:
        """The caller waits for `granted`. The memory is released when the request ends."""
        reservation = self.budget.request_memory(context.tenant, byte_count)
        context.exit_stack.callback(self.budget.release_memory, reservation)
        return reservation

    def submit_requests(
        self, context: RequestContext, requests: Sequence[EngineRequest], max_backlog: int | None = None
    ) -> OutputCollector:
        collector = self.engine.submit_requests(requests, max_backlog)
        context.exit_stack.callback(collector.close)
        return collector


def convert_engine_error(error: Exception) -> RequestError:
    """Return the error that the client gets for a request that failed in the engine."""
    if isinstance(error, RequestError):
        return error
    log.error("a request failed in the engine", exc_info=error)
    return UnavailableError(f"the request failed in the engine: {error}")
