"""How the process starts and ends."""

import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from faulty_server import FaultyServer
from raw_http import build_request_head, open_socket, read_metric, read_response, send_request, wait_until
from server_process import CLEARHEAD_COMMAND, Server, post_json, post_stream
from tiny_models import create_tiny_checkpoint

from clearhead_service.settings import Settings

ENDLESS = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True}
STEP_SECONDS = 0.05


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return create_tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


def is_refused(server):
    try:
        open_socket(server).close()
    except ConnectionError:
        return True
    return False


@pytest.mark.slow
def test_sigterm_fails_requests_that_outlast_the_grace_period(model):
    with FaultyServer(model, "--grace", 6, "--threads", 1, client_timeout=60) as server, ThreadPoolExecutor() as pool:
        server.set_faults(step_seconds=STEP_SECONDS)
        uploading = open_socket(server, build_request_head("/generate", "Content-Length: 100"))
        endless_stream = pool.submit(post_stream, server.client, "/generate", **ENDLESS)
        endless = send_request(server, "/generate", **ENDLESS)
        wait_until(lambda: read_metric(server.client, "running_requests") == 2)
        short = send_request(server, "/generate", **ENDLESS | {"max_tokens": 20})
        wait_until(lambda: read_metric(server.client, "running_requests") == 3)
        server.process.terminate()
        wait_until(lambda: is_refused(server))
        status, body = read_response(short)
        assert (status, len(json.loads(body)["token_ids"])) == (200, 20)
        status, body = read_response(endless)
        assert (status, json.loads(body)["error"]["message"]) == (503, "the server is shutting down")
        assert endless_stream.result()[-1] == json.loads(body)
        assert read_response(uploading) == (503, body)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("fault", "reason"), [("crash", "the engine died"), ("hang", "an engine step exceeded its timeout of 4 s")]
)
@pytest.mark.slow
def test_engine_failure_fails_its_requests_and_exits(model, fault, reason):
    with FaultyServer(model, "--threads", 1, step_timeout=4) as server:
        server.set_faults(step_seconds=STEP_SECONDS)
        other = send_request(server, "/generate", **ENDLESS)
        wait_until(lambda: read_metric(server.client, "running_requests") == 1)
        server.set_faults(step_seconds=STEP_SECONDS, request_fault=fault)
        *tokens, last = post_stream(server.client, "/generate", **ENDLESS)
        assert (len(tokens), last["error"]["message"]) == (7, reason)
        assert read_response(other)[0] == 503
        assert server.client.get("/health").status_code == 503
        assert server.client.post("/generate", json=ENDLESS).status_code == 503
        assert server.process.wait(60) == 1
        with pytest.raises(httpx.TransportError):
            server.client.get("/health")


def get_startup_error(*flags, **variables):
    result = subprocess.run(
        [*CLEARHEAD_COMMAND, "serve", *flags], env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.slow
def test_busy_port_is_reported_in_one_line(model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert f"cannot listen on 127.0.0.1 port {port}" in get_startup_error(model, "--port", str(port))


def test_invalid_setting_names_its_flag_and_its_variable():
    assert "--max-queue (CLEARHEAD_MAX_QUEUE)" in get_startup_error(CLEARHEAD_MAX_QUEUE="many")
    assert "--dtype (CLEARHEAD_DTYPE)" in get_startup_error("--dtype", "float8")
    assert "secret" not in get_startup_error(CLEARHEAD_API_KEY="secret,,")


@pytest.mark.parametrize("flags", [("--threads", "abc"), ("--threads",), ("--colour", "red")])
def test_invalid_flag_is_reported_in_one_line(flags):
    assert flags[0] in get_startup_error(*flags)


def test_settings_are_read_from_the_environment(monkeypatch):
    for name, value in {"PORT": "tcp://10.0.0.1:8000", "API_KEY": "a, b", "MEMORY": "1Gi", "THREADS": ""}.items():
        monkeypatch.setenv(f"CLEARHEAD_{name}", value)
    settings = Settings()
    assert (settings.port, settings.api_key, settings.memory, settings.threads) == (8000, ["a", "b"], 1 << 30, None)
    assert settings.host == "127.0.0.1"
    assert Settings(api_key=["c"]).api_key == ["c"]


@pytest.mark.slow
def test_summing_spans_starts_no_threads_past_the_limit(tmp_path):
    many_heads = create_tiny_checkpoint(tmp_path, num_attention_heads=64, num_key_value_heads=64, head_dim=8)
    spans = {f"part{index}": {"tokens": [index, index + 9]} for index in range(32)}
    request = {"prompt": [5] * 500, "max_tokens": 2, "attention": {"spans": spans, "group_cols": list(spans)}}
    with Server(many_heads, "--threads", 1, env={"OMP_NUM_THREADS": "16", "MKL_DYNAMIC": "false"}) as server:
        process = psutil.Process(server.process.pid)
        before = process.num_threads()
        post_json(server.client, "/generate", **request)
        assert process.num_threads() - before < 8  # a few prepare requests; torch's team would be 15
