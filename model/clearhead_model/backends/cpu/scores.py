"""The attention scores of one page of keys: QKᵀ, the position bias, and the masks."""

import math

from .compiler import Bytes, Floats, Ints, as_ints, kernel, to_pointer
from .metadata import AttentionLayer, StepMetadata
from .microkernel import call_microkernel
from .vector import LOG2E, WIDTH, Vector, get_itemsize, load, multiply_add, select_bits, select_range, splat, store


@kernel
def get_page_masks(layer: AttentionLayer, row: int) -> Ints:
    """Return null for a row without a sparse pattern."""
    return as_ints(to_pointer(layer.page_masks[row]))


@kernel
def is_page_visible(layer: AttentionLayer, first_row: int, last_row: int, page: int) -> bool:
    """Return whether `page` may be visible to any of the rows [first_row, last_row] of one sequence."""
    start, stop = page * WIDTH, (page + 1) * WIDTH
    first, last = layer.visible_ranges + 4 * first_row, layer.visible_ranges + 4 * last_row
    if not ((first[0] < stop and start < last[1]) or (first[2] < stop and start < last[3])):
        return False
    if not get_page_masks(layer, first_row):
        return True
    row = first_row
    while row <= last_row and get_page_masks(layer, row)[page] == 0:
        row += 1
    return row <= last_row


@kernel
def compute_scores(
    step: StepMetadata,
    queries: Bytes,
    query_count: int,
    keys: Bytes,
    key_count: int,
    scores: Floats,
    score_stride: int,
    prefetch_pointer: Bytes,
    prefetch_stride: int,
) -> None:
    """Multiply a tile of `queries` by the panels that hold a page's first `key_count` keys."""
    query_bytes, step_count = step.head_size * get_itemsize(step.query_dtype), step.head_size // step.group_size
    for first_key in range(0, min(key_count, WIDTH), step.key_panel_width):
        offset = first_key * step.head_bytes // WIDTH
        call_microkernel(
            step.key_microkernel, query_count, queries, query_bytes, keys + offset, step_count,
            scores + first_key, score_stride, 0, prefetch_pointer + offset, prefetch_stride,
        )  # fmt: skip


@kernel
def adjust_scores(step: StepMetadata, layer: AttentionLayer, row: int, head: int, page: int, scores: Floats) -> Vector:
    """Add the position bias to one page's `scores`, and set those of invisible keys to -inf. Return them too."""
    x, start = load(scores), page * WIDTH
    ranges, page_masks = layer.visible_ranges + 4 * row, get_page_masks(layer, row)
    if layer.position_bias:
        column = min(max(start - step.positions[row] + layer.bias_width // 2, 0), layer.bias_width - WIDTH)
        x = multiply_add(load(layer.position_bias + head * layer.bias_width + column), splat(LOG2E), x)
        store(scores, x)
    if page_masks and page_masks[page] != -1:
        x = select_bits(x, page_masks[page], splat(-math.inf))
        store(scores, x)
    if start < ranges[2] or ranges[3] < start + WIDTH:
        sinks = splat(-math.inf)
        if start < ranges[1]:
            sinks = select_range(x, ranges[0] - start, ranges[1] - start, sinks)
        x = select_range(x, ranges[2] - start, ranges[3] - start, sinks)
        store(scores, x)
    return x
