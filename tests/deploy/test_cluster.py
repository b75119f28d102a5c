"""Two Ray Serve replicas on loopback. Run by `make test-cluster`."""

import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import httpx
import pytest
from server_process import SMOL, post_json, post_stream

PROMPT = "The capital of France is"
ORIGIN = "http://localhost:3000"
SHORT_REQUEST = {"prompt": PROMPT, "max_tokens": 4}


def restrict_ray_to_loopback(patch, home):
    """Ray reads these variables when it is imported."""
    patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system: use 127.0.0.1 as the node's address
    # Even with reporting off, Ray queries cloud metadata services unless this file names a provider.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    patch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")))
    patch.setenv("HOME", str(home))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with pytest.MonkeyPatch.context() as patch:
        restrict_ray_to_loopback(patch, tmp_path_factory.mktemp("home"))
        import ray
        from ray import serve

        from clearhead_service.ray_serve import build

        ray.init(address="local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=200 * 2**20)
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            replicas = {"threads": 1, "memory": "1GiB", "min_replicas": 2, "max_replicas": 2}
            access_settings = {"cors_origin": ORIGIN, "allowed_host": "llm.example", "served_model_name": "small"}
            serve.run(build({"model": SMOL} | replicas | access_settings))
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client:
                yield client
        finally:
            serve.shutdown()
            ray.shutdown()


def get_replica_pids():
    """Return the PIDs of the running replicas of this test's own cluster."""
    from ray import get
    from ray.serve.context import _get_global_client

    details = get(_get_global_client()._controller.get_serve_instance_details.remote())
    replicas = details["applications"]["default"]["deployments"]["Clearhead"]["replicas"]
    return {replica["pid"] for replica in replicas if replica["state"] == "RUNNING"}


def read_long_stream(client, start_barrier):
    """Return the stream's finish reason, "error" if it failed, or None if it ended without either."""
    request = {"prompt": PROMPT, "max_tokens": 400, "ignore_eos": True, "stream": True}
    try:
        with client.stream("POST", "/generate", json=request) as response:
            stream = (
                json.loads(line.removeprefix("data:")) for line in response.iter_lines() if line.startswith("data:")
            )
            next(stream)
            start_barrier.wait(120)
            *_, last_event = stream
    except httpx.RemoteProtocolError:
        return "error"
    return "error" if "error" in last_event else last_event.get("finish_reason")


def test_stream_equals_the_unstreamed_response(cluster):
    request = {"prompt": PROMPT, "max_tokens": 24, "attention": {"heads": ["4.3"]}}
    unstreamed = post_json(cluster, "/generate", **request)
    events = post_stream(cluster, "/generate", **request)
    assert unstreamed["text"].startswith(" Paris")
    assert len(events) > 1
    assert "".join(event["text"] for event in events) == unstreamed["text"]
    assert sum(len(event["attention"]["weights"][0]) for event in events) == len(unstreamed["token_ids"])


def test_attention_matches_a_standalone_server(cluster, serve):
    query = {"prompt": PROMPT, "heads": ["4.3", "20.*"]}
    expected = post_json(serve(SMOL, "--threads", 1), "/attention", **query)
    assert post_json(cluster, "/attention", **query)["weights"] == expected["weights"]


def test_errors_have_the_native_format(cluster):
    response = cluster.post("/generate", json={"prompt": PROMPT, "colour": "red"})
    assert response.status_code == 400
    assert "colour" in response.json()["error"]["message"]


def test_access_settings_reach_the_replicas(cluster):
    response = cluster.post("/generate", json=SHORT_REQUEST, headers={"Host": "llm.example", "Origin": ORIGIN})
    assert (response.json()["model"], response.headers["access-control-allow-origin"]) == ("small", ORIGIN)
    assert cluster.get("/info", headers={"Host": "rebound.example"}).status_code == 403


def test_disconnect_aborts_the_request(cluster):
    request = {"prompt": PROMPT, "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with cluster.stream("POST", "/generate", json=request) as response:
        next(response.iter_lines())
    deadline = time.monotonic() + 20
    # Ray picks a replica at random, so 20 consecutive idle responses cover both.
    while not all("clearhead_running_requests 0.0" in cluster.get("/metrics").text for _ in range(20)):
        assert time.monotonic() < deadline, "the request is still running"


def test_killed_replica_fails_its_streams_and_is_replaced(cluster):
    killed_pid, surviving_pid = get_replica_pids()
    stream_count = 16  # more than two replicas would accept concurrently with Ray's default limit
    start_barrier = Barrier(stream_count + 1)
    with ThreadPoolExecutor(stream_count) as pool:
        futures = [pool.submit(read_long_stream, cluster, start_barrier) for _ in range(stream_count)]
        start_barrier.wait(120)
        os.kill(killed_pid, signal.SIGKILL)
        responses = [cluster.post("/generate", json=SHORT_REQUEST) for _ in range(10)]
    assert [response.status_code for response in responses] == [200] * 10
    assert all(response.json()["text"].startswith(" Paris") for response in responses)
    assert {future.result() for future in futures} == {"length", "error"}

    deadline = time.monotonic() + 300
    while not get_replica_pids() - {killed_pid, surviving_pid}:
        assert time.monotonic() < deadline, "the replica was not replaced"
        time.sleep(1)
    assert surviving_pid in get_replica_pids()
