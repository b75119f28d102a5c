"""`sweep`: batch sizes, prompt lengths and sampling parameters outside the standard workloads, against llama.cpp."""

from contextlib import ExitStack

from typer import BadParameter

from .. import options
from ..client import Api, Endpoint
from ..prose import PromptSampler
from ..report import format_median, format_ratio, print_table
from ..rounds import get_rates, run_alternating_rounds
from ..servers import CpuAllocation, start_clearhead, start_llama_cpp
from ..workloads import JsonObject, Workload, select_cases

SAMPLING_VARIANTS: dict[str, JsonObject] = {
    "top_p-alone": {"top_k": 0},
    "penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    "logprobs": {"logprobs": 5},
}
CASES = [
    *(
        Workload(f"clients-{count}", count, count, prompt_length=32, output_length=32)
        for count in (1, 2, 4, 8, 16, 64, 128)
    ),
    *(Workload(f"prompt-{length}", 1, 1, length, output_length=16) for length in (8, 64, 512, 2000, 8000)),
    *(
        Workload(name, 8, 8, prompt_length=32, output_length=32, extra_fields=extra_fields)
        for name, extra_fields in SAMPLING_VARIANTS.items()
    ),
]


def run_sweep(
    case_names: options.CaseNames = None,
    model: options.Model = options.DEFAULT_MODEL,
    dtype: options.Dtype = "auto",
    round_count: options.RoundCount = 1,
    thread_count: options.ThreadCount = None,
    one_core: options.OneCore = False,
    llama_server: options.LlamaServer = None,
    gguf: options.Gguf = None,
) -> None:
    """Find throughput drops over 1 to 128 clients, prompts of 8 to 8,000 tokens, and expensive sampling parameters."""
    if gguf and not llama_server:
        raise BadParameter("--gguf needs --llama-server")
    cases = select_cases({case.name: case for case in CASES}, case_names)
    prompt_sampler, cpu, table_rows = PromptSampler(model), CpuAllocation(thread_count, one_core), []
    with start_clearhead(model, cpu, "--dtype", dtype) as server:
        for workload in (case.fit_to_context(prompt_sampler.max_model_len) for case in cases):
            runners = {"Clearhead": Endpoint(server.url).run_workload}
            with ExitStack() as stack:
                if llama_server and gguf:  # restarted with the slot count and size of this case
                    llama_cpp = stack.enter_context(start_llama_cpp(llama_server, gguf, cpu, [workload]))
                    runners["llama.cpp"] = Endpoint(llama_cpp.url, Api.LLAMA_CPP).run_workload
                rates, *baselines = map(
                    get_rates, run_alternating_rounds(runners, workload, prompt_sampler, round_count).values()
                )
            baseline_cells = [
                cell
                for baseline_rates in baselines
                for cell in (format_median(baseline_rates), format_ratio(rates, baseline_rates))
            ]
            table_rows.append([workload.name, format_median(rates), *baseline_cells])
    columns = ["case", "Clearhead tokens/s", *(["llama.cpp tokens/s", "ratio"] if gguf else [])]
    print_table(f"{model}, dtype {dtype}, threads {cpu.thread_count}, rounds {round_count}", columns, table_rows)
