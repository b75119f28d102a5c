"""The memory layouts of the microkernel's operands, and which one each tensor gets."""

from typing import NamedTuple, Self

import torch

from ...config import ModelConfig
from ..base import Precision, Role
from . import target
from .packed_bf16 import PACKED_STEP_BYTES
from .vector import BFLOAT16, BYTE, FLOAT16, FLOAT32, HALF_WIDTH, SHORT, WIDTH

TORCH_DTYPES = {FLOAT32: torch.float32, BFLOAT16: torch.bfloat16, FLOAT16: torch.float16}
DTYPE_CODES = {dtype: code for code, dtype in TORCH_DTYPES.items()}


class Layout(NamedTuple):
    """A panel is [k_size / group_size, column_count, group_size]. A step consumes 32 bits of each input row."""

    input_dtype: int
    weight_dtype: int
    group_size: int
    step_bytes: int
    has_scales: bool = False  # one per column, so the embedding op cannot read this layout
    column_count: int = WIDTH

    @property
    def bytes_per_weight(self) -> float:
        return self.step_bytes / (self.column_count * self.group_size)

    def with_column_count(self, column_count: int) -> Self:
        return self._replace(step_bytes=self.step_bytes * column_count // self.column_count, column_count=column_count)


FLOAT32_LAYOUT = Layout(FLOAT32, FLOAT32, 1, 256)
WIDENED_BFLOAT16 = Layout(FLOAT32, BFLOAT16, 1, 128)
WIDENED_FLOAT16 = Layout(FLOAT32, FLOAT16, 1, 128)
PAIRED_BFLOAT16 = Layout(BFLOAT16, BFLOAT16, 2, 256)
PACKED_BFLOAT16 = Layout(BFLOAT16, BFLOAT16, 2, PACKED_STEP_BYTES, has_scales=True)
# Unsigned inputs, signed weights, int32 sums. Without an instruction for bytes, the same inputs are stored in 16 bits.
INT8 = Layout(BYTE, BYTE, 4, 256, True) if target.HAS_INT8_DOT else Layout(SHORT, BYTE, 2, 128, True)

BFLOAT16_LAYOUT = PAIRED_BFLOAT16 if target.HAS_BFLOAT16_DOT else WIDENED_BFLOAT16
EXACT_LAYOUTS = {torch.float32: FLOAT32_LAYOUT, torch.bfloat16: WIDENED_BFLOAT16, torch.float16: WIDENED_FLOAT16}


def round_up(count: int) -> int:
    return -(-count // WIDTH) * WIDTH


def get_head_size(config: ModelConfig) -> int:
    """Return `head_dim` with its padding."""
    return HALF_WIDTH if config.head_dim <= HALF_WIDTH else round_up(config.head_dim)


def select_weight_layout(precision: Precision, stored_dtype: torch.dtype, role: Role) -> Layout:
    """In float32, 16-bit weights keep their dtype and are widened on load, which is exact."""
    if role == "embedding":  # a token's values are contiguous
        return (BFLOAT16_LAYOUT if precision == "bfloat16" else EXACT_LAYOUTS[stored_dtype]).with_column_count(1)
    if precision == "bfloat16":
        return PACKED_BFLOAT16 if target.HAS_BFLOAT16_DOT else BFLOAT16_LAYOUT
    return INT8 if precision == "int8" else EXACT_LAYOUTS[stored_dtype]


def select_cache_layout(config: ModelConfig, precision: Precision) -> Layout:
    return FLOAT32_LAYOUT if precision == "float32" or config.needs_float32 else BFLOAT16_LAYOUT
