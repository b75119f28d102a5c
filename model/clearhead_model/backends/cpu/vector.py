"""A SIMD vector of 64 float32 lanes, which LLVM splits over the processor's registers."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model

from . import target
from .compiler import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Bytes,
    Float32,
    Ir,
    Pointer,
    emit_call,
    emit_load,
    emit_store,
    kernel,
    primitive,
)

WIDTH = 64  # also the columns of a weight panel, and the tokens of a page
HALF_WIDTH = WIDTH // 2  # the smallest head size
LOG2E = math.log2(math.e)
ROUNDING_BIAS = 1.5 * 2**23  # adding it puts a float's nearest integer in the low mantissa bits

FLOAT32, BFLOAT16, FLOAT16, BYTE, SHORT = range(5)  # the dtype codes of kernel operands

FLOATS, WORDS, HALVES = (ir.VectorType(lane_type, WIDTH) for lane_type in (F32, I32, I16))


class VectorType(types.Type):  # type: ignore[misc]
    pass


class BFloat16Type(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


VECTOR, BF16 = VectorType("Vector"), BFloat16Type()
BF16_PAIRS = ir.VectorType(BF16, 32)
Vector = Annotated[Any, VECTOR]
register_model(VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, FLOATS))


def make_constant(vector_type: Ir, value: float) -> Ir:
    return ir.Constant(vector_type, [value] * vector_type.count)


def emit_shuffle(builder: Ir, x: Ir, order: Iterable[int], y: Ir = None) -> Ir:
    indices = list(order)
    return builder.shuffle_vector(x, x if y is None else y, ir.Constant(ir.VectorType(I32, len(indices)), indices))


def emit_broadcast(builder: Ir, scalar: Ir, count: int = WIDTH) -> Ir:
    first_lane = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, count), None), scalar, I32(0))
    return emit_shuffle(builder, first_lane, [0] * count)


def emit_fma(builder: Ir, x: Ir, y: Ir, z: Ir) -> Ir:
    return emit_call(builder, f"llvm.fma.v{x.type.count}f32", x.type, x, y, z)


def emit_maximum(builder: Ir, x: Ir, y: Ir) -> Ir:
    """Return y where either operand is NaN."""
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def emit_reduction(builder: Ir, x: Ir, combine: Callable[[Ir, Ir], Ir]) -> Ir:
    """Reduce in the same order on every processor."""
    while (count := x.type.count) > 1:
        x = combine(emit_shuffle(builder, x, range(count // 2)), emit_shuffle(builder, x, range(count // 2, count)))
    return builder.extract_element(x, I32(0))


def emit_load_float32(builder: Ir, pointer: Ir, dtype: int, count: int = WIDTH) -> Ir:
    floats, words = ir.VectorType(F32, count), ir.VectorType(I32, count)
    if dtype == FLOAT16:
        return builder.fpext(emit_load(builder, pointer, ir.VectorType(ir.HalfType(), count)), floats)
    if dtype == BFLOAT16:
        halves = builder.zext(emit_load(builder, pointer, ir.VectorType(I16, count)), words)
        return builder.bitcast(builder.shl(halves, make_constant(words, 16)), floats)
    return emit_load(builder, pointer, floats)


splat = primitive(Vector, Float32)(lambda builder, scalar: emit_broadcast(builder, scalar))
load = primitive(Vector, Pointer)(lambda builder, pointer: emit_load_float32(builder, pointer, FLOAT32))
load_bfloat16 = primitive(Vector, Bytes)(lambda builder, pointer: emit_load_float32(builder, pointer, BFLOAT16))
load_float16 = primitive(Vector, Bytes)(lambda builder, pointer: emit_load_float32(builder, pointer, FLOAT16))
store = primitive(None, Pointer, Vector)(emit_store)
multiply_add = primitive(Vector, Vector, Vector, Vector)(emit_fma)
maximum = primitive(Vector, Vector, Vector)(emit_maximum)
absolute = primitive(Vector, Vector)(lambda builder, x: emit_call(builder, f"llvm.fabs.v{WIDTH}f32", FLOATS, x))
reduce_sum = primitive(Float32, Vector)(lambda builder, x: emit_reduction(builder, x, builder.fadd))
reduce_max = primitive(Float32, Vector)(
    lambda builder, x: emit_reduction(builder, x, lambda a, b: emit_maximum(builder, a, b))
)
swap_pairs = primitive(Vector, Vector)(lambda builder, x: emit_shuffle(builder, x, (i ^ 1 for i in range(WIDTH))))
copy_16_bits = primitive(None, Bytes, Bytes)(
    lambda builder, dst, src: emit_store(builder, dst, emit_load(builder, src, I16))
)
copy_32_bits = primitive(None, Bytes, Bytes)(
    lambda builder, dst, src: emit_store(builder, dst, emit_load(builder, src, I32))
)
copy_64_bytes = primitive(None, Bytes, Bytes)(
    lambda builder, dst, src: emit_store(builder, dst, emit_load(builder, src, ir.VectorType(I32, 16)))
)
count_trailing_zeros = primitive(int, int)(lambda builder, bits: builder.cttz(bits, ir.IntType(1)(0)))
float_from_bits = primitive(Float32, int)(lambda builder, bits: builder.bitcast(builder.trunc(bits, I32), F32))


def _define_operator(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    """Overload `operation` for two vectors, and for a vector and a scalar."""
    apply = primitive(Vector, Vector, Vector)(lambda builder, x, y: getattr(builder, instruction)(x, y))
    implementations = {True: lambda x, y: apply(x, y), False: lambda x, y: apply(x, splat(y))}
    overload(operation)(lambda x, y: implementations[y == VECTOR] if x == VECTOR else None)


for _operation, _instruction in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):
    _define_operator(_operation, _instruction)


@primitive(Vector, Pointer, Pointer)
def load_difference(builder: Ir, minuend: Ir, subtrahend: Ir) -> Ir:
    """Subtract two int32 vectors, and convert the result to float32."""
    return builder.sitofp(
        builder.sub(emit_load(builder, minuend, WORDS), emit_load(builder, subtrahend, WORDS)), FLOATS
    )


def emit_store_bfloat16(builder: Ir, pointer: Ir, x: Ir) -> None:
    """Round to nearest, ties to even."""
    if target.HAS_BFLOAT16_DOT:
        for start in range(0, x.type.count, 32):
            high, low = (emit_shuffle(builder, x, range(first, first + 16)) for first in (start + 16, start))
            pairs = emit_call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", BF16_PAIRS, high, low)
            emit_store(builder, builder.gep(pointer, [I64(2 * start)]), pairs)
        return
    words, halves = ir.VectorType(I32, x.type.count), ir.VectorType(I16, x.type.count)
    bits = builder.bitcast(x, words)
    odd = builder.and_(builder.lshr(bits, make_constant(words, 16)), make_constant(words, 1))
    rounded = builder.add(builder.add(bits, odd), make_constant(words, 0x7FFF))
    emit_store(builder, pointer, builder.trunc(builder.lshr(rounded, make_constant(words, 16)), halves))


store_bfloat16 = primitive(None, Bytes, Vector)(emit_store_bfloat16)
store_half_bfloat16 = primitive(None, Bytes, Vector)(
    lambda builder, pointer, x: emit_store_bfloat16(builder, pointer, emit_shuffle(builder, x, range(HALF_WIDTH)))
)
store_half = primitive(None, Bytes, Vector)(
    lambda builder, pointer, x: emit_store(builder, pointer, emit_shuffle(builder, x, range(HALF_WIDTH)))
)


@primitive(Vector, Pointer)
def load_half(builder: Ir, pointer: Ir) -> Ir:
    """The upper lanes are 0."""
    x = emit_load_float32(builder, pointer, FLOAT32, HALF_WIDTH)
    return emit_shuffle(builder, x, range(WIDTH), make_constant(x.type, 0))


def emit_store_quantized(lane_type: Ir, builder: Ir, pointer: Ir, x: Ir) -> None:
    """Round values in [-127, 127], and add the zero point 128."""
    bits = builder.bitcast(builder.fadd(x, make_constant(FLOATS, ROUNDING_BIAS + 128)), WORDS)
    emit_store(builder, pointer, builder.trunc(bits, ir.VectorType(lane_type, WIDTH)))


store_bytes = primitive(None, Bytes, Vector)(partial(emit_store_quantized, I8))
store_shorts = primitive(None, Bytes, Vector)(partial(emit_store_quantized, I16))


@primitive(Vector, Vector, int, int, Vector)
def select_range(builder: Ir, x: Ir, start: Ir, stop: Ir, otherwise: Ir) -> Ir:
    """Return x in the lanes [start, stop), and `otherwise` in the others."""
    index = ir.Constant(WORDS, list(range(WIDTH)))
    low, high = (emit_broadcast(builder, builder.trunc(bound, I32)) for bound in (start, stop))
    inside = builder.and_(builder.icmp_signed(">=", index, low), builder.icmp_signed("<", index, high))
    return builder.select(inside, x, otherwise)


@primitive(Vector, Vector, int, Vector)
def select_bits(builder: Ir, x: Ir, bits: Ir, otherwise: Ir) -> Ir:
    """Return x in the lanes whose bit is set, and `otherwise` in the others."""
    return builder.select(builder.bitcast(bits, ir.VectorType(ir.IntType(1), WIDTH)), x, otherwise)


@primitive(Vector, Vector, Vector, Vector)
def select_less_equal(builder: Ir, x: Ir, bound: Ir, value: Ir) -> Ir:
    """Return `value` where x <= bound, and 0 elsewhere."""
    return builder.select(builder.fcmp_ordered("<=", x, bound), value, make_constant(FLOATS, 0))


@primitive(int, Vector, Vector)
def mask_less_equal(builder: Ir, x: Ir, bound: Ir) -> Ir:
    """Return a bitmask of the lanes where x <= bound."""
    return builder.bitcast(builder.fcmp_ordered("<=", x, bound), I64)


@primitive(Vector, Vector)
def exp2(builder: Ir, x: Ir) -> Ir:
    """Return 2**x for x < 127, with a relative error below 3e-7. It is exactly 1 at 0, and exactly 0 for x <= -127."""
    x, rounder = emit_maximum(builder, make_constant(FLOATS, -127), x), make_constant(FLOATS, ROUNDING_BIAS + 127)
    biased = builder.fadd(x, rounder)
    fraction = builder.fsub(x, builder.fsub(biased, rounder))
    y = make_constant(FLOATS, 0.0013264727)
    for coefficient in 0.0096715126, 0.055507337, 0.24022242, 0.69314698, 1.0:
        y = emit_fma(builder, y, fraction, make_constant(FLOATS, coefficient))
    return builder.fmul(
        y, builder.bitcast(builder.shl(builder.bitcast(biased, WORDS), make_constant(WORDS, 23)), FLOATS)
    )


@primitive(Vector, Vector)
def apply_hadamard(builder: Ir, x: Ir) -> Ir:
    """Multiply x by the unnormalized 64 x 64 Hadamard matrix."""
    for stride in 1, 2, 4, 8, 16, 32:
        signs = ir.Constant(FLOATS, [-1.0 if i & stride else 1.0 for i in range(WIDTH)])
        x = emit_fma(builder, x, signs, emit_shuffle(builder, x, (i ^ stride for i in range(WIDTH))))
    return x


@kernel
def get_itemsize(dtype: int) -> int:
    return 4 if dtype == FLOAT32 else 1 if dtype == BYTE else 2


@kernel
def load_as(dtype: int, array: Bytes, index: int) -> Vector:
    if dtype == FLOAT32:
        return load(array + 4 * index)
    return load_bfloat16(array + 2 * index) if dtype == BFLOAT16 else load_float16(array + 2 * index)


@kernel
def store_as(dtype: int, array: Bytes, index: int, x: Vector) -> None:
    if dtype == FLOAT32:
        store(array + 4 * index, x)
    else:
        store_bfloat16(array + 2 * index, x)


@kernel
def load_head(pointer: Pointer, head_size: int) -> Vector:
    """Load 64 values of a head, or all of a smaller one."""
    return load_half(pointer) if head_size == HALF_WIDTH else load(pointer)


@kernel
def store_head(dtype: int, array: Bytes, index: int, x: Vector, head_size: int) -> None:
    if head_size != HALF_WIDTH:
        store_as(dtype, array, index, x)
    elif dtype == FLOAT32:
        store_half(array + 4 * index, x)
    else:
        store_half_bfloat16(array + 2 * index, x)


@kernel
def copy_bytes(destination: Bytes, source: Bytes, byte_count: int) -> None:
    """`byte_count` is a multiple of 64."""
    for offset in range(0, byte_count, 64):
        copy_64_bytes(destination + offset, source + offset)


@kernel
def copy_strided(
    destination: Bytes, to_stride: int, source: Bytes, source_stride: int, count: int, itemsize: int
) -> None:
    """Copy `count` elements of 2 or 4 bytes."""
    for i in range(count):
        if itemsize == 2:
            copy_16_bits(destination + i * to_stride, source + i * source_stride)
        else:
            copy_32_bits(destination + i * to_stride, source + i * source_stride)
