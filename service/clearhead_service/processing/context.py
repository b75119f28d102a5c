"""The state of one request that all stages of processing share."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Self

from pydantic import BaseModel

from ..protocol.native_responses import Usage
from .executors import Executors
from .sizes import estimate_object_bytes

TIME_SLICE_SECONDS = 0.02  # on a worker thread
MIN_TURN_BYTES = 8192  # less work needs no turn on the event loop


class RequestContext:
    """Leaving its `async with` aborts the request's work in the engine and releases its memory."""

    def __init__(self, executors: Executors, tenant: int) -> None:
        self.executors, self.tenant = executors, tenant
        self.size = 0  # bytes of the parsed body, and later of the response; selects and orders work on the request
        self.exit_stack = ExitStack()
        self.usage: Usage | None = None  # set when the request is submitted, and updated with each output

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.exit_stack.close()

    def estimate_size(self, body: BaseModel) -> None:
        """Set `size`, unless the HTTP server has derived it from the encoded body."""
        self.size = self.size or estimate_object_bytes(body)

    async def run_in_worker[Result, *Arguments](
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        worker = self.executors.select_worker(self.size)
        return await worker.run_function(self.tenant, self.size, partial(function, *arguments))

    async def map_in_worker[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Run in time slices, between which other requests get the thread."""
        results: list[Result] = []

        def run_slice() -> None:
            deadline = time.monotonic() + TIME_SLICE_SECONDS
            while len(results) < len(items) and time.monotonic() < deadline:
                results.append(function(items[len(results)]))

        while len(results) < len(items):
            await self.run_in_worker(run_slice)
        return results

    async def wait_for_turn(self, byte_count: int) -> None:
        """Call this before parsing or encoding about `byte_count` bytes on the event loop."""
        if byte_count >= MIN_TURN_BYTES:
            await self.executors.loop_turns.wait_for_turn(self.tenant, max(self.size, byte_count), byte_count)
