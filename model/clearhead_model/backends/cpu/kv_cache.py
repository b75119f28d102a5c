"""The rotary embedding, and the write of queries to their layer's buffer and of keys and values to the KV cache."""

import math
from typing import NamedTuple

from .compiler import Bytes, Floats, kernel, unpack_record
from .metadata import StepMetadata, get_key_pointer, get_layer
from .thread_pool import split_range
from .vector import (
    WIDTH,
    copy_strided,
    get_itemsize,
    load,
    load_head,
    multiply_add,
    reduce_sum,
    splat,
    store_as,
    store_head,
    swap_pairs,
)


class RopeOp(NamedTuple):
    step: Bytes
    layer: int
    source: Floats  # [rows, source_width], which starts with [source_head_count, head_size]
    source_width: int
    source_head_count: int
    query_head_count: int  # the source's first heads; keys and then values follow, if it has any
    norm_weights: Floats  # [2, head_size padded to 64], or null
    head_dim: int  # without padding
    eps: float
    cos_sin_cache: Floats  # [max_model_len, 2, head_size padded to 64], or null
    scale: float  # of the queries


@kernel
def normalize_and_rotate(op: RopeOp, step: StepMetadata, row: int, x: Floats, is_key: bool, destination: Bytes) -> None:
    """Apply the optional RMSNorm and RoPE to one query or key."""
    factor, table_width = 1.0 if is_key else op.scale, max(step.head_size, WIDTH)
    if op.norm_weights:
        squares = splat(0)
        for offset in range(0, step.head_size, WIDTH):
            y = load_head(x + offset, step.head_size)
            squares = multiply_add(y, y, squares)
        factor /= math.sqrt(reduce_sum(squares) / op.head_dim + op.eps)
    for offset in range(0, step.head_size, WIDTH):
        y = load_head(x + offset, step.head_size)
        if op.norm_weights:
            y = y * load(op.norm_weights + is_key * table_width + offset)
        if op.cos_sin_cache:
            cos = op.cos_sin_cache + step.positions[row] * 2 * table_width + offset
            y = y * load(cos) + swap_pairs(y) * load(cos + table_width)
        store_head(step.cache_dtype if is_key else step.query_dtype, destination, offset, y * factor, step.head_size)


@kernel
def store_value(step: StepMetadata, x: Floats, values: Bytes, page_offset: int, scratch: Bytes) -> None:
    itemsize, panel_width = get_itemsize(step.cache_dtype), min(step.head_size, WIDTH)
    for offset in range(0, step.head_size, WIDTH):
        y, panel = load_head(x + offset, step.head_size), values + offset * WIDTH * itemsize
        if step.group_size == 1:
            store_head(step.cache_dtype, panel, page_offset * panel_width, y, step.head_size)
        else:
            group, group_offset = divmod(page_offset, step.group_size)
            destination = panel + (group * panel_width * step.group_size + group_offset) * itemsize
            store_as(step.cache_dtype, scratch, 0, y)
            copy_strided(destination, itemsize * step.group_size, scratch, itemsize, panel_width, itemsize)


def apply_rope_and_store_kv(operands: Bytes, thread_index: int, thread_count: int, scratch: Bytes) -> None:
    op = unpack_record(RopeOp, operands)
    step = unpack_record(StepMetadata, op.step)
    layer, group_bytes = get_layer(step, op.layer), get_itemsize(step.cache_dtype) * step.group_size
    for index in range(*split_range(step.row_count[0] * op.source_head_count, thread_index, thread_count)):
        row, head = divmod(index, op.source_head_count)
        x = op.source + row * op.source_width + head * step.head_size
        if head < op.query_head_count:
            query = layer.queries + (row * step.head_count + head) * step.head_size * get_itemsize(step.query_dtype)
            normalize_and_rotate(op, step, row, x, False, query)
            continue
        page, page_offset = divmod(step.slot_mapping[row], WIDTH)
        is_value, kv_head = divmod(head - op.query_head_count, step.kv_head_count)
        keys = get_key_pointer(step, page, layer, kv_head)
        if is_value:
            store_value(step, x, keys + step.head_bytes, page_offset, scratch)
        else:
            normalize_and_rotate(op, step, row, x, True, scratch)
            panel, column = divmod(page_offset, step.key_panel_width)
            destination = keys + panel * step.key_panel_width * step.head_bytes // WIDTH + column * group_bytes
            step_bytes, group_count = step.key_panel_width * group_bytes, step.head_size // step.group_size
            copy_strided(destination, step_bytes, scratch, group_bytes, group_count, group_bytes)
