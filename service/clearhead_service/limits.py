"""Divide one memory budget among its uses, and derive the limits on requests from the parts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from clearhead_model.backends.base import MAX_NUM_SEQS, Capacity
from clearhead_model.backends.registry import BackendConfig
from clearhead_model.config import PAGE_SIZE, ModelConfig, count_pages
from clearhead_model.errors import ClearheadError

from .protocol.native_responses import ServerLimits
from .resources import get_available_memory
from .settings import DEFAULT_MAX_MODEL_LEN, DEFAULT_MEMORY, MIB, Settings

MIN_MEMORY = 128 * MIB

# Of the budget, before the rest is divided: what first use of a feature and the allocator add, and connections.
FIXED_BYTES, CONNECTION_SHARE = 64 * MIB, 0.08
CACHE_SHARE, RESPONSE_SHARE, STEP_SHARE, TOKENIZER_SHARE, BODY_SHARE = 0.40, 0.41, 0.07, 0.06, 0.06
TOKENIZER_EXPANSION_FACTOR = 400  # bytes of memory per byte of text, while it is tokenised
BODY_EXPANSION_FACTOR = 24  # and at most per byte of JSON, once parsed
ROW_POSITION_BYTES = 480  # per position in `rows`, while a query is planned
SPARE_PAGE_SHARE = 1 / 16  # of the cache, that no single sequence may hold

MAX_HEADER_BYTES, MAX_HEADER_COUNT = 32 * 1024, 128
CLIENT_TIMEOUT_SECONDS = 30.0  # for a client to send its headers or its body, or to resume reading its response


@dataclass(frozen=True)
class Limits(ServerLimits):
    """The limits that `/info` shows, and those derived from them."""

    @property
    def small_request_bytes(self) -> int:
        return self.text_bytes // 2

    @property
    def total_connection_bytes(self) -> int:
        return int(self.memory * CONNECTION_SHARE)

    @property
    def total_body_bytes(self) -> int:
        return int(get_shared_bytes(self.memory) * BODY_SHARE)

    @property
    def total_response_bytes(self) -> int:
        return int(get_shared_bytes(self.memory) * RESPONSE_SHARE)


def count_header_bytes(headers: Iterable[tuple[bytes, bytes]]) -> int:
    return sum(len(name) + len(value) + 64 for name, value in headers)


def estimate_connection_bytes(header_bytes: int) -> int:
    return 8192 + 2 * header_bytes


def get_shared_bytes(memory: int) -> float:
    return memory * (1 - CONNECTION_SHARE) - FIXED_BYTES


def select_memory_budget(settings: Settings, weight_bytes: int, context_bytes: int) -> int:
    available_bytes = get_available_memory() - weight_bytes - 128 * MIB  # the rest of start-up takes that much
    required_bytes = (context_bytes / CACHE_SHARE / (1 - SPARE_PAGE_SHARE) + FIXED_BYTES) / (1 - CONNECTION_SHARE)
    memory = settings.memory or min(max(DEFAULT_MEMORY, int(required_bytes) + MIB), int(available_bytes * 0.9))
    if settings.memory is not None and settings.memory < MIN_MEMORY:
        raise ClearheadError(f"--memory is {settings.memory} bytes, but must be at least {MIN_MEMORY // MIB}MiB")
    if not MIN_MEMORY <= memory <= available_bytes:
        raise ClearheadError(
            f"too little memory: after {weight_bytes // MIB} MiB of weights, "
            f"{max(available_bytes, 0) // MIB} MiB are left, and {max(memory, MIN_MEMORY) // MIB} MiB are needed"
        )
    return memory


def count_source_step_rows(config: ModelConfig, max_model_len: int) -> int:
    """Return the rows that a step needs for the longest source, which cannot be split, and every decode row."""
    source_row_count = count_pages(max_model_len) * PAGE_SIZE if "encoder" in config.stacks else 0
    return source_row_count + (min(source_row_count, MAX_NUM_SEQS) if "decoder" in config.stacks else 0)


def fit_context(capacity: Capacity, backend: BackendConfig, max_step_rows: int) -> Capacity:
    """Lower `max_model_len` until the cache holds one sequence of each stack, and a step holds the longest source.

    A step has memory for `max_step_rows`. A source's further rows take theirs from the cache.
    """
    config, page_bytes = backend.source.config, backend.page_bytes
    for sequence_page_count in range(count_pages(capacity.max_model_len), 0, -1):
        max_model_len = min(capacity.max_model_len, sequence_page_count * PAGE_SIZE)
        row_count = count_source_step_rows(config, max_model_len)
        page_count = capacity.page_count - math.ceil(max(0, row_count - max_step_rows) * config.row_bytes / page_bytes)
        if len(config.stacks) * sequence_page_count <= page_count * (1 - SPARE_PAGE_SHARE):
            row_count = max(row_count, capacity.max_num_batched_tokens)
            return replace(
                capacity, max_model_len=max_model_len, page_count=page_count, max_num_batched_tokens=row_count
            )
    raise ClearheadError(f"too little memory: one page of this model's cache takes {page_bytes // MIB} MiB")


def compute_capacity(settings: Settings, backend: BackendConfig, thread_count: int) -> tuple[int, Capacity]:
    """Return the memory budget too."""
    config = backend.source.config
    if settings.max_context and settings.max_context > config.max_model_len:
        raise ClearheadError(
            f"--max-context is {settings.max_context}, but the model's context is {config.max_model_len}"
        )
    max_model_len = settings.max_context or min(config.default_model_len or config.max_model_len, DEFAULT_MAX_MODEL_LEN)
    # A GPU holds the weights and the cache, so they take no host memory.
    gpu_capacity = backend.fit_gpu(max_model_len) if backend.device == "cuda" else None
    context_bytes = (len(config.stacks) * count_pages(max_model_len) + 1) * backend.page_bytes
    context_bytes += count_source_step_rows(config, max_model_len) * config.row_bytes
    memory = select_memory_budget(settings, *((0, 0) if gpu_capacity else (backend.weight_bytes, context_bytes)))
    page_count = int(get_shared_bytes(memory) * CACHE_SHARE) // backend.page_bytes
    if gpu_capacity:
        page_count = min(page_count, gpu_capacity.page_count) if settings.memory else gpu_capacity.page_count
        max_step_rows = row_count = gpu_capacity.max_num_batched_tokens
        max_logit_rows = gpu_capacity.max_logit_rows
    else:
        half_step_bytes = int(get_shared_bytes(memory) * STEP_SHARE / 2)
        max_step_rows = half_step_bytes // config.row_bytes // PAGE_SIZE * PAGE_SIZE
        row_count = min(max(512, 128 * thread_count), 2048, max(2 * PAGE_SIZE, max_step_rows))
        max_logit_rows = min(128, max(4, half_step_bytes // (8 * config.vocab_size)))
    capacity = Capacity(max_model_len, page_count, row_count, max_logit_rows, backend.estimate_throughput(thread_count))
    capacity = fit_context(capacity, backend, max_step_rows)
    if "encoder" in config.stacks and capacity.max_model_len < (settings.max_context or 0):
        raise ClearheadError(
            f"--max-context is {settings.max_context}, but the memory holds a source of at most "
            f"{capacity.max_model_len} tokens: lower --max-context, or raise --memory"
        )
    return memory, capacity


def compute_limits(settings: Settings, backend: BackendConfig, thread_count: int) -> tuple[Limits, Capacity]:
    memory, capacity = compute_capacity(settings, backend, thread_count)
    shared_bytes, max_model_len = get_shared_bytes(memory), capacity.max_model_len
    max_response_bytes = int(shared_bytes * RESPONSE_SHARE * 0.95)  # so that small responses fit beside the largest
    limits = Limits(
        memory=int(memory),  # msgspec does not encode pydantic's ByteSize
        context=max_model_len,
        cache_tokens=capacity.page_count * PAGE_SIZE,
        queue=settings.max_queue,
        body_bytes=min(2 * MIB, int(shared_bytes * BODY_SHARE / BODY_EXPANSION_FACTOR / 2)),
        text_bytes=min(2 * MIB, int(shared_bytes * TOKENIZER_SHARE / TOKENIZER_EXPANSION_FACTOR)),
        answer_bytes=max_response_bytes,
        json_values=min(20_000_000, max_response_bytes // 10),
        npz_values=min(200_000_000, int(max_response_bytes * 0.96) // 4),
        row_positions=min(1 << 18, max(max_model_len, int(shared_bytes * TOKENIZER_SHARE / ROW_POSITION_BYTES))),
    )
    return limits, capacity
