"""`isolation`: the latency of other requests while the most expensive valid requests run."""

import asyncio
import json
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated, Any

import httpx
import uvloop
from typer import Exit, Option

from clearhead_service.resources import raise_open_file_limit

from .. import options
from ..memory import sample_rss_megabytes
from ..probes import poll_route
from ..report import print_progress, print_table
from ..servers import CpuAllocation, Server, start_clearhead
from ..transport import create_http_client
from ..worst_cases import WorstCase, list_worst_cases
from .soak import check_drained

MAX_TOKEN_SECONDS, MAX_HEALTH_SECONDS = 2.0, 0.2
ONE_TOKEN = {"prompt": "The capital of France is", "max_tokens": 1}
CLIENTS_PER_SECOND = 250
DEFAULT_RETRY_SECONDS = 1  # for an error response without Retry-After
COLUMNS = ["case", "result", "one token, worst s", "/health, worst ms", "peak over idle, MiB", "statuses of the load"]


async def repeat_request(
    http: httpx.AsyncClient, case: WorstCase, body: bytes, delay_seconds: float, statuses: Counter[int]
) -> None:
    await asyncio.sleep(delay_seconds)
    while True:
        async with http.stream("POST", case.route, content=body) as response:
            statuses[response.status_code] += 1
            async for data in response.aiter_raw():
                await asyncio.sleep(len(data) / case.read_bytes_per_second if case.read_bytes_per_second else 0)
        if not response.is_success:
            await asyncio.sleep(float(response.headers.get("Retry-After", DEFAULT_RETRY_SECONDS)))


async def apply_load(http: httpx.AsyncClient, case: WorstCase, bodies: list[bytes], seconds: float) -> Counter[int]:
    """Count the response statuses. Requests that are unfinished after `seconds` are cancelled."""
    statuses: Counter[int] = Counter()
    tasks = [
        asyncio.create_task(repeat_request(http, case, body, index / CLIENTS_PER_SECOND, statuses))
        for index, body in enumerate(bodies)
    ]
    await asyncio.sleep(seconds)
    for task in tasks:
        task.cancel()
    for error in await asyncio.gather(*tasks, return_exceptions=True):
        statuses[0] += isinstance(error, Exception)  # status 0 counts closed connections
    return +statuses


async def measure_cases(server: Server, case_names: list[str] | None, seconds: float) -> list[list[str]]:
    table_rows = []
    async with create_http_client(server.url) as http:
        info = (await http.get("/info")).json()
        with (
            ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as probe_pool,
            sample_rss_megabytes(server.pid, interval_seconds=0.01) as samples,
        ):

            async def run_probe(*arguments: Any) -> list[tuple[float, bool]]:
                return await asyncio.wrap_future(probe_pool.submit(poll_route, server.url, *arguments))

            await asyncio.gather(run_probe(1), run_probe(1))  # starts the processes
            for name, case in list_worst_cases(info).items():
                if case_names and name not in case_names:
                    continue
                bodies = [json.dumps(case.create_body(), separators=(",", ":")) for _ in range(case.client_count)]
                first_sample = len(samples)
                token_probes, health_probes, statuses = await asyncio.gather(
                    run_probe(seconds, "/generate", ONE_TOKEN),
                    run_probe(seconds + 1),  # includes the cancellation of the load
                    apply_load(http, case, [body.encode() for body in bodies], seconds),
                )
                growth_bytes = (max(samples[first_sample:]) - samples[0]) * 1e6
                (token_seconds, _), (health_seconds, _) = max(token_probes), max(health_probes)
                passed = (
                    (await check_drained(http)).passed
                    and all(succeeded for _, succeeded in token_probes + health_probes)
                    and token_seconds <= MAX_TOKEN_SECONDS
                    and health_seconds <= MAX_HEALTH_SECONDS
                    and growth_bytes <= info["limits"]["memory"]
                    and 500 not in statuses
                )
                measurements = f"{token_seconds:.2f}", f"{1000 * health_seconds:.0f}", f"{growth_bytes / 2**20:,.0f}"
                counts = ", ".join(f"{count} x {status or 'closed'}" for status, count in sorted(statuses.items()))
                table_rows.append([name, "passed" if passed else "FAILED", *measurements, counts or "still running"])
                print_progress(" | ".join(table_rows[-1]))
    return table_rows


def check_isolation(
    seconds: Annotated[float, Option(min=1, help="Duration of each case.")] = 20,
    memory: Annotated[str | None, Option(help="The server's --memory.")] = None,
    case_names: options.CaseNames = None,
    model: options.Model = options.DEFAULT_MODEL,
    dtype: options.Dtype = "auto",
    thread_count: options.ThreadCount = None,
) -> None:
    """Time a one-token request and /health under worst-case requests. Exits with 1 if a limit is exceeded."""
    memory_flags = ["--memory", memory] if memory else []
    with start_clearhead(model, CpuAllocation(thread_count), "--dtype", dtype, *memory_flags) as server:
        raise_open_file_limit(4096)
        table_rows = uvloop.run(measure_cases(server, case_names, seconds))
    print_table(f"{model}, --memory {memory or 'unset'}", COLUMNS, table_rows)
    if any(result != "passed" for _, result, *_ in table_rows):
        raise Exit(1)
