"""uvicorn's HTTP protocol, with the limits that it lacks: on connections, on headers, and on slow clients."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from http import HTTPStatus

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..errors import HeadersTooLargeError, RequestError, UnavailableError
from ..limits import (
    CLIENT_TIMEOUT_SECONDS,
    MAX_HEADER_BYTES,
    MAX_HEADER_COUNT,
    count_header_bytes,
    estimate_connection_bytes,
)
from .serialization import dumps
from .spool import FLOW_CONTROL_KEY

MAX_PIPELINED_REQUESTS = 16


class Timer:
    """A timer that can be restarted."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback = callback
        self.handle: asyncio.TimerHandle | None = None

    def start(self, seconds: float) -> None:
        self.cancel()
        self.handle = asyncio.get_running_loop().call_later(seconds, self.callback)

    def cancel(self) -> None:
        if self.handle is not None:
            self.handle.cancel()


class ConnectionPool:
    """Past a limit, connections that wait for their client are closed, the longest idle first.

    So no client can lock others out by holding connections. The others hold requests, which the queue bounds.
    """

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self.max_count, self.free_bytes = max_count, max_bytes
        self.sizes: dict[Connection, int] = {}
        self.evictable: OrderedDict[Connection, None] = OrderedDict()

    def update_connection(self, connection: "Connection", header_bytes: int, is_evictable: bool) -> None:
        """A connection that is not evictable counts against the memory for bodies instead, where tenants are known."""
        self.remove_connection(connection)
        self.sizes[connection] = size = estimate_connection_bytes(header_bytes) if is_evictable else 0
        self.free_bytes -= size
        if is_evictable:
            self.evictable[connection] = None
        while self.evictable and (len(self.sizes) > self.max_count or self.free_bytes < 0):
            self.remove_connection(evicted := next(iter(self.evictable)))
            evicted.evict_connection()

    def remove_connection(self, connection: "Connection") -> None:
        self.free_bytes += self.sizes.pop(connection, 0)
        self.evictable.pop(connection, None)


class Connection(HttpToolsProtocol):
    """A connection that times out is aborted, since closing would wait for the client to read what is buffered."""

    pool: ConnectionPool  # set before the server starts

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.read_timer, self.write_timer = Timer(transport.abort), Timer(self._abort_on_write_timeout)
        self.header_bytes = 0  # since the parser's latest callback
        self.pending_header_bytes = 0  # of the requests that are complete and await a response
        self.read_timer.start(CLIENT_TIMEOUT_SECONDS)
        self._update_pool()

    def connection_lost(self, exc: Exception | None) -> None:
        self.pool.remove_connection(self)
        self.read_timer.cancel()
        self.write_timer.cancel()
        del self.write_timer  # it refers to this object, and a cycle would keep the buffers alive
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        """The parser would buffer a header of any length, so it is fed no more than the limit at a time."""
        for start in range(0, len(data), MAX_HEADER_BYTES):
            if self.transport.is_closing():
                return
            chunk = data[start : start + MAX_HEADER_BYTES]
            self.header_bytes += len(chunk)
            try:
                super().data_received(chunk)
            except HttpParserUpgrade as upgrade:
                self._decline_upgrade(bytes(chunk[upgrade.args[0] :]))
            if self.header_bytes >= MAX_HEADER_BYTES:
                self._reject_request(
                    HeadersTooLargeError(f"the headers are larger than the limit of {MAX_HEADER_BYTES} bytes")
                )
            elif len(self.pipeline) > MAX_PIPELINED_REQUESTS:
                self.transport.abort()
        self._update_pool()

    def evict_connection(self) -> None:
        cycle = self.cycle
        awaits_response = cycle is None or (
            self.header_bytes if cycle.response_complete else not cycle.response_started
        )
        if awaits_response and not self.pipeline and not self.transport.get_write_buffer_size():
            self._reject_request(UnavailableError("the server is at its limit on connections: retry in 1 s"))
        else:
            self.transport.abort()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == MAX_HEADER_COUNT:
            self._reject_request(
                HeadersTooLargeError(f"the request has more than the limit of {MAX_HEADER_COUNT} headers")
            )
            raise HttpParserError  # stops the parser
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self.pending_header_bytes += len(self.url) + count_header_bytes(self.headers)
        self.header_bytes = 0
        self.read_timer.cancel()
        self.scope[FLOW_CONTROL_KEY] = self.flow  # type: ignore[literal-required]
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self.header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        if not self.pipeline:  # uvicorn's own timer ends with the first byte that arrives
            self.read_timer.start(self.timeout_keep_alive + CLIENT_TIMEOUT_SECONDS)
            self.pending_header_bytes = 0
        super().on_response_complete()
        self._update_pool()

    def pause_writing(self) -> None:
        self.write_timer.start(CLIENT_TIMEOUT_SECONDS)
        super().pause_writing()
        self._update_pool()

    def resume_writing(self) -> None:
        self.write_timer.cancel()
        super().resume_writing()
        self._update_pool()

    def send_400_response(self, msg: str) -> None:
        self._reject_request(RequestError("the request is not valid HTTP/1.1; this port does not speak HTTPS"))

    def _should_upgrade(self) -> bool:
        return self.parser.get_method() != b"CONNECT"

    def handle_websocket_upgrade(self) -> None:
        raise  # HttpParserUpgrade, which has the offset of the headers' end

    def _decline_upgrade(self, remaining_data: bytes) -> None:
        """Java's client offers HTTP/2 with each request. The parser then skips the body, so reparse without it."""
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
        self.parser = HttpRequestParser(self)
        self.data_received(b"\r\n".join([start, *headers, b"", remaining_data]))

    def _update_pool(self) -> None:
        if not self.transport.is_closing():
            cycle = self.cycle
            is_serving = cycle is not None and not cycle.more_body and not cycle.response_complete
            is_evictable = not is_serving or bool(self.pipeline) or self.flow.write_paused
            self.pool.update_connection(self, self.header_bytes + self.pending_header_bytes, is_evictable)

    def _abort_on_write_timeout(self) -> None:
        self.cycle.scope["extensions"] = {"stalled": {}}  # for the log line
        self.transport.abort()

    def _reject_request(self, error: RequestError) -> None:
        body = dumps(error.body)
        headers = {"Content-Type": "application/json", "Content-Length": len(body), "Connection": "close"}
        lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}"]
        lines += [f"{name}: {value}" for name, value in (headers | error.headers).items()]
        if not self.transport.is_closing():
            self.transport.write("\r\n".join([*lines, "", ""]).encode() + body)
            self.transport.close()
