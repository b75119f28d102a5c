"""FlashAttention over the paged KV cache.

A query row is one head of one token. Query rows of the same KV head share a tile. Queries are pre-scaled by log2(e),
so the softmax uses exp2.
"""

from typing import NamedTuple

from .compiler import Bytes, Floats, Ints, as_bytes, as_floats, as_ints, kernel, unpack_record
from .metadata import AttentionLayer, StepMetadata, get_key_pointer, get_layer, get_page_table, is_ablated
from .microkernel import CACHE_LINE_BYTES, MAX_TILE_ROWS, call_microkernel
from .scores import adjust_scores, compute_scores, is_page_visible
from .vector import (
    WIDTH,
    copy_bytes,
    exp2,
    get_itemsize,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
    store_as,
    store_head,
)

QUERY_BLOCK_ROWS = 48  # query rows that share one pass over the keys
BLOCK_PAGES = 8  # per update of the online softmax. Key blocks have fixed positions, so the rounding is invariant.
BLOCK_STRIDE = BLOCK_PAGES * WIDTH + 32  # padded to avoid cache set conflicts
INITIAL_MAXIMUM = -(2.0**100)  # finite, so that a fully masked block has the weights exp2(-inf) = 0


def get_scratch_bytes(query_row_count: int, head_size: int) -> int:
    row_words = 2 * max(head_size, WIDTH) + WIDTH + 5
    return 8 * MAX_TILE_ROWS * BLOCK_STRIDE + 4 * query_row_count * row_words + 8 * BLOCK_PAGES


class AttentionOp(NamedTuple):
    step: Bytes
    layer: int
    max_query_rows: int
    output: Bytes  # [rows, output_width], which starts with [head_count, head_size]
    output_width: int


class Workspace(NamedTuple):
    scores: Floats  # [MAX_TILE_ROWS, BLOCK_STRIDE]
    weights: Bytes  # of the same shape, in `query_dtype`
    outputs: Floats  # [query rows, output_stride], not yet divided by the sums
    output_stride: int
    sums: Floats  # [query rows, 64]
    queries: Bytes  # [query rows, head_size]
    rows: Ints  # [query rows]: the row in the batch
    heads: Ints  # [query rows]
    page_indices: Ints  # the block's pages that are visible to the tile
    row_maxima: Floats  # [query rows]


@kernel
def create_workspace(scratch: Bytes, query_row_count: int, head_size: int) -> Workspace:
    scores, output_stride = as_floats(scratch), max(head_size, WIDTH)
    weights = scores + MAX_TILE_ROWS * BLOCK_STRIDE
    outputs = weights + MAX_TILE_ROWS * BLOCK_STRIDE
    sums = outputs + query_row_count * output_stride
    queries = sums + query_row_count * WIDTH
    rows = as_ints(queries + query_row_count * head_size)
    heads = rows + query_row_count
    page_indices = heads + query_row_count
    row_maxima = as_floats(page_indices + BLOCK_PAGES)
    return Workspace(
        scores, as_bytes(weights), outputs, output_stride, sums, as_bytes(queries),
        rows, heads, page_indices, row_maxima,
    )  # fmt: skip


@kernel
def update_softmax(
    step: StepMetadata, layer: AttentionLayer, workspace: Workspace, query_row: int, tile_row: int, page_count: int
) -> None:
    """Convert a query row's scores for one key block to weights, and rescale its state to the new maximum."""
    row, head, previous_max = workspace.rows[query_row], workspace.heads[query_row], workspace.row_maxima[query_row]
    scores, lane_max = workspace.scores + tile_row * BLOCK_STRIDE, splat(previous_max)
    for i in range(page_count):
        page_scores = adjust_scores(step, layer, row, head, workspace.page_indices[i], scores + i * WIDTH)
        lane_max = maximum(page_scores, lane_max)
    workspace.row_maxima[query_row] = row_max = reduce_max(lane_max)
    sums = load(workspace.sums + query_row * WIDTH)
    if previous_max != row_max and previous_max != INITIAL_MAXIMUM:  # the initial state is 0
        rescale, outputs = exp2(splat(previous_max - row_max)), workspace.outputs + query_row * workspace.output_stride
        sums = sums * rescale
        for offset in range(0, step.head_size, WIDTH):
            store(outputs + offset, load(outputs + offset) * rescale)
    for i in range(page_count):
        weights = exp2(load(scores + i * WIDTH) - row_max)
        sums = sums + weights
        store_as(step.query_dtype, workspace.weights, tile_row * BLOCK_STRIDE + i * WIDTH, weights)
    store(workspace.sums + query_row * WIDTH, sums)


@kernel
def process_key_block(
    step: StepMetadata,
    layer: AttentionLayer,
    workspace: Workspace,
    tile_start: int,
    tile_stop: int,
    first_page: int,
    head_keys: Bytes,
    next_keys: Bytes,
) -> None:
    """Update the query rows [tile_start, tile_stop) with one key block. `head_keys` is their KV head in page 0.

    In the first tile, each product prefetches the operand of the next, and the last one prefetches `next_keys`.
    """
    first_row, last_row = workspace.rows[tile_start], workspace.rows[tile_stop - 1]
    page_table, page_count = get_page_table(layer, first_row), 0
    for page in range(first_page, first_page + BLOCK_PAGES):
        if is_page_visible(layer, first_row, last_row, page):
            workspace.page_indices[page_count] = page
            page_count += 1
    if page_count == 0:
        return
    itemsize, prefetch_stride = get_itemsize(step.query_dtype), CACHE_LINE_BYTES if tile_start == 0 else 0
    queries = workspace.queries + tile_start * step.head_size * itemsize
    query_row_count, key_stop = tile_stop - tile_start, layer.visible_ranges[4 * last_row + 3]
    panel_bytes = step.head_bytes * WIDTH // step.head_size
    for i in range(page_count):
        keys = head_keys + page_table[workspace.page_indices[i]] * step.page_bytes
        prefetch_pointer = (
            head_keys
            + page_table[workspace.page_indices[(i + 1) % page_count]] * step.page_bytes
            + (step.head_bytes if i + 1 == page_count else 0)
        )
        compute_scores(
            step, queries, query_row_count, keys, key_stop - workspace.page_indices[i] * WIDTH,
            workspace.scores + i * WIDTH, BLOCK_STRIDE, prefetch_pointer, prefetch_stride,
        )  # fmt: skip
    for query_row in range(tile_start, tile_stop):
        update_softmax(step, layer, workspace, query_row, query_row - tile_start, page_count)
    outputs = workspace.outputs + tile_start * workspace.output_stride
    for i in range(page_count):
        values = head_keys + page_table[workspace.page_indices[i]] * step.page_bytes + step.head_bytes
        prefetch_pointer = (
            next_keys
            if i + 1 == page_count
            else head_keys + page_table[workspace.page_indices[i + 1]] * step.page_bytes + step.head_bytes
        )
        weights = workspace.weights + i * WIDTH * itemsize
        key_count = min(WIDTH, key_stop - workspace.page_indices[i] * WIDTH)
        step_count = (key_count + step.group_size - 1) // step.group_size
        for panel in range(workspace.output_stride // WIDTH):
            stride, offset = BLOCK_STRIDE * itemsize, panel * panel_bytes
            call_microkernel(
                step.value_microkernel, query_row_count, weights, stride, values + offset, step_count,
                outputs + panel * WIDTH, workspace.output_stride, 1, prefetch_pointer + offset, prefetch_stride,
            )  # fmt: skip


@kernel
def gather_queries(
    op: AttentionOp, step: StepMetadata, workspace: Workspace, first_row: int, row_count: int, kv_head: int
) -> int:
    """Initialize a query row per active head and return their count. Write zeros for ablated heads."""
    heads_per_kv_head, queries = step.head_count // step.kv_head_count, get_layer(step, op.layer).queries
    query_bytes = step.head_size * get_itemsize(step.query_dtype)
    count = 0
    for row in range(first_row, first_row + row_count):
        for head in range(kv_head * heads_per_kv_head, (kv_head + 1) * heads_per_kv_head):
            if is_ablated(step, row, op.layer, head):
                for offset in range(head * step.head_size, (head + 1) * step.head_size, WIDTH):
                    store_head(step.query_dtype, op.output, row * op.output_width + offset, splat(0), step.head_size)
                continue
            query = queries + (row * step.head_count + head) * query_bytes
            copy_bytes(workspace.queries + count * query_bytes, query, query_bytes)
            for offset in range(0, step.head_size, WIDTH):
                store(workspace.outputs + count * workspace.output_stride + offset, splat(0))
            store(workspace.sums + count * WIDTH, splat(0))
            workspace.rows[count], workspace.heads[count], workspace.row_maxima[count] = row, head, INITIAL_MAXIMUM
            count += 1
    return count


def compute_attention(operands: Bytes, thread_index: int, thread_count: int, scratch: Bytes) -> None:
    op = unpack_record(AttentionOp, operands)
    step = unpack_record(StepMetadata, op.step)
    layer, block_count = get_layer(step, op.layer), step.query_blocks[0]
    workspace = create_workspace(scratch, op.max_query_rows, step.head_size)
    head_stride = block_count | 1  # odd, so that a thread does not get the same blocks, of unequal cost, in every head
    for item in range(thread_index, head_stride * step.kv_head_count, thread_count):
        kv_head, query_block = divmod(item, head_stride)
        if query_block == block_count:
            continue
        first_row, row_count = step.query_blocks[1 + 2 * query_block], step.query_blocks[2 + 2 * query_block]
        query_row_count = gather_queries(op, step, workspace, first_row, row_count, kv_head)
        head_keys, page_table = get_key_pointer(step, 0, layer, kv_head), get_page_table(layer, first_row)
        next_kv_head, next_query_block = divmod(item + thread_count, head_stride)
        next_page_table = get_page_table(layer, step.query_blocks[1 + 2 * (next_query_block % block_count)])
        page_count = (layer.visible_ranges[4 * (first_row + row_count) - 1] + WIDTH - 1) // WIDTH
        for first_page in range(0, page_count, BLOCK_PAGES):
            next_keys = get_key_pointer(step, next_page_table[0], layer, next_kv_head)
            if first_page + BLOCK_PAGES < page_count:
                next_keys = head_keys + page_table[first_page + BLOCK_PAGES] * step.page_bytes
            for tile_start in range(0, query_row_count, MAX_TILE_ROWS):
                tile_stop = min(tile_start + MAX_TILE_ROWS, query_row_count)
                process_key_block(step, layer, workspace, tile_start, tile_stop, first_page, head_keys, next_keys)
        for query_row in range(query_row_count):
            factor = 1 / reduce_sum(load(workspace.sums + query_row * WIDTH))
            index = workspace.rows[query_row] * op.output_width + workspace.heads[query_row] * step.head_size
            for offset in range(0, step.head_size, WIDTH):
                output = load(workspace.outputs + query_row * workspace.output_stride + offset) * factor
                store_head(step.query_dtype, op.output, index + offset, output, step.head_size)
