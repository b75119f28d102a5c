"""The engine on a GPU against transformers' `generate`, in one process and on random weights.

`python -m loadtests.gpu --help`. It needs no network, no checkpoint and none of the HTTP stack.
"""

import argparse
import gc
import os
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from clearhead_model.backends import sizing
from clearhead_model.backends.registry import BackendConfig
from clearhead_model.config import ModelConfig

from .engine_driver import SAMPLING, EngineDriver, start_engine
from .errors import LoadTestError
from .random_models import SHAPES, RandomModel

CACHE_TYPES = (
    "dynamic",
    "static",
)  # with a static cache on a GPU, transformers compiles its decode step into CUDA graphs
HOST_MEMORY_BYTES = 6 << 30  # replaces the GPU's free memory with --device cpu
BATCH_COLUMNS = [
    *("shape", "batch", "Clearhead", "share of bandwidth", "with attention on 4 spans", "over plain"),
    *(f"transformers, {cache} cache" for cache in CACHE_TYPES),
    "over the faster",
]
CONTEXT_COLUMNS = ["shape", "long prompt", "its prefill, ms", "decode after it", "decode after the short one", "ratio"]


def time_transformers(hf_model: Any, cache: str, output_length: int, prompts: Tensor) -> float:
    start, input_ids = perf_counter(), prompts.to(hf_model.device)
    options = {"max_new_tokens": output_length, "do_sample": True, "pad_token_id": 0, "cache_implementation": cache}
    output = hf_model.generate(input_ids, attention_mask=torch.ones_like(input_ids), **options, **SAMPLING)[
        :, input_ids.shape[1] :
    ].cpu()
    if output.shape != (len(prompts), output_length):
        raise LoadTestError(f"transformers generated {tuple(output.shape)} tokens, with output_length={output_length}")
    return perf_counter() - start


def measure_read_bandwidth(device: torch.device) -> float:
    """Return bytes per second: the best of several sums over a gibibyte."""
    buffer = torch.ones(1 << 28, device=device)
    times = []
    for _ in range(10):
        start = perf_counter()
        buffer.sum().item()
        times.append(perf_counter() - start)
    return buffer.nbytes / min(times)


def count_min_bytes(config: ModelConfig, batch_size: int, prompt_length: int, output_length: int) -> int:
    """Return the bytes that any engine must read: the 16-bit weights and each sequence's KV cache, once per step."""
    weight_bytes = (config.layer_weight_count + config.vocab_size * config.hidden_size) * RandomModel.dtype.itemsize
    key_count = batch_size * sum(range(prompt_length + 1, prompt_length + output_length))
    kv_bytes_per_token = config.num_hidden_layers * sizing.get_token_bytes(config, RandomModel.dtype)
    return output_length * weight_bytes + key_count * kv_bytes_per_token


def measure_medians(
    timers: Sequence[Callable[[Tensor], float]],
    config: ModelConfig,
    batch_size: int,
    prompt_length: int,
    round_count: int,
) -> list[float]:
    """Alternate between `timers`, with new prompts for each call, so that none hits the prefix cache."""
    create_prompts = partial(torch.randint, config.vocab_size, (batch_size, prompt_length))
    _warm_up, *rounds = ([timer(create_prompts()) for timer in timers] for _ in range(1 + round_count))
    return [median(times) for times in zip(*rounds, strict=True)]


def measure_batch(
    driver: EngineDriver, hf_model: Any, batch_size: int, bandwidth: float, options: argparse.Namespace
) -> list[str]:
    """Return the cells of BATCH_COLUMNS after the shape. transformers is skipped if `hf_model` is None."""

    def time_engine(with_spans: bool, prompts: Tensor) -> float:
        return driver.generate_tokens(prompts.tolist(), options.output, with_spans).total_seconds

    timers = [partial(time_engine, False), partial(time_engine, True)]
    timers += [partial(time_transformers, hf_model, cache, options.output) for cache in CACHE_TYPES if hf_model]
    times = plain_seconds, spans_seconds, *baseline_seconds = measure_medians(
        timers, driver.config, batch_size, options.prompt, options.rounds
    )
    rates = [f"{batch_size * options.output / seconds:,.0f}" for seconds in times]
    utilization = count_min_bytes(driver.config, batch_size, options.prompt, options.output) / plain_seconds / bandwidth
    baseline_cells = (
        [*rates[2:], f"{min(baseline_seconds) / plain_seconds:.1f}x"]
        if baseline_seconds
        else [""] * (len(CACHE_TYPES) + 1)
    )
    return [
        str(batch_size),
        rates[0],
        f"{utilization:.0%}",
        rates[1],
        f"{plain_seconds / spans_seconds:.2f}",
        *baseline_cells,
    ]


def measure_context(driver: EngineDriver, options: argparse.Namespace) -> list[str]:
    """Return the cells of CONTEXT_COLUMNS after the shape, for a batch of one."""

    def time_decode(prompt_length: int, prompts: Tensor) -> float:
        return driver.generate_tokens(prompts[:, :prompt_length].tolist(), options.output).decode_seconds

    def time_prefill(prompts: Tensor) -> float:
        return driver.generate_tokens(prompts.tolist(), 1).total_seconds

    timers = time_prefill, partial(time_decode, options.long_prompt), partial(time_decode, options.prompt)
    prefill_seconds, long_seconds, short_seconds = measure_medians(
        timers, driver.config, 1, options.long_prompt, options.rounds
    )
    rates = [f"{(options.output - 1) / seconds:,.0f}" for seconds in (long_seconds, short_seconds)]
    return [str(options.long_prompt), f"{1000 * prefill_seconds:.0f}", *rates, f"{short_seconds / long_seconds:.2f}"]


def measure_shape(shape: str, bandwidth: float, options: argparse.Namespace) -> list[str]:
    """Print the rows of the batch table, and return the row of the context table."""
    max_model_len = max(options.prompt, options.long_prompt) + options.output
    model = RandomModel(shape, max_model_len, torch.device(options.device))
    free_bytes = (
        torch.cuda.mem_get_info()[0] // 2 if options.device == "cuda" else HOST_MEMORY_BYTES
    )  # half for transformers
    backend_config = BackendConfig(
        model, options.device, "bfloat16", options.kernels if options.device == "cuda" else "torch"
    )
    runner = backend_config.load_model(
        sizing.fit_capacity(model.config, model.dtype, max_model_len, free_bytes), os.cpu_count() or 1
    )
    hf_model = model.hf_model if shape in options.compare else None
    with start_engine(runner) as driver:
        for batch_size in options.batch:
            print_row([shape, *measure_batch(driver, hf_model, batch_size, bandwidth, options)])
        return [shape, *measure_context(driver, options)]


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(columns: Sequence[str]) -> None:
    print()
    print_row(columns)
    print("|---" * len(columns) + "|")


def parse_count(text: str) -> int:
    if (count := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return count


def main() -> None:
    parser = argparse.ArgumentParser("python -m loadtests.gpu", description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--kernels", choices=["triton", "torch"], default="triton", help="on a GPU; a CPU uses torch")
    parser.add_argument("--shape", choices=SHAPES, nargs="+", default=list(SHAPES))
    parser.add_argument(
        "--compare", choices=SHAPES, nargs="*", help="shapes that transformers runs too (default: the first)"
    )
    parser.add_argument("--batch", type=parse_count, nargs="+", default=[1, 16, 256])
    parser.add_argument("--prompt", type=parse_count, default=128, help="tokens in each prompt")
    parser.add_argument("--long-prompt", type=parse_count, default=8000, help="tokens in the long prompt")
    parser.add_argument("--output", type=parse_count, default=128, help="tokens to generate per prompt")
    parser.add_argument("--rounds", type=parse_count, default=3, help="timed rounds, after one warm-up round")
    options = parser.parse_args()
    options.compare = options.shape[:1] if options.compare is None else options.compare
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --device cpu runs the same code without one")
    bandwidth = measure_read_bandwidth(torch.device(options.device))
    name = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, reading {bandwidth / 1e9:,.0f} GB/s. Output tokens/s in bfloat16:")
    print_header(BATCH_COLUMNS)
    context_rows = []
    for shape in options.shape:
        context_rows.append(measure_shape(shape, bandwidth, options))
        gc.collect()
        torch.cuda.empty_cache()  # so that the next shape finds the memory free
    print_header(CONTEXT_COLUMNS)
    for row in context_rows:
        print_row(row)


if __name__ == "__main__":
    main()
