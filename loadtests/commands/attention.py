"""`attention`: the time and memory of attention queries over HTTP, against transformers' eager attention in process."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import uvloop

from .. import options
from ..client import Endpoint, download_response
from ..memory import sample_rss_megabytes
from ..prose import PromptSampler
from ..report import format_median, format_ratio, print_progress, print_table
from ..rounds import bind_request_fields, get_rates, run_alternating_rounds
from ..servers import CpuAllocation, Server, start_clearhead
from ..transformers_baseline import TransformersBaseline
from ..workloads import STANDARD_WORKLOADS, JsonObject, select_cases

GPT2 = "openai-community/gpt2"
MAX_EAGER_TOKENS = 2000  # at 8,000 tokens, transformers would need about 35 GB
WARM_UP_TOKENS = 32


@dataclass(frozen=True)
class Case:
    model: str
    prompt_length: int
    query: JsonObject


@dataclass(frozen=True)
class Cost:
    milliseconds: float
    megabytes: float  # peak RSS growth


def measure_cost(function: Callable[[], object], pid: int) -> Cost:
    with sample_rss_megabytes(pid, interval_seconds=0.005) as samples:
        start = perf_counter()
        function()
        seconds = perf_counter() - start
    return Cost(1000 * seconds, max(samples) - samples[0])


def measure_query(server: Server, query: JsonObject, prompt: list[int]) -> Cost:
    return measure_cost(
        lambda: uvloop.run(download_response(server.url, "/attention", {"prompt": prompt} | query)), server.pid
    )


def get_milliseconds(costs: list[Cost]) -> list[float]:
    return [cost.milliseconds for cost in costs]


def format_costs(costs: list[Cost]) -> str:
    return f"{format_median(get_milliseconds(costs))} ms, +{max(cost.megabytes for cost in costs):,.0f} MB"


def compare_with_eager(case: Case, server: Server, cpu: CpuAllocation, round_count: int) -> list[str]:
    prompt_sampler = PromptSampler(case.model)
    targets: list[Callable[[list[int]], Cost]] = [partial(measure_query, server, case.query)]
    if case.prompt_length <= MAX_EAGER_TOKENS:
        eager = TransformersBaseline(case.model, "auto", "eager", cpu.thread_count)
        targets.append(lambda prompt: measure_cost(partial(eager.compute_attention_maps, prompt), os.getpid()))
    lengths = [WARM_UP_TOKENS] + [case.prompt_length] * round_count
    round_costs = [
        [measure_target(prompt_sampler.sample_prompt(length)) for measure_target in targets] for length in lengths
    ][1:]
    costs, *eager_costs = map(list, zip(*round_costs, strict=True))
    if not eager_costs:
        return [format_costs(costs), "", ""]
    speedup = format_ratio(get_milliseconds(eager_costs[0]), get_milliseconds(costs))
    return [format_costs(costs), f"transformers: {format_costs(eager_costs[0])}", speedup]


def compare_with_plain_generation(case: Case, server: Server, _cpu: CpuAllocation, round_count: int) -> list[str]:
    run_plain = Endpoint(server.url).run_workload
    runners = {"attention": bind_request_fields(run_plain, {"attention": case.query}), "plain": run_plain}
    rates, plain_rates = map(
        get_rates,
        run_alternating_rounds(runners, STANDARD_WORKLOADS["busy"], PromptSampler(case.model), round_count).values(),
    )
    return [
        f"{format_median(rates)} tokens/s",
        f"no attention: {format_median(plain_rates)} tokens/s",
        format_ratio(rates, plain_rates),
    ]


def compare_with_uncached_query(case: Case, server: Server, _cpu: CpuAllocation, round_count: int) -> list[str]:
    prompt_sampler, uncached_costs, cached_costs = PromptSampler(case.model), [], []
    measure_query(server, case.query, prompt_sampler.sample_prompt(WARM_UP_TOKENS))
    for prompt in (prompt_sampler.sample_prompt(case.prompt_length) for _ in range(round_count)):
        uncached_costs.append(measure_query(server, {"rows": "last"}, prompt))
        cached_costs.append(measure_query(server, case.query, prompt))
    return [
        format_costs(cached_costs),
        f"first query: {format_costs(uncached_costs)}",
        format_ratio(get_milliseconds(uncached_costs), get_milliseconds(cached_costs)),
    ]


SPANS = {f"part{index}": {"tokens": [32 * index, 32 * index + 32]} for index in range(4)}
CASES = {
    "npz-1024": (compare_with_eager, Case(GPT2, 1024, {"format": "npz"})),
    "json-32": (compare_with_eager, Case(GPT2, 32, {})),
    "last-2000": (compare_with_eager, Case(options.DEFAULT_MODEL, 2000, {"rows": "last"})),
    "stats-2000": (compare_with_eager, Case(options.DEFAULT_MODEL, 2000, {"stats": True})),
    "last-8000": (compare_with_eager, Case(options.DEFAULT_MODEL, 8000, {"rows": "last"})),
    "stats-8000": (compare_with_eager, Case(options.DEFAULT_MODEL, 8000, {"stats": True})),
    "busy-spans": (
        compare_with_plain_generation,
        Case(options.DEFAULT_MODEL, 128, {"spans": SPANS, "group_cols": list(SPANS)}),
    ),
    "cached-2000": (compare_with_uncached_query, Case(options.DEFAULT_MODEL, 2000, {"rows": [-2]})),
}


def measure_attention(
    case_names: options.CaseNames = None, round_count: options.RoundCount = 3, thread_count: options.ThreadCount = None
) -> None:
    """Time attention queries, and the growth of the server's peak memory during each."""
    cpu, table_rows = CpuAllocation(thread_count), []
    for name, (compare_case, case) in zip(case_names or CASES, select_cases(CASES, case_names), strict=True):
        # One server per case: memory retained from an earlier case would hide this one's growth.
        with start_clearhead(case.model, cpu) as server:
            table_rows.append([name, case.model, *compare_case(case, server, cpu, round_count)])
        print_progress(" | ".join(table_rows[-1]))
    columns = ["case", "model", "Clearhead", "baseline", "speed over the baseline"]
    print_table(f"Attention, threads {cpu.thread_count}, rounds {round_count}", columns, table_rows)
