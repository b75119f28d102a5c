"""When a response bypasses the spooler, and when it is spooled."""

import asyncio
from types import SimpleNamespace

from clearhead_service.api import spool
from clearhead_service.api.sender import ResponseSender, ResponseTracker
from clearhead_service.processing.memory_budget import MemoryBudget


def test_last_message_is_spooled_if_the_connection_blocks_after_direct_sends(monkeypatch):
    monkeypatch.setattr(spool, "SLOW_AFTER_SECONDS", 0)

    async def send_response():
        flow_control, resumed, sent = SimpleNamespace(write_paused=False), asyncio.Event(), []

        async def send(message):
            if flow_control.write_paused:
                await resumed.wait()
            sent.append((message.get("body", b""), asyncio.current_task()))

        budget = MemoryBudget(10, 10)
        budget.request_memory(0, 10), budget.request_memory(0, 10)  # the second one waits
        pool, tracker = spool.SpoolPool(budget, spool.SPOOL_MEMORY_BYTES), ResponseTracker(send, "id")
        sender = ResponseSender({spool.FLOW_CONTROL_KEY: flow_control}, tracker, None, pool)
        await sender.send_chunk(b"first")
        assert sent == [(b"first", asyncio.current_task())]
        flow_control.write_paused = True
        await asyncio.wait_for(sender.send_message({"type": "http.response.body", "body": b"last"}), 10)
        assert pool.free_slots == 0
        resumed.set()
        await sender.spooler.drain_spool()
        sender.spooler.close()
        await asyncio.get_running_loop().shutdown_default_executor()
        return [data for data, _ in sent], pool.free_slots

    assert asyncio.run(send_response()) == ([b"first", b"last"], 1)
