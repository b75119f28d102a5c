"""`AsyncLLM` without an HTTP server."""

import asyncio
import subprocess
import sys
import threading
from dataclasses import asdict, replace

import pytest
import torch

from clearhead_service.engine.async_engine import OutputCollector
from clearhead_service.errors import RequestError
from clearhead_service.llm import AsyncLLM
from clearhead_service.protocol.native import GenerateRequest, TokenizeRequest
from clearhead_service.protocol.validation import parse_request
from clearhead_service.settings import Settings

FIELDS = {"prompt": "The cat sat", "max_tokens": 12, "ignore_eos": True, "logprobs": 1, "attention": {"heads": ["0.0"]}}


@pytest.fixture
def settings(architecture_directories):
    return Settings(model=str(architecture_directories["llama"]), device="cpu", dtype="float32", threads=1)


async def collect_events(llm, **fields):
    async with llm.open_request() as context:
        batches = await llm.stream_generate(parse_request(GenerateRequest, FIELDS | fields), context)
        events = [event async for batch in batches for event in batch]
    assert asdict(context.usage) == events[-1]["usage"]
    for event in events:
        event["attention"]["weights"] = event["attention"]["weights"].tolist()
        event.get("usage", {}).pop("cached_tokens", None)
    return events


def test_output_with_several_tokens_streams_like_single_tokens(settings, monkeypatch):
    read_outputs = OutputCollector.read_outputs

    async def read_merged_output(collector, max_count):
        outputs = await read_outputs(collector)
        while not outputs[-1].finish_reason:
            outputs += await read_outputs(collector)
        names = "token_ids", "logprobs", "attention"
        fields = {name: [item for output in outputs for item in getattr(output, name)] for name in names}
        return [replace(outputs[-1], **fields)]

    async def run_requests():
        async with AsyncLLM(settings) as llm:
            expected = await collect_events(llm)
            stop = next(event["text"] for event in expected[2:-2] if event["text"])
            expected_stopped = await collect_events(llm, stop=stop)
            assert len(expected_stopped) < len(expected)
            monkeypatch.setattr(OutputCollector, "read_outputs", read_merged_output)
            assert await collect_events(llm) == expected
            assert await collect_events(llm, stop=stop) == expected_stopped

    asyncio.run(run_requests())


def test_leaving_the_contexts_releases_memory_and_threads(settings):
    async def run_request():
        async with AsyncLLM(settings) as llm:
            async with llm.open_request() as context:
                await anext(await llm.stream_generate(parse_request(GenerateRequest, FIELDS), context))
                assert llm.admission.budget.reserved_bytes > 0
            assert (llm.admission.budget.reserved_bytes, llm.engine.collectors) == (0, {})
        return llm

    threads = set(threading.enumerate())
    llm = asyncio.run(run_request())
    assert {thread for thread in threading.enumerate() if not thread.daemon or thread.name == "engine"} <= threads
    with pytest.raises(RequestError, match="shutting down"):
        llm.check_health()


def test_large_request_uses_the_large_worker(settings):
    async def get_worker_name(llm, prompt):
        async with llm.open_request() as context:
            await llm.tokenize(TokenizeRequest(prompt=prompt), context)
            return (await context.run_in_worker(threading.current_thread)).name

    async def run_requests():
        async with AsyncLLM(settings) as llm:
            return [await get_worker_name(llm, "a " * count) for count in (1, llm.limits.text_bytes // 8)]

    assert asyncio.run(run_requests()) == ["small_0", "large_0"]


def test_caller_and_engine_keep_their_torch_thread_counts(settings, monkeypatch):
    async def run_request():
        async with AsyncLLM(settings) as llm, llm.open_request() as context:
            run_step, counts = llm.engine.core.run_step, set()
            monkeypatch.setattr(llm.engine.core, "run_step", lambda: counts.add(torch.get_num_threads()) or run_step())
            await llm.generate(parse_request(GenerateRequest, FIELDS), context)
        return counts

    original_count = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert (asyncio.run(run_request()), torch.get_num_threads()) == ({1}, 3)
    finally:
        torch.set_num_threads(original_count)


def test_parse_request_names_the_invalid_field():
    with pytest.raises(RequestError, match="input should be a valid") as caught:
        parse_request(GenerateRequest, {"prompt": "The", "attention": {"top_cols": "many"}})
    assert (caught.value.param, caught.value.code) == ("attention.top_cols", "invalid_value")


def test_protocol_imports_no_heavy_library():
    modules = "protocol.openai", "protocol.openai_responses", "protocol.validation", "settings"
    script = "".join(f"import clearhead_service.{name}; " for name in modules) + "import sys; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "transformers", "fastapi", "starlette"}.intersection(imported)
