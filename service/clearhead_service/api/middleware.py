"""For every request: authentication, reading the body, detecting a disconnect, error responses and the log line."""

import asyncio
import logging
import re
import secrets
import time
from contextlib import ExitStack, closing
from dataclasses import asdict

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import InternalError, RequestError, UnavailableError
from ..llm import AsyncLLM
from ..processing.context import RequestContext
from .auth import ANONYMOUS_TENANT, AccessControl
from .bodies import BodyReader
from .dependencies import CONTEXT_KEY
from .sender import SENDER_KEY, ResponseSender, ResponseTracker
from .serialization import dumps
from .spool import SpoolPool

log = logging.getLogger("clearhead.requests")

REQUEST_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)


class RequestMiddleware:
    def __init__(self, app: ASGIApp, llm: AsyncLLM, access: AccessControl) -> None:
        self.app, self.llm, self.access = app, llm, access
        self.body_reader = BodyReader(llm.limits)
        self.spool_pool = SpoolPool(llm.admission.budget, llm.limits.total_connection_bytes // 2)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        start_time, headers = time.monotonic(), Headers(scope=scope)
        request_id = headers.get("x-request-id", "")
        tracker = ResponseTracker(send, request_id if REQUEST_ID.fullmatch(request_id) else secrets.token_hex(8))
        scope[CONTEXT_KEY] = context = self.llm.open_request()
        try:
            with ExitStack() as exit_stack:
                path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
                context.tenant = self.access.authorize_request(scope["method"], path, headers)
                body: bytes | None = b""  # no public route reads one
                if context.tenant != ANONYMOUS_TENANT and scope["method"] == "POST":
                    body = await self.body_reader.read_body(context, scope, receive, exit_stack)
                if body is not None:
                    await self._run_until_disconnect(scope, body, receive, tracker)
        except Exception as error:
            await tracker.send_error(convert_exception(error, tracker.request_id), scope, receive)
        except asyncio.CancelledError:  # by the server, after the grace period of a shutdown
            if not (reason := self.llm.engine.failure_reason):
                raise
            await tracker.send_error(UnavailableError(reason), scope, receive)
        finally:
            self._log_request(scope, context, tracker, time.monotonic() - start_time)

    async def _run_until_disconnect(
        self, scope: Scope, body: bytes, receive: Receive, tracker: ResponseTracker
    ) -> None:
        scope["asgi"] = {"version": "3.0", "spec_version": "2.4"}  # so that Starlette starts no watcher of its own
        try:
            async with asyncio.timeout(None) as deadline:

                async def wait_for_disconnect() -> None:
                    # The server also reports one when the whole response has been sent.
                    while (await receive())["type"] == "http.request":
                        pass
                    if not tracker.is_complete:
                        deadline.reschedule(0)

                watcher = asyncio.create_task(wait_for_disconnect())
                try:
                    await self._run_app(scope, body, tracker)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not deadline.expired():
                raise

    async def _run_app(self, scope: Scope, body: bytes, tracker: ResponseTracker) -> None:
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        context: RequestContext = scope[CONTEXT_KEY]
        scope[SENDER_KEY] = sender = ResponseSender(scope, tracker, context, self.spool_pool)
        with closing(sender.spooler):
            try:
                async with context:  # releases the response's memory before the spool is drained
                    await self.app(scope, messages.get, sender.send_message)
            except RequestError as error:
                error.__traceback__ = None  # its frames hold the response
                await sender.spooler.drain_spool()  # so that an error event follows the others
                raise
            finally:
                del scope[SENDER_KEY]  # it refers to the scope through the server's `send`
            await sender.spooler.drain_spool()

    def _log_request(self, scope: Scope, context: RequestContext, tracker: ResponseTracker, seconds: float) -> None:
        route, outcome = getattr(scope.get("route"), "path", "other"), tracker.get_outcome(scope)
        self.llm.metrics.requests.labels(route, outcome).inc()
        record = {
            "time": round(time.time(), 3),
            "id": tracker.request_id,
            "method": scope["method"],
            "route": route,
            "outcome": outcome,
            "seconds": round(seconds, 4),
        }
        log.info(dumps(record | asdict(context.usage) if context.usage else record).decode())


def convert_exception(error: Exception, request_id: str) -> RequestError:
    """Return the error that the client gets for an exception that no route handled."""
    if isinstance(error, RequestError):
        return error
    log.error("unhandled exception in request %s", request_id, exc_info=error)
    return InternalError(f"internal server error: see the server log for request ID {request_id}")
