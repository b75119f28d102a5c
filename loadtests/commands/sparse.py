"""`sparse`: the time that a window or a sparse pattern saves on a long prompt, and the logprob that it loses."""

from dataclasses import dataclass
from statistics import fmean
from time import perf_counter
from typing import Annotated

import httpx
import numpy as np
from typer import BadParameter, Option

from clearhead_model.config import PAGE_SIZE
from clearhead_model.interventions import Interventions, SparsePattern

from .. import options
from ..client import REQUEST_TIMEOUT_SECONDS
from ..corpus import load_corpus
from ..errors import HttpStatusError
from ..prose import PromptSampler
from ..report import format_median, format_ratio, print_progress, print_table
from ..rounds import alternate_targets
from ..servers import CpuAllocation, start_clearhead
from ..workloads import JsonObject, select_cases

DENSE = "dense"
BLOCK_SIZES = (1, 16, 64)
SINK_COUNT = 4
WARM_UP_TOKENS = 128


@dataclass(frozen=True)
class Score:
    seconds: float
    mean_logprob: float


def create_cases(band_length: int) -> dict[str, Interventions]:
    """The window, the stride and the width are all `band_length` tokens."""
    cases = {"window": Interventions(window=band_length, sinks=SINK_COUNT)}
    for pattern_type in "strided", "axial":
        for block_size in BLOCK_SIZES:
            pattern = SparsePattern(pattern_type, band_length // block_size, block_size)
            cases[f"{pattern_type}-{block_size}"] = Interventions(sinks=SINK_COUNT, pattern=pattern)
    return cases


def create_request_fields(case: Interventions) -> JsonObject:
    if pattern := case.pattern:
        period_field = "stride" if pattern.type == "strided" else "width"
        return {
            "pattern": {"type": pattern.type, period_field: pattern.period, "block_size": pattern.block_size},
            "sinks": case.sinks,
        }
    return {"window": case.window, "sinks": case.sinks} if case.window else {}


def count_visible(case: Interventions, prompt_length: int) -> tuple[int, int]:
    """Return the visible keys, and the pages with a visible key, summed over the rows of a prompt."""
    is_visible = case.build_visibility(range(prompt_length), sliding_window=None)
    is_page_visible = is_visible.reshape(prompt_length, -1, PAGE_SIZE).any(axis=2)
    return int(np.count_nonzero(is_visible)), int(np.count_nonzero(is_page_visible))


def score_prompt(http: httpx.Client, prompt: list[int], case: Interventions) -> Score:
    start = perf_counter()
    response = http.post(
        "/attention", json={"prompt": prompt, "heads": [], "logprobs": 0} | create_request_fields(case)
    )
    seconds = perf_counter() - start
    if response.is_error:
        raise HttpStatusError(response.status_code, response.text)
    return Score(seconds, fmean(response.json()["logprobs"][1:]))


def print_scores(title: str, cases: dict[str, Interventions], scores: dict[str, list[Score]], length: int) -> None:
    visible_counts = {name: count_visible(case, length) for name, case in cases.items()}
    seconds = {name: [score.seconds for score in scores[name]] for name in cases}
    logprobs = {name: fmean(score.mean_logprob for score in scores[name]) for name in cases}
    table_rows = [
        [
            name,
            *(f"{fraction:.0%}" for fraction in np.divide(visible_counts[name], visible_counts[DENSE])),
            format_median(seconds[name]),
            format_ratio(seconds[DENSE], seconds[name]),
            f"{logprobs[name]:.3f}",
            f"{logprobs[DENSE] - logprobs[name]:.3f}",
        ]
        for name in cases
    ]
    columns = ["case", "visible keys", "visible pages", "seconds", "speedup", "mean logprob", "logprob lost"]
    print_table(title, columns, table_rows)


def measure_sparse_attention(
    case_names: options.CaseNames = None,
    model: options.Model = options.DEFAULT_MODEL,
    dtype: options.Dtype = "auto",
    data_file: options.DataFile = None,
    prompt_length: Annotated[int, Option("--prompt", min=2, help="Tokens per prompt.")] = 8000,
    band_length: Annotated[int, Option("--band", min=1, help="The window, stride and width, in tokens.")] = 512,
    round_count: options.RoundCount = 1,
    thread_count: options.ThreadCount = None,
) -> None:
    """Score a long prompt with dense attention, a window, and strided and axial patterns of several block sizes."""
    if band_length % max(BLOCK_SIZES):
        raise BadParameter(f"--band must be a multiple of {max(BLOCK_SIZES)}, got {band_length}")
    all_cases, cpu = create_cases(band_length), CpuAllocation(thread_count)
    selected_cases = select_cases(all_cases, case_names)
    cases = {DENSE: Interventions()} | dict(zip(case_names or all_cases, selected_cases, strict=True))
    prompt_sampler = PromptSampler(model)
    token_ids = prompt_sampler.encode_text(load_corpus(data_file).text)
    if len(token_ids) < round_count * prompt_length:
        raise BadParameter(f"the data has {len(token_ids)} tokens, fewer than --rounds times --prompt")
    scores: dict[str, list[Score]] = {name: [] for name in cases}
    with (
        start_clearhead(model, cpu, "--dtype", dtype) as server,
        httpx.Client(base_url=server.url, timeout=REQUEST_TIMEOUT_SECONDS, trust_env=False) as http,
    ):
        for case in cases.values():
            score_prompt(http, prompt_sampler.sample_prompt(min(WARM_UP_TOKENS, prompt_length)), case)
        # The cases of a round share a prompt, but no cached pages: interventions are part of the cache key.
        for round_index, name in alternate_targets(cases, round_count):
            prompt = token_ids[round_index * prompt_length :][:prompt_length]
            scores[name].append(score := score_prompt(http, prompt, cases[name]))
            print_progress(f"round {round_index + 1}, {name}: {score.seconds:.1f} s, logprob {score.mean_logprob:.3f}")
    title = f"{model}, dtype {dtype}, {prompt_length} tokens, band {band_length}"
    print_scores(f"{title}, threads {cpu.thread_count}, rounds {round_count}", cases, scores, prompt_length)
