"""The queue, the worker threads, the event loop and the memory for bodies are shared fairly."""

import asyncio
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from in_process import create_app_client
from server_process import post_json

from clearhead_service.api.bodies import BodyReader
from clearhead_service.engine.fair_share import FairShare
from clearhead_service.errors import BusyError
from clearhead_service.processing.executors import ROUND_BYTES, FairExecutor, LoopTurns
from clearhead_service.processing.queue_limit import check_queue_limit


@dataclass(eq=False)
class Claim:
    tenant: int


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 20)), min_size=2, max_size=12))
def test_backlogged_tenants_get_equal_shares_and_no_claim_starves(pairs):
    share, sizes = FairShare(max_debt=10), {Claim(tenant): size for tenant, size in pairs}
    usage, served = Counter(), set()
    for _ in range(2000):
        claim = next(share.order_claims(sizes))
        sizes[claim] = sizes.pop(claim)
        share.charge_claim(claim, sizes[claim])
        usage[claim.tenant] += sizes[claim]
        served.add(claim)
    assert max(usage.values()) - min(usage.values()) <= 20
    assert served == set(sizes)


@pytest.mark.parametrize(
    ("waiting", "tenant", "sequence_count", "is_admitted"),
    [
        ([], 0, 500, True),
        ([(0, 60)], 0, 40, True),
        ([(0, 120)], 0, 50, True),
        ([(0, 120)], 0, 51, False),
        ([(0, 500), (0, 50)], 0, 2, False),
        ([(0, 500), (0, 50)], 0, 1, True),
        ([(0, 1)] * 100, 0, 1, False),
        ([(0, 1)] * 100, 1, 50, True),
        ([(0, 1)] * 100 + [(1, 1)] * 50, 1, 1, False),
    ],
)
def test_full_queue_admits_a_request_within_its_share(waiting, tenant, sequence_count, is_admitted):
    with ExitStack() if is_admitted else pytest.raises(BusyError, match="max_queue=100"):
        check_queue_limit(100, waiting, tenant, sequence_count)


def test_worker_runs_small_items_first_and_finishes_a_cancelled_one():
    async def run_items():
        executor, started, release, order = FairExecutor("test"), threading.Event(), threading.Event(), []
        running = asyncio.create_task(executor.run_function(0, 1, lambda: started.set() or release.wait()))
        await asyncio.to_thread(started.wait)
        tasks = {size: executor.run_function(0, size, partial(order.append, size)) for size in (9, 5, 7, 1)}
        tasks = {size: asyncio.create_task(coroutine) for size, coroutine in tasks.items()}
        await asyncio.sleep(0)
        running.cancel()
        tasks[5].cancel()
        await asyncio.wait([tasks[5]])
        was_running = not running.done()
        release.set()
        await asyncio.wait([running, *tasks.values()])
        return was_running, running.cancelled(), order

    assert asyncio.run(run_items()) == (True, True, [1, 7, 9])


def test_event_loop_runs_other_callbacks_between_large_turns():
    async def run_turns():
        turns, order = LoopTurns(), []

        async def take_turn(name, size):
            await turns.wait_for_turn(0, size, size)
            order.append(name)
            asyncio.get_running_loop().call_soon(order.append, "callback")

        await asyncio.gather(*(take_turn("large", ROUND_BYTES) for _ in range(3)), take_turn("small", 1))
        return order

    order = asyncio.run(run_turns())
    assert order[:3] == ["large", "callback", "small"]
    assert ("large", "large") not in pairwise(order)


def test_tenant_cannot_fill_the_memory_for_bodies():
    reader = BodyReader(SimpleNamespace(total_body_bytes=1 << 20, body_bytes=1 << 14))

    async def read_body(tenant, length):
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": b" " * length})
        context = SimpleNamespace(tenant=tenant, wait_for_turn=lambda _: asyncio.sleep(0))
        return await reader.read_body(
            context, {"headers": [], "path": "/", "query_string": b""}, messages.get, ExitStack()
        )

    async def fill_and_read():
        for length in 1 << 14, 1 << 10, 1 << 6, 4:
            with suppress(BusyError):
                while await read_body(0, length):
                    pass
        return await read_body(1, 5000)

    assert len(asyncio.run(fill_and_read())) == 5000
    assert reader.usage[0] > 700_000


@pytest.fixture(scope="module")
def client(architecture_directories):
    with create_app_client(architecture_directories["llama"]) as client:
        yield client


def test_prompts_of_a_call_share_one_head_table(client, monkeypatch):
    engine = client.app.state.llm.engine
    monkeypatch.setattr(engine, "submit_requests", Mock(wraps=engine.submit_requests))
    attention = {"heads": ["*.*"] * 500, "combine_heads": "layer_mean", "spans": {"a": {"tokens": [0, 1]}}}
    body = {"max_tokens": 2, "temperature": 0, "attention": attention | {"group_cols": ["a", "output"]}}
    prompts = [[5] * length for length in range(1, 9)]
    choices = post_json(client, "/v1/completions", prompt=prompts, **body)["choices"]
    assert len({id(request.capture.head_table) for request in engine.submit_requests.call_args.args[0]}) == 1
    expected = post_json(client, "/generate", prompt=prompts[-1], **body)["attention"]
    assert choices[-1]["attention"]["cols"] == expected["cols"]
    assert choices[-1]["attention"]["weights"][1][1] == pytest.approx(expected["weights"][1][1], abs=1e-5)


@pytest.mark.parametrize("route", ["/generate", "/v1/chat/completions"])
def test_too_many_content_parts_are_rejected_before_validation(client, route):
    response = client.post(route, json={"messages": [{"role": "user", "content": [None] * 2000}] * 5})
    assert response.json()["error"]["message"] == "messages have 10000 content parts, and the limit is 8192"
