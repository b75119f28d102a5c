"""Time lm-evaluation-harness on short texts: through Clearhead, and on its own `hf` backend.

Run it in the environment that has lm-eval, where Clearhead is not installed:
`.venv-clients/bin/python -m loadtests.scoring`.
"""

import random
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Any

import httpx
import torch
import typer
from lm_eval.api.instance import Instance  # type: ignore[import-not-found]
from lm_eval.models.huggingface import HFLM  # type: ignore[import-not-found]
from lm_eval.models.openai_completions import LocalCompletionsAPI  # type: ignore[import-not-found]

from . import options
from .prose import TEXT
from .report import format_median, format_ratio, print_progress, print_table
from .rounds import alternate_targets
from .servers import start_server

CONTEXT_WORD_COUNT, SCORED_WORD_COUNT = 16, 4
WARM_UP_TEXT_COUNT = 16
CONCURRENCY = 2  # the server computes one batch while lm-eval parses the previous response


def sample_texts(count: int) -> list[tuple[str, str]]:
    """Return (context, continuation) pairs. Contexts are distinct, because the `hf` backend deduplicates them."""
    words, length = TEXT.split(), CONTEXT_WORD_COUNT + SCORED_WORD_COUNT
    excerpts = (words[start : start + length] for start in range(0, len(words) - length, length))
    texts = {
        " ".join(excerpt[:CONTEXT_WORD_COUNT]): " " + " ".join(excerpt[CONTEXT_WORD_COUNT:]) for excerpt in excerpts
    }
    return random.Random(0).sample(list(texts.items()), count)


def create_backends(model: str, url: str, hf_dtype: str, batch_sizes: Sequence[int]) -> dict[tuple[str, int], Any]:
    api_options = {
        "base_url": f"{url}/v1/completions",
        "tokenizer_backend": "huggingface",
        "num_concurrent": CONCURRENCY,
    }
    return {("hf", size): HFLM(model, device="cpu", dtype=hf_dtype, batch_size=size) for size in batch_sizes} | {
        ("Clearhead", size): LocalCompletionsAPI(model=model, batch_size=size, **api_options) for size in batch_sizes
    }


def score_texts(backend: Any, texts: Sequence[tuple[str, str]]) -> list[float]:
    return [logprob for logprob, _ in backend.loglikelihood([Instance("loglikelihood", {}, text, 0) for text in texts])]


def measure_scoring(
    model: options.Model = options.DEFAULT_MODEL,
    dtype: options.Dtype = "auto",
    hf_dtype: Annotated[str, typer.Option(help="The hf backend's dtype.")] = "auto",
    text_count: Annotated[int, typer.Option("--texts", min=1, max=2000)] = 1000,
    batch_size: Annotated[list[int] | None, typer.Option(help="Repeat for several. Default: 8, 32 and 128.")] = None,
    round_count: options.RoundCount = 3,
    thread_count: options.ThreadCount = None,
    clearhead: Annotated[Path, typer.Option(exists=True, help="The executable.")] = Path(".venv/bin/clearhead"),
) -> None:
    """Measure texts per second of lm-eval's `loglikelihood`, including tokenization but not model loading."""
    texts, thread_flags = sample_texts(text_count), ["--threads", str(thread_count)] if thread_count else []
    with start_server([str(clearhead), "serve", model, "--dtype", dtype, *thread_flags]) as server:
        server_thread_count = httpx.get(f"{server.url}/info", trust_env=False).json()["threads"]
        torch.set_num_threads(server_thread_count)
        backends = create_backends(model, server.url, hf_dtype, batch_size or [8, 32, 128])
        for backend in backends.values():
            score_texts(backend, texts[:WARM_UP_TEXT_COUNT])
        rates: dict[tuple[str, int], list[float]] = {key: [] for key in backends}
        scores = {}
        for _, key in alternate_targets(backends, round_count):
            start = time.perf_counter()
            scores[key] = score_texts(backends[key], texts)
            rates[key].append(text_count / (time.perf_counter() - start))
            print_progress(f"{key[0]}, batch size {key[1]}: {rates[key][-1]:,.1f} texts/s")

    best_hf_key = max((key for key in rates if key[0] == "hf"), key=lambda key: median(rates[key]))
    table_rows = []
    for key, backend_rates in rates.items():
        difference = fmean(
            abs(actual - expected) for actual, expected in zip(scores[key], scores[best_hf_key], strict=True)
        )
        speedup = format_ratio(backend_rates, rates[best_hf_key])
        table_rows.append([key[0], str(key[1]), format_median(backend_rates), speedup, f"{difference:.4f}"])
    title = f"{model}, {text_count} texts, dtype {dtype}, hf dtype {hf_dtype}"
    title += f", threads {server_thread_count}, rounds {round_count}"
    print_table(title, ["backend", "batch size", "texts/s", "over hf's best", "mean score difference"], table_rows)


if __name__ == "__main__":
    typer.run(measure_scoring)
