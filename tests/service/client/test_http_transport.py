"""URLs, authentication, retries, cancellation and failures of Client and AsyncClient, against a mock server."""

import asyncio
import signal
import socket
import threading
import time
import tracemalloc
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from client_support import MockServer, create_blocking_async_client

from clearhead import (
    AsyncClient,
    BusyError,
    ClearheadError,
    Client,
    ClosedError,
    InvalidResponseError,
    RequestError,
    ServerConnectionError,
    UnauthorizedError,
    UnavailableError,
)
from clearhead_service.client.http import is_loopback_or_unspecified, parse_base_url

EVENT = {"model": "m", "text": "a\u2028", "token_ids": [1]}
USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "cached_tokens": 0}
RESULT = EVENT | {"finish_reason": "length", "usage": USAGE}


@pytest.fixture
def server():
    with MockServer() as server:
        yield server


@pytest.fixture(params=["client", "async_client"])
def connect(request):
    with ExitStack() as stack:

        def create_client(*args, **kwargs):
            if request.param == "client":
                return stack.enter_context(Client(*args, **kwargs))
            return stack.enter_context(create_blocking_async_client(stack, *args, **kwargs))

        yield create_client


def create_error(error_type, code=None):
    return {"error": {"message": "the cause", "type": error_type, "param": None, "code": code}}


def send_event_and_wait(handler):
    handler.send()
    handler.send_event(EVENT)
    with suppress(ConnectionResetError):
        handler.wait_for_disconnect()


@pytest.mark.parametrize(
    ("template", "path"),
    [("http://{}/", "/health"), ("{}", "/health"), (" {}/v1/ ", "/health"), ("http://{}/llm/v1", "/llm/health")],
)
def test_url_is_normalized(connect, server, template, path):
    assert connect(template.format(server.url.removeprefix("http://"))).health().status == "ok"
    assert server.requests[0].path == path


@pytest.mark.parametrize("url", ["", "http://", "ftp://localhost", "localhost:port", "localhost:99999"])
def test_invalid_url_is_rejected(url):
    with pytest.raises(ClearheadError, match="url is invalid"):
        parse_base_url(url)


def test_api_key_is_sent_and_never_shown(connect, server):
    connect(server.url, "secret\n").health()
    assert server.requests[0].headers["Authorization"] == "Bearer secret"
    url = server.url.replace("//", "//user:secret@")
    with Client(url, "secret") as client:
        assert "secret" not in repr([client, vars(client), AsyncClient(url, "secret")])
    with pytest.raises(ClearheadError, match="printable ASCII"):
        connect(server.url, "sécret")


def test_loopback_requests_bypass_the_proxy(connect, server, monkeypatch):
    with MockServer() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        for name in "no_proxy", "NO_PROXY":
            monkeypatch.delenv(name, raising=False)
        connect(server.url).health()
    assert (len(server.requests), proxy.requests) == (1, [])
    assert all(map(is_loopback_or_unspecified, ["localhost", "127.0.0.2", "::1", "0.0.0.0"]))
    assert not any(map(is_loopback_or_unspecified, ["localhost.example", "192.0.2.1"]))


@pytest.mark.parametrize("stream", [False, True])
def test_429_is_retried_after_the_given_delay(connect, server, stream):
    def respond(handler):
        if len(server.requests) < 3:
            handler.send(429, create_error("rate_limit_error"), {"Retry-After": "0.1"})
        elif stream:
            handler.send()
            handler.send_event(RESULT)
        else:
            handler.send(body=RESULT)

    server.respond, client, start_time = respond, connect(server.url), time.monotonic()
    response = client.generate(prompt="a", stream=stream)
    assert [result.text for result in (response if stream else [response])] == [EVENT["text"]]
    assert time.monotonic() - start_time >= 0.2


@pytest.mark.parametrize("retry_after", ["0", "3600", "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_retries_end_at_the_retry_timeout(connect, server, retry_after):
    server.respond = lambda handler: handler.send(429, create_error("rate_limit_error"), {"Retry-After": retry_after})
    with pytest.raises(BusyError, match="the cause"):
        connect(server.url, retry_timeout=0.2).health()
    assert len(server.requests) <= 5


@pytest.mark.parametrize(
    ("status", "body", "error_class", "message"),
    [
        (401, create_error("authentication_error", "invalid_api_key"), UnauthorizedError, "the cause"),
        (405, create_error("invalid_request_error"), RequestError, "the cause"),
        (502, b"<html>Bad Gateway</html>", RequestError, "status 502.*Bad Gateway"),
        (503, {"error": "a string"}, UnavailableError, "status 503"),
        (200, b"<html></html>", InvalidResponseError, "Clearhead response"),
        (200, {"other": 1}, InvalidResponseError, "GenerateResult|Clearhead response"),
    ],
)
@pytest.mark.parametrize("route", ["generate", "attention"])
def test_failed_response_raises_its_error_class(connect, server, route, status, body, error_class, message):
    server.respond = lambda handler: handler.send(status, body)
    with pytest.raises(ClearheadError, match=message) as raised:
        getattr(connect(server.url), route)(prompt="a")
    assert type(raised.value) is error_class
    assert getattr(raised.value, "status", 200) == status


def test_refused_connection_raises_connection_error(connect):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(ServerConnectionError, match=r"cannot connect to http://127\.0\.0\.1"):
            connect(f"127.0.0.1:{unused_socket.getsockname()[1]}").info()


def test_timeout_raises_connection_error(connect, server):
    server.respond = lambda handler: handler.wait_for_disconnect()
    with pytest.raises(ServerConnectionError, match=r"timeout=0\.3"):
        connect(server.url, timeout=0.3).info()


@pytest.mark.parametrize(
    ("last_events", "error_class"),
    [([create_error("unavailable_error")], UnavailableError), ([], ServerConnectionError)],
)
def test_failed_stream_raises_after_its_earlier_events(connect, server, last_events, error_class):
    def respond(handler):
        handler.send()
        for event in EVENT, EVENT, *last_events:
            handler.send_event(event)

    server.respond, events = respond, []
    with pytest.raises(error_class):
        events.extend(connect(server.url).generate(prompt="a", stream=True))
    assert len(events) == 2


@pytest.mark.parametrize("action", ["close", "drop", "close_from_thread", "close_client"])
def test_stream_is_cancelled(server, action):
    server.respond = send_event_and_wait
    with Client(server.url) as client:
        stream = client.generate(prompt="a", stream=True)
        next(stream)
        if action == "close":
            stream.close()
        elif action == "drop":
            del stream
        elif action == "close_from_thread":
            threading.Timer(0.05, stream.close).start()
            assert list(stream) == []
        else:
            threading.Timer(0.05, client.close).start()
            with pytest.raises(ClosedError):
                next(stream)
        assert server.disconnected.wait(5)


def test_dropped_async_stream_is_cancelled(server):
    async def read_one_event():
        async with AsyncClient(server.url) as client:
            async for _ in client.generate(prompt="a", stream=True):
                break
            return await asyncio.to_thread(server.disconnected.wait, 5)

    server.respond = send_event_and_wait
    assert asyncio.run(read_one_event())


def test_keyboard_interrupt_cancels_the_request(server):
    def interrupt(handler):
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        handler.wait_for_disconnect()

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signal handlers run on the main thread")
    server.respond = interrupt
    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with Client(server.url) as client:
            with pytest.raises(KeyboardInterrupt):
                client.generate(prompt="a")
            assert server.disconnected.wait(5)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)


def test_many_runs_exactly_concurrency_requests_at_once(connect, server):
    barrier, request_counts = threading.Barrier(3, lambda: request_counts.append(len(server.requests)), 10), []

    def respond(handler):
        barrier.wait()
        handler.send(body=RESULT | {"text": handler.body["prompt"]})

    server.respond = respond
    results = connect(server.url).generate_many(list("abcdef"), concurrency=3)
    assert [result.text for result in results] == list("abcdef")
    assert request_counts == [3, 6]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_async_client_is_reusable_across_event_loops(tiny_server):
    client = AsyncClient(tiny_server.url)
    assert asyncio.run(client.info()) == asyncio.run(client.info())


def test_npz_response_is_not_buffered(tiny_server):
    with Client(tiny_server.url) as client:
        client.health()
        tracemalloc.start()
        try:
            weights = client.attention(prompt=np.arange(800) % 300).weights
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak_bytes < 1.25 * weights.nbytes
