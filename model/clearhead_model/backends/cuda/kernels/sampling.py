"""Sampling and logprobs without a sort, one program per row.

Both work on gaps: how far each logit lies below its row's maximum. The maxima of small groups of logits give a bound on
the gap, and the groups within that bound are copied to a candidate list, on which the remaining passes run.
"""

import triton
import triton.language as tl

from .common import wait_for_previous_kernel

GROUP_SIZE = tl.constexpr(32)
BLOCK_GROUPS = tl.constexpr(128)
BLOCK_SIZE = tl.constexpr(BLOCK_GROUPS.value * GROUP_SIZE.value)
MAX_GAP = tl.constexpr(3.0e38)
METADATA_SIZE = tl.constexpr(5)  # the fields of `SamplingMetadata`, as float32


@triton.jit
def load_groups(row_logits: tl.tensor, groups: tl.tensor, is_group: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    """Return [groups, GROUP_SIZE], padded with minus infinity."""
    token_ids = groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    return tl.load(row_logits + token_ids, is_group[:, None] & (token_ids < vocab_size), float("-inf"))


@triton.jit(do_not_specialize=["logit_stride", "vocab_size"], do_not_specialize_on_alignment=["logits"])
def group_maxima_kernel(
    logits: tl.tensor, group_maxima: tl.tensor, logit_stride: tl.tensor, vocab_size: tl.tensor,
    MAX_GROUPS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """NaN counts as infinity, so that its row has no finite maximum."""
    wait_for_previous_kernel(PDL)
    row, groups = tl.program_id(0), tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    values = load_groups(logits + row * logit_stride, groups, groups < MAX_GROUPS, vocab_size)
    maxima = tl.max(tl.where(values == values, values, float("inf")), 1)
    tl.store(group_maxima + row * MAX_GROUPS + groups, maxima, groups < MAX_GROUPS)


@triton.jit
def load_gaps(values: tl.tensor, start: tl.tensor, count: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    indices = start + tl.arange(0, BLOCK_SIZE)
    return row_max - tl.load(values + indices, indices < count, float("-inf"))


@triton.jit
def compute_weights(gaps: tl.tensor, bound: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """Return 0 past `bound`. Within it, an `inverse_temperature` of 0 gives 1, so that a sum is a count."""
    return tl.where(gaps <= bound, tl.exp(-tl.minimum(gaps, MAX_GAP) * inverse_temperature), 0.0)


@triton.jit
def sum_weights(
    values: tl.tensor, count: tl.tensor, row_max: tl.tensor, bound: tl.tensor, inverse_temperature: tl.tensor
) -> tl.tensor:
    sums = tl.zeros([BLOCK_SIZE], tl.float32)
    for start in range(0, count, BLOCK_SIZE):
        sums += compute_weights(load_gaps(values, start, count, row_max), bound, inverse_temperature)
    return tl.sum(sums)


@triton.jit
def find_cutoff(
    values: tl.tensor, count: tl.tensor, row_max: tl.tensor, high: tl.tensor,
    inverse_temperature: tl.tensor, target: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Return the minimum gap within which the weights sum to `target`, or `high` if that is less.

    This is a bisection whose ends snap to gaps that occur, so it takes about log2(count) passes rather than 32.
    """
    low = tl.full([], 0.0, tl.float32)
    while low < high:
        middle = low + (high - low) * 0.5
        middle = tl.where(middle < high, middle, low)
        sums, below = tl.zeros([BLOCK_SIZE], tl.float32), tl.zeros([BLOCK_SIZE], tl.float32)
        above = tl.full([BLOCK_SIZE], MAX_GAP, tl.float32)
        for start in range(0, count, BLOCK_SIZE):
            gaps = load_gaps(values, start, count, row_max)
            sums += compute_weights(gaps, middle, inverse_temperature)
            below = tl.maximum(below, tl.where(gaps <= middle, gaps, 0.0))
            above = tl.minimum(above, tl.where(gaps <= middle, MAX_GAP, gaps))
        if tl.sum(sums) >= target:
            high = tl.max(below)
        else:
            low = tl.min(above)
    return high


@triton.jit
def load_group_maxima(
    row_maxima: tl.tensor, vocab_size: tl.tensor, MAX_GROUPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the row's group maxima, and their maximum."""
    groups = tl.arange(0, MAX_GROUPS)
    maxima = tl.load(row_maxima + groups, groups * GROUP_SIZE < vocab_size, float("-inf"))
    return maxima, tl.max(maxima)


@triton.jit
def select_candidates(
    row_logits: tl.tensor, is_selected: tl.tensor, candidate_groups: tl.tensor, candidates: tl.tensor,
    vocab_size: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Copy the selected groups' logits to `candidates`, in token order, and return how many values that is."""
    flags = is_selected.to(tl.int32)
    tl.store(candidate_groups + tl.cumsum(flags) - 1, tl.arange(0, flags.shape[0]), is_selected)
    group_count = tl.sum(flags)
    tl.debug_barrier()
    for start in range(0, group_count, BLOCK_GROUPS):
        indices = start + tl.arange(0, BLOCK_GROUPS)
        groups = tl.load(candidate_groups + indices, indices < group_count, 0)
        values = load_groups(row_logits, groups, indices < group_count, vocab_size)
        offsets = indices[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
        tl.store(candidates + offsets, values, (indices < group_count)[:, None])
    tl.debug_barrier()
    return group_count * GROUP_SIZE


@triton.jit
def load_token_id(candidate_groups: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(candidate_groups + index // GROUP_SIZE) * GROUP_SIZE + index % GROUP_SIZE


@triton.jit
def sample_candidate(
    candidates: tl.tensor, count: tl.tensor, row_max: tl.tensor, bound: tl.tensor,
    inverse_temperature: tl.tensor, uniform: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Return the last index with a positive weight whose predecessors sum to at most the fraction `uniform` of all."""
    remainder = uniform * sum_weights(candidates, count, row_max, bound, inverse_temperature)
    block_start, block_remainder = tl.full([], 0, tl.int32), remainder
    for start in range(0, count, BLOCK_SIZE):
        block_sum = tl.sum(compute_weights(load_gaps(candidates, start, count, row_max), bound, inverse_temperature))
        is_reached = (block_sum > 0) & (remainder >= 0)
        block_start = tl.where(is_reached, start, block_start)
        block_remainder = tl.where(is_reached, remainder, block_remainder)
        remainder -= block_sum
    weights = compute_weights(load_gaps(candidates, block_start, count, row_max), bound, inverse_temperature)
    is_reached = (weights > 0) & (tl.cumsum(weights) - weights <= block_remainder)
    return block_start + tl.max(tl.where(is_reached, tl.arange(0, BLOCK_SIZE), 0))


@triton.jit(do_not_specialize=["logit_stride", "vocab_size"], do_not_specialize_on_alignment=["logits"])
def sample_kernel(
    logits: tl.tensor, group_maxima: tl.tensor, candidate_groups: tl.tensor, candidates: tl.tensor,
    metadata: tl.tensor, token_ids: tl.tensor, logit_stride: tl.tensor, vocab_size: tl.tensor,
    CANDIDATE_STRIDE: tl.constexpr, MAX_GROUPS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel(PDL)
    row = tl.program_id(0)
    logits, group_maxima = logits + row * logit_stride, group_maxima + row * MAX_GROUPS
    candidate_groups, candidates = candidate_groups + row * MAX_GROUPS, candidates + row * CANDIDATE_STRIDE
    row_metadata = metadata + row * METADATA_SIZE
    temperature, top_k, top_p, min_p = (
        tl.load(row_metadata),
        tl.load(row_metadata + 1),
        tl.load(row_metadata + 2),
        tl.load(row_metadata + 3),
    )
    is_greedy, has_top_k = temperature == 0, top_k < vocab_size
    uniform, inverse_temperature = (
        tl.where(is_greedy, 0.0, tl.load(row_metadata + 4)),
        1 / tl.where(is_greedy, 1.0, temperature),
    )
    maxima, row_max = load_group_maxima(group_maxima, vocab_size, MAX_GROUPS)
    token_id = tl.full([], -1, tl.int32)
    if tl.abs(row_max) < float("inf"):
        bound, total = tl.where(is_greedy, 0.0, MAX_GAP), tl.full([], 0.0, tl.float32)
        if has_top_k:
            bound = find_cutoff(group_maxima, tl.cdiv(vocab_size, GROUP_SIZE), row_max, bound, 0.0, top_k)
        elif (top_p < 1) & ~is_greedy:  # tokens past this bound cannot sum to what top_p excludes
            total = sum_weights(logits, vocab_size, row_max, bound, inverse_temperature)
            bound = tl.maximum(0.0, temperature * tl.log(vocab_size / ((1 - top_p) * total)))
        count = select_candidates(logits, row_max - maxima <= bound, candidate_groups, candidates, vocab_size)
        if has_top_k:
            bound = find_cutoff(candidates, count, row_max, bound, 0.0, top_k)
            total = sum_weights(candidates, count, row_max, bound, inverse_temperature)
        if top_p < 1:
            bound = find_cutoff(candidates, count, row_max, bound, inverse_temperature, top_p * total)
        if min_p > 0:
            bound = tl.minimum(bound, -temperature * tl.log(min_p))
        token_id = load_token_id(
            candidate_groups, sample_candidate(candidates, count, row_max, bound, inverse_temperature, uniform)
        )
    tl.store(token_ids + row, token_id)


@triton.jit(
    do_not_specialize=["logit_stride", "vocab_size", "top_count"],
    do_not_specialize_on_alignment=["logits", "token_ids"],
)
def logprobs_kernel(
    logits: tl.tensor, group_maxima: tl.tensor, candidate_groups: tl.tensor, candidates: tl.tensor,
    token_ids: tl.tensor, output_ids: tl.tensor, output_logprobs: tl.tensor,
    logit_stride: tl.tensor, vocab_size: tl.tensor, top_count: tl.tensor,
    CANDIDATE_STRIDE: tl.constexpr, MAX_GROUPS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The outputs are [rows, 1 + top_count]. Ties go to the lower token ID."""
    wait_for_previous_kernel(PDL)
    row = tl.program_id(0)
    logits, group_maxima = logits + row * logit_stride, group_maxima + row * MAX_GROUPS
    candidate_groups, candidates = candidate_groups + row * MAX_GROUPS, candidates + row * CANDIDATE_STRIDE
    output_ids, output_logprobs = output_ids + row * (1 + top_count), output_logprobs + row * (1 + top_count)
    maxima, row_max = load_group_maxima(group_maxima, vocab_size, MAX_GROUPS)
    token_id, bound = tl.load(token_ids + row), tl.full([], MAX_GAP, tl.float32)
    log_sum, count = tl.full([], float("nan"), tl.float32), tl.full([], 0, tl.int32)
    if tl.abs(row_max) < float("inf"):
        log_sum = tl.log(sum_weights(logits, vocab_size, row_max, bound, 1.0))
        if top_count > 0:
            bound = find_cutoff(group_maxima, tl.cdiv(vocab_size, GROUP_SIZE), row_max, bound, 0.0, top_count)
            count = select_candidates(logits, row_max - maxima <= bound, candidate_groups, candidates, vocab_size)
    tl.store(output_ids, token_id)
    tl.store(output_logprobs, tl.load(logits + token_id) - row_max - log_sum)

    # A key orders by gap, then by index: non-negative floats order as their bits do.
    NO_KEY: tl.constexpr = 0x7F800000 << 32
    key = tl.full([], -1, tl.int64)
    for rank in range(1, 1 + top_count):
        next_keys = tl.full([BLOCK_SIZE], NO_KEY, tl.int64)
        for start in range(0, count, BLOCK_SIZE):
            gap_bits = tl.abs(load_gaps(candidates, start, count, row_max)).to(tl.int32, bitcast=True)
            keys = (gap_bits.to(tl.int64) << 32) | (start + tl.arange(0, BLOCK_SIZE))
            next_keys = tl.minimum(next_keys, tl.where(keys > key, keys, NO_KEY))
        key = tl.min(next_keys)
        tl.store(output_ids + rank, tl.where(key < NO_KEY, load_token_id(candidate_groups, key.to(tl.int32)), -1))
        tl.store(output_logprobs + rank, -(key >> 32).to(tl.int32).to(tl.float32, bitcast=True) - log_sum)
