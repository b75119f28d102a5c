"""The memory and throughput of the SDPA backend, and the division of a GPU's memory.

The Triton backend uses the same estimates as upper bounds: it gathers no pages, and keeps its head in `dtype`.
"""

import torch

from ..config import PAGE_SIZE, ModelConfig
from ..errors import ClearheadError
from .base import Capacity, MemoryEstimate, Precision, Throughput

CACHE_FRACTION, ROW_FRACTION, LOGIT_FRACTION = 0.75, 0.06, 0.06  # the rest: masks, maps, cuBLAS and fragmentation
LOGIT_BYTES = 48  # per logit during sampling, if top_p sorts the whole vocabulary
MAX_NUM_BATCHED_TOKENS, MAX_LOGIT_ROWS = 4096, 256
MULTIPLY_ADDS_PER_CORE = 3e10  # per second


def get_token_bytes(config: ModelConfig, dtype: torch.dtype) -> int:
    """Return the size of one token's keys and values in one layer."""
    return 2 * config.num_key_value_heads * config.head_dim * dtype.itemsize


def get_page_bytes(config: ModelConfig, dtype: torch.dtype) -> int:
    """SDPA reads a gathered copy of the pages, which is at most one more layer of the cache."""
    return (config.cache_layer_count + 1) * PAGE_SIZE * get_token_bytes(config, dtype)


def get_weight_bytes(config: ModelConfig, dtype: torch.dtype, embedding_itemsize: int) -> int:
    """The output head is always float32. `embedding_itemsize` is 0 if the embedding shares its memory."""
    return config.layer_weight_count * dtype.itemsize + config.vocab_size * config.hidden_size * (
        4 + embedding_itemsize
    )


def estimate_memory(config: ModelConfig, precision: Precision, stored_dtype: torch.dtype) -> MemoryEstimate:
    """On a CPU, the head is in oneDNN's layout, so even a tied embedding is a separate copy."""
    dtype = getattr(torch, precision)
    return MemoryEstimate(get_weight_bytes(config, dtype, stored_dtype.itemsize), get_page_bytes(config, dtype))


def estimate_throughput(precision: Precision, thread_count: int) -> Throughput:
    return Throughput.from_cores(MULTIPLY_ADDS_PER_CORE, thread_count)


def fit_capacity(config: ModelConfig, dtype: torch.dtype, max_model_len: int, free_bytes: int) -> Capacity:
    """Divide the `free_bytes` that a GPU has before the model is loaded."""
    position_bytes = 4 * max_model_len * (config.head_dim if config.inv_freq else config.hidden_size)
    weight_bytes = get_weight_bytes(config, dtype, 0 if config.tie_word_embeddings else 4) + position_bytes
    available_bytes = free_bytes - weight_bytes
    page_count = int(available_bytes * CACHE_FRACTION) // get_page_bytes(config, dtype)
    if page_count < 1:
        raise ClearheadError(
            f"too little memory on the GPU: {free_bytes >> 20} MiB are free, "
            f"and the weights need {weight_bytes >> 20} MiB"
        )
    row_count = int(available_bytes * ROW_FRACTION) // config.row_bytes // PAGE_SIZE * PAGE_SIZE
    logit_row_count = int(available_bytes * LOGIT_FRACTION) // (LOGIT_BYTES * config.vocab_size)
    return Capacity(
        max_model_len=min(max_model_len, page_count * PAGE_SIZE),
        page_count=page_count,
        max_num_batched_tokens=min(MAX_NUM_BATCHED_TOKENS, max(2 * PAGE_SIZE, row_count)),
        max_logit_rows=min(MAX_LOGIT_ROWS, max(1, logit_row_count)),
    )
