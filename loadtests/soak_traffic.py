"""The client scenarios of the soak test, each with a check of the server's response."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import httpx

from .client import Api, check_usage, open_post, time_stream
from .errors import HttpStatusError, LoadTestError
from .prose import PromptSampler
from .workloads import SAMPLING, JsonObject

MAX_SAMPLED_RESPONSES = 32
OVERLOAD_STATUSES = (httpx.codes.TOO_MANY_REQUESTS, httpx.codes.SERVICE_UNAVAILABLE)
SCENARIO_TIMEOUT_SECONDS = 120
ATTENTION_QUERIES: list[JsonObject] = [
    {"rows": "last", "top_cols": 8},
    {"heads": ["1.*"], "group_rows": 16, "group_cols": 16},
    {"heads": ["0.*", "2.1"], "stats": ["entropy", "induction"]},
    {"heads": [], "logprobs": 0},
]
GENERATION_VARIANTS: list[JsonObject] = [
    {},
    {"temperature": 0},
    {"repetition_penalty": 1.2},
    {"ablate": ["1.1"]},
    {"window": 32},
    {"attention": {"heads": ["2.*"], "top_cols": 4}},
]
INVALID_REQUESTS = [
    ("/generate", b'{"prompt": "cut off'),
    ("/generate", b'{"prompt": "\xff\xfe"}'),
    ("/generate", b'{"prompt": "\\ud800"}'),
    ("/generate", b'{"prompt": [999999999]}'),
    ("/generate", b'{"prompt": "a", "temperature": NaN}'),
    ("/generate", b'{"prompt": "a", "max_tokens": 1000000000}'),
    ("/generate", b'{"prompt": "a", "colour": "red"}'),
    ("/generate", b'{"prompt": "a", "json_schema": {"type": "nothing"}}'),
    ("/generate", b"[" * 10_000),
    ("/attention", b'{"prompt": "a", "heads": ["999.0"]}'),
    ("/attention", b'{"prompt": "a", "spans": {"doc": {"text": "absent"}}}'),
    ("/v1/chat/completions", b'{"messages": [{"role": "king", "content": "a"}]}'),
]


@dataclass(frozen=True)
class RecordedResponse:
    path: str
    body: JsonObject
    response: JsonObject


@dataclass
class SoakTraffic:
    http: httpx.AsyncClient
    prompt_sampler: PromptSampler
    rng: random.Random = field(default_factory=lambda: random.Random(0))
    # Keyed by scenario name and outcome: "ok", "rejected" or "failed".
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    sampled_responses: list[RecordedResponse] = field(default_factory=list)  # a reservoir sample
    response_count: int = 0

    def __post_init__(self) -> None:
        self.shared_prefixes = [self.prompt_sampler.sample_prompt(200) for _ in range(4)]

    def sample_prompt(self) -> list[int]:
        prefix = self.rng.choice(self.shared_prefixes) if self.rng.random() < 0.3 else []
        return prefix + self.prompt_sampler.sample_prompt(round(2 ** self.rng.uniform(1, 9.3)))

    def sample_fields(self) -> JsonObject:
        request_fields = {"max_tokens": self.rng.randint(1, 64), "seed": self.rng.getrandbits(32), "logprobs": 0}
        return SAMPLING | request_fields | self.rng.choice(GENERATION_VARIANTS)

    async def post_json(self, path: str, body: JsonObject) -> JsonObject:
        """Return the response without `usage`, whose `cached_tokens` depends on earlier requests."""
        async with open_post(self.http, path, body) as response:
            return {name: value for name, value in json.loads(await response.aread()).items() if name != "usage"}

    async def post_and_record(self, path: str, body: JsonObject) -> None:
        record = RecordedResponse(path, body, await self.post_json(path, body))
        self.response_count += 1
        if len(self.sampled_responses) < MAX_SAMPLED_RESPONSES:
            self.sampled_responses.append(record)
        elif (index := self.rng.randrange(self.response_count)) < MAX_SAMPLED_RESPONSES:
            self.sampled_responses[index] = record

    async def send_generation(self) -> None:
        await self.post_and_record("/generate", {"prompt": self.sample_prompt()} | self.sample_fields())

    async def send_attention_query(self) -> None:
        await self.post_and_record("/attention", {"prompt": self.sample_prompt()} | self.rng.choice(ATTENTION_QUERIES))

    async def send_stream(self) -> None:
        await time_stream(
            self.http, self.rng.choice([Api.GENERATE, Api.COMPLETIONS]), self.sample_prompt(), self.sample_fields()
        )

    async def send_invalid_request(self) -> None:
        path, body = self.rng.choice(INVALID_REQUESTS)
        response = await self.http.post(path, content=body, headers={"Content-Type": "application/json"})
        if response.status_code in OVERLOAD_STATUSES:
            raise HttpStatusError(response.status_code, response.text)
        if response.status_code != httpx.codes.BAD_REQUEST or not response.json()["error"]["message"]:
            raise LoadTestError(f"{body[:60]!r} returned status {response.status_code}; expected 400 with a message")

    async def read_slowly(self) -> None:
        """Request more attention data than the socket buffers hold, and pause before reading it."""
        prompt = self.prompt_sampler.sample_prompt(128)
        body = Api.GENERATE.create_body(prompt, SAMPLING | {"max_tokens": 32, "attention": {}})
        async with open_post(self.http, "/generate", body) as response:
            await asyncio.sleep(self.rng.uniform(0.5, 5))
            check_usage(await response.aread(), len(prompt), body["max_tokens"])

    async def disconnect_early(self) -> None:
        """Disconnect at a random time: while connecting, queued or running, with or without streaming."""
        body = (
            {"prompt": self.sample_prompt()}
            | self.sample_fields()
            | {"max_tokens": 128, "stream": self.rng.random() < 0.5}
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(self.rng.expovariate(3)), open_post(self.http, "/generate", body) as response:
                await response.aread()

    async def send_burst_request(self) -> None:
        """The server may reject this request, even by closing the connection, but must complete it once accepted."""
        prompt, is_accepted = self.prompt_sampler.sample_prompt(4), False
        body = Api.GENERATE.create_body(prompt, SAMPLING | {"max_tokens": 2})
        try:
            async with open_post(self.http, "/generate", body) as response:
                is_accepted = True
                check_usage(await response.aread(), len(prompt), body["max_tokens"])
        except (ConnectionError, httpx.RemoteProtocolError) as error:
            if is_accepted:
                raise
            raise HttpStatusError(httpx.codes.SERVICE_UNAVAILABLE, "the connection was closed") from error

    async def replay_sampled_request(self) -> None:
        record = self.sampled_responses.pop()
        if await self.post_json(record.path, record.body) != record.response:
            field_names = sorted(set(record.body) - set(SAMPLING))
            raise LoadTestError(f"{record.path} with {field_names} returned a different response than under load")

    async def run_scenario(self, scenario: Callable[[], Awaitable[None]]) -> None:
        outcome = "ok"
        try:
            async with asyncio.timeout(SCENARIO_TIMEOUT_SECONDS):
                await scenario()
        except Exception as error:  # the soak test reports any failure and continues
            is_rejected = isinstance(error, HttpStatusError) and error.status_code in OVERLOAD_STATUSES
            outcome = "rejected" if is_rejected else "failed"
            if outcome == "failed":
                self.failures[f"{scenario.__name__}: {error!r}"] += 1
        self.outcomes[scenario.__name__, outcome] += 1
        if outcome != "ok":
            await asyncio.sleep(1)

    async def run_random_scenario(self) -> None:
        weights = {
            self.send_generation: 4,
            self.send_stream: 4,
            self.send_attention_query: 3,
            self.send_invalid_request: 2,
            self.disconnect_early: 2,
            self.read_slowly: 1,
        }
        await self.run_scenario(self.rng.choices(list(weights), list(weights.values()))[0])
