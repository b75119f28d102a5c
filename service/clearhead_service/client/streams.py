"""The iterators that `generate(stream=True)` returns."""

import asyncio
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, Self

from .errors import ClosedError
from .event_loop import cancel_tasks
from .results import GenerateEvent

# Batches of events. An empty batch reports that the request was accepted, and None that its task has ended.
type EventQueue = asyncio.Queue[list[GenerateEvent] | None]


def cancel_from_any_thread(task: asyncio.Task[None]) -> None:
    with suppress(RuntimeError):  # the loop is closed
        task.get_loop().call_soon_threadsafe(task.cancel)


class AsyncStream:
    """The events of one request, which starts on the first `await`, `async with` or `async for`.

    The request runs in a task that holds no reference to the stream, so dropping the stream cancels it.
    """

    def __init__(self, start_request: Callable[[EventQueue], asyncio.Task[None]]) -> None:
        self._start_request = start_request
        self._queue: EventQueue = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None
        self._events: deque[GenerateEvent] = deque()
        self._is_closed = False

    async def open(self) -> Self:
        """Send the request, and raise if it is rejected."""
        if self._task is None and not self._is_closed:
            queue = self._queue
            self._task = self._start_request(queue)
            self._task.add_done_callback(lambda _: queue.put_nowait(None))
            finalizer = weakref.finalize(self, cancel_from_any_thread, self._task)
            self._task.add_done_callback(lambda _: finalizer.detach())  # a failed task's traceback refers to `self`
            try:
                await self.read_batch()
            except asyncio.CancelledError:
                self._task.cancel()
                raise
        return self

    async def read_batch(self) -> list[GenerateEvent]:
        """Wait for the next events. An empty list ends the stream."""
        if self._task is None or self._is_closed:
            return []
        batch = await self._queue.get()
        self._queue.task_done()
        if batch is None and not self._is_closed:
            self._is_closed = True
            if self._task.cancelled():
                raise ClosedError
            self._task.result()
        return batch or []

    async def close(self) -> None:
        """Cancel the request, if it is still running."""
        self._is_closed = True
        self._events.clear()
        await cancel_tasks([self._task] if self._task else [])

    aclose = close  # the name that `contextlib.aclosing` calls

    def __await__(self) -> Generator[Any, None, Self]:
        return self.open().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> GenerateEvent:
        if not self._events:
            await self.open()
            self._events.extend(await self.read_batch())
        if not self._events:
            raise StopAsyncIteration
        return self._events.popleft()

    def __aenter__(self) -> Awaitable[Self]:
        return self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Stream:
    """The events of one request. Closing or dropping the stream cancels the request."""

    def __init__(self, stream: AsyncStream, run_coroutine: Callable[[Coroutine[Any, Any, Any]], Any]) -> None:
        self._stream: AsyncStream = run_coroutine(stream.open())
        self._run_coroutine = run_coroutine  # a method of the client, which therefore lives as long as the stream
        self._events: deque[GenerateEvent] = deque()
        self._is_closed = False

    def close(self) -> None:
        """Cancel the request, if it is still running. Any thread may call this."""
        self._is_closed = True
        self._events.clear()
        with suppress(ClosedError):
            self._run_coroutine(self._stream.close())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> GenerateEvent:
        if not self._events and not self._is_closed:
            try:
                self._events.extend(self._run_coroutine(self._stream.read_batch()))
            except KeyboardInterrupt:  # a notebook keeps the traceback, and with it this stream
                self.close()
                raise
        if not self._events:
            self._is_closed = True
            raise StopIteration
        return self._events.popleft()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
