"""`host`: the rate that the engine and the HTTP server sustain when the model takes no time."""

import sys
from typing import Annotated

from typer import Option

from .. import options
from ..client import Api, Endpoint
from ..prose import PromptSampler
from ..report import format_median, print_table
from ..rounds import get_rates, run_alternating_rounds
from ..servers import start_server
from ..workloads import Workload

PROMPT_LENGTH = OUTPUT_LENGTH = 128


def measure_host_limit(
    model: options.Model = options.DEFAULT_MODEL,
    client_count: Annotated[int, Option("--clients", min=1)] = 256,
    round_count: options.RoundCount = 5,
) -> None:
    """Measure the host's limit on a GPU server's tokens/s, with a backend that launches no kernel."""
    # Imported here, because the other commands do not need Triton.
    from clearhead_model.loader.checkpoint import Checkpoint
    from clearhead_model.loader.hub import fetch_checkpoint

    from ..engine_driver import start_engine
    from ..null_backend import load_null_runner

    prompt_sampler, workload = (
        PromptSampler(model),
        Workload("host", client_count, client_count, PROMPT_LENGTH, OUTPUT_LENGTH),
    )
    table_rows = []
    with start_engine(load_null_runner(Checkpoint(fetch_checkpoint(model, None)))) as driver:
        for name, with_spans in ("engine", False), ("engine, with attention on 4 spans", True):
            _warm_up, *timings = (
                driver.generate_tokens(prompt_sampler.sample_prompts(workload), OUTPUT_LENGTH, with_spans)
                for _ in range(1 + round_count)
            )
            table_rows.append(
                [name, format_median([client_count * OUTPUT_LENGTH / timing.total_seconds for timing in timings])]
            )
    with start_server([sys.executable, "-m", "loadtests.null_backend", "serve", model]) as server:
        runners = {api.path: Endpoint(server.url, api).run_workload for api in (Api.GENERATE, Api.COMPLETIONS)}
        for path, results in run_alternating_rounds(runners, workload, prompt_sampler, round_count).items():
            table_rows.append([f"`{path}`, streamed", format_median(get_rates(results))])
    print_table(f"{client_count} clients, with a backend that takes no time", ["interface", "tokens/s"], table_rows)
