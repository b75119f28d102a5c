"""The full rows of attention weights for capture, from the queries and keys of the last forward pass."""

import math
from typing import NamedTuple

from .compiler import Bytes, Floats, Ints, kernel, unpack_record
from .metadata import AttentionLayer, StepMetadata, get_key_pointer, get_layer, get_page_table
from .microkernel import CACHE_LINE_BYTES, MAX_TILE_ROWS
from .scores import adjust_scores, compute_scores, is_page_visible
from .thread_pool import split_range
from .vector import WIDTH, copy_bytes, exp2, get_itemsize, load, maximum, reduce_max, reduce_sum, splat, store


class AttentionWeightsOp(NamedTuple):
    step: Bytes
    heads: Ints  # [head_count, 2]: layer, head
    head_count: int
    rows: Ints
    row_count: int
    page_count: int
    output: Floats  # [head_count, row_count, page_count * 64]


@kernel
def apply_softmax(
    step: StepMetadata, layer: AttentionLayer, row: int, head: int, scores: Floats, page_count: int
) -> None:
    """The scores of a page that `row` does not see may be uninitialized."""
    lane_max, sums = splat(-math.inf), splat(0)
    for page in range(page_count):
        if is_page_visible(layer, row, row, page):
            lane_max = maximum(adjust_scores(step, layer, row, head, page, scores + page * WIDTH), lane_max)
    row_max = reduce_max(lane_max)
    for page in range(page_count):
        weights = exp2(load(scores + page * WIDTH) - row_max) if is_page_visible(layer, row, row, page) else splat(0)
        sums = sums + weights
        store(scores + page * WIDTH, weights)
    factor = 1 / reduce_sum(sums)
    for offset in range(0, page_count * WIDTH, WIDTH):
        store(scores + offset, load(scores + offset) * factor)


def compute_attention_weights(operands: Bytes, thread_index: int, thread_count: int, scratch: Bytes) -> None:
    op = unpack_record(AttentionWeightsOp, operands)
    step = unpack_record(StepMetadata, op.step)
    heads_per_kv_head = step.head_count // step.kv_head_count
    query_bytes = step.head_size * get_itemsize(step.query_dtype)
    key_count = op.page_count * WIDTH
    tile_start, stop = split_range(op.head_count * op.row_count, thread_index, thread_count)
    while tile_start < stop:
        layer_index = op.heads[tile_start // op.row_count * 2]
        kv_head = op.heads[tile_start // op.row_count * 2 + 1] // heads_per_kv_head
        layer = get_layer(step, layer_index)
        head_keys = next_keys = get_key_pointer(step, 0, layer, kv_head)
        tile_stop, first_row, last_row = tile_start, op.rows[op.row_count - 1], op.rows[0]
        while tile_stop < stop:
            head_id, row = op.heads + tile_stop // op.row_count * 2, op.rows[tile_stop % op.row_count]
            next_keys = get_key_pointer(step, 0, get_layer(step, head_id[0]), head_id[1] // heads_per_kv_head)
            if (
                tile_stop - tile_start == MAX_TILE_ROWS
                or head_id[0] != layer_index
                or head_id[1] // heads_per_kv_head != kv_head
            ):
                break
            query = layer.queries + (row * step.head_count + head_id[1]) * query_bytes
            copy_bytes(scratch + (tile_stop - tile_start) * query_bytes, query, query_bytes)
            tile_stop, first_row, last_row = tile_stop + 1, min(first_row, row), max(last_row, row)
        page_table = get_page_table(layer, first_row)
        for page in range(op.page_count):
            if is_page_visible(layer, first_row, last_row, page):
                keys = head_keys + page_table[page] * step.page_bytes
                output = op.output + tile_start * key_count + page * WIDTH
                prefetch_keys = head_keys if page + 1 < op.page_count else next_keys
                prefetch_pointer = prefetch_keys + page_table[(page + 1) % op.page_count] * step.page_bytes
                compute_scores(
                    step, scratch, tile_stop - tile_start, keys, WIDTH,
                    output, key_count, prefetch_pointer, CACHE_LINE_BYTES,
                )  # fmt: skip
        for query_row in range(tile_start, tile_stop):
            row, head = op.rows[query_row % op.row_count], op.heads[query_row // op.row_count * 2 + 1]
            apply_softmax(step, layer, row, head, op.output + query_row * key_count, op.page_count)
        tile_start = tile_stop
