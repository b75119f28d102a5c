"""`soak`: mixed traffic for a long time, followed by pass/fail checks."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from statistics import median
from time import monotonic
from typing import Annotated

import httpx
import uvloop
from prometheus_client.parser import text_string_to_metric_families
from typer import Exit, Option

from clearhead_service.resources import raise_open_file_limit

from .. import options
from ..memory import sample_rss_megabytes
from ..probes import poll_route
from ..prose import PromptSampler
from ..report import print_progress, print_table
from ..results import compute_percentile_ms
from ..servers import CpuAllocation, Server, start_clearhead
from ..soak_traffic import SoakTraffic
from ..transport import create_http_client

BURST_INTERVAL_SECONDS = 60
MAX_HEALTH_P99_MS = 100
MAX_MEMORY_GROWTH = 0.05
DRAIN_TIMEOUT_SECONDS = 5
GAUGES = ("clearhead_queue_length", "clearhead_running_requests")


@dataclass(frozen=True)
class CheckResult:
    name: str
    passed: bool
    measurement: str


async def apply_load(traffic: SoakTraffic, seconds: float, client_count: int, burst_size: int) -> None:
    deadline, interval_seconds = monotonic() + seconds, min(BURST_INTERVAL_SECONDS, seconds / 2)

    async def run_client() -> None:
        while monotonic() < deadline:
            await traffic.run_random_scenario()

    async def send_bursts() -> None:
        while monotonic() + interval_seconds < deadline:
            await asyncio.sleep(interval_seconds)
            await asyncio.gather(*(traffic.run_scenario(traffic.send_burst_request) for _ in range(burst_size)))
            print_progress(f"{traffic.outcomes.total():,} requests, {traffic.failures.total()} failed")

    await asyncio.gather(send_bursts(), *(run_client() for _ in range(client_count)))


async def check_drained(http: httpx.AsyncClient) -> CheckResult:
    name, measurement = "the queue drains", "no response from /metrics"
    try:
        async with asyncio.timeout(DRAIN_TIMEOUT_SECONDS):
            while True:
                families = text_string_to_metric_families((await http.get("/metrics")).raise_for_status().text)
                gauges = [family.samples[0].value for family in families if family.name in GAUGES]
                measurement = f"{sum(gauges):.0f} queued or running"
                if gauges == [0] * len(GAUGES):
                    return CheckResult(name, True, measurement)
                await asyncio.sleep(0.1)
    except (OSError, httpx.HTTPError):
        return CheckResult(name, False, measurement)


def check_health(probes: list[tuple[float, bool]]) -> CheckResult:
    p99_ms = compute_percentile_ms([seconds for seconds, _ in probes], 99)
    failed_count = sum(not healthy for _, healthy in probes)
    measurement = (
        f"p99 {p99_ms:.1f} ms, worst {1000 * max(probes)[0]:,.0f} ms; {failed_count} of {len(probes):,} failed"
    )
    return CheckResult(
        f"/health is 200, and under {MAX_HEALTH_P99_MS} ms at p99",
        p99_ms < MAX_HEALTH_P99_MS and not failed_count,
        measurement,
    )


def check_memory(samples: list[float]) -> CheckResult:
    """Ignore the first quarter of the run, in which the KV cache fills."""
    quarter_length = max(1, len(samples) // 4)
    early_median, late_median = median(samples[quarter_length : 2 * quarter_length]), median(samples[-quarter_length:])
    measurement = f"idle {samples[0]:,.0f} MB, second quarter {early_median:,.0f}, "
    measurement += f"last {late_median:,.0f}, peak {max(samples):,.0f}"
    return CheckResult(
        f"memory grows under {MAX_MEMORY_GROWTH:.0%}", late_median < early_median * (1 + MAX_MEMORY_GROWTH), measurement
    )


async def collect_checks(
    server: Server, prompt_sampler: PromptSampler, seconds: float, client_count: int, burst_size: int
) -> list[CheckResult]:
    async with create_http_client(server.url) as http:
        traffic = SoakTraffic(http, prompt_sampler)
        with (
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as probe_pool,
            sample_rss_megabytes(server.pid, interval_seconds=0.25) as samples,
        ):
            probes = asyncio.wrap_future(probe_pool.submit(poll_route, server.url, seconds))
            await apply_load(traffic, seconds, client_count, burst_size)
            health = check_health(await probes)
        drained, sampled_count = await check_drained(http), len(traffic.sampled_responses)
        for _ in range(sampled_count):
            await traffic.run_scenario(traffic.replay_sampled_request)

    scenarios, outcomes = sorted({scenario for scenario, _ in traffic.outcomes}), ["ok", "rejected", "failed"]
    table_rows = [
        [scenario, *(f"{traffic.outcomes[scenario, outcome]:,}" for outcome in outcomes)] for scenario in scenarios
    ]
    print_table("Requests", ["scenario", *outcomes], table_rows)
    for failure, count in traffic.failures.most_common(20):
        print_progress(f"{count} x {failure}")
    failed_count, matching_count = traffic.failures.total(), traffic.outcomes["replay_sampled_request", "ok"]
    return [
        CheckResult(
            "no 500, hang or lost request", not failed_count, f"{failed_count} of {traffic.outcomes.total():,} failed"
        ),
        CheckResult(
            "sampled responses equal their replays",
            matching_count == sampled_count > 0,
            f"{matching_count} of {sampled_count}",
        ),
        health,
        check_memory(samples),
        drained,
    ]


def run_soak_test(
    minutes: Annotated[float, Option(min=0.05)] = 20,
    client_count: Annotated[int, Option("--clients", min=1, help="Clients that run random scenarios.")] = 16,
    burst_size: Annotated[int, Option("--burst", min=0, help="Connections opened at once, every minute.")] = 1000,
    memory: Annotated[str, Option(help="The server's --memory: small, so that its cache fills early.")] = "512MiB",
    model: options.Model = options.DEFAULT_MODEL,
    dtype: options.Dtype = "auto",
    thread_count: options.ThreadCount = None,
) -> None:
    """Mix generation, attention, invalid input, slow reads, disconnects and bursts. Exits with 1 if a check fails."""
    prompt_sampler = PromptSampler(model)
    with start_clearhead(model, CpuAllocation(thread_count), "--dtype", dtype, "--memory", memory) as server:
        # Raised after the server has started, so that it inherits the default open-file limit.
        raise_open_file_limit(burst_size + client_count + 256)
        checks = uvloop.run(collect_checks(server, prompt_sampler, 60 * minutes, client_count, burst_size))
    table_rows = [[check.name, "passed" if check.passed else "FAILED", check.measurement] for check in checks]
    print_table(f"{model}, {minutes:g} minutes", ["check", "result", "measured"], table_rows)
    if not all(check.passed for check in checks):
        raise Exit(1)
