"""The GEMM microkernel: up to MAX_TILE_ROWS rows times a panel of 64 columns, accumulated in registers.

It computes the linear layers, QKᵀ and PV, because KV pages are stored as panels too. Each sum runs over k in order,
independently of the other rows, so results are batch-invariant.
"""

from collections.abc import Sequence
from functools import cache, partial

from llvmlite import binding, ir
from numba.core import cgutils

from . import packed_bf16, target
from .compiler import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Bytes,
    Floats,
    Ir,
    compile_function,
    emit_call,
    emit_indirect_call,
    emit_load,
    emit_store,
    primitive,
)
from .layouts import PACKED_BFLOAT16, Layout
from .target import LANES
from .vector import (
    BF16_PAIRS,
    BFLOAT16,
    BYTE,
    FLOAT32,
    SHORT,
    WIDTH,
    emit_broadcast,
    emit_fma,
    emit_load_float32,
    emit_shuffle,
    make_constant,
)

MAX_TILE_ROWS = 6
MAX_SINGLE_STRIP_ROWS = target.ACCUMULATOR_COUNT * LANES // WIDTH  # more rows take several passes over a panel
CACHE_LINE_BYTES = 64
INTERLEAVED_LANES = (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)

REGISTER, WORDS, SHORTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES), ir.VectorType(I16, 2 * LANES)


def emit_dot_bfloat16(builder: Ir, x: Ir, weights: Ir, sums: Ir) -> Ir:
    x, weights = builder.bitcast(x, BF16_PAIRS), builder.bitcast(weights, BF16_PAIRS)
    return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", REGISTER, sums, x, weights)


def emit_dot_int8(builder: Ir, x: Ir, weights: Ir, sums: Ir) -> Ir:
    operand = ir.VectorType(I8, 4 * LANES) if binding.llvm_version_info[0] >= 22 else WORDS
    operands = builder.bitcast(sums, WORDS), builder.bitcast(x, operand), builder.bitcast(weights, operand)
    return builder.bitcast(emit_call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, *operands), REGISTER)


def emit_dot_int16(builder: Ir, x: Ir, weights: Ir, sums: Ir) -> Ir:
    x = builder.bitcast(x, SHORTS)
    if target.NAME == "avx2":
        pair_sums = emit_call(builder, "llvm.x86.avx2.pmadd.wd", WORDS, x, weights)
    else:
        products = builder.mul(*(builder.sext(value, ir.VectorType(I32, 2 * LANES)) for value in (x, weights)))
        pair_sums = builder.add(*(emit_shuffle(builder, products, range(i, 2 * LANES, 2)) for i in (0, 1)))
    return builder.bitcast(builder.add(builder.bitcast(sums, WORDS), pair_sums), REGISTER)


DOT_EMITTERS = {FLOAT32: emit_fma, BFLOAT16: emit_dot_bfloat16, BYTE: emit_dot_int8, SHORT: emit_dot_int16}


def emit_prefetch(builder: Ir, pointer: Ir) -> None:
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))  # to read, into L2


def emit_load_weights(builder: Ir, layout: Layout, step: Ir, columns: range) -> list[Ir]:
    """Return the weight registers of one step."""
    if layout == PACKED_BFLOAT16:
        return packed_bf16.emit_unpack(builder, step)
    pointers = [builder.gep(step, [I64(column * layout.step_bytes // layout.column_count)]) for column in columns]
    if layout.input_dtype == SHORT:
        return [builder.sext(emit_load(builder, pointer, ir.VectorType(I8, 2 * LANES)), SHORTS) for pointer in pointers]
    if is_interleaved(layout):
        pairs, zeros = (emit_load(builder, pointer, SHORTS) for pointer in pointers[::2]), make_constant(SHORTS, 0)
        orders = [[index for lane in lanes for index in (lane, 16 + lane)] for lanes in INTERLEAVED_LANES]
        return [builder.bitcast(emit_shuffle(builder, zeros, order, x), REGISTER) for x in pairs for order in orders]
    dtype = layout.weight_dtype if layout.group_size == 1 else FLOAT32  # a group is read as one opaque word
    return [emit_load_float32(builder, pointer, dtype, LANES) for pointer in pointers]


def is_interleaved(layout: Layout) -> bool:
    """AVX2 widens bfloat16 in one instruction by interleaving it with zeros, but into the order INTERLEAVED_LANES."""
    return target.NAME == "avx2" and layout.weight_dtype == BFLOAT16


def emit_reorder_sums(builder: Ir, layout: Layout, registers: list[Ir]) -> list[Ir]:
    """Convert a row's sums between the order of the columns and that of `emit_load_weights`, in either direction."""
    if not is_interleaved(layout):
        return registers
    pairs = zip(registers[::2], registers[1::2], strict=True)
    return [emit_shuffle(builder, x, lanes, y) for x, y in pairs for lanes in INTERLEAVED_LANES]


def emit_strip(builder: Ir, layout: Layout, row_count: int, columns: range, arguments: Sequence[Ir]) -> None:
    inputs, input_stride, panel, step_count, output, output_stride, accumulate, prefetch_pointer, prefetch_stride = (
        arguments
    )

    def emit_address(pointer: Ir, index: Ir, stride: Ir, offset: int = 0) -> Ir:
        return builder.gep(pointer, [builder.add(builder.mul(index, stride), I64(offset))])

    # All strips prefetch at the same rate, so that the memory transfers overlap with the arithmetic.
    strip_width = len(columns) * LANES
    strip_bytes = layout.step_bytes * strip_width // layout.column_count
    prefetch_count = -(-strip_bytes // CACHE_LINE_BYTES)
    prefetch_stride = builder.udiv(
        builder.mul(prefetch_stride, I64(strip_bytes)), I64(prefetch_count * CACHE_LINE_BYTES)
    )
    sums = {(row, column): cgutils.alloca_once(builder, REGISTER) for row in range(row_count) for column in columns}
    for accumulator in sums.values():
        builder.store(make_constant(REGISTER, 0), accumulator)
    with builder.if_then(builder.trunc(accumulate, ir.IntType(1))):
        for row in range(row_count):
            registers = [
                emit_load(builder, emit_address(output, I64(row), output_stride, column), REGISTER)
                for column in columns
            ]
            for column, register in zip(columns, emit_reorder_sums(builder, layout, registers), strict=True):
                builder.store(register, sums[row, column])
    with cgutils.for_range(builder, step_count) as loop:
        for index in range(prefetch_count):
            step_index = builder.add(builder.mul(step_count, I64(columns[0] // strip_width)), loop.index)
            prefetch_index = builder.add(builder.mul(step_index, I64(prefetch_count)), I64(index))
            emit_prefetch(builder, emit_address(prefetch_pointer, prefetch_index, prefetch_stride))
        weights = emit_load_weights(builder, layout, emit_address(panel, loop.index, I64(layout.step_bytes)), columns)
        for row in range(row_count):
            word = emit_load(
                builder, emit_address(emit_address(inputs, I64(row), input_stride), loop.index, I64(4)), F32
            )
            x = emit_broadcast(builder, word, LANES)
            for column in columns:
                accumulator = sums[row, column]
                register = weights[columns.index(column)]
                result = DOT_EMITTERS[layout.input_dtype](builder, x, register, builder.load(accumulator))
                builder.store(result, accumulator)
    for row in range(row_count):
        registers = [builder.load(sums[row, column]) for column in columns]
        for column, register in zip(columns, emit_reorder_sums(builder, layout, registers), strict=True):
            emit_store(builder, emit_address(output, I64(row), output_stride, column), register)


def emit_microkernel(layout: Layout, builder: Ir, actual_row_count: Ir, *arguments: Ir) -> None:
    for row_count in range(1, MAX_TILE_ROWS + 1):
        # Three rows get the strip of four: a wider one would leave too few registers for its weights.
        register_count = target.ACCUMULATOR_COUNT // (4 if row_count == 3 else row_count)
        strip_width = min(layout.column_count, LANES << register_count.bit_length() - 1)
        with builder.if_then(builder.icmp_signed("==", actual_row_count, I64(row_count))):
            for first_column in range(0, layout.column_count, strip_width):
                emit_strip(
                    builder, layout, row_count, range(first_column, first_column + strip_width, LANES), arguments
                )


PARAMETERS = int, Bytes, int, Bytes, int, Floats, int, int, Bytes, int  # of `microkernel`


@cache
def get_microkernel_address(layout: Layout) -> int:
    multiply_tile = primitive(None, *PARAMETERS)(partial(emit_microkernel, layout))

    def microkernel(
        row_count: int,
        inputs: Bytes,
        input_stride: int,
        panel: Bytes,
        step_count: int,
        output: Floats,
        output_stride: int,
        accumulate: int,
        prefetch_pointer: Bytes,
        prefetch_stride: int,
    ) -> None:
        """output[row_count, columns] (+)= inputs[row_count, step_count] @ panel[step_count, columns].

        It prefetches from `prefetch_pointer`, which advances by `prefetch_stride` bytes per cache line of the panel.
        """
        multiply_tile(
            row_count, inputs, input_stride, panel, step_count,
            output, output_stride, accumulate, prefetch_pointer, prefetch_stride,
        )  # fmt: skip

    microkernel.__qualname__ += "_".join(map(str, layout))  # numba names symbols and cache files after it
    address: int = compile_function(microkernel).address
    return address


# The first argument is `get_microkernel_address(layout)`, and the others are those of `microkernel`.
call_microkernel = primitive(None, int, *PARAMETERS)(emit_indirect_call)
