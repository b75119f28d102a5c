"""`features`: the throughput of a route, a feature or a backend, each against its baseline."""

from collections.abc import Iterator
from contextlib import contextmanager

from .. import options
from ..client import Api, Endpoint
from ..prose import PromptSampler
from ..report import format_median, format_ratio, print_table
from ..rounds import WorkloadRunner, bind_request_fields, get_rates, run_alternating_rounds
from ..servers import CpuAllocation, start_clearhead
from ..transformers_baseline import TransformersBaseline
from ..workloads import parse_workload, select_cases

# Too many items to finish, so that constrained and unconstrained requests produce the same number of tokens.
LONG_ARRAY_SCHEMA = {
    "type": "array",
    "minItems": 500,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "year": {"type": "integer"}, "kind": {"enum": ["class", "module"]}},
        "required": ["name", "year", "kind"],
        "additionalProperties": False,
    },
}


@contextmanager
def start_route_runners(model: str, dtype: str, cpu: CpuAllocation) -> Iterator[dict[str, WorkloadRunner]]:
    with start_clearhead(model, cpu, "--dtype", dtype) as server:
        run_native = Endpoint(server.url).run_workload
        yield {
            "/generate": run_native,
            "/v1/completions": Endpoint(server.url, Api.COMPLETIONS).run_workload,
            "json_schema": bind_request_fields(run_native, {"json_schema": LONG_ARRAY_SCHEMA, "ignore_eos": None}),
        }


@contextmanager
def start_torch_runners(model: str, dtype: str, cpu: CpuAllocation) -> Iterator[dict[str, WorkloadRunner]]:
    with start_clearhead(model, cpu, "--dtype", dtype, "--kernels", "torch") as server:
        baseline = TransformersBaseline(model, dtype, "sdpa", cpu.thread_count)
        yield {"transformers generate": baseline.run_workload, "--kernels torch": Endpoint(server.url).run_workload}


CASES = {"routes": (start_route_runners, ["single", "busy"]), "torch": (start_torch_runners, ["busy"])}


def measure_features(
    case_names: options.CaseNames = None,
    workloads: options.Workloads = None,
    model: options.Model = options.DEFAULT_MODEL,
    dtype: options.Dtype = "auto",
    round_count: options.RoundCount = 3,
    thread_count: options.ThreadCount = None,
) -> None:
    """Case `routes`: /v1 and json_schema against plain /generate. Case `torch`: that backend against transformers."""
    cases, prompt_sampler, cpu = select_cases(CASES, case_names), PromptSampler(model), CpuAllocation(thread_count)
    for start_runners, default_workloads in cases:
        table_rows = []
        selected_workloads = [
            parse_workload(name).fit_to_context(prompt_sampler.max_model_len) for name in workloads or default_workloads
        ]
        with start_runners(model, dtype, cpu) as runners:
            for workload in selected_workloads:
                target_rates = {
                    name: get_rates(results)
                    for name, results in run_alternating_rounds(runners, workload, prompt_sampler, round_count).items()
                }
                baseline = next(iter(target_rates.values()))
                table_rows += [
                    [workload.name, name, format_median(rates), format_ratio(rates, baseline)]
                    for name, rates in target_rates.items()
                ]
        title = f"{model}, dtype {dtype}, threads {cpu.thread_count}, rounds {round_count}"
        print_table(title, ["workload", "target", "tokens/s", "over the first"], table_rows)
