"""Paged FlashAttention: causal, bidirectional and cross-attention, for prefill and decode.

Keys are divided into segments at fixed positions. Each segment's softmax state is computed from scratch, and the states
are merged in order. So one program can process all of a row's segments, or one program each, with the same bits.
"""

import triton
import triton.language as tl

from .common import PAGE_SIZE, multiply_matrices, prefetch_to_l2, wait_for_previous_kernel
from .visibility import (
    SEGMENT_PAGES,
    Visibility,
    create_visibility,
    get_key_stop,
    get_page_offset,
    list_visible_pages,
    mask_scores,
)

LOG2_E = tl.constexpr(1.4426950408889634)
ITEM_SIZE = tl.constexpr(9)  # int32 fields of a work item; `metadata.py` lists them
MERGE_UNROLL = tl.constexpr(8)
# The row maximum of an empty state. It is finite, so that masked keys and empty segments leave a state unchanged.
EMPTY_ROW_MAX = tl.constexpr(-1e30)


@triton.jit
def get_page_pointers(
    kv_cache: tl.tensor, page: tl.tensor, kv_head: tl.tensor, dims: tl.tensor,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return [PAGE_SIZE, dims] pointers to keys. The values follow KV_HEADS * PAGE_SIZE * HEAD_DIM elements later."""
    first_key = kv_cache + (page.to(tl.int64) * (2 * KV_HEADS) + kv_head) * (PAGE_SIZE * HEAD_DIM)
    return first_key + tl.arange(0, PAGE_SIZE)[:, None] * HEAD_DIM + dims[None, :]


@triton.jit
def compute_scores(query: tl.tensor, key_pointers: tl.tensor, is_dim: tl.tensor, scale: tl.tensor) -> tl.tensor:
    keys = tl.load(key_pointers, is_dim[None, :], 0.0)
    return multiply_matrices(query, tl.trans(keys), tl.zeros([query.shape[0], PAGE_SIZE], tl.float32)) * scale


@triton.jit
def load_position_bias(
    position_bias: tl.tensor, heads: tl.tensor, positions: tl.tensor, page_index: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return [rows, PAGE_SIZE] from [heads, WIDTH]. `heads` and `positions` have one entry per row."""
    distances = page_index * PAGE_SIZE + tl.arange(0, PAGE_SIZE)[None, :] - positions[:, None]
    columns = tl.minimum(tl.maximum(distances + WIDTH // 2, 0), WIDTH - 1)
    return tl.load(position_bias + heads[:, None] * WIDTH + columns)


@triton.jit
def update_row_max(row_max: tl.tensor, scores: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax in base 2. Return the row maximum, the weights, and the factor for older sums."""
    new_row_max = tl.maximum(row_max, tl.max(scores, 1))
    return new_row_max, tl.exp2(scores - new_row_max[:, None]), tl.exp2(row_max - new_row_max)[:, None]


@triton.jit
def create_state(ROWS: tl.constexpr, BLOCK_D: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return an empty softmax state: the row maximum, the sum of weights, and the weighted sum of values."""
    return (
        tl.full([ROWS], EMPTY_ROW_MAX, tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, BLOCK_D], tl.float32),
    )


@triton.jit
def merge_states(
    row_max: tl.tensor, row_sum: tl.tensor, output: tl.tensor,
    other_max: tl.tensor, other_sum: tl.tensor, other_output: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    new_max = tl.maximum(row_max, other_max)
    factor, other_factor = tl.exp2(row_max - new_max), tl.exp2(other_max - new_max)
    new_output = output * factor[:, None] + other_output * other_factor[:, None]
    return new_max, row_sum * factor + other_sum * other_factor, new_output


@triton.jit
def attend_to_segment(
    query: tl.tensor, kv_cache: tl.tensor, page_table: tl.tensor, kv_head: tl.tensor, segment: tl.tensor,
    visibility: Visibility, start: tl.tensor, stop: tl.tensor,
    scale: tl.tensor, position_bias: tl.tensor, heads: tl.tensor,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BIAS_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return the state of the rows, whose positions lie in [start, stop). Pages that no row sees are skipped."""
    BLOCK_Q: tl.constexpr = query.shape[0]
    dims, key_stop = tl.arange(0, query.shape[1]), get_key_stop(visibility, stop - 1)
    start_page = tl.maximum(segment * SEGMENT_PAGES, (start + 1 - visibility.sliding_window) // PAGE_SIZE)
    stop_page = tl.minimum((segment + 1) * SEGMENT_PAGES, tl.cdiv(key_stop, PAGE_SIZE))
    page_count, page_list = list_visible_pages(visibility, start_page, stop_page)
    # Every row sees the keys in this range, so its pages need no mask.
    shared_start = stop - visibility.sliding_window
    shared_stop = tl.where(visibility.has_records, 0, get_key_stop(visibility, start))

    row_max, _, output = create_state(BLOCK_Q, query.shape[1])
    row_sums = tl.zeros([BLOCK_Q, 16], tl.float32)  # a product with ones sums in the same order for every BLOCK_Q
    ones = tl.full([PAGE_SIZE, 16], 1.0, tl.float32).to(query.dtype)
    for index in range(page_count):
        page_index = start_page + get_page_offset(page_list, index)
        pointers = get_page_pointers(kv_cache, tl.load(page_table + page_index), kv_head, dims, KV_HEADS, HEAD_DIM)
        first_key = page_index * PAGE_SIZE
        scores = compute_scores(query, pointers, dims < HEAD_DIM, scale)
        if position_bias is not None:
            scores += load_position_bias(position_bias, heads, visibility.positions, page_index, BIAS_WIDTH) * LOG2_E
        # Slots past `key_stop` may hold NaN from the page's previous owner, and 0 * NaN is NaN.
        value_mask = (first_key + tl.arange(0, PAGE_SIZE) < key_stop)[:, None] & (dims < HEAD_DIM)[None, :]
        values = tl.load(pointers + KV_HEADS * PAGE_SIZE * HEAD_DIM, value_mask, 0.0)
        if (first_key < shared_start) | (first_key + PAGE_SIZE > shared_stop):
            scores = mask_scores(scores, visibility, page_index)
        row_max, weights, factor = update_row_max(row_max, scores)
        weights = weights.to(query.dtype)
        row_sums = multiply_matrices(weights, ones, row_sums * factor)
        output = multiply_matrices(weights, values, output * factor)
    return row_max, tl.max(row_sums, 1), output


@triton.jit
def merge_partial_states(
    partial_stats: tl.tensor, partial_outputs: tl.tensor, first_partial: tl.tensor, segment_count: tl.tensor,
    heads: tl.tensor, is_head: tl.tensor, HEADS: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return [heads, BLOCK_D]. The loads bypass L1, since other programs of this launch wrote the data."""
    row_max, row_sum, output = create_state(heads.shape[0], BLOCK_D)
    for first_segment in range(0, segment_count, MERGE_UNROLL):
        for offset in tl.static_range(MERGE_UNROLL):  # unrolled, so that the loads overlap
            segments = tl.where(is_head, first_segment + offset, segment_count)
            indices, mask = (first_partial + segments) * HEADS + heads, segments < segment_count
            other_max = tl.load(partial_stats + 2 * indices, mask, EMPTY_ROW_MAX, cache_modifier=".cg")
            other_sum = tl.load(partial_stats + 2 * indices + 1, mask, 0.0, cache_modifier=".cg")
            offsets = indices[:, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
            other_output = tl.load(partial_outputs + offsets, mask[:, None], 0.0, cache_modifier=".cg")
            row_max, row_sum, output = merge_states(row_max, row_sum, output, other_max, other_sum, other_output)
    return output / row_sum[:, None]


@triton.jit
def store_attention_output(
    values: tl.tensor, outputs: tl.tensor, rows: tl.tensor, heads: tl.tensor, is_lane: tl.tensor,
    ablation_flags: tl.tensor, ablation_offset: tl.tensor, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    dims = tl.arange(0, values.shape[1])[None, :]
    is_ablated = tl.load(ablation_flags + heads, tl.where(is_lane, ablation_offset, -1) >= 0, 0) != 0
    values = tl.where(is_ablated[:, None], 0.0, values)
    tl.store(outputs + (rows * HEADS + heads)[:, None] * HEAD_DIM + dims, values, is_lane[:, None] & (dims < HEAD_DIM))


@triton.jit(do_not_specialize=["layer_index", "sliding_window"])
def attention_kernel(
    queries: tl.tensor, kv_cache: tl.tensor, outputs: tl.tensor, work_list: tl.tensor, page_masks: tl.tensor,
    partial_stats: tl.tensor, partial_outputs: tl.tensor, arrival_counts: tl.tensor,
    layer_index: tl.tensor, sliding_window: tl.tensor, scale: tl.tensor, position_bias: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BIAS_WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr, THREADS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A work item is consecutive tokens of one request, times the query heads that share one KV head.

    The grid is fixed, as a graph requires, so each program loops over a subset of the items. `scale` includes log2(e).
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, lanes, dims = tl.program_id(0), tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_D)
    heads, item_count = kv_head * GROUP + lanes % GROUP, tl.load(work_list)
    tables = work_list + 1 + item_count * ITEM_SIZE
    for item_index in range(tl.program_id(1), item_count, tl.num_programs(1)):
        item = work_list + 1 + item_index * ITEM_SIZE
        first_row, start, stop = tl.load(item), tl.load(item + 1), tl.load(item + 2)
        page_table, records_offset, ablation_offset = tables + tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
        source_length, own_segment, first_partial = tl.load(item + 6), tl.load(item + 7), tl.load(item + 8)
        rows, is_lane = first_row + lanes // GROUP, start + lanes // GROUP < stop
        visibility = create_visibility(
            tl.minimum(start + lanes // GROUP, stop - 1), source_length, sliding_window, tables, records_offset, start,
            page_masks,
        )  # fmt: skip
        ablation_flags, is_split = tables + ablation_offset + layer_index * HEADS, own_segment >= 0
        key_stop, first_segment = get_key_stop(visibility, stop - 1), tl.maximum(own_segment, 0)
        segment_count = tl.cdiv(key_stop, SEGMENT_PAGES * PAGE_SIZE)
        if PDL:  # the first segment's keys and values, which the weights have evicted from L2 since the last step
            threads = tl.arange(0, THREADS)
            page_indices = first_segment * SEGMENT_PAGES + threads // 2
            is_old = page_indices * PAGE_SIZE < key_stop - (stop - start)
            mask = (threads < 2 * SEGMENT_PAGES) & is_old & (item_index == tl.program_id(1))
            halves = tl.load(page_table + page_indices, mask, 0).to(tl.int64) * 2 + threads % 2
            page_bytes = PAGE_SIZE * HEAD_DIM * kv_cache.dtype.element_ty.primitive_bitwidth // 8
            prefetch_to_l2(kv_cache + (halves * KV_HEADS + kv_head) * (PAGE_SIZE * HEAD_DIM), page_bytes, mask)
        wait_for_previous_kernel(PDL)

        query_offsets = (rows * HEADS + heads)[:, None] * HEAD_DIM + dims[None, :]
        query = tl.load(queries + query_offsets, is_lane[:, None] & (dims < HEAD_DIM)[None, :], 0.0)
        row_max, row_sum, output = create_state(BLOCK_Q, BLOCK_D)
        for segment in range(first_segment, tl.where(is_split, own_segment + 1, segment_count)):
            other_max, other_sum, other_output = attend_to_segment(
                query, kv_cache, page_table, kv_head, segment, visibility, start, stop,
                scale, position_bias, heads, KV_HEADS, HEAD_DIM, BIAS_WIDTH,
            )  # fmt: skip
            row_max, row_sum, output = merge_states(row_max, row_sum, output, other_max, other_sum, other_output)

        if is_split:  # the item is one token. The program that arrives last merges the states.
            indices = (first_partial + own_segment) * HEADS + heads
            tl.store(partial_stats + 2 * indices, row_max, is_lane)
            tl.store(partial_stats + 2 * indices + 1, row_sum, is_lane)
            tl.store(partial_outputs + indices[:, None] * BLOCK_D + dims[None, :], output, is_lane[:, None])
            tl.debug_barrier()  # one thread performs the atomic, which must release the stores of all threads
            arrival_count = arrival_counts + first_partial * KV_HEADS + kv_head
            if tl.atomic_add(arrival_count, 1, sem="acq_rel") == segment_count - 1:
                tl.store(arrival_count, 0)
                group_heads, is_head = kv_head * GROUP + tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_G) < GROUP
                merged = merge_partial_states(
                    partial_stats, partial_outputs, first_partial, segment_count, group_heads, is_head, HEADS, BLOCK_D
                )
                store_attention_output(
                    merged, outputs, first_row, group_heads, is_head, ablation_flags, ablation_offset, HEADS, HEAD_DIM
                )
        else:
            store_attention_output(
                output / row_sum[:, None], outputs, rows, heads, is_lane, ablation_flags, ablation_offset,
                HEADS, HEAD_DIM,
            )  # fmt: skip
