"""The memory and throughput of the CPU kernels."""

import torch

from ...config import PAGE_SIZE, ModelConfig
from ..base import MemoryEstimate, Precision, Throughput
from . import target
from .layouts import TORCH_DTYPES, get_head_size, select_cache_layout, select_weight_layout

MULTIPLY_ADDS_PER_CORE = {"avx512": 7e10, "avx2": 3.5e10, "neon": 2.5e10}  # per second


def get_page_bytes(config: ModelConfig, precision: Precision) -> int:
    itemsize = TORCH_DTYPES[select_cache_layout(config, precision).weight_dtype].itemsize
    return config.cache_layer_count * config.num_key_value_heads * 2 * PAGE_SIZE * get_head_size(config) * itemsize


def estimate_memory(config: ModelConfig, precision: Precision, stored_dtype: torch.dtype) -> MemoryEstimate:
    layout = select_weight_layout(precision, stored_dtype, "head")  # the layers have the same layout
    table_size = config.vocab_size * config.hidden_size
    weight_bytes = (config.layer_weight_count + table_size * config.has_lm_head) * layout.bytes_per_weight
    if layout.has_scales or not (config.tie_word_embeddings and config.has_lm_head):
        weight_bytes += table_size * select_weight_layout(precision, stored_dtype, "embedding").bytes_per_weight
    return MemoryEstimate(int(weight_bytes), get_page_bytes(config, precision))


def estimate_throughput(precision: Precision, thread_count: int) -> Throughput:
    has_dot = {"bfloat16": target.HAS_BFLOAT16_DOT, "int8": target.HAS_INT8_DOT}.get(precision, False)
    return Throughput.from_cores(MULTIPLY_ADDS_PER_CORE[target.NAME] * (1 + has_dot), thread_count)
