"""Timed, streamed requests. Events are counted as raw bytes; only the last of a stream is parsed."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from enum import StrEnum
from time import perf_counter

import httpx
import uvloop

from .errors import HttpStatusError, LoadTestError
from .results import RequestTiming, RunResult
from .transport import create_http_client
from .workloads import JsonObject, Workload

REQUEST_TIMEOUT_SECONDS = 300
EVENT_DELIMITER = b"\n\n"


class Api(StrEnum):
    GENERATE = "generate"
    COMPLETIONS = "completions"
    LLAMA_CPP = "llama.cpp"  # /v1/completions, with llama.cpp's field names and defaults

    @property
    def path(self) -> str:
        return "/generate" if self is Api.GENERATE else "/v1/completions"

    def create_body(self, prompt: list[int], fields: JsonObject) -> JsonObject:
        body = {"prompt": prompt, "stream": True} | fields
        if self is not Api.GENERATE:
            body["stream_options"] = {"include_usage": True}
        if self is Api.LLAMA_CPP:
            body = {"min_p": 0, "cache_prompt": False, "repeat_penalty": body.pop("repetition_penalty", 1)} | body
        return body


def check_usage(stream_tail: bytes, prompt_length: int, output_length: int, may_stop: bool = False) -> int:
    """Return the output's length. Raise LoadTestError unless the last event's `usage` has these token counts."""
    events = [
        event.removeprefix(b"data: ") for event in stream_tail.split(EVENT_DELIMITER) if event.startswith(b"data: {")
    ]
    last_event = json.loads(events[-1]) if events else {}
    usage = last_event.get("usage") or {}
    if may_stop:
        output_length = min(output_length, usage.get("completion_tokens", 0))
    if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (prompt_length, output_length):
        raise LoadTestError(
            f"expected {prompt_length} + {output_length} tokens, but the stream ended with {usage or last_event}"
        )
    return output_length


@asynccontextmanager
async def open_post(http: httpx.AsyncClient, path: str, body: JsonObject) -> AsyncIterator[httpx.Response]:
    """Yield the response with its body unread. Raise HttpStatusError for a 4xx or 5xx status."""
    async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS), http.stream("POST", path, json=body) as response:
        if response.is_error:
            raise HttpStatusError(response.status_code, (await response.aread()).decode(errors="replace"))
        yield response


async def download_response(url: str, path: str, body: JsonObject) -> int:
    """Read and discard the response body. Return its size in bytes."""
    async with create_http_client(url) as http, open_post(http, path, body) as response:
        return sum([len(chunk) async for chunk in response.aiter_raw()])


async def time_stream(http: httpx.AsyncClient, api: Api, prompt: list[int], fields: JsonObject) -> RequestTiming:
    send_time, output_length = perf_counter(), fields["max_tokens"]
    arrival_times: list[float] = []
    chunks: list[bytes] = []
    async with open_post(http, api.path, api.create_body(prompt, fields)) as response:
        async for chunk in response.aiter_raw():
            arrival_times += [perf_counter()] * chunk.count(EVENT_DELIMITER)
            chunks.append(chunk)
    stream_tail = b"".join(chunks).rsplit(EVENT_DELIMITER, 3)[-3:]  # the usage event, an optional [DONE], and b""
    output_length = check_usage(
        EVENT_DELIMITER.join(stream_tail), len(prompt), output_length, fields.get("ignore_eos") is False
    )
    return RequestTiming(send_time, arrival_times[:output_length], output_length)


@dataclass(frozen=True)
class Endpoint:
    url: str
    api: Api = Api.GENERATE
    api_key: str | None = None

    def run_workload(self, workload: Workload, prompts: list[list[int]]) -> RunResult:
        return uvloop.run(self.run_closed_loop(workload, prompts))

    async def run_closed_loop(self, workload: Workload, prompts: list[list[int]]) -> RunResult:
        """Each client sends its next request as soon as the previous one has ended."""
        pending_prompts = iter(prompts)

        async def run_client(http: httpx.AsyncClient) -> list[RequestTiming]:
            return [await time_stream(http, self.api, prompt, workload.request_fields) for prompt in pending_prompts]

        async with create_http_client(self.url, self.api_key) as http:
            start = perf_counter()
            client_timings = await asyncio.gather(*(run_client(http) for _ in range(workload.client_count)))
            return RunResult([timing for timings in client_timings for timing in timings], perf_counter() - start)
