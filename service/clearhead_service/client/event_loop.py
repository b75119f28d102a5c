"""An event loop on a daemon thread, so that blocking calls also work inside a running loop, such as Jupyter's."""

import asyncio
import atexit
import os
import threading
from collections.abc import Coroutine, Iterable
from concurrent.futures import CancelledError, Future
from contextlib import AbstractAsyncContextManager
from typing import Any

from .errors import ClosedError


async def cancel_tasks(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel `tasks`, and wait until they have cleaned up."""
    if pending := [task for task in tasks if task.cancel()]:
        await asyncio.wait(pending)


class EventLoopThread:
    """Keeps `resource` entered on its loop until `stop` is called or the interpreter exits."""

    def __init__(self, resource: AbstractAsyncContextManager[object]) -> None:
        self._process_id = os.getpid()
        self._lock = threading.RLock()  # reentrant, since a finalizer can call `request_stop` at any allocation
        self._is_stopping = False
        self._stop_event = asyncio.Event()
        self._calls: set[asyncio.Task[Any]] = set()
        self._loop = asyncio.new_event_loop()
        started: Future[None] = Future()
        self._thread = threading.Thread(target=self._run_loop, args=(resource, started), name="clearhead", daemon=True)
        atexit.register(self.stop)
        self._thread.start()
        try:
            started.result()
        except BaseException:
            self.stop()
            raise

    def run_coroutine[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        """Block until `coroutine` ends. An exception in the waiting thread, such as KeyboardInterrupt, cancels it."""
        if os.getpid() != self._process_id:
            coroutine.close()
            raise ClosedError("a client or LLM does not survive fork: create one in each process")
        with self._lock:
            if self._is_stopping:
                coroutine.close()
                raise ClosedError
            future = asyncio.run_coroutine_threadsafe(self._track_call(coroutine), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise ClosedError from None
        finally:
            future.cancel()
            del future  # its exception's traceback holds this frame, and the cycle would delay finalizers

    def request_stop(self) -> None:
        """Does not wait, so a finalizer may call it on any thread, including one that the shutdown joins."""
        if os.getpid() != self._process_id:
            return
        with self._lock:
            if not self._is_stopping:
                self._is_stopping = True
                self._loop.call_soon_threadsafe(self._stop_event.set)

    def stop(self) -> None:
        self.request_stop()
        self._thread.join()

    async def _track_call[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        task = asyncio.current_task()
        assert task is not None
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        return await coroutine

    def _run_loop(self, resource: AbstractAsyncContextManager[object], started: Future[None]) -> None:
        try:
            asyncio.run(self._hold_resource(resource, started), loop_factory=lambda: self._loop)
        finally:
            atexit.unregister(self.stop)

    async def _hold_resource(self, resource: AbstractAsyncContextManager[object], started: Future[None]) -> None:
        try:
            async with resource:
                started.set_result(None)
                await self._stop_event.wait()
                await asyncio.sleep(0)  # lets the last submitted calls register
                await cancel_tasks(self._calls)
        except Exception as error:
            if started.done():
                raise
            with self._lock:
                self._is_stopping = True
            started.set_exception(error)
