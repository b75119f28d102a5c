"""Time the engine as the server runs it, on its own thread and with one stream per request, but without HTTP."""

import asyncio
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise, product
from time import perf_counter
from typing import Any, NamedTuple

from clearhead_model.capture.plan import GenerationCapture, build_head_table
from clearhead_model.capture.query import AttentionQuery, SpanColumns
from clearhead_model.params import SamplingParams
from clearhead_model.runner.model_runner import ModelRunner
from clearhead_service.engine.async_engine import AsyncEngine, tune_interpreter
from clearhead_service.engine.core import EngineCore
from clearhead_service.engine.request import EngineRequest
from clearhead_service.metrics import Metrics

from .errors import LoadTestError

SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_p": 0.95, "top_k": 40}
SPAN_COUNT = 4


class Timing(NamedTuple):
    total_seconds: float
    decode_seconds: float  # from the first token of any request to the end


class EngineDriver:
    def __init__(self, runner: ModelRunner, event_loop: asyncio.Runner) -> None:
        self.config, self.event_loop = runner.model.config, event_loop
        self.engine = AsyncEngine(EngineCore(runner, Metrics()))

    def generate_tokens(self, prompts: list[list[int]], output_length: int, with_spans: bool = False) -> Timing:
        """Submit all prompts at once. `with_spans` adds every head's attention on 4 spans to every token."""
        params = SamplingParams(**SAMPLING)
        requests = [
            EngineRequest(
                "generate", prompt, output_length, params, capture=self._plan_capture(prompt) if with_spans else None
            )
            for prompt in prompts
        ]
        return self.event_loop.run(self._time_requests(requests))

    def _plan_capture(self, prompt: list[int]) -> GenerationCapture:
        heads = list(product(range(self.config.num_hidden_layers), range(self.config.num_attention_heads)))
        spans = SpanColumns(list(pairwise(len(prompt) * index // SPAN_COUNT for index in range(SPAN_COUNT + 1))))
        query = AttentionQuery(heads, (), spans)
        return GenerationCapture(query, build_head_table(query, self.config))

    async def _time_requests(self, requests: list[EngineRequest]) -> Timing:
        start = perf_counter()
        first_token_times = await asyncio.gather(*map(self._read_stream, requests))
        stop = perf_counter()
        return Timing(stop - start, stop - min(first_token_times))

    async def _read_stream(self, request: EngineRequest) -> float:
        """Return the time of the first token."""
        collector = self.engine.submit_requests([request], max_backlog=request.max_tokens)
        outputs, first_token_time = await collector.read_outputs(), perf_counter()
        output_count = len(outputs)
        while not (outputs[-1].finish_reason or outputs[-1].error):
            output_count += len(outputs := await collector.read_outputs())
        collector.close()
        if error := outputs[-1].error:
            raise error
        if output_count != request.max_tokens or bool(outputs[-1].attention) != bool(request.capture):
            raise LoadTestError(f"got {output_count} of {request.max_tokens} tokens, or no attention rows")
        return first_token_time


@contextmanager
def start_engine(runner: ModelRunner) -> Iterator[EngineDriver]:
    async def start_thread() -> None:
        driver.engine.start_thread()

    tune_interpreter()
    with asyncio.Runner() as event_loop:
        driver = EngineDriver(runner, event_loop)
        event_loop.run(start_thread())
        try:
            yield driver
        finally:
            driver.engine.stop_thread()
            driver.engine.join_thread()
            gc.unfreeze()
