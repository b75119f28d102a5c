"""The engine thread. Requests and commands reach it through a queue, and outputs return to the event loop."""

import asyncio
import gc
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

import torch

from ..errors import UnavailableError
from .allocator import PAUSE_TIMEOUT_SECONDS
from .core import EngineCore
from .request import EngineOutput, EngineRequest

log = logging.getLogger("clearhead")

STEP_TIMEOUT_SECONDS = 120
OUTPUT_BATCH_SIZE = 256  # that a reader is woken for if it does not stream, and that it reads at once
SWITCH_INTERVAL_SECONDS = 0.0005  # the engine should not wait 5 ms for the GIL
GC_THRESHOLD = 20_000  # objects: a large step allocates more than the default of 2,000, and none is in a cycle
# A write to a stream takes a core from the kernels, so the more streams there are, the more tokens each write carries.
DELAY_PER_STREAM_SECONDS, MAX_DELAY_SECONDS = 0.003, 0.05


def tune_interpreter() -> None:
    """These settings are process-wide, so they are for a process that only runs the engine."""
    gc.freeze()  # a full collection would traverse all of torch and transformers, and block every stream
    gc.set_threshold(GC_THRESHOLD)
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)


class OutputCollector:
    """The outputs of the requests that were submitted together. Its methods run on the event loop."""

    def __init__(self, engine: "AsyncEngine", request_ids: range, tenant: int, max_backlog: int | None) -> None:
        self.engine, self.request_ids, self.tenant, self.max_backlog = engine, request_ids, tenant, max_backlog
        self.outputs: deque[EngineOutput] = deque()  # the engine thread appends
        self.ready_event = asyncio.Event()
        self.is_received = False  # by the engine thread, which also fills the next
        self.started_indices: set[int] = set()  # of requests that have generated a token

    @property
    def waiting_count(self) -> int:
        """How many of the requests are neither running nor finished."""
        if not self.is_received:
            return len(self.request_ids)
        group = self.engine.scheduler.allocator.groups.get(self.request_ids.start)
        return len(group.waiting) if group else 0

    async def read_outputs(self, max_count: int = OUTPUT_BATCH_SIZE) -> list[EngineOutput]:
        """Wait for at least one output. Raise UnavailableError if the engine has failed."""
        while not self.outputs:
            if self.engine.failure_reason:
                raise UnavailableError(self.engine.failure_reason)
            self.ready_event.clear()
            await self.ready_event.wait()
        outputs = [self.outputs.popleft() for _ in range(min(len(self.outputs), max_count))]
        if self.max_backlog is not None and len(outputs) + len(self.outputs) >= self.max_backlog:
            self.engine.resume_requests(self)
        return outputs

    def abort_request(self, request_index: int) -> None:
        self.engine.abort_requests([self.request_ids[request_index]])

    def close(self) -> None:
        """Abort every unfinished request."""
        self.engine.abort_requests(self.request_ids)
        self.engine.collectors.pop(self.request_ids.start, None)


class AsyncEngine:
    def __init__(self, core: EngineCore) -> None:
        self.core, self.scheduler = core, core.scheduler
        self.failure_reason: str | None = None
        self.collectors: dict[int, OutputCollector] = {}  # by group ID; only the event loop modifies it
        self._command_queue: SimpleQueue[Callable[[], None]] = SimpleQueue()  # run on the engine thread, between steps
        self._submitted_count = self._received_count = 0  # of requests; the first is also the next request ID
        self._delayed: set[OutputCollector] = set()  # streams with outputs that have not been woken
        self._last_flush_time = 0.0
        self._step_counter = 0  # odd during a step
        self._is_stopping = False
        self._has_started = threading.Event()
        self._thread = threading.Thread(target=self._run_steps, name="engine", daemon=True)

    @property
    def queue_length(self) -> int:
        return self._submitted_count - self._received_count + self.scheduler.allocator.waiting_count

    @property
    def running_count(self) -> int:
        return len(self.scheduler.allocator.running)

    @property
    def cache_usage(self) -> float:
        kv_cache = self.scheduler.allocator.kv_cache
        return 1 - kv_cache.available_count / kv_cache.page_count

    def start_thread(self) -> None:
        """Outputs go to the event loop that calls this. The thread keeps torch's current number of threads."""
        self._loop = asyncio.get_running_loop()
        self._thread.start()
        self._has_started.wait()

    def stop_thread(self) -> None:
        """Fail every unfinished request."""
        self._is_stopping = True
        self._command_queue.put(lambda: None)
        self._fail_requests("the server is shutting down")

    def join_thread(self) -> None:
        self._thread.join(5)

    async def wait_for_failure(self) -> str | None:
        """Return the reason once the engine has died or a step has timed out. Return None if it was stopped."""
        previous_counter = seconds = 0
        while not self.failure_reason:
            await asyncio.sleep(1)  # counted, not timed, so that suspending the process is no timeout
            counter = self._step_counter
            is_same_step = counter == previous_counter and counter % 2 == 1
            previous_counter, seconds = counter, (seconds + 1 if is_same_step else 0)
            if seconds >= STEP_TIMEOUT_SECONDS:
                self._fail_requests(f"an engine step exceeded its timeout of {STEP_TIMEOUT_SECONDS} s")
        return None if self._is_stopping else self.failure_reason

    def submit_requests(self, requests: Sequence[EngineRequest], max_backlog: int | None = None) -> OutputCollector:
        """With `max_backlog`, outputs are delivered as they come, and the requests pause while that many are unread.

        Without it, they are delivered in batches, and when a request finishes.
        """
        request_ids = range(self._submitted_count, self._submitted_count + len(requests))
        self.collectors[request_ids.start] = collector = OutputCollector(
            self, request_ids, requests[0].tenant, max_backlog
        )
        self._submitted_count = request_ids.stop
        self._command_queue.put(partial(self._add_requests, collector, requests, time.monotonic()))
        return collector

    def abort_requests(self, request_ids: Iterable[int]) -> None:
        self._command_queue.put(partial(self._finish_requests, request_ids))

    def resume_requests(self, collector: OutputCollector) -> None:
        self._command_queue.put(partial(self._update_pause, collector))

    def _fail_requests(self, reason: str) -> None:
        self.failure_reason = self.failure_reason or reason
        wake_readers(self.collectors.values())

    # The rest runs on the engine thread.

    def _add_requests(self, collector: OutputCollector, requests: Sequence[EngineRequest], arrival_time: float) -> None:
        self.scheduler.add_requests(collector.request_ids.start, requests, arrival_time)
        self._received_count += len(requests)
        collector.is_received = True

    def _finish_requests(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            self.scheduler.finish_request(request_id)

    def _update_pause(self, collector: OutputCollector) -> None:
        is_backed_up = collector.max_backlog is not None and len(collector.outputs) >= collector.max_backlog
        self.scheduler.set_paused(collector.request_ids.start, is_backed_up)

    def _run_steps(self) -> None:
        torch.init_num_threads()  # the limit is per thread: without it, a product here would take every core
        torch.get_num_threads()  # torch initializes it once more on first use, from a value that may change later
        self._has_started.set()
        try:
            while not self._is_stopping:
                while not self._command_queue.empty():
                    self._command_queue.get()()
                self._step_counter += 1
                had_work = self._run_step()
                self._step_counter += 1
                if not had_work and not self._is_stopping:
                    with suppress(Empty):  # poll, so that a waiting request can preempt one whose pause times out
                        self._command_queue.get(timeout=PAUSE_TIMEOUT_SECONDS / 4 if self.queue_length else None)()
        except BaseException:
            log.exception("the engine died")
            self._loop.call_soon_threadsafe(self._fail_requests, "the engine died")
        finally:
            del self.core  # frees the model at once: the metrics' callbacks keep this object in a reference cycle

    def _run_step(self) -> bool:
        start_time, outputs = time.monotonic(), self.core.run_step()
        now = time.monotonic()
        if outputs is not None:
            self.scheduler.planner.record_duration(now - start_time)
        ready = self._deliver_outputs(outputs or ())
        delay = min(DELAY_PER_STREAM_SECONDS * len(self._delayed), MAX_DELAY_SECONDS)
        if outputs is None or now - self._last_flush_time >= delay:
            ready, self._delayed, self._last_flush_time = ready | self._delayed, set(), now
        if ready:
            self._loop.call_soon_threadsafe(wake_readers, ready)
        return outputs is not None

    def _deliver_outputs(self, outputs: Iterable[tuple[int, EngineOutput]]) -> set[OutputCollector]:
        """Return the collectors to wake at once: those with a first token, a last output or a full backlog."""
        ready = set()
        for group_id, output in outputs:
            if (collector := self.collectors.get(group_id)) is None:  # closed, and its abort is in the queue
                continue
            if len(output.attention) > 1:  # `max_backlog` bounds the memory of attention rows, so each is an output
                collector.outputs.extend(output.split_tokens())
            else:
                collector.outputs.append(output)
            if output.finish_reason or output.error:
                ready.add(collector)
            if len(collector.outputs) >= (collector.max_backlog or OUTPUT_BATCH_SIZE):
                ready.add(collector)
                self._update_pause(collector)
            elif output.request_index in collector.started_indices:
                self._delayed.add(collector)
            elif collector.max_backlog and output.token_ids:
                ready.add(collector)
                collector.started_indices.add(output.request_index)
        return ready


def wake_readers(collectors: Iterable[OutputCollector]) -> None:
    for collector in collectors:
        collector.ready_event.set()
