"""Send a response to a slow client from a temporary file, so that its memory can serve other requests."""

import asyncio
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from starlette.types import Message, Send

from ..errors import TooSlowError
from ..processing.memory_budget import MemoryBudget

SLICE_BYTES = 1 << 17  # sent at once, and so the most that a connection buffers beyond its high-water mark
SPOOL_MEMORY_BYTES = 3 * SLICE_BYTES  # what a spooled response still holds
SLOW_AFTER_SECONDS, POLL_SECONDS = 1.0, 0.25
MIN_DISK_BYTES = 1 << 30
FLOW_CONTROL_KEY = "clearhead.flow_control"  # in the ASGI scope; its `write_paused` tells whether a send would block


@contextmanager
def convert_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TooSlowError(f"the response was read too slowly, and cannot be spooled: {error.strerror}") from None


class SpoolPool:
    """The limits on all spooled responses together."""

    def __init__(self, budget: MemoryBudget, memory_bytes: int) -> None:
        self.budget = budget
        self.free_slots = memory_bytes // SPOOL_MEMORY_BYTES
        self.free_disk_bytes = max(MIN_DISK_BYTES, 2 * budget.size)


class SpoolingSender:
    """Sends a body in slices, until the client has blocked for SLOW_AFTER_SECONDS and others wait for memory."""

    def __init__(self, send: Send, pool: SpoolPool) -> None:
        self._send, self._pool, self._loop = send, pool, asyncio.get_running_loop()
        self._blocked_seconds = 0.0
        self._send_task: asyncio.Task[None] | None = None
        self._spool: Spool | None = None
        self.is_spooling = False

    async def send_body(self, body: bytes, more_body: bool) -> None:
        start = 0
        while self._spool is None:
            stop = start + SLICE_BYTES
            data = bytes(body[start:stop])  # a view would keep a whole array alive in the transport's buffer
            has_more = more_body or stop < len(body)
            await self._send_slice({"type": "http.response.body", "body": data, "more_body": has_more})
            if (start := stop) >= len(body):
                return
        await self._spool.append_bytes(body[start:], is_last=not more_body)

    async def drain_spool(self) -> None:
        """Return once the client has been sent all that `send_body` was given."""
        if self._spool and self._send_task:
            self._spool.close_input()
            await self._send_task

    def close(self) -> None:
        if self._send_task:
            self._send_task.cancel()
        if self._spool:
            self._spool.close()

    async def _send_slice(self, message: Message) -> None:
        async def send_message() -> None:
            await self._send(message)

        self._send_task = task = asyncio.Task(send_message(), loop=self._loop, eager_start=True)
        while not task.done():
            if self._blocked_seconds >= SLOW_AFTER_SECONDS and self._pool.budget.waiting:
                self._spool, self.is_spooling = Spool(self._pool), True
                self._send_task = asyncio.create_task(self._spool.send_file(task, self._send))
                return
            start = time.monotonic()
            await asyncio.wait([task], timeout=POLL_SECONDS)
            self._blocked_seconds += time.monotonic() - start
        task.result()


class Spool:
    """A file that the response is appended to while the client is sent its start."""

    def __init__(self, pool: SpoolPool) -> None:
        if pool.free_slots <= 0:
            raise TooSlowError("the response was read too slowly, and the limit on slow readers is reached")
        self._pool, self._lock, self._changed = pool, threading.Lock(), asyncio.Event()
        self._written_bytes = self._reserved_bytes = 0
        self._is_open, self._is_complete = True, False
        with convert_disk_errors():
            self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        pool.free_slots -= 1

    def close(self) -> None:
        """Closing a large file takes over 100 ms, so a thread does it. The limits are released afterwards."""
        future = asyncio.get_running_loop().run_in_executor(None, self._close_file)
        future.add_done_callback(lambda _: self._release_limits())

    async def append_bytes(self, data: bytes, is_last: bool) -> None:
        if len(data) > self._pool.free_disk_bytes:
            raise TooSlowError("the response was read too slowly, and the limit on spooled bytes is reached")
        self._pool.free_disk_bytes -= len(data)
        self._reserved_bytes += len(data)
        await asyncio.to_thread(self._write_bytes, data)
        self._written_bytes += len(data)
        self._is_complete = is_last
        self._changed.set()

    def close_input(self) -> None:
        self._is_open = False
        self._changed.set()

    async def send_file(self, blocked_send: asyncio.Task[None], send: Send) -> None:
        await blocked_send
        offset = 0
        while offset < self._written_bytes or self._is_open:
            if offset == self._written_bytes:
                self._changed.clear()
                await self._changed.wait()
                continue
            data = await asyncio.to_thread(self._read_bytes, offset, min(SLICE_BYTES, self._written_bytes - offset))
            offset += len(data)
            await send({"type": "http.response.body", "body": data, "more_body": True})
        if self._is_complete:
            await send({"type": "http.response.body"})

    def _write_bytes(self, data: bytes) -> None:
        with self._lock, convert_disk_errors():
            self._file.seek(self._written_bytes)
            self._file.write(data)

    def _read_bytes(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def _close_file(self) -> None:
        with self._lock, suppress(OSError):  # flushing to a full disk fails, but the file is closed
            self._file.close()

    def _release_limits(self) -> None:
        self._pool.free_slots += 1
        self._pool.free_disk_bytes += self._reserved_bytes
