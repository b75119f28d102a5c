"""The server's entry points, and every process-wide setting."""

import asyncio
import gc
import logging
import mimetypes
import os
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import torch
import uvicorn
from fastapi import FastAPI

from clearhead_model.errors import ClearheadError

from ..engine.async_engine import tune_interpreter
from ..llm import AsyncLLM
from ..resources import limit_primitive_caches, raise_open_file_limit
from ..settings import Settings
from .app import create_app
from .http_protocol import Connection, ConnectionPool

log = logging.getLogger("clearhead")

BACKLOG = 4096
SPARE_CONNECTIONS = 3072  # beyond the queue's: for running requests, idle clients, and those that get a 429
SPARE_FILES = 64  # for all that the process opens besides connections
# The system's table may be wrong: Windows often has .js as text/plain, which a browser rejects as a module.
MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".png": "image/png",
    ".svg": "image/svg+xml",
}


async def exit_on_engine_failure(llm: AsyncLLM) -> None:
    """A dead or hung engine cannot be restarted in this process, so the supervisor has to start another."""
    if reason := await llm.wait_for_failure():
        log.critical("error: %s", reason)
        await asyncio.sleep(3)  # waiting requests get their errors, and probes their 503
        os._exit(1)


@asynccontextmanager
async def run_supervised_engine(app: FastAPI) -> AsyncIterator[None]:
    tune_interpreter()
    async with app.state.llm as llm:
        watchdog = asyncio.create_task(exit_on_engine_failure(llm))
        yield
        watchdog.cancel()
    gc.unfreeze()  # frozen cycles are never freed: the model would leak, and Triton reports leaks at exit


def create_server_app(settings: Settings) -> FastAPI:
    """Create the app for a process that does nothing but serve it."""
    torch.set_num_threads(1)  # for every thread but the engine's
    limit_primitive_caches()
    for extension, media_type in MEDIA_TYPES.items():
        mimetypes.add_type(media_type, extension)
    return create_app(settings, run_supervised_engine)


@contextmanager
def convert_socket_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "not a host name")
        raise ClearheadError(f"cannot listen on {settings.host} port {settings.port}: {cause}") from error


def bind_socket(host: str, port: int) -> socket.socket:
    """Called before the model loads, so that a busy port fails at once. Nothing can connect until `listen`."""
    family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.socket(family, socket_type, protocol)
    if sys.platform != "win32":  # where it would let two servers share a port
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(address)
    return listener


def format_ready_message(settings: Settings, llm: AsyncLLM, port: int) -> str:
    backend, host = llm.backend_config, {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    is_fallback = (
        settings.device == "auto" and backend.device == "cpu" and torch.version.cuda and backend.precision != "int8"
    )
    device = f"{backend.device} (no GPU was found)" if is_fallback else backend.device
    key_option = ' -H "Authorization: Bearer $KEY"' if settings.api_key else ""
    return (
        f"Ready at {url}: {llm.model_name} on {device}, {backend.precision}, "
        f"{backend.kernels} kernels, {llm.thread_count} threads, context {llm.limits.context}. Try:\n"
        f"""  curl {url}/generate{key_option} -d '{{"prompt": "The capital of France is", "max_tokens": 8}}'"""
    )


class Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, llm: AsyncLLM, ready_message: str, grace_seconds: int) -> None:
        super().__init__(config)
        self.llm, self.ready_message, self.grace_seconds = llm, ready_message, grace_seconds

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        log.info(self.ready_message)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the grace period get a 503 or an error event, just before uvicorn would cancel them."""
        log.info("Shutting down: requests have %d seconds to finish.", self.grace_seconds)
        asyncio.get_running_loop().call_later(self.grace_seconds, self.llm.engine.stop_thread)
        await super().shutdown(sockets)


def run_server(settings: Settings) -> None:
    with convert_socket_errors(settings):
        listener = bind_socket(settings.host, settings.port)
    app = create_server_app(settings)
    with convert_socket_errors(settings):
        listener.listen(BACKLOG)  # fails if another server took the port while this one loaded
    max_connections = raise_open_file_limit(settings.max_queue + SPARE_CONNECTIONS + SPARE_FILES) - SPARE_FILES
    Connection.pool = ConnectionPool(max_connections, app.state.llm.limits.total_connection_bytes // 2)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        http=Connection,
        ws="none",
        backlog=BACKLOG,
        timeout_keep_alive=75,  # longer than clients and proxies keep idle connections, so that they close first
        timeout_graceful_shutdown=settings.grace + 2,
    )
    ready_message = format_ready_message(settings, app.state.llm, listener.getsockname()[1])
    Server(config, app.state.llm, ready_message, settings.grace).run([listener])
