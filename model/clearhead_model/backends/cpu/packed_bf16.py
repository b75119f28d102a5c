"""bfloat16 weights in 12 bits. Decoding one sequence is bound by the bandwidth of reading the weights.

After division by a power of two, a matrix row's magnitudes are in [2⁻¹⁵, 2), where all exponents share their four high
bits. So three registers of weights store a fourth in those bits. Signs and mantissas are exact. The few smaller
magnitudes are clamped to the range, which changes them by at most 2⁻¹⁵ of the row's maximum.
"""

import torch
from llvmlite import ir
from torch import Tensor

from . import target
from .compiler import I16, I32, I64, Bytes, Ir, emit_call, emit_load, emit_store, kernel, primitive
from .vector import make_constant

HALVES, WORDS = ir.VectorType(I16, 32), ir.VectorType(I32, 16)
SIGN, EXPONENT, SHARED_BITS = -0x8000, 0x7F80, 0x7800
ONE, MIN_MAGNITUDE = 0x3F80, 0x3800  # bit patterns; the whole range has the SHARED_BITS of MIN_MAGNITUDE
PACKED_STEP_BYTES, UNPACKED_STEP_BYTES = 192, 256  # of one step of a panel
BIT_SELECT = 0xE4  # the vpternlog truth table of `third ? first : second`


def normalize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows scaled into the range, and their scales."""
    bits = rows.bfloat16().view(torch.int16)
    magnitudes = bits & ~SIGN  # on the bit patterns, division by a power of two is a subtraction
    scales = magnitudes.amax(1, keepdim=True) & EXPONENT
    magnitudes.sub_(scales - ONE).clamp_(min=MIN_MAGNITUDE)
    return (magnitudes | bits & SIGN).view(torch.bfloat16), scales.view(torch.bfloat16).float()[:, 0]


def pack_steps(steps: Tensor) -> Tensor:
    """Pack [..., four registers] into [..., three registers]."""
    *stored, fourth = steps.view(torch.int16).chunk(4, -1)
    bit_fields = fourth << 12 & 0x7000 | fourth >> 4 & 0x0800, fourth << 8, fourth << 4
    registers = [
        register & ~SHARED_BITS | bit_field & SHARED_BITS
        for register, bit_field in zip(stored, bit_fields, strict=True)
    ]
    return torch.cat(registers, -1).view(torch.bfloat16)


def emit_unpack(builder: Ir, step: Ir) -> list[Ir]:
    """Return the four registers of one packed step."""

    def select_bits(bits: int, x: Ir, others: Ir) -> Ir:
        operands = (builder.bitcast(value, WORDS) for value in (x, others, make_constant(HALVES, bits)))
        return builder.bitcast(
            emit_call(builder, "llvm.x86.avx512.pternlog.d.512", WORDS, *operands, I32(BIT_SELECT)), HALVES
        )

    stored = [emit_load(builder, builder.gep(step, [I64(offset)]), HALVES) for offset in (0, 64, 128)]
    fourth = emit_call(builder, "llvm.fshl.v32i16", HALVES, stored[0], stored[0], make_constant(HALVES, 4))
    for register, shift in (stored[1], 8), (stored[2], 4):
        fourth = select_bits(SHARED_BITS >> shift, builder.lshr(register, make_constant(HALVES, shift)), fourth)
    return [select_bits(SHARED_BITS, make_constant(HALVES, MIN_MAGNITUDE), x) for x in (*stored, fourth)]


@primitive(None, Bytes, Bytes)
def unpack_step(builder: Ir, destination: Ir, step: Ir) -> None:
    """Compile to nothing on a processor that does not use packed weights."""
    for index, register in enumerate(emit_unpack(builder, step) if target.HAS_BFLOAT16_DOT else ()):
        emit_store(builder, builder.gep(destination, [I64(64 * index)]), register)


@kernel
def unpack_panel(panel: Bytes, step_count: int, destination: Bytes) -> None:
    for step in range(step_count):
        unpack_step(destination + step * UNPACKED_STEP_BYTES, panel + step * PACKED_STEP_BYTES)
