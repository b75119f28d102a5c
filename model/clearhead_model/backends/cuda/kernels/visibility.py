"""Which keys a row attends to.

The kernels apply the model's own limits: causality or the source's length, and the layer's sliding window. A request's
window, sinks and pattern are data: each of its rows has a record with the last three bounds of its `VisibleRanges`,
and the offset of its page masks (-1 for none).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .common import PAGE_SIZE

VISIBILITY_RECORD_SIZE = tl.constexpr(4)
SEGMENT_PAGES = tl.constexpr(8)
PAGE_LIST_BITS = tl.constexpr(3)  # a page list packs up to SEGMENT_PAGES offsets into an int32, the first one lowest
ALL_PAGES = tl.constexpr(0o76543210)


class Visibility(NamedTuple):
    """For a tile of rows of one chunk, in one layer. All fields but `positions` are scalars."""

    positions: tl.tensor  # [rows]
    source_length: tl.tensor  # 0 if attention is causal
    sliding_window: tl.tensor
    has_records: tl.tensor
    records: tl.tensor  # a pointer to where the record of position 0 would be
    page_masks: tl.tensor  # a pointer to int64


@triton.jit
def create_visibility(
    positions: tl.tensor, source_length: tl.tensor, sliding_window: tl.tensor,
    tables: tl.tensor, records_offset: tl.tensor, first_position: tl.tensor, page_masks: tl.tensor,
) -> Visibility:  # fmt: skip
    """`records_offset` locates the record of `first_position` in `tables`. It is -1 if the chunk has no records."""
    records = tables + (records_offset - first_position * VISIBILITY_RECORD_SIZE)
    return Visibility(positions, source_length, sliding_window, records_offset >= 0, records, page_masks)


@triton.jit
def get_key_stop(visibility: Visibility, position: tl.tensor) -> tl.tensor:
    return tl.where(visibility.source_length > 0, visibility.source_length, position + 1)


@triton.jit
def get_low_bits(count: tl.tensor) -> tl.tensor:
    """Return an int64 whose lowest `count` bits are set. `count` may lie outside [0, PAGE_SIZE]."""
    shift = tl.minimum(tl.maximum(count, 0), PAGE_SIZE - 1).to(tl.int64)
    return tl.where(count < PAGE_SIZE, ~(tl.full(count.shape, -1, tl.int64) << shift), -1)


@triton.jit
def get_range_bits(start: tl.tensor, stop: tl.tensor, first_keys: tl.tensor) -> tl.tensor:
    return get_low_bits(stop - first_keys) & ~get_low_bits(start - first_keys)


@triton.jit
def load_visible_bits(visibility: Visibility, page_indices: tl.tensor) -> tl.tensor:
    """Return [rows, pages] of int64, with a bit per visible key. `page_indices` is a scalar or [1, pages]."""
    positions, first_keys = visibility.positions[:, None], page_indices * PAGE_SIZE
    bits = get_range_bits(positions + 1 - visibility.sliding_window, get_key_stop(visibility, positions), first_keys)
    if visibility.has_records:
        records = visibility.records + positions * VISIBILITY_RECORD_SIZE
        sink_bits, mask_offsets = get_low_bits(tl.load(records) - first_keys), tl.load(records + 3)
        bits &= sink_bits | get_range_bits(tl.load(records + 1), tl.load(records + 2), first_keys)
        bits &= tl.load(visibility.page_masks + mask_offsets + page_indices, mask_offsets >= 0, -1)
    return bits


@triton.jit
def mask_scores(scores: tl.tensor, visibility: Visibility, page_index: tl.tensor) -> tl.tensor:
    """`scores` is [rows, PAGE_SIZE]. Each score tests a 32-bit word, which needs half the registers."""
    bits, keys = load_visible_bits(visibility, page_index), tl.arange(0, PAGE_SIZE)[None, :]
    words = tl.where(keys < 32, bits.to(tl.int32), (bits >> 32).to(tl.int32))
    return tl.where((words >> (keys % 32)) & 1 != 0, scores, float("-inf"))


@triton.jit
def list_visible_pages(
    visibility: Visibility, start_page: tl.tensor, stop_page: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Among at most SEGMENT_PAGES pages, return the number that some row sees, and their offsets from `start_page`."""
    page_count, page_list = stop_page - start_page, tl.full([], ALL_PAGES, tl.int32)
    if visibility.has_records:
        offsets = tl.arange(0, SEGMENT_PAGES)
        bits = load_visible_bits(visibility, tl.minimum(start_page + offsets, stop_page - 1)[None, :])
        flags = tl.where(offsets < page_count, tl.max((bits != 0).to(tl.int32), 0), 0)
        page_count = tl.sum(flags)
        page_list = tl.sum((flags * offsets) << ((tl.cumsum(flags) - flags) * PAGE_LIST_BITS))
    return page_count, page_list


@triton.jit
def get_page_offset(page_list: tl.tensor, index: tl.tensor) -> tl.tensor:
    """This is arithmetic, not a load, so that the compiler can pipeline a loop over the list."""
    return (page_list >> (index * PAGE_LIST_BITS)) & (SEGMENT_PAGES - 1)
