"""Clients that disconnect, stall, flood the server or exceed a limit."""

import contextlib
import http.client
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from faulty_server import FaultyServer
from raw_http import (
    build_request_head,
    is_idle,
    open_socket,
    read_log_lines,
    read_metric,
    read_response,
    send_request,
    wait_until,
)
from server_process import post_json, post_stream
from tiny_models import create_tiny_checkpoint

pytestmark = pytest.mark.slow

MAX_QUEUE, MAX_OPEN_FILES, MEMORY_BYTES = 24, 400, 360 << 20
STEP_SECONDS = 0.05
ENDLESS = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True}  # 100 seconds with `slow_steps`
CACHE_FILLING = ENDLESS | {"prompt": [5] * 1100, "max_tokens": 900}  # only one fits in the cache
UNREAD_STREAM = {"prompt": [7] * 1100, "max_tokens": 900, "ignore_eos": True, "stream": True, "attention": {}}  # 100 MB
SHORT = {"prompt": "The", "max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def module_server(tmp_path_factory):
    width = 512 if os.environ.get("CLEARHEAD_KERNELS") == "torch" else 768  # its pages count one more layer
    model = create_tiny_checkpoint(tmp_path_factory.mktemp("wide"), head_dim=width, num_key_value_heads=4)
    flags = "--memory", MEMORY_BYTES, "--max-queue", MAX_QUEUE, "--threads", 1
    with FaultyServer(model, *flags, max_open_files=MAX_OPEN_FILES) as server:
        limits = server.client.get("/info").json()["limits"]
        assert (limits["context"], limits["cache_tokens"]) == (2048, 2240)
        server.idle_size = psutil.Process(server.process.pid).memory_info().rss
        yield server


@pytest.fixture
def server(module_server):
    """After each test, all resources must be released, and the server must still respond."""
    log_start = len(module_server.log)
    yield module_server
    module_server.set_faults()
    wait_until(lambda: is_idle(module_server.client))
    assert len(post_json(module_server.client, "/generate", **SHORT)["token_ids"]) == 4
    assert "Traceback" not in module_server.log[log_start:]
    assert "ASGI" not in module_server.log[log_start:]


@pytest.fixture
def slow_steps(server):
    server.set_faults(step_seconds=STEP_SECONDS)


def wait_for_outcome(server, request_id):
    return wait_until(lambda: [line["outcome"] for line in read_log_lines(server) if line["id"] == request_id])[0]


def wait_for_gauges(server, **gauges):
    wait_until(lambda: all(read_metric(server.client, name) == value for name, value in gauges.items()))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.usefixtures("slow_steps")
def test_disconnect_aborts_the_request(server, stream):
    with send_request(server, "/generate", f"X-Request-Id: left-{stream}", **CACHE_FILLING, stream=stream):
        wait_for_gauges(server, running_requests=1)
        with send_request(server, "/generate", **CACHE_FILLING | {"prompt": [6] * 1100}, stream=stream):
            wait_for_gauges(server, queue_length=1)
        wait_for_gauges(server, queue_length=0, running_requests=1)
    assert wait_for_outcome(server, f"left-{stream}") == "abandoned"
    tokens = read_metric(server.client, "generated_tokens_total")
    wait_for_gauges(server, running_requests=0)
    assert read_metric(server.client, "generated_tokens_total") <= tokens + 1


@pytest.mark.usefixtures("slow_steps")
def test_abandoned_requests_leak_nothing(server):
    for number in range(1000):
        route, body = ("/attention", {"prompt": [5] * 500}) if number % 5 == 0 else ("/generate", ENDLESS)
        with contextlib.suppress(ConnectionError):
            send_request(server, route, **body | ({"stream": True} if number % 5 == 1 else {})).close()
    open_socket(server, build_request_head("/generate", "Content-Length: 100") + b'{"prompt"').close()
    wait_until(lambda: len(psutil.Process(server.process.pid).net_connections()) < 10)
    wait_until(lambda: is_idle(server.client))


@pytest.mark.usefixtures("slow_steps")
def test_full_queue_returns_429_and_loses_no_accepted_request(server):
    blocked = {"prompt": [6] * 1100, "max_tokens": 1}
    with send_request(server, "/generate", **CACHE_FILLING):
        wait_for_gauges(server, running_requests=1)
        accepted = [send_request(server, "/generate", **blocked) for _ in range(MAX_QUEUE - 2)]
        wait_for_gauges(server, queue_length=MAX_QUEUE - 2)
        assert server.client.post("/v1/completions", json=blocked | {"n": 3}).status_code == 429
        accepted += [send_request(server, "/generate", **blocked) for _ in range(2)]
        wait_for_gauges(server, queue_length=MAX_QUEUE)
        for route in "/generate", "/attention":
            refused = server.client.post(route, json={"prompt": "The"})
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert server.client.get("/health").status_code == 200
    assert [read_response(connection)[0] for connection in accepted] == [200] * MAX_QUEUE


@pytest.mark.parametrize(
    ("route", "body"), [("/generate", UNREAD_STREAM), ("/attention", {"prompt": [7] * 1000, "format": "npz"})]
)
def test_stalled_client_is_disconnected(server, route, body):
    name = f"stalled-{route[1:]}"
    tokens = read_metric(server.client, "generated_tokens_total")
    with send_request(server, route, f"X-Request-Id: {name}", **body) as connection:
        assert wait_for_outcome(server, name) == "stalled"
        port = connection.getsockname()[1]
        process = psutil.Process(server.process.pid)
        wait_until(lambda: all(other.raddr[1:] != (port,) for other in process.net_connections()))
    assert read_metric(server.client, "generated_tokens_total") - tokens < 450


@pytest.mark.parametrize("sent", [b"", b"POST /generate HTTP/1.1\r\nHost: local"])
def test_connection_without_a_complete_request_is_closed(server, sent):
    with open_socket(server, sent) as connection, contextlib.suppress(ConnectionResetError):
        assert connection.recv(1) == b""


def test_unfinished_body_returns_408(server):
    status, body = read_response(open_socket(server, build_request_head("/generate", "Content-Length: 100") + b"{"))
    assert (status, json.loads(body)["error"]["type"]) == (408, "timeout_error")


def test_oversized_body_returns_413_before_it_is_sent(server):
    limit = server.client.get("/info").json()["limits"]["body_bytes"]
    chunked = (
        build_request_head("/generate", "Transfer-Encoding: chunked") + b"%x\r\n" % 100_000_000 + b" " * (limit + 1)
    )
    for sent in build_request_head("/generate", "Content-Length: 100000000"), chunked:
        status, body = read_response(open_socket(server, sent))
        assert status == 413
        assert str(limit) in json.loads(body)["error"]["message"]
    assert server.client.post("/generate", content=json.dumps(SHORT).ljust(limit)).status_code == 200


def test_unfinished_uploads_do_not_block_other_requests(server):
    limit = server.client.get("/info").json()["limits"]["body_bytes"]
    with contextlib.ExitStack() as uploads:
        for size in [limit - 1] * 60 + [66_000] * 40:  # more than the memory for bodies, then enough to fill its gaps
            last = uploads.enter_context(
                open_socket(server, build_request_head("/generate", f"Content-Length: {size + 1}") + b" " * size)
            )
            server.client.get("/health")  # so that they are read in turn
        assert last.recv(12) == b"HTTP/1.1 429"
        assert server.client.post("/generate", content=json.dumps(SHORT).ljust(5000)).status_code == 200


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        (b"GET /health HTTP/1.1\r\nHost: localhost\r\nCookie: ".ljust(32768, b"a"), 431, "headers are larger"),
        (b"GET /health HTTP/1.1\r\n" + b"a:\r\n" * 129 + b"\r\n", 431, "limit of 128 headers"),
        (b"\x16\x03\x01\x02\x00\x01", 400, "HTTPS"),
    ],
    ids=["long header", "many headers", "TLS"],
)
def test_protocol_errors_have_the_error_shape(server, sent, status, cause):
    actual_status, body = read_response(open_socket(server, sent))
    assert actual_status == status
    assert cause in json.loads(body)["error"]["message"]


@pytest.mark.parametrize("protocol", ["h2c", "websocket"])
def test_upgrade_is_declined_and_the_request_served(server, protocol):
    status, body = read_response(
        send_request(server, "/generate", "Connection: Upgrade", f"Upgrade: {protocol}", **SHORT)
    )
    assert status == 200
    assert json.loads(body)["token_ids"] == post_json(server.client, "/generate", **SHORT)["token_ids"]


def test_idle_connections_past_the_limit_are_evicted_for_a_request(server):
    with contextlib.ExitStack() as burst:
        first, *_ = (burst.enter_context(open_socket(server)) for _ in range(MAX_OPEN_FILES + 100))
        assert read_response(send_request(server, "/generate", **SHORT))[0] == 200
        assert httpx.get(server.url).status_code == 200  # needs a file
        assert first.recv(12) == b"HTTP/1.1 503"
    wait_until(lambda: len(psutil.Process(server.process.pid).net_connections()) < 10)


@pytest.mark.usefixtures("slow_steps")
def test_running_requests_with_large_headers_leave_room_for_others(server):
    with contextlib.ExitStack() as requests:
        for _ in range(250):
            requests.enter_context(
                send_request(server, "/generate", f"Cookie: {'a' * 31_000}", **ENDLESS | {"max_tokens": 60})
            )
            assert server.client.get("/health", headers={"Connection": "close"}).status_code == 200


@pytest.mark.usefixtures("slow_steps")
def test_call_that_fills_the_queue_leaves_room_for_others(server):
    with send_request(server, "/v1/completions", **CACHE_FILLING, n=2 * MAX_QUEUE):
        wait_until(lambda: read_metric(server.client, "queue_length") > MAX_QUEUE)
        assert len(post_json(server.client, "/generate", **SHORT)["token_ids"]) == 4
        assert server.client.post("/v1/completions", json=CACHE_FILLING | {"n": MAX_QUEUE}).status_code == 429


@pytest.mark.usefixtures("slow_steps")
def test_failed_request_does_not_affect_its_batch(server):
    unaffected = ENDLESS | {"max_tokens": 40}
    with ThreadPoolExecutor() as pool:
        concurrent = pool.submit(post_json, server.client, "/generate", **unaffected)
        wait_for_gauges(server, running_requests=1)
        server.set_faults(step_seconds=STEP_SECONDS, request_fault="error")
        *tokens, last = post_stream(server.client, "/generate", **ENDLESS)
        assert server.client.post("/generate", json=ENDLESS).status_code == 503
        server.set_faults()
    assert len(tokens) == 7
    assert "injected error in one request" in last["error"]["message"]
    assert read_metric(server.client, "requests_total", outcome="failed") == 1
    assert concurrent.result()["token_ids"] == post_json(server.client, "/generate", **unaffected)["token_ids"]


LARGE_NPZ = {"prompt": [7] * 1400, "format": "npz"}  # more than half of the memory for responses
LARGE_STREAM = {"prompt": [7] * 1100, "max_tokens": 300, "ignore_eos": True, "stream": True, "attention": {}}


@pytest.mark.usefixtures("slow_steps")
def test_large_responses_wait_for_one_budget_and_small_ones_pass(server):
    with send_request(server, "/v1/completions", **ENDLESS, n=3, logprobs=20):  # reserves more than half
        wait_until(lambda: read_metric(server.client, "answer_memory_usage_ratio") > 0.5)
        waiting = send_request(server, "/attention", **LARGE_NPZ)
        wait_for_gauges(server, queue_length=1)
        post_json(server.client, "/generate", **SHORT)
        assert read_metric(server.client, "queue_length") == 1
    status, body = read_response(waiting)
    assert (status, len(body) > 8 * 1400 * 1400 * 4) == (200, True)


@pytest.mark.parametrize(("route", "body"), [("/attention", LARGE_NPZ), ("/generate", LARGE_STREAM)])
def test_slow_reader_releases_its_memory_and_receives_the_whole_response(server, route, body):
    largest = {"prompt": [8] * 1750, "format": "npz"}
    read_response(send_request(server, route, **body))  # so that both responses below report the same cached tokens
    _, expected = read_response(send_request(server, route, **body))
    with send_request(server, route, **body) as connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        with ThreadPoolExecutor(1) as pool:
            other, parts = pool.submit(read_response, send_request(server, "/attention", **largest)), []
            while not other.done():
                parts.append(response.read(1 << 16))
                time.sleep(0.05)
        assert other.result()[0] == 200
        assert (remainder := response.read())
    assert b"".join([*parts, remainder]) == expected


def test_responses_of_every_size_stay_within_the_budget(server):
    """Medium ones stay with the allocator when they are freed, and the largest cannot reuse them."""

    def request_maps(tokens):
        connection = send_request(server, "/attention", prompt=[7] * tokens, heads=["0.0"] * 24, format="npz")
        if tokens % 3:
            return read_response(connection)[0]
        with connection:  # disconnects during the response
            return int(connection.recv(12)[9:])

    process, peak = psutil.Process(server.process.pid), 0
    with ThreadPoolExecutor(12) as pool:
        responses = [pool.submit(request_maps, tokens) for tokens in [*range(300, 310), 990, 991] * 2]
        while not all(response.done() for response in responses):
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    assert {response.result() for response in responses} == {200}
    assert 90 << 20 < peak - server.idle_size < MEMORY_BYTES


def test_pipelined_requests_are_served_up_to_the_limit(server):
    request = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    last = request.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n")
    with open_socket(server, 3 * request + last) as connection, connection.makefile("rb") as responses:
        assert responses.read().count(b"HTTP/1.1 200") == 4
    with open_socket(server, 100 * request) as connection, contextlib.suppress(ConnectionResetError):
        assert connection.recv(1) == b""


def test_exception_in_a_route_has_the_error_shape_and_is_logged(module_server):
    module_server.set_faults(route_fails=True)
    response = module_server.client.get("/info", headers={"X-Request-Id": "bug"})
    module_server.set_faults()
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert wait_for_outcome(module_server, "bug") == "500"
    assert "injected error in a route" in module_server.log
