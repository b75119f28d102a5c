"""Recompute attention from the queries of the last forward pass, [layers, rows, HEADS, HEAD_DIM], and the KV cache."""

import triton
import triton.language as tl

from .attention import EMPTY_ROW_MAX, LOG2_E, compute_scores, get_page_pointers, load_position_bias, update_row_max
from .common import PAGE_SIZE, multiply_matrices, wait_for_previous_kernel
from .visibility import create_visibility, mask_scores

RECORD_HEADER_SIZE = tl.constexpr(5)


@triton.jit(
    do_not_specialize=[
        *("head_count", "position_count", "first_row", "start", "page_table_offset", "records_offset"),
        *("source_length", "cache_layer_shift"),
    ]
)
def scores_kernel(
    queries: tl.tensor, kv_cache: tl.tensor, scales: tl.tensor, sliding_windows: tl.tensor, metadata: tl.tensor,
    page_masks: tl.tensor, position_bias: tl.tensor, selection: tl.tensor, outputs: tl.tensor,
    head_count: tl.tensor, position_count: tl.tensor, first_row: tl.tensor, start: tl.tensor,
    page_table_offset: tl.tensor, records_offset: tl.tensor, source_length: tl.tensor, cache_layer_shift: tl.tensor,
    query_stride: tl.tensor, cache_stride: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BIAS_WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write masked QKᵀ + bias, [head_count, position_count, keys], of one chunk. A tile is one head and one page.

    `selection` holds (layer, head) pairs, then positions. The chunk begins at the position `start`, in `first_row`.
    """
    wait_for_previous_kernel(PDL)
    head_index, page_index, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_D)
    layer, head = tl.load(selection + 2 * head_index).to(tl.int64), tl.load(selection + 2 * head_index + 1)
    lanes = tl.program_id(2) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    is_lane = lanes < position_count
    positions = tl.load(selection + 2 * head_count + tl.minimum(lanes, position_count - 1))
    rows = first_row + positions - start
    query_offsets = layer * query_stride + (rows * HEADS + head)[:, None] * HEAD_DIM + dims[None, :]
    query = tl.load(queries + query_offsets, (dims < HEAD_DIM)[None, :], 0.0)
    page, kv_head = tl.load(metadata + page_table_offset + page_index), head // (HEADS // KV_HEADS)
    layer_cache = kv_cache + (layer + cache_layer_shift) * cache_stride
    pointers = get_page_pointers(layer_cache, page, kv_head, dims, KV_HEADS, HEAD_DIM)
    scores = compute_scores(query, pointers, dims < HEAD_DIM, tl.load(scales + layer))
    if position_bias is not None:
        scores += load_position_bias(position_bias, head + tl.zeros_like(lanes), positions, page_index, BIAS_WIDTH)
    visibility = create_visibility(
        positions, source_length, tl.load(sliding_windows + layer), metadata, records_offset, start, page_masks
    )
    scores, key_positions = (
        mask_scores(scores, visibility, page_index),
        page_index * PAGE_SIZE + tl.arange(0, PAGE_SIZE),
    )
    output_rows = (head_index * position_count + lanes).to(tl.int64) * (tl.num_programs(1) * PAGE_SIZE)
    tl.store(outputs + output_rows[:, None] + key_positions[None, :], scores, is_lane[:, None])


@triton.jit(do_not_specialize=["column_count"])
def span_sums_kernel(
    queries: tl.tensor, kv_cache: tl.tensor, scales: tl.tensor, sliding_windows: tl.tensor, metadata: tl.tensor,
    page_masks: tl.tensor, records: tl.tensor, outputs: tl.tensor, column_count: tl.tensor,
    query_stride: tl.tensor, cache_stride: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_C: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write [records, layers * HEADS, column_count]: attention whose values are each key's membership in the spans.

    A record is a row, its position, the offsets of its page table and its visibility record, the span count, and
    `start, stop` for `column_count - 1` spans. A tile is one record and the query heads of one KV head of one layer.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    wait_for_previous_kernel(PDL)
    layer, kv_head = (tl.program_id(0) // KV_HEADS).to(tl.int64), tl.program_id(0) % KV_HEADS
    record = records + tl.program_id(1) * (RECORD_HEADER_SIZE + 2 * (column_count - 1))
    row, position, page_table = tl.load(record), tl.load(record + 1), metadata + tl.load(record + 2)
    records_offset, span_count = tl.load(record + 3), tl.load(record + 4)
    lanes, dims, columns = tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_C)[None, :]
    span_starts = tl.load(record + RECORD_HEADER_SIZE + 2 * columns, columns < span_count, 0)
    span_stops = tl.load(record + RECORD_HEADER_SIZE + 2 * columns + 1, columns < span_count, 0)
    query_offsets = layer * query_stride + (row * HEADS + kv_head * GROUP + lanes)[:, None] * HEAD_DIM + dims[None, :]
    query = tl.load(queries + query_offsets, (lanes < GROUP)[:, None] & (dims < HEAD_DIM)[None, :], 0.0)
    scale, sliding_window = tl.load(scales + layer) * LOG2_E, tl.load(sliding_windows + layer)
    positions = position + tl.zeros_like(lanes)
    visibility = create_visibility(positions, 0, sliding_window, metadata, records_offset, position, page_masks)

    row_max, row_sum = tl.full([BLOCK_Q], EMPTY_ROW_MAX, tl.float32), tl.zeros([BLOCK_Q, 1], tl.float32)
    sums = tl.zeros([BLOCK_Q, BLOCK_C], tl.float32)
    for page_index in range(position // PAGE_SIZE + 1):
        page = tl.load(page_table + page_index)
        pointers = get_page_pointers(kv_cache + layer * cache_stride, page, kv_head, dims, KV_HEADS, HEAD_DIM)
        key_positions = page_index * PAGE_SIZE + tl.arange(0, PAGE_SIZE)
        scores = compute_scores(query, pointers, dims < HEAD_DIM, scale)
        scores = mask_scores(scores, visibility, page_index)
        row_max, weights, factor = update_row_max(row_max, scores)
        is_member = ((span_starts <= key_positions[:, None]) & (key_positions[:, None] < span_stops)).to(tl.float32)
        is_member = tl.where(columns == span_count, 1.0 - tl.max(is_member, 1)[:, None], is_member)
        row_sum = row_sum * factor + tl.sum(weights, 1)[:, None]
        sums = multiply_matrices(weights, is_member, sums * factor)
    output_rows = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * GROUP + lanes
    mask = (lanes < GROUP)[:, None] & (columns < column_count)
    tl.store(outputs + output_rows[:, None] * column_count + columns, sums / row_sum, mask)
