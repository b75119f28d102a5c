"""Read request bodies, within a limit for each and one for all that are in memory at once."""

import asyncio
from collections import Counter
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.types import Receive, Scope

from ..errors import BusyError, TooLargeError, TooSlowError
from ..limits import CLIENT_TIMEOUT_SECONDS, Limits, count_header_bytes, estimate_connection_bytes
from ..processing.context import RequestContext
from ..processing.sizes import estimate_parsed_bytes

HEADROOM_FACTOR = 16


class BodyReader:
    """Each body must leave room for smaller ones, and each tenant for the others."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.free_bytes = limits.total_body_bytes
        self.usage: Counter[int] = Counter()  # bytes, by tenant

    async def read_body(
        self, context: RequestContext, scope: Scope, receive: Receive, exit_stack: ExitStack
    ) -> bytes | None:
        """Return None if the client disconnects. Set `context.size`, and reserve it until `exit_stack` closes."""
        body, reserved_bytes, tenant = bytearray(), 0, context.tenant
        headers = Headers(scope=scope)
        url_bytes = len(scope["path"]) + len(scope["query_string"])
        connection_bytes = estimate_connection_bytes(url_bytes + count_header_bytes(headers.raw))

        def resize_reservation(size: int) -> None:
            nonlocal reserved_bytes
            added_bytes = size - reserved_bytes
            headroom = min(HEADROOM_FACTOR * size, self.limits.total_body_bytes // 8)
            headroom += (self.usage[tenant] + added_bytes) // 4
            if added_bytes > 0 and added_bytes + headroom > self.free_bytes:
                raise BusyError("the requests in progress fill the memory for bodies: retry in 1 s")
            self.free_bytes, reserved_bytes = self.free_bytes - added_bytes, size
            self.usage[tenant] += added_bytes

        exit_stack.callback(resize_reservation, 0)
        self._check_length(int(headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    self._check_length(len(body))
                    resize_reservation(connection_bytes + len(body))
                    if not message.get("more_body"):
                        break
                else:
                    return None
        except TimeoutError:
            raise TooSlowError(f"the body did not arrive within {CLIENT_TIMEOUT_SECONDS:.0f} seconds") from None
        await context.wait_for_turn(len(body))
        context.size = estimate_parsed_bytes(complete_body := bytes(body))
        resize_reservation(connection_bytes + context.size)
        return complete_body

    def _check_length(self, length: int) -> None:
        if length > self.limits.body_bytes:
            raise TooLargeError(f"the body is larger than the limit of {self.limits.body_bytes} bytes")
