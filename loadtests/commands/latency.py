"""`latency`: an open loop. Requests arrive at random, independently of the server's responses."""

import asyncio
import random
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Annotated

import httpx
import uvloop
from typer import Option

from .. import options
from ..client import Api, Endpoint, time_stream
from ..errors import HttpStatusError
from ..prose import PromptSampler
from ..report import LATENCY_COLUMNS, format_latencies, print_progress, print_table
from ..results import RequestTiming, RunResult, compute_percentile_ms
from ..servers import CpuAllocation, start_clearhead
from ..transport import create_http_client
from ..workloads import SAMPLING, STANDARD_WORKLOADS, JsonObject

DEFAULT_RATES = [1.0, 2.0, 4.0, 8.0, 12.0, 16.0]
# Every ten requests are a permutation of these, so that short runs at different rates do the same work per request.
PROMPT_LENGTHS = [16, 16, 32, 32, 64, 64, 128, 128, 256, 768]
OUTPUT_LENGTHS = [8, 16, 16, 32, 32, 32, 64, 64, 96, 128]
ATTENTION_QUERIES: list[JsonObject | None] = [{"combine_heads": "mean", "top_cols": 8}] * 2 + [None] * 8


@dataclass(frozen=True)
class Arrival:
    offset_seconds: float  # from the start of the run
    prompt: list[int]
    fields: JsonObject


def sample_arrivals(prompt_sampler: PromptSampler, rate: float, seconds: float, rng: random.Random) -> list[Arrival]:
    """Given their number, the arrivals of a Poisson process are uniform over the interval."""
    offsets = sorted(rng.uniform(0, seconds) for _ in range(max(1, round(rate * seconds))))
    mix: list[tuple[int, int, JsonObject | None]] = []
    while len(mix) < len(offsets):
        prompt_lengths, output_lengths = rng.sample(PROMPT_LENGTHS, 10), rng.sample(OUTPUT_LENGTHS, 10)
        mix += zip(prompt_lengths, output_lengths, rng.sample(ATTENTION_QUERIES, 10), strict=True)
    return [
        Arrival(
            offset_seconds,
            prompt_sampler.sample_prompt(prompt_length),
            SAMPLING | {"max_tokens": output_length, "attention": query},
        )
        for offset_seconds, (prompt_length, output_length, query) in zip(offsets, mix, strict=False)
    ]


async def run_open_loop(url: str, arrivals: list[Arrival], seconds: float) -> RunResult:
    """Measure from each scheduled send time, to avoid coordinated omission. Requests that get 429 are excluded."""

    async def send_request(http: httpx.AsyncClient, arrival: Arrival) -> RequestTiming | None:
        await asyncio.sleep(start + arrival.offset_seconds - perf_counter())
        try:
            return replace(
                await time_stream(http, Api.GENERATE, arrival.prompt, arrival.fields),
                send_time=start + arrival.offset_seconds,
            )
        except HttpStatusError as error:
            if error.status_code != httpx.codes.TOO_MANY_REQUESTS:
                raise
            return None

    async with create_http_client(url) as http:
        start = perf_counter()
        timings = await asyncio.gather(*(send_request(http, arrival) for arrival in arrivals))
    return RunResult([timing for timing in timings if timing], max(seconds, perf_counter() - start))


def plot_latencies(results: dict[float, RunResult], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # in the bench extra, which only this command needs
    from matplotlib.ticker import LogLocator, NullLocator

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = {
        "To the first token": [result.first_token_seconds for result in results.values()],
        "Between tokens": [result.inter_token_seconds for result in results.values()],
    }
    for axes, (name, latencies_by_rate) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for percent in 50, 90, 99:
            percentiles = [compute_percentile_ms(latencies, percent) for latencies in latencies_by_rate]
            axes.plot(list(results), percentiles, "o-", label=f"p{percent}")
        axes.set(title=name, xlabel="offered load, requests/s", ylabel="ms", yscale="log")
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.grid(alpha=0.25)
        axes.legend()
    figure.savefig(path)


def measure_latency(
    rates: Annotated[
        list[float], Option("--rate", min=0.01, help="Requests per second. Repeat for several.")
    ] = DEFAULT_RATES,
    seconds: Annotated[float, Option(min=0.1, help="Duration of the arrivals at each rate.")] = 8,
    plot_path: Annotated[Path, Option("--out", dir_okay=False, help="The plot: .svg or .png.")] = Path("latency.svg"),
    model: options.Model = options.DEFAULT_MODEL,
    dtype: options.Dtype = "auto",
    thread_count: options.ThreadCount = None,
) -> None:
    """Plot latency against load, with Poisson arrivals of mixed lengths, a fifth of them with attention."""
    prompt_sampler, cpu, rng = PromptSampler(model), CpuAllocation(thread_count), random.Random(0)
    results, table_rows = {}, []
    with start_clearhead(model, cpu, "--dtype", dtype) as server:
        warm_up = replace(STANDARD_WORKLOADS["busy"].create_warm_up(), extra_fields={"attention": ATTENTION_QUERIES[0]})
        Endpoint(server.url).run_workload(warm_up, prompt_sampler.sample_prompts(warm_up))
        for rate in sorted(rates):
            arrivals = sample_arrivals(prompt_sampler, rate, seconds, rng)
            results[rate] = result = uvloop.run(run_open_loop(server.url, arrivals, seconds))
            counts = [f"{len(result.timings)}", f"{len(arrivals) - len(result.timings)}"]
            table_rows.append([f"{rate:g}", *counts, f"{result.tokens_per_second:,.0f}", *format_latencies([result])])
            print_progress(" | ".join(table_rows[-1]))
    title = f"{model}, dtype {dtype}, threads {cpu.thread_count}"
    print_table(title, ["requests/s", "completed", "rejected", "tokens/s", *LATENCY_COLUMNS], table_rows)
    plot_latencies(results, title, plot_path)
    print_progress(f"wrote {plot_path}")
