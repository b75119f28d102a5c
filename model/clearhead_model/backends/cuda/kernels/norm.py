"""The embedding, the residual stream and its norms.

A fused RMSNorm has two halves. The kernel that writes the residual stream also stores its product with the norm's
weight, and partial sums of its squares. The next linear layer multiplies its result by the inverse RMS.
"""

import triton
import triton.language as tl

from .common import sum_pairwise, wait_for_previous_kernel

SQUARE_GROUP_LEVELS = tl.constexpr(4)
SQUARE_GROUP_SIZE = tl.constexpr(1 << SQUARE_GROUP_LEVELS.value)  # columns per partial sum: the narrowest tile


@triton.jit
def load_vector(vector: tl.tensor, columns: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Return [1, columns] of an optional bias or norm weight, or 0."""
    return 0.0 if vector is None else tl.load(vector + columns, columns < N, 0.0)[None, :]


@triton.jit
def store_hidden_states(
    values: tl.tensor, hidden_states: tl.tensor, scaled: tl.tensor, partial_squares: tl.tensor,
    norm_weights: tl.tensor, rows: tl.tensor, columns: tl.tensor, row_count: tl.tensor, N: tl.constexpr,
) -> None:  # fmt: skip
    """Store a tile of the residual stream and, if `scaled` is given, the first half of the next RMSNorm."""
    GROUP_COUNT: tl.constexpr = (N + SQUARE_GROUP_SIZE - 1) // SQUARE_GROUP_SIZE
    TILE_GROUPS: tl.constexpr = values.shape[1] // SQUARE_GROUP_SIZE
    is_row = (rows < row_count)[:, None]
    offsets, mask = rows[:, None] * N + columns[None, :], is_row & (columns < N)[None, :]
    tl.store(hidden_states + offsets, values, mask)
    if scaled is not None:
        tl.store(scaled + offsets, values * norm_weights, mask)
        groups = (tl.program_id(1) * TILE_GROUPS + tl.arange(0, TILE_GROUPS))[None, :]
        sums = sum_pairwise(tl.where(mask, values * values, 0.0), SQUARE_GROUP_LEVELS)
        tl.store(partial_squares + rows[:, None] * GROUP_COUNT + groups, sums, is_row & (groups < GROUP_COUNT))


@triton.jit
def load_partial_squares(
    partial_squares: tl.tensor, rows: tl.tensor, row_count: tl.tensor, K: tl.constexpr, LEVELS: tl.constexpr
) -> tl.tensor:
    """Return [rows, 2**LEVELS], padded with zeros."""
    GROUP_COUNT: tl.constexpr = (K + SQUARE_GROUP_SIZE - 1) // SQUARE_GROUP_SIZE
    groups = tl.arange(0, 1 << LEVELS)[None, :]
    mask = (rows < row_count)[:, None] & (groups < GROUP_COUNT)
    return tl.load(partial_squares + rows[:, None] * GROUP_COUNT + groups, mask, 0.0)


@triton.jit
def compute_inverse_rms(squares: tl.tensor, eps: tl.tensor, K: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """Return [rows, 1] from the 2**LEVELS columns of `squares`, which cover K values."""
    return tl.rsqrt(sum_pairwise(squares, LEVELS) / K + eps)


@triton.jit(do_not_specialize=["row_count"])
def embedding_kernel(
    token_ids: tl.tensor, previous_token_ids: tl.tensor, position_ids: tl.tensor,
    token_table: tl.tensor, position_table: tl.tensor,
    hidden_states: tl.tensor, scaled: tl.tensor, partial_squares: tl.tensor, norm_weight: tl.tensor,
    row_count: tl.tensor, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel(PDL)
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    ids, is_column = tl.load(token_ids + rows, rows < row_count, 0), (columns < N)[None, :]
    ids = tl.where(ids < 0, tl.load(previous_token_ids - 1 - ids, ids < 0, 0), ids)
    ids = tl.maximum(ids, 0).to(tl.int64)  # the previous step gives -1 for a request that failed
    values = tl.load(token_table + ids[:, None] * N + columns[None, :], is_column, 0.0).to(tl.float32)
    if position_table is not None:
        position = tl.load(position_ids + rows, rows < row_count, 0)
        values += tl.load(position_table + position[:, None] * N + columns[None, :], is_column, 0.0)
    norm_weights = load_vector(norm_weight, columns, N)
    store_hidden_states(values, hidden_states, scaled, partial_squares, norm_weights, rows, columns, row_count, N)


@triton.jit
def norm_kernel(
    hidden_states: tl.tensor, row_indices: tl.tensor, weight: tl.tensor, bias: tl.tensor, outputs: tl.tensor,
    eps: tl.tensor, IN_PLACE: tl.constexpr, N: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write one row in the dtype of `outputs`: after LayerNorm if there is a `bias`, or RMSNorm if there is a `weight`.

    `row_indices` optionally selects the input rows. If IN_PLACE, the result also replaces the row of `hidden_states`.
    """
    row, columns = tl.program_id(0), tl.arange(0, BLOCK_N)
    weights, biases = load_vector(weight, columns, N), load_vector(bias, columns, N)
    wait_for_previous_kernel(PDL)
    source_row, mask = row if row_indices is None else tl.load(row_indices + row), (columns < N)[None, :]
    pointers = hidden_states + source_row * N + columns[None, :]
    values = tl.load(pointers, mask, 0.0)
    if bias is not None:
        values = tl.where(mask, values - tl.sum(values) / N, 0.0)
    if weight is not None:
        values = values * tl.rsqrt(tl.sum(values * values) / N + eps) * weights + biases
    tl.store(outputs + row * N + columns[None, :], values, mask)
    if IN_PLACE:
        tl.store(pointers, values, mask)
