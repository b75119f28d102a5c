"""`compare`: Clearhead against each baseline engine, in one run."""

from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Annotated

from typer import BadParameter, Option

from .. import options
from ..accuracy import Scorer, measure_logprob_errors, score_clearhead, score_llama_cpp
from ..client import Api, Endpoint
from ..openvino_baseline import start_openvino
from ..prose import EXCERPT_TOKENS, PromptSampler
from ..report import LATENCY_COLUMNS, format_latencies, format_median, format_ratio, print_table
from ..roofline import Roofline
from ..rounds import ResultsByTarget, WorkloadRunner, get_rates, run_alternating_rounds
from ..servers import CpuAllocation, start_clearhead, start_llama_cpp
from ..workloads import STANDARD_WORKLOADS, Workload, parse_workload

CLEARHEAD = "Clearhead"


def print_speeds(title: str, measurements: list[tuple[Workload, ResultsByTarget]], roofline: Roofline) -> None:
    table_rows = []
    for workload, results_by_target in measurements:
        max_rate, clearhead_rates = roofline.compute_max_rate(workload), get_rates(results_by_target[CLEARHEAD])
        for name, results in results_by_target.items():
            rates = get_rates(results)
            speedup = "" if name == CLEARHEAD else format_ratio(clearhead_rates, rates)
            share = f"{median(rates) / max_rate:.0%} of {max_rate:,.1f}"
            table_rows.append([workload.name, name, format_median(rates), speedup, share, *format_latencies(results)])
    columns = ["workload", "target", "tokens/s", "Clearhead's ratio", "share of the roofline", *LATENCY_COLUMNS]
    hardware = f"memory reads {roofline.bandwidth / 1e9:.0f} GB/s, peak {roofline.peak_ops / 1e9:,.0f} Gop/s"
    print_table(f"{title}; {hardware}", columns, table_rows)


def compare_engines(
    workloads: options.Workloads = None,
    model: options.Model = options.DEFAULT_MODEL,
    dtype: options.Dtype = "auto",
    round_count: options.RoundCount = 3,
    thread_count: options.ThreadCount = None,
    one_core: options.OneCore = False,
    llama_server: options.LlamaServer = None,
    gguf: options.Gguf = None,
    openvino_python: options.OpenVinoPython = None,
    openvino_model: options.OpenVinoModel = None,
    accuracy: Annotated[bool, Option(help="Also measure each engine's logprob error.")] = True,
    accuracy_tokens: Annotated[int, Option(min=2, max=1000, help="Tokens per scored excerpt.")] = EXCERPT_TOKENS,
) -> None:
    """Start Clearhead and each baseline that is given a model, and run them in alternating rounds."""
    if (gguf and not llama_server) or (openvino_model and not openvino_python):
        raise BadParameter("--gguf needs --llama-server, and --openvino-model needs --openvino-python")
    prompt_sampler, cpu = PromptSampler(model), CpuAllocation(thread_count, one_core)
    selected_workloads = [
        parse_workload(name).fit_to_context(prompt_sampler.max_model_len) for name in workloads or STANDARD_WORKLOADS
    ]
    roofline = Roofline(model, dtype, cpu.thread_count)
    with ExitStack() as stack:
        url = stack.enter_context(start_clearhead(model, cpu, "--dtype", dtype)).url
        runners: dict[str, WorkloadRunner] = {CLEARHEAD: Endpoint(url).run_workload}
        scorers: dict[str, Scorer] = {CLEARHEAD: partial(score_clearhead, url)}
        if llama_server and gguf:
            scoring_workload = Workload(
                "scoring", client_count=1, request_count=1, prompt_length=accuracy_tokens, output_length=1
            )
            url = stack.enter_context(
                start_llama_cpp(llama_server, gguf, cpu, [*selected_workloads, scoring_workload])
            ).url
            runners["llama.cpp"] = Endpoint(url, Api.LLAMA_CPP).run_workload
            scorers["llama.cpp"] = partial(score_llama_cpp, url)
        if openvino_python and openvino_model:
            baseline = stack.enter_context(start_openvino(openvino_python, openvino_model, cpu))
            runners["OpenVINO"], scorers["OpenVINO"] = baseline.run_workload, baseline.score_tokens

        roofline.measure_hardware()
        measurements = []
        for workload in selected_workloads:
            results = run_alternating_rounds(runners, workload, prompt_sampler, round_count, roofline.measure_hardware)
            measurements.append((workload, results))
        title = f"{model}, dtype {dtype}, threads {cpu.thread_count}, rounds {round_count}"
        print_speeds(title, measurements, roofline)

        if accuracy:
            errors = measure_logprob_errors(scorers, model, prompt_sampler, accuracy_tokens, cpu.thread_count)
            table_rows = [[name, f"{error:.5f}"] for name, error in errors.items()]
            print_table("Against transformers in float32", ["target", "mean logprob error"], table_rows)
