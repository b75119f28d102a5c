"""LayerNorm and RMSNorm: as a part of a linear layer, and as an op on the residual stream."""

import math
from typing import NamedTuple

from .compiler import Bytes, Floats, Ints, kernel, unpack_record
from .thread_pool import split_range
from .vector import WIDTH, Vector, load, multiply_add, reduce_sum, select_range, splat, store


class NormOp(NamedTuple):
    row_count: Ints  # [1]
    rows: Floats  # [rows, stride], normalized in place
    stride: int
    width: int  # `stride` without padding
    weight: Floats
    bias: Floats  # null for RMSNorm
    eps: float


@kernel
def compute_norm_statistics(row: Floats, width: int, is_centered: bool, eps: float) -> tuple[float, float]:
    """Return the mean of a zero-padded row (0 unless `is_centered`) and its inverse standard deviation."""
    sums, squares = splat(0), splat(0)
    for offset in range(0, width if is_centered else 0, WIDTH):
        sums = sums + load(row + offset)
    mean = reduce_sum(sums) / width
    for offset in range(0, width, WIDTH):
        x = load(row + offset) - mean
        if offset + WIDTH > width:
            x = select_range(x, 0, width - offset, splat(0))
        squares = multiply_add(x, x, squares)
    return mean, 1 / math.sqrt(reduce_sum(squares) / width + eps)


@kernel
def normalize_vector(x: Vector, mean: float, inverse_std: float, weight: Floats, bias: Floats, offset: int) -> Vector:
    x = (x - mean) * inverse_std * load(weight + offset)
    return x + load(bias + offset) if bias else x


def apply_norm(operands: Bytes, thread_index: int, thread_count: int, scratch: Bytes) -> None:
    op = unpack_record(NormOp, operands)
    for index in range(*split_range(op.row_count[0], thread_index, thread_count)):
        row = op.rows + index * op.stride
        mean, inverse_std = compute_norm_statistics(row, op.width, bool(op.bias), op.eps)
        for offset in range(0, op.stride, WIDTH):
            store(row + offset, normalize_vector(load(row + offset), mean, inverse_std, op.weight, op.bias, offset))
