"""/health, /metrics, and the CPU time of an idle server."""

import time

import httpx
import psutil
from api_helpers import SHORT_BODY
from raw_http import is_idle, read_metric, wait_until
from server_process import post_json


def test_health_accepts_head_requests(tiny_server):
    assert httpx.head(f"{tiny_server.url}/health").status_code == 200


def test_metrics_count_requests_tokens_and_latencies(tiny_server):
    client = tiny_server.client
    expected = {
        "prompt_tokens_total": 260,
        "cached_tokens_total": 128,
        "generated_tokens_total": 10,
        "queue_seconds_count": 2,
        "first_token_seconds_count": 2,
        "between_token_seconds_count": 8,
    }

    def read_counters():
        outcomes = {
            code: read_metric(client, "requests_total", route="/generate", outcome=code) for code in ("200", "400")
        }
        return outcomes | {name: read_metric(client, name) for name in expected}

    wait_until(lambda: is_idle(client))
    before = read_counters()
    for _ in range(2):
        post_json(client, "/generate", prompt=[123] * 130, max_tokens=5, ignore_eos=True)
    client.post("/generate", json={})
    assert {name: count - before[name] for name, count in read_counters().items()} == expected | {"200": 2, "400": 1}


def test_idle_server_uses_no_cpu(tiny_server):
    post_json(tiny_server.client, "/generate", **SHORT_BODY)
    process = psutil.Process(tiny_server.process.pid)
    time.sleep(0.5)
    before = sum(process.cpu_times()[:2])
    time.sleep(2)
    assert sum(process.cpu_times()[:2]) - before < 0.1  # a busy-waiting thread would use up to 2 s
