"""Device functions that several kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .... import config

PAGE_SIZE = tl.constexpr(config.PAGE_SIZE)


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr) -> None:
    """With programmatic dependent launch (compute capability 9.0), a kernel starts while the previous one runs.

    Before this call it may read only weights and the step's metadata.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch_to_l2(pointers: tl.tensor, byte_count: tl.tensor, mask: tl.tensor) -> None:
    """Prefetch `byte_count` bytes from each of `pointers`. Both must be multiples of 16. Needs compute capability 9.0.

    Pass one element per thread: Triton replicates a smaller tensor, and every replica would prefetch.
    """
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        "=r,l,r",
        [pointers.to(tl.int64), tl.where(mask, byte_count, 0)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def multiply_matrices(left: tl.tensor, right: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """float32 operands are split into three TF32 products, which keeps about 21 bits and uses the tensor cores."""
    return tl.dot(left, right, accumulator, input_precision="tf32x3")


@triton.jit
def split_column_pairs(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the even and the odd columns."""
    even, odd = tl.split(tl.reshape(values, [values.shape[0], values.shape[1] // 2, 2]))
    return even, odd


@triton.jit
def sum_pairwise(values: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Sum groups of 2**LEVELS columns in a fixed tree."""
    for _ in tl.static_range(LEVELS):
        values = tl.sum(tl.reshape(values, [values.shape[0], values.shape[1] // 2, 2]), 2)
    return values
