"""Send a response: track its outcome, take turns on the event loop, and spool it if the client is slow."""

from collections.abc import AsyncIterator, Callable, Sequence

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ..errors import RequestError
from ..processing.context import RequestContext
from ..processing.outputs import LargeItems
from .serialization import create_error_response, encode_events, encode_large_events
from .spool import FLOW_CONTROL_KEY, SLICE_BYTES, SpoolingSender, SpoolPool

SENDER_KEY = "clearhead.sender"  # in the ASGI scope
TURN_BYTES = 1 << 20  # of a response, that are encoded in one turn on the event loop


class ResponseTracker:
    """Wraps the server's `send`, adds the request ID, and records what the client was sent."""

    def __init__(self, send: Send, request_id: str) -> None:
        self.server_send, self.request_id = send, request_id
        self.status = 0
        self.is_event_stream = self.is_complete = self.has_failed = False

    async def send_message(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self.is_event_stream = Headers(raw=message["headers"]).get("content-type", "").startswith("text/event")
            message["headers"] = [*message["headers"], (b"x-request-id", self.request_id.encode())]
        await self.server_send(message)
        self.is_complete = message["type"] == "http.response.body" and not message.get("more_body")

    async def send_error(self, error: RequestError, scope: Scope, receive: Receive) -> None:
        """Once the status has been sent, only an event stream can report an error."""
        self.has_failed = bool(self.status)
        if not self.status:
            await create_error_response(error)(scope, receive, self.send_message)
        elif self.is_event_stream:
            await self.send_message({"type": "http.response.body", "body": encode_events([error.body])})

    def get_outcome(self, scope: Scope) -> str:
        if "stalled" in scope.get("extensions", ()):
            return "stalled"
        return "failed" if self.has_failed else str(self.status) if self.is_complete else "abandoned"


class ResponseSender:
    """Provides the `send` that the app is given."""

    def __init__(self, scope: Scope, tracker: ResponseTracker, context: RequestContext, spool_pool: SpoolPool) -> None:
        self.spooler = SpoolingSender(tracker.send_message, spool_pool)
        self._tracker, self._context = tracker, context
        self._flow_control = scope.get(FLOW_CONTROL_KEY)  # absent under other servers, where any send may block
        self._turn_bytes = 0  # sent in the current turn

    async def send_message(self, message: Message) -> None:
        body = message.get("body", b"")
        if message.get("more_body"):
            await self.send_chunk(body)
        elif message["type"] != "http.response.body" or self._can_send_directly(body):
            await self._tracker.send_message(message)
        else:
            await self.spooler.send_body(body, more_body=False)

    async def send_chunk(self, chunk: bytes) -> None:
        """Send a part of the body other than the last."""
        if self._can_send_directly(chunk):
            await self._tracker.server_send({"type": "http.response.body", "body": chunk, "more_body": True})
        else:
            await self.spooler.send_body(chunk, more_body=True)
        self._turn_bytes += len(chunk)
        if self._turn_bytes >= TURN_BYTES:
            self._turn_bytes = 0
            await self._context.wait_for_turn(TURN_BYTES)

    def _can_send_directly(self, data: bytes) -> bool:
        """Return whether `data` needs no slicing or copying and cannot block, so that the spooler can be skipped."""
        is_writable = self._flow_control is not None and not self._flow_control.write_paused
        return is_writable and not self.spooler.is_spooling and type(data) is bytes and len(data) <= SLICE_BYTES


class EventStreamResponse(Response):
    """Server-sent events. If `batches` raises, `RequestMiddleware` ends the stream with an error event."""

    media_type = "text/event-stream"

    def __init__(self, batches: AsyncIterator[Sequence[object]], encode_ending: Callable[[], bytes] = bytes) -> None:
        self.batches, self.encode_ending = batches, encode_ending
        self.status_code, self.background = 200, None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        send_chunk = scope[SENDER_KEY].send_chunk  # bypasses Starlette's wrappers, which only watch for the start
        async for events in self.batches:
            if isinstance(events, LargeItems):
                for chunk in encode_large_events(events):
                    await send_chunk(chunk)
            else:
                await send_chunk(encode_events(events))
            del events  # not kept while the next batch is created
        await send({"type": "http.response.body", "body": self.encode_ending()})
