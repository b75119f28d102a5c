"""A blocking view of `AsyncClient`, so that one test covers all three classes, and a scripted HTTP server."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from clearhead import AsyncClient, AsyncStream


class BlockingAdapter:
    """Runs each method of `target` to completion on `runner`'s event loop."""

    def __init__(self, target, runner):
        self.target, self.runner = target, runner

    def run_awaitable(self, awaitable):
        async def wait():
            return await awaitable

        result = self.runner.run(wait())
        return BlockingAdapter(result, self.runner) if isinstance(result, AsyncClient | AsyncStream) else result

    def __getattr__(self, name):
        return lambda *args, **kwargs: self.run_awaitable(getattr(self.target, name)(*args, **kwargs))

    def __iter__(self):
        while (event := self.run_awaitable(anext(self.target, None))) is not None:
            yield event

    def __enter__(self):
        self.run_awaitable(self.target.__aenter__())
        return self

    def __exit__(self, *exception_info):
        self.run_awaitable(self.target.__aexit__(*exception_info))


def create_blocking_async_client(exit_stack, *args, **kwargs):
    return BlockingAdapter(AsyncClient(*args, **kwargs), exit_stack.enter_context(asyncio.Runner()))


class MockHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.requests.append(self)
        self.server.respond(self)

    def do_GET(self):
        self.do_POST()

    def send(self, status=200, body=b"", headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def send_event(self, event):
        self.wfile.write(b"data: %b\n\n" % json.dumps(event).encode())

    def wait_for_disconnect(self):
        self.connection.settimeout(10)
        if self.rfile.read(1) == b"":
            self.server.disconnected.set()

    def log_message(self, *_):
        pass


class MockServer(ThreadingHTTPServer):
    """Calls `respond(handler)` for each request, on a loopback port."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.disconnected = [], threading.Event()
        self.respond = lambda handler: handler.send(body={"status": "ok"})
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
