"""A linear layer, fused with the preceding norm and the following activation or residual addition."""

import math
from typing import NamedTuple

from .compiler import Bytes, Floats, Ints, as_bytes, as_floats, kernel, unpack_record
from .microkernel import CACHE_LINE_BYTES, MAX_SINGLE_STRIP_ROWS, MAX_TILE_ROWS, call_microkernel
from .norm import compute_norm_statistics, normalize_vector
from .packed_bf16 import unpack_panel
from .thread_pool import LINE_WORDS, atomic_add, atomic_load, split_range
from .vector import (
    BYTE,
    LOG2E,
    WIDTH,
    Vector,
    absolute,
    apply_hadamard,
    exp2,
    get_itemsize,
    load,
    load_as,
    load_difference,
    maximum,
    reduce_max,
    splat,
    store,
    store_as,
    store_bytes,
    store_shorts,
)

IDENTITY, SILU, GELU, GELU_TANH, RELU = range(5)

MAX_BLOCK_ROWS, MIN_BLOCK_ROWS = 264, 48  # rows that share one pass over the weights
BLOCK_BYTES = 400_000  # their inputs should stay in the L2 cache
MAX_SLICE_STEPS = 384  # of a panel: a slice and the next one, which is prefetched, should stay in the L2 cache
SLICE_STEPS_PER_TILE = 64  # few tiles are bound by memory, which is read fastest nearly in order
PREFETCH_DISTANCE = 4096  # bytes, if a block reads each panel only once
MAX_VISITED_PARTITIONS = 4  # per thread, including its own
MIN_TASKS_TO_PREPARE = 3  # stealing fewer would not repay the preparation of another partition's rows
MIN_TILES_TO_UNPACK = 8  # from this many tiles per block, it is faster to unpack a panel once for all of them


class LinearOp(NamedTuple):
    microkernel: int
    unpacked_microkernel: int  # for unpacked panels if the weights are packed, else 0
    row_count: Ints  # [1]
    row_indices: Ints  # the source rows, or null for all
    source: Bytes  # [rows, k_size]
    source_dtype: int
    input_width: int  # `k_size` without padding
    k_size: int
    norm_weight: Floats  # null without a norm
    norm_bias: Floats  # null for RMSNorm
    eps: float
    input_dtype: int  # of the microkernel
    weights: Bytes  # [panel_count]; if gated, gate and up panels alternate
    panel_count: int
    panel_bytes: int
    scales: Floats  # of each column, or null
    zero_point_sums: Floats  # int8 only: the int32 contribution of the inputs' zero point to each column
    bias: Floats
    activation: int
    is_gated: int
    accumulate: int
    output: Bytes  # [rows, output_width]
    output_dtype: int
    output_width: int
    cursors: Ints  # [threads, LINE_WORDS]: the next task of each partition, 0 at the start


def get_scratch_bytes(k_size: int) -> int:
    block = max(BLOCK_BYTES, MIN_BLOCK_ROWS * 4 * k_size)
    return 4 * ((2 * MAX_BLOCK_ROWS + 5) * WIDTH + k_size) + 2 * WIDTH * k_size + block


@kernel
def sigmoid(x: Vector) -> Vector:
    return splat(1) / (exp2(maximum(splat(-80), x) * -LOG2E) + 1)


@kernel
def compute_normal_tail(x: Vector) -> Vector:
    """P(Z > |x|), by Abramowitz and Stegun's 7.1.26."""
    t = splat(1) / (absolute(x) * (0.3275911 / math.sqrt(2)) + 1)
    series = ((((t * 1.061405429 - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592) * t
    return series * exp2(x * x * (-LOG2E / 2)) * 0.5


@kernel
def apply_activation(activation: int, x: Vector) -> Vector:
    if activation == IDENTITY:
        return x
    if activation == RELU:
        return maximum(splat(0), x)
    if activation == GELU:
        return maximum(splat(0), x) - absolute(x) * compute_normal_tail(x)
    return x * sigmoid(x if activation == SILU else (x * x * 0.044715 + 1) * x * (2 * math.sqrt(2 / math.pi)))


@kernel
def prepare_row(op: LinearOp, row: Bytes, destination: Bytes, rotated: Floats) -> float:
    """Normalize a row and convert it to `input_dtype`. Return its quantization scale.

    int8 rows get a Hadamard rotation, as the weights did, so that outliers do not dominate the row's single scale.
    """
    mean, inverse_std, abs_max = 0.0, 1.0, splat(1e-20)
    if op.norm_weight:
        mean, inverse_std = compute_norm_statistics(as_floats(row), op.input_width, bool(op.norm_bias), op.eps)
    for offset in range(0, op.k_size, WIDTH):
        x = load_as(op.source_dtype, row, offset)
        if op.norm_weight:
            x = normalize_vector(x, mean, inverse_std, op.norm_weight, op.norm_bias, offset)
        if op.zero_point_sums:
            x = apply_hadamard(x)
            abs_max = maximum(absolute(x), abs_max)
            store(rotated + offset, x)
        else:
            store_as(op.input_dtype, destination, offset, x)
    if not op.zero_point_sums:
        return 1.0
    scale: float = reduce_max(abs_max) / 127
    for offset in range(0, op.k_size, WIDTH):
        x = load(rotated + offset) * (1 / scale)
        if op.input_dtype == BYTE:
            store_bytes(destination + offset, x)
        else:
            store_shorts(destination + 2 * offset, x)
    return scale


@kernel
def apply_epilogue(op: LinearOp, sums: Floats, row: int, panel: int, scale: float, gate: Floats) -> None:
    """Apply the scales, bias, activation and residual to one row's sums over one panel, and store the result."""
    column = panel * WIDTH
    y = load_difference(sums, op.zero_point_sums + column) * scale if op.zero_point_sums else load(sums)
    if op.scales:
        y = y * load(op.scales + column)
    if op.bias:
        y = y + load(op.bias + column)
    if op.is_gated and panel % 2:
        y, column = y * load(gate), panel // 2 * WIDTH
    else:
        y = apply_activation(op.activation, y)
        if op.is_gated:
            store(gate, y)
            return
    index = row * op.output_width + column
    store_as(op.output_dtype, op.output, index, y + load(op.output + 4 * index) if op.accumulate else y)


@kernel
def multiply_panel(op: LinearOp, inputs: Bytes, row_count: int, panel: int, sums: Floats, unpacked: Bytes) -> None:
    """Set `sums`, [row_count, 64], to the product of `inputs` and one panel, a slice of steps at a time."""
    stride, tile_count = op.k_size * get_itemsize(op.input_dtype), (row_count + MAX_TILE_ROWS - 1) // MAX_TILE_ROWS
    step_count, prefetch_stride = stride // 4, (CACHE_LINE_BYTES + tile_count - 1) // tile_count
    step_bytes, is_streamed = op.panel_bytes // step_count, row_count <= MAX_SINGLE_STRIP_ROWS
    max_steps = min(SLICE_STEPS_PER_TILE * tile_count, MAX_SLICE_STEPS)
    slice_count = 1 if is_streamed else (step_count + max_steps - 1) // max_steps
    for index in range(slice_count):
        first_step, stop_step = split_range(step_count, index, slice_count)
        stored = op.weights + panel * op.panel_bytes + first_step * step_bytes
        microkernel, weights, slice_bytes = op.microkernel, stored, (stop_step - first_step) * step_bytes
        if op.unpacked_microkernel and tile_count >= MIN_TILES_TO_UNPACK:
            unpack_panel(stored, stop_step - first_step, unpacked)
            microkernel, weights = op.unpacked_microkernel, unpacked
        for tile in range(tile_count):
            tile_start, tile_stop = split_range(row_count, tile, tile_count)
            # Each tile prefetches a part of the next slice.
            prefetch_offset = slice_bytes + slice_bytes // CACHE_LINE_BYTES * prefetch_stride * tile
            call_microkernel(
                microkernel, tile_stop - tile_start, inputs + tile_start * stride + 4 * first_step, stride,
                weights, stop_step - first_step, sums + tile_start * WIDTH, WIDTH, index > 0,
                stored + (PREFETCH_DISTANCE if is_streamed else prefetch_offset), prefetch_stride,
            )  # fmt: skip


def apply_linear(operands: Bytes, thread_index: int, thread_count: int, scratch: Bytes) -> None:
    op = unpack_record(LinearOp, operands)
    sums = as_floats(scratch)
    gates = sums + MAX_BLOCK_ROWS * WIDTH
    scales = gates + MAX_BLOCK_ROWS * WIDTH
    rotated = scales + 5 * WIDTH
    unpacked = as_bytes(rotated + op.k_size)
    prepared = unpacked + 2 * WIDTH * op.k_size

    # Partition by rows while each partition amortizes a pass over the weights, and then by panels.
    row_partition_count = max(1, min(thread_count, op.row_count[0] // MIN_BLOCK_ROWS))
    while thread_count % row_partition_count:
        row_partition_count -= 1
    stride, source_stride = op.k_size * get_itemsize(op.input_dtype), op.k_size * get_itemsize(op.source_dtype)
    max_rows = min(MAX_BLOCK_ROWS, max(MIN_BLOCK_ROWS, BLOCK_BYTES // stride))
    needs_preparation = bool(op.norm_weight) | bool(op.row_indices) | (op.source_dtype != op.input_dtype)
    min_stolen_count = MIN_TASKS_TO_PREPARE if needs_preparation and row_partition_count > 1 else 1
    prepared_start = -1

    # A task is one block of rows times one output panel. Cores may differ in speed, so threads steal unclaimed tasks.
    partition_count = min(thread_count, MAX_VISITED_PARTITIONS) if op.row_count[0] > MAX_TILE_ROWS else 1
    for offset in range(partition_count):
        partition = (thread_index + offset) % thread_count
        first_row, stop_row = split_range(op.row_count[0], partition % row_partition_count, row_partition_count)
        first_output_panel, stop_output_panel = split_range(
            op.panel_count >> op.is_gated, partition // row_partition_count, thread_count // row_partition_count
        )
        block_count = (stop_row - first_row + max_rows - 1) // max_rows
        cursor, task_count = op.cursors + partition * LINE_WORDS, block_count * (stop_output_panel - first_output_panel)
        if offset and task_count - atomic_load(cursor) < min_stolen_count:
            continue
        while True:
            task = atomic_add(cursor, 1)
            if task >= task_count:
                break
            block, panel_offset = divmod(task, stop_output_panel - first_output_panel)
            start, stop = split_range(stop_row - first_row, block, block_count)
            start, row_count = first_row + start, stop - start
            if needs_preparation and start != prepared_start:
                prepared_start = start
                for i in range(row_count):
                    row = op.row_indices[start + i] if op.row_indices else start + i
                    scales[i] = prepare_row(op, op.source + row * source_stride, prepared + i * stride, rotated)
            inputs = prepared if needs_preparation else op.source + start * source_stride
            first_panel = (first_output_panel + panel_offset) << op.is_gated
            for panel in range(first_panel, first_panel + 1 + op.is_gated):
                multiply_panel(op, inputs, row_count, panel, sums, unpacked)
                for i in range(row_count):
                    apply_epilogue(op, sums + i * WIDTH, start + i, panel, scales[i], gates + i * WIDTH)
