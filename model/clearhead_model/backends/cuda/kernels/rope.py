"""The rotary embedding and the write to one layer's KV cache, [pages, 2 * KV_HEADS, PAGE_SIZE, HEAD_DIM]."""

import triton
import triton.language as tl

from .common import PAGE_SIZE, split_column_pairs, wait_for_previous_kernel


@triton.jit
def load_rope_operands(
    positions: tl.tensor, slot_mapping: tl.tensor, cos_sin_cache: tl.tensor,
    rows: tl.tensor, dims: tl.tensor, is_row: tl.tensor, HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return each row's cache slot, which is -1 for padding, and [rows, dims] of alternating cosines and sines."""
    WIDTH: tl.constexpr = HEAD_DIM + HEAD_DIM % 2
    slots, cos_sin = tl.load(slot_mapping + rows, is_row, -1), 0.0
    if cos_sin_cache is not None:
        position = tl.load(positions + rows, is_row, 0)
        cos_sin = tl.load(cos_sin_cache + position[:, None] * WIDTH + dims[None, :], (dims < WIDTH)[None, :], 0.0)
    return slots, cos_sin


@triton.jit
def rotate_and_store(
    values: tl.tensor, cos_sin: tl.tensor, queries: tl.tensor, kv_cache: tl.tensor,
    rows: tl.tensor, slots: tl.tensor, heads: tl.tensor, dims: tl.tensor, is_column: tl.tensor,
    HAS_ROPE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """`heads` and `dims` identify each column of `values`. Heads count the queries, then the keys, then the values."""
    if HAS_ROPE:
        cos, sin = split_column_pairs(cos_sin)
        even, odd = split_column_pairs(values)
        rotated = tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), values.shape)
        values = tl.where((heads < HEADS + KV_HEADS)[None, :], rotated, values)
    values, mask = values.to(queries.dtype.element_ty), (slots >= 0)[:, None] & is_column[None, :]
    query_offsets = rows[:, None] * (HEADS * HEAD_DIM) + (heads * HEAD_DIM + dims)[None, :]
    tl.store(queries + query_offsets, values, mask & (heads < HEADS)[None, :])
    slot_offsets = ((slots // PAGE_SIZE).to(tl.int64) * (2 * KV_HEADS * PAGE_SIZE) + slots % PAGE_SIZE) * HEAD_DIM
    cache_offsets = slot_offsets[:, None] + ((heads - HEADS) * (PAGE_SIZE * HEAD_DIM) + dims)[None, :]
    tl.store(kv_cache + cache_offsets, values, mask & (heads >= HEADS)[None, :])


@triton.jit(do_not_specialize=["row_count"])
def rope_kernel(
    qkv: tl.tensor, qk_norm_weights: tl.tensor, eps: tl.tensor,
    positions: tl.tensor, slot_mapping: tl.tensor, cos_sin_cache: tl.tensor, queries: tl.tensor, kv_cache: tl.tensor,
    row_count: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A tile is one whole head, which the optional RMSNorm of queries and keys needs."""
    rows, head, dims = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(1), tl.arange(0, BLOCK_D)
    is_row, is_dim = rows < row_count, dims < HEAD_DIM
    slots, cos_sin = load_rope_operands(positions, slot_mapping, cos_sin_cache, rows, dims, is_row, HEAD_DIM)
    if qk_norm_weights is not None:
        weights = tl.load(qk_norm_weights + tl.where(head < HEADS, 0, HEAD_DIM) + dims, is_dim, 0.0)[None, :]
    wait_for_previous_kernel(PDL)
    offsets = (rows * (HEADS + 2 * KV_HEADS) + head)[:, None] * HEAD_DIM + dims[None, :]
    values = tl.load(qkv + offsets, is_row[:, None] & is_dim[None, :], 0.0)
    if qk_norm_weights is not None:
        normalized = values * tl.rsqrt(tl.sum(values * values, 1) / HEAD_DIM + eps)[:, None] * weights
        values = tl.where(head < HEADS + KV_HEADS, normalized, values)
    rotate_and_store(
        values, cos_sin, queries, kv_cache, rows, slots, head + tl.zeros_like(dims), dims, is_dim,
        cos_sin_cache is not None, HEADS, KV_HEADS, HEAD_DIM,
    )  # fmt: skip
