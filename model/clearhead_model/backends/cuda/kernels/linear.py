"""Linear layers: inputs [row_count, K] times weight [N, K] transposed, with one kernel per epilogue.

A small tile is bound by latency, so it loads the epilogue's operands before the product. A large tile has no registers
to hold them, so it loads them after.
"""

import triton
import triton.language as tl

from .common import multiply_matrices, prefetch_to_l2, split_column_pairs, wait_for_previous_kernel
from .norm import compute_inverse_rms, load_partial_squares, load_vector, store_hidden_states
from .rope import load_rope_operands, rotate_and_store

MAX_SMALL_TILE_SIZE = tl.constexpr(2048)


@triton.jit
def start_tile(
    weight: tl.tensor, prefetch_bytes: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Prefetch the start of each weight row while the previous kernel runs. Return this tile's rows and columns.

    TILE is (block_m, block_n, block_k, thread count).
    """
    first_column = tl.program_id(1) * TILE[1]
    if PDL and K % 8 == 0:
        threads = tl.arange(0, TILE[3])
        mask = (threads < TILE[1]) & (first_column + threads < N) & (tl.program_id(0) == 0)
        prefetch_to_l2(weight + (first_column + threads).to(tl.int64) * K, prefetch_bytes, mask)
    wait_for_previous_kernel(PDL)
    return tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0]), first_column + tl.arange(0, TILE[1])


@triton.jit
def multiply_tile(
    inputs: tl.tensor, weight: tl.tensor, rows: tl.tensor, columns: tl.tensor, row_count: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    BLOCK_K: tl.constexpr = TILE[2]
    weight_rows = weight + tl.minimum(columns, N - 1).to(tl.int64) * K
    accumulator = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        is_inner = inner < K if K % BLOCK_K else tl.full([BLOCK_K], True, tl.int1)
        left_mask = (rows < row_count)[:, None] & is_inner[None, :]
        left = tl.load(inputs + rows[:, None] * K + inner[None, :], left_mask, 0.0)
        right = tl.load(weight_rows[None, :] + inner[:, None], is_inner[:, None], 0.0)
        accumulator = multiply_matrices(left, right, accumulator)
    return accumulator


@triton.jit
def project_tile(
    inputs: tl.tensor, weight: tl.tensor, bias: tl.tensor, partial_squares: tl.tensor, eps: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, row_count: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, NORM_LEVELS: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The product, the second half of a fused RMSNorm if `partial_squares` is given, and the bias."""
    IS_SMALL: tl.constexpr = TILE[0] * TILE[1] <= MAX_SMALL_TILE_SIZE
    if not IS_SMALL:
        values = multiply_tile(inputs, weight, rows, columns, row_count, N, K, TILE)
    biases = load_vector(bias, columns, N)
    if partial_squares is not None:
        squares = load_partial_squares(partial_squares, rows, row_count, K, NORM_LEVELS)
    if IS_SMALL:
        values = multiply_tile(inputs, weight, rows, columns, row_count, N, K, TILE)
    if partial_squares is not None:
        values *= compute_inverse_rms(squares, eps, K, NORM_LEVELS)
    return values if bias is None else values + biases


@triton.jit
def apply_activation(values: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        values *= tl.sigmoid(values)
    elif ACTIVATION == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    elif ACTIVATION == "relu":  # not `tl.maximum`, which would hide NaN
        values = tl.where(values < 0, 0.0, values)
    return values


@triton.jit(do_not_specialize=["row_count", "prefetch_bytes"])
def linear_kernel(
    inputs: tl.tensor, weight: tl.tensor, bias: tl.tensor, partial_squares: tl.tensor, eps: tl.tensor,
    outputs: tl.tensor, row_count: tl.tensor, prefetch_bytes: tl.tensor,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, OUTPUT_STRIDE: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, NORM_LEVELS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """If GATED, the rows of `weight` alternate between the gate and the up projection, and the output is N / 2 wide."""
    rows, columns = start_tile(weight, prefetch_bytes, N, K, TILE, PDL)
    values = project_tile(inputs, weight, bias, partial_squares, eps, rows, columns, row_count, N, K, NORM_LEVELS, TILE)
    if GATED:
        gate, up = split_column_pairs(values)
        values = apply_activation(gate, ACTIVATION) * up
        columns = tl.program_id(1) * (TILE[1] // 2) + tl.arange(0, TILE[1] // 2)
    else:
        values = apply_activation(values, ACTIVATION)
    mask = (rows < row_count)[:, None] & (columns < (N // 2 if GATED else N))[None, :]
    tl.store(outputs + rows[:, None] * OUTPUT_STRIDE + columns[None, :], values, mask)


@triton.jit(do_not_specialize=["row_count", "prefetch_bytes"])
def qkv_kernel(
    inputs: tl.tensor, weight: tl.tensor, bias: tl.tensor, partial_squares: tl.tensor, eps: tl.tensor,
    positions: tl.tensor, slot_mapping: tl.tensor, cos_sin_cache: tl.tensor, queries: tl.tensor, kv_cache: tl.tensor,
    row_count: tl.tensor, prefetch_bytes: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, NORM_LEVELS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The projection, fused with `rope_kernel`. With RoPE, HEAD_DIM must be even, so that no tile splits a pair.

    Cross-attention projects only queries or only keys and values: KV_HEADS or HEADS is then 0.
    """
    IS_SMALL: tl.constexpr = TILE[0] * TILE[1] <= MAX_SMALL_TILE_SIZE
    rows, columns = start_tile(weight, prefetch_bytes, N, K, TILE, PDL)
    heads, dims, is_row = columns // HEAD_DIM, columns % HEAD_DIM, rows < row_count
    if IS_SMALL:
        slots, cos_sin = load_rope_operands(positions, slot_mapping, cos_sin_cache, rows, dims, is_row, HEAD_DIM)
    values = project_tile(inputs, weight, bias, partial_squares, eps, rows, columns, row_count, N, K, NORM_LEVELS, TILE)
    if not IS_SMALL:
        slots, cos_sin = load_rope_operands(positions, slot_mapping, cos_sin_cache, rows, dims, is_row, HEAD_DIM)
    rotate_and_store(
        values, cos_sin, queries, kv_cache, rows, slots, heads, dims, columns < N,
        cos_sin_cache is not None, HEADS, KV_HEADS, HEAD_DIM,
    )  # fmt: skip


@triton.jit(do_not_specialize=["row_count", "prefetch_bytes"])
def residual_kernel(
    inputs: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    hidden_states: tl.tensor, scaled: tl.tensor, partial_squares: tl.tensor, norm_weight: tl.tensor,
    row_count: tl.tensor, prefetch_bytes: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Add the projection to the residual stream."""
    IS_SMALL: tl.constexpr = TILE[0] * TILE[1] <= MAX_SMALL_TILE_SIZE
    rows, columns = start_tile(weight, prefetch_bytes, N, K, TILE, PDL)
    if not IS_SMALL:
        values = multiply_tile(inputs, weight, rows, columns, row_count, N, K, TILE)
    mask = (rows < row_count)[:, None] & (columns < N)[None, :]
    residual = tl.load(hidden_states + rows[:, None] * N + columns[None, :], mask, 0.0)
    biases, norm_weights = load_vector(bias, columns, N), load_vector(norm_weight, columns, N)
    if IS_SMALL:
        values = multiply_tile(inputs, weight, rows, columns, row_count, N, K, TILE)
    values = residual + (values if bias is None else values + biases)
    store_hidden_states(values, hidden_states, scaled, partial_squares, norm_weights, rows, columns, row_count, N)
