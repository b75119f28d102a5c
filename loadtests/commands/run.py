"""`run`: workloads against a server that is already running."""

import json
from dataclasses import replace
from typing import Annotated

from typer import Argument, BadParameter, Option

from clearhead_service.settings import split_values

from .. import options
from ..client import Api, Endpoint
from ..prose import PromptSampler
from ..report import LATENCY_COLUMNS, format_latencies, format_median, print_table
from ..rounds import get_rates, run_alternating_rounds
from ..workloads import STANDARD_WORKLOADS, JsonObject, parse_workload


def parse_extra_fields(text: str) -> JsonObject:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError) as error:
        raise BadParameter(f"--extra must be a JSON object: {error}") from error


def measure_server(
    url: Annotated[str, Argument(help="The server, such as http://127.0.0.1:8000.")],
    workloads: options.Workloads = None,
    api: Annotated[Api, Option(help="Clearhead's /generate or /v1/completions, or llama.cpp.")] = Api.GENERATE,
    model: Annotated[str, Option(help="The served model, for its tokenizer.")] = options.DEFAULT_MODEL,
    client_count: Annotated[int | None, Option("--clients", min=1, help="Overrides the client count.")] = None,
    request_count: Annotated[int | None, Option("--requests", min=1, help="Overrides the request count.")] = None,
    prompt_length: Annotated[int | None, Option("--prompt", min=1, help="Overrides the prompt length.")] = None,
    output_length: Annotated[int | None, Option("--output", min=1, help="Overrides the output length.")] = None,
    extra_json: Annotated[str, Option("--extra", help="Additional request fields, as a JSON object.")] = "{}",
    round_count: options.RoundCount = 1,
    api_key: Annotated[str | None, Option(envvar="CLEARHEAD_API_KEY")] = None,
) -> None:
    """Measure tokens/s and latency percentiles of a running server."""
    fields = parse_extra_fields(extra_json)
    names = workloads or (
        ["busy"] if client_count or request_count or prompt_length or output_length else STANDARD_WORKLOADS
    )
    selected_workloads = [parse_workload(name) for name in names]
    first_key = api_key and split_values(api_key)[0]  # the variable may hold the server's list of keys
    prompt_sampler, endpoint, table_rows = PromptSampler(model), Endpoint(url, api, first_key), []
    for base_workload in selected_workloads:
        workload = base_workload.override_sizes(client_count, request_count, prompt_length, output_length)
        workload = replace(workload, extra_fields=fields).fit_to_context(prompt_sampler.max_model_len)
        results = run_alternating_rounds({api: endpoint.run_workload}, workload, prompt_sampler, round_count)[api]
        table_rows.append([workload.name, format_median(get_rates(results)), *format_latencies(results)])
    print_table(f"{url}{api.path}", ["workload", "tokens/s", *LATENCY_COLUMNS], table_rows)
