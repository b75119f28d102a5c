"""Share a worker thread, or the event loop itself, fairly between requests."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ..engine.fair_share import FairShare

MAX_DEBT_SECONDS = 0.1
ROUND_BYTES = 1 << 18  # a few milliseconds of work
PAUSE_RATIO = 0.125  # of a full round's duration, during which the event loop then runs only short callbacks


@dataclass(eq=False)
class WorkItem:
    tenant: int
    function: Callable[[], Any]
    future: Future[Any] = field(default_factory=Future)


class FairExecutor:
    """One thread, so that at most one item's temporary memory is in use."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._share, self._lock = FairShare(MAX_DEBT_SECONDS), threading.Lock()
        self._waiting: dict[WorkItem, float] = {}

    async def run_function[Result](self, tenant: int, size: float, function: Callable[[], Result]) -> Result:
        """If cancelled while `function` runs, wait for it, so that its memory stays reserved until it is freed."""
        item = WorkItem(tenant, function)
        with self._lock:
            self._waiting[item] = size
        future: asyncio.Future[Result] = asyncio.wrap_future(item.future)
        self._thread.submit(self._run_next_item)
        try:
            await asyncio.wait([future])
            return future.result()
        except asyncio.CancelledError:
            with self._lock:
                has_started = self._waiting.pop(item, None) is None
            if has_started:
                await asyncio.wait([future])
                future.exception()  # marks it as retrieved
            raise
        finally:
            del item, future  # an exception's traceback would hold them in a reference cycle

    def join_thread(self) -> None:
        self._thread.shutdown()

    def _run_next_item(self) -> None:
        with self._lock:
            if (item := next(self._share.order_claims(self._waiting), None)) is None:
                return
            del self._waiting[item]
        start = time.monotonic()
        try:
            item.future.set_result(item.function())
        except BaseException as error:
            item.future.set_exception(error)
        self._share.charge_claim(item, time.monotonic() - start)
        del item


@dataclass(eq=False)
class Turn:
    tenant: int
    byte_count: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class LoopTurns:
    """Limits the parsing and encoding in one round of the event loop, so that other callbacks never wait for long."""

    def __init__(self) -> None:
        self._share = FairShare(ROUND_BYTES)
        self._waiting: dict[Turn, float] = {}
        self._free_bytes: int | None = None  # in the current round, if there is one

    async def wait_for_turn(self, tenant: int, size: float, byte_count: int) -> None:
        """`size` orders the turn, and `byte_count` is its work. The turn lasts until the caller next suspends."""
        if self._free_bytes is None:
            self._start_round()
        if self._free_bytes and not self._waiting:
            self._free_bytes = max(0, self._free_bytes - byte_count)
            return
        self._waiting[turn := Turn(tenant, byte_count)] = size
        try:
            await turn.granted.wait()
        finally:
            self._waiting.pop(turn, None)

    def _start_round(self) -> None:
        free_bytes = ROUND_BYTES
        for turn in self._share.order_claims(self._waiting):
            del self._waiting[turn]
            turn.granted.set()
            self._share.charge_claim(turn, turn.byte_count)
            if (free_bytes := max(0, free_bytes - turn.byte_count)) == 0:
                break
        self._free_bytes = free_bytes
        asyncio.get_running_loop().call_soon(self._end_round, time.monotonic())

    def _end_round(self, start: float) -> None:
        if self._free_bytes:
            self._free_bytes = None
        else:
            asyncio.get_running_loop().call_later(PAUSE_RATIO * (time.monotonic() - start), self._resume_rounds)

    def _resume_rounds(self) -> None:
        self._free_bytes = None
        if self._waiting:
            self._start_round()


class Executors:
    """Everything besides the engine that requests take turns on."""

    def __init__(self, small_request_bytes: int) -> None:
        self.small_request_bytes, self.loop_turns = small_request_bytes, LoopTurns()
        self.small_worker, self.large_worker, self.grammar_worker = map(FairExecutor, ("small", "large", "grammar"))

    def select_worker(self, request_bytes: int) -> FairExecutor:
        """Small requests have their own thread, since a large one's work item can take a second."""
        return self.small_worker if request_bytes <= self.small_request_bytes else self.large_worker

    def join_threads(self) -> None:
        for worker in self.small_worker, self.large_worker, self.grammar_worker:
            worker.join_thread()
