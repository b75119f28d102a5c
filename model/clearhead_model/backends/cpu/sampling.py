"""Sampling and logprobs without a sort. Both use gaps: the row's maximum minus each logit."""

import math
from typing import NamedTuple

from ...params import SamplingMetadata
from .compiler import Bytes, Floats, Ints, as_floats, as_ints, kernel, unpack_record
from .thread_pool import split_range
from .vector import (
    LOG2E,
    WIDTH,
    Vector,
    count_trailing_zeros,
    exp2,
    float_from_bits,
    load,
    mask_less_equal,
    maximum,
    reduce_max,
    reduce_sum,
    select_less_equal,
    splat,
    store,
)

GROUP_SIZE = 64 * WIDTH  # logits that are reduced to one vector of maxima
MAX_FLOAT_BITS = 0x7F7FFFFF


def get_scratch_bytes(vocab_size: int) -> int:
    return 16 * (vocab_size + 2 * WIDTH) + 4 * WIDTH


class LogitRow(NamedTuple):
    logits: Floats
    vocab_size: int
    tail: Floats  # the last, partial vector of `logits`, padded with -inf
    gaps: Floats  # these three describe the candidates, in order of token ID
    weights: Floats
    token_ids: Ints


@kernel
def create_row(logits: Floats, vocab_size: int, scratch: Bytes) -> LogitRow:
    tail, capacity = as_floats(scratch), (vocab_size // WIDTH + 2) * WIDTH
    store(tail, splat(-math.inf))
    for i in range(vocab_size % WIDTH):
        tail[i] = logits[vocab_size - vocab_size % WIDTH + i]
    gaps = tail + WIDTH
    return LogitRow(logits, vocab_size, tail, gaps, gaps + capacity, as_ints(gaps + 2 * capacity))


@kernel
def load_logits(row: LogitRow, offset: int) -> Vector:
    return load(row.logits + offset if offset + WIDTH <= row.vocab_size else row.tail)


@kernel
def find_cutoff(row: LogitRow, count: int, is_weighted: bool, target: float) -> float:
    """Bisect the float bit patterns for the minimum gap within which the candidates' count or weight is `target`."""
    low, high = 0, MAX_FLOAT_BITS
    while low < high:
        middle = (low + high) // 2
        bound, sums = splat(float_from_bits(middle)), splat(0)
        for offset in range(0, count, WIDTH):
            sums = sums + select_less_equal(
                load(row.gaps + offset), bound, load(row.weights + offset) if is_weighted else splat(1)
            )
        low, high = (low, middle) if reduce_sum(sums) >= target else (middle + 1, high)
    return float(float_from_bits(low))


@kernel
def find_top_k_bound(row: LogitRow, top_count: int) -> tuple[float, float]:
    """Return the row's maximum, and a gap that includes its `top_count` largest logits and few others."""
    lane_max, count = splat(-math.inf), 0
    for start in range(0, row.vocab_size, GROUP_SIZE):
        maxima = splat(-math.inf)
        for offset in range(start, min(start + GROUP_SIZE, row.vocab_size), WIDTH):
            maxima = maximum(load_logits(row, offset), maxima)
        store(row.gaps + count, maxima)
        lane_max, count = maximum(maxima, lane_max), count + WIDTH
    row_max = reduce_max(lane_max)
    for offset in range(0, count, WIDTH):
        store(row.gaps + offset, splat(row_max) - load(row.gaps + offset))
    return row_max, 0.0 if top_count <= 1 else find_cutoff(row, count, False, top_count)


@kernel
def select_candidates(row: LogitRow, row_max: float, bound: float) -> int:
    count = 0
    for offset in range(0, row.vocab_size, WIDTH):
        lane_mask = mask_less_equal(splat(row_max) - load_logits(row, offset), splat(bound))
        while lane_mask:
            row.token_ids[count] = offset + count_trailing_zeros(lane_mask)
            row.gaps[count] = row_max - row.logits[row.token_ids[count]]
            lane_mask, count = lane_mask & (lane_mask - 1), count + 1
    store(row.gaps + count, splat(math.inf))
    return count


@kernel
def sum_weights(row: LogitRow, row_max: float, temperature: float) -> float:
    sums = splat(0)
    for offset in range(0, row.vocab_size, WIDTH):
        sums = sums + exp2((load_logits(row, offset) - row_max) * (LOG2E / temperature))
    return float(reduce_sum(sums))


@kernel
def sample_token(row: LogitRow, metadata: SamplingMetadata) -> int:
    row_max, bound = find_top_k_bound(row, metadata.top_k if metadata.temperature > 0 else 1)
    if not math.isfinite(row_max):
        return -1
    row_sum, keeps_all_ranks = 0.0, metadata.top_k == row.vocab_size
    if keeps_all_ranks and metadata.temperature > 0:
        # Tokens beyond this bound sum to less than what top_p excludes, or than float32's precision.
        row_sum = sum_weights(row, row_max, metadata.temperature)
        bound = max(0.0, -metadata.temperature * math.log(max(1 - metadata.top_p, 1e-8) * row_sum / row.vocab_size))
    count = select_candidates(row, row_max, bound)
    if metadata.temperature == 0:
        return int(row.token_ids[0])
    if not keeps_all_ranks:
        bound = find_cutoff(row, count, False, metadata.top_k)
    sums = splat(0)
    for offset in range(0, count, WIDTH):
        gaps = load(row.gaps + offset)
        store(row.weights + offset, select_less_equal(gaps, splat(bound), exp2(gaps * (-LOG2E / metadata.temperature))))
        sums = sums + load(row.weights + offset)
    if metadata.top_p < 1:
        bound = min(
            bound, find_cutoff(row, count, True, metadata.top_p * (row_sum if keeps_all_ranks else reduce_sum(sums)))
        )
    if metadata.min_p > 0:
        bound = min(bound, -metadata.temperature * math.log(metadata.min_p))
    candidate_sum = 0.0
    for i in range(count):
        row.weights[i] *= row.gaps[i] <= bound
        candidate_sum += row.weights[i]
    cumulative_sum, threshold = 0.0, metadata.uniform * candidate_sum
    for i in range(count):
        cumulative_sum += row.weights[i]
        if cumulative_sum > threshold:
            return int(row.token_ids[i])
    return -1


class SampleOp(NamedTuple):
    logits: Floats
    stride: int
    row_count: int
    vocab_size: int
    metadata: Ints  # [row_count] of SamplingMetadata
    token_ids: Ints  # output


METADATA_WORDS = len(SamplingMetadata._fields)


def sample_tokens(operands: Bytes, thread_index: int, thread_count: int, scratch: Bytes) -> None:
    op = unpack_record(SampleOp, operands)
    for index in range(*split_range(op.row_count, thread_index, thread_count)):
        row = create_row(op.logits + index * op.stride, op.vocab_size, scratch)
        op.token_ids[index] = sample_token(row, unpack_record(SamplingMetadata, op.metadata + index * METADATA_WORDS))


class LogprobsOp(NamedTuple):
    logits: Floats
    stride: int
    row_count: int
    vocab_size: int
    top_count: int
    token_ids: Ints  # [row_count, 1 + top_count]: the input token, then the output top tokens, padded with -1
    logprobs: Floats  # output, of the same shape


def compute_logprobs(operands: Bytes, thread_index: int, thread_count: int, scratch: Bytes) -> None:
    op = unpack_record(LogprobsOp, operands)
    for index in range(*split_range(op.row_count, thread_index, thread_count)):
        row = create_row(op.logits + index * op.stride, op.vocab_size, scratch)
        token_ids, logprobs = op.token_ids + index * (1 + op.top_count), op.logprobs + index * (1 + op.top_count)
        row_max, bound = find_top_k_bound(row, op.top_count)
        log_sum = math.log(sum_weights(row, row_max, 1.0))
        logprobs[0] = row.logits[token_ids[0]] - row_max - log_sum
        count = select_candidates(row, row_max, bound) if op.top_count else 0
        for rank in range(1, 1 + op.top_count):
            best_index = 0
            for i in range(count):
                best_index = i if row.gaps[i] < row.gaps[best_index] else best_index
            token_ids[rank] = row.token_ids[best_index] if row.gaps[best_index] < math.inf else -1
            logprobs[rank] = -row.gaps[best_index] - log_sum
            row.gaps[best_index] = math.inf
