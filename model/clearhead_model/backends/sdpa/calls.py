"""Partition a step into SDPA calls: one per chunk of several rows, and usually one for all decode rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from ...config import PAGE_SIZE, count_pages
from ...interventions import PageMasks, VisibleRanges
from ...runner.input_batch import InputBatch
from ...upload import upload_integers

MAX_FREE_PADDING_PAGES = 256  # gathering this many padding pages is cheaper than another call
SPLIT_CALL_ROWS = 2 * PAGE_SIZE  # of a call of a split chunk, so that it sees few pages and has a small mask
# A source is not chunked, so its mask is quadratic. That of a longer source is built for each call of each layer.
MAX_STORED_MASK_LENGTH = 512


class CausalMask(CausalBias):
    """`CausalBias` passes its arguments to `Tensor.__new__`, which allocates an unused [2, queries, keys] tensor."""

    def __new__(cls, *_: object) -> Self:
        return super().__new__(cls)


class ChunkKeys(NamedTuple):
    """What consecutive rows of one sequence can attend to."""

    first_row: int
    start: int  # the position of that row
    visible_ranges: list[VisibleRanges]
    page_masks: PageMasks | None
    page_table: Sequence[int]
    is_long_source: bool = False

    def select_rows(self, start: int, stop: int) -> "ChunkKeys":
        masks = None if self.page_masks is None else self.page_masks[start:stop]
        ranges = self.visible_ranges[start:stop]
        return self._replace(
            first_row=self.first_row + start, start=self.start + start, visible_ranges=ranges, page_masks=masks
        )

    def find_visible_pages(self) -> list[int]:
        """Return indices in `page_table`. Other pages are not gathered, so a window or a pattern bounds the cost."""
        (sink_start, _, start, _), (_, sink_stop, _, stop) = self.visible_ranges[0], self.visible_ranges[-1]
        indices = {
            *range(sink_start // PAGE_SIZE, count_pages(sink_stop)),
            *range(start // PAGE_SIZE, count_pages(stop)),
        }
        return sorted(indices if self.page_masks is None else indices.intersection(self.page_masks.any(0).nonzero()[0]))


class ChunkPages(NamedTuple):
    keys: ChunkKeys
    page_indices: list[int]

    @property
    def key_count(self) -> int:
        """The number of gathered positions up to the last visible one."""
        unused_count = (self.page_indices[-1] + 1) * PAGE_SIZE - self.keys.visible_ranges[-1][3]
        return len(self.page_indices) * PAGE_SIZE - max(0, unused_count)


@dataclass(frozen=True)
class SdpaCall:
    rows: Tensor | slice
    is_prefill: bool  # many rows of one sequence, or else one row each of many sequences
    pages: Tensor  # [sequences, pages]
    key_count: int
    get_mask: Callable[[], Tensor | None]  # added to the scores


def list_self_keys(batch: InputBatch, sliding_window: int | None) -> list[ChunkKeys]:
    ranges, rows = batch.visible_ranges[sliding_window], batch.first_rows
    return [
        ChunkKeys(
            rows[index],
            chunk.start,
            ranges[rows[index] : rows[index + 1]],
            masks,
            chunk.page_table,
            is_long_source=batch.stack == "encoder" and chunk.stop > MAX_STORED_MASK_LENGTH,
        )
        for index, (chunk, masks) in enumerate(zip(batch.chunks, batch.page_masks, strict=True))
    ]


def list_source_keys(batch: InputBatch) -> list[ChunkKeys]:
    return [
        ChunkKeys(row, chunk.start, [(0, 0, 0, source.length)] * len(chunk.token_ids), None, source.page_table)
        for chunk, row in zip(batch.chunks, batch.first_rows, strict=False)
        if (source := chunk.source)
    ]


def plan_calls(
    chunks: list[ChunkKeys], position_bias: Tensor | None, max_pages: int, device: torch.device, dtype: torch.dtype
) -> list[SdpaCall]:
    """No call gathers more than `max_pages`."""
    members = [ChunkPages(keys, keys.find_visible_pages()) for keys in split_chunks(chunks, position_bias is not None)]
    groups = [[member] for member in members if len(member.keys.visible_ranges) > 1]
    groups += group_decode_chunks([member for member in members if len(member.keys.visible_ranges) == 1], max_pages)
    tables = [build_tables(group) for group in groups]
    uploaded = iter(upload_integers(device, *(table for group_tables in tables for table in group_tables)))
    return [
        create_call(group, [next(uploaded) for _ in group_tables], position_bias, dtype)
        for group, group_tables in zip(groups, tables, strict=True)
    ]


def split_chunks(chunks: list[ChunkKeys], has_position_bias: bool) -> Iterator[ChunkKeys]:
    """Split those with a pattern, and long sources that need a mask."""
    for keys in chunks:
        has_large_mask = keys.is_long_source and (
            has_position_bias or keys.visible_ranges[0] != keys.visible_ranges[-1]
        )
        if keys.page_masks is None and not has_large_mask:
            yield keys
        else:
            for start in range(0, len(keys.visible_ranges), SPLIT_CALL_ROWS):
                yield keys.select_rows(start, start + SPLIT_CALL_ROWS)


def group_decode_chunks(members: list[ChunkPages], max_pages: int) -> list[list[ChunkPages]]:
    """Return one group, unless padding to the longest member would exceed `max_pages` or double the work."""
    groups: list[list[ChunkPages]] = []
    page_count = 0
    for member in sorted(members, key=lambda member: -len(member.page_indices)):
        page_count += len(member.page_indices)
        if groups and (len(groups[-1]) + 1) * len(groups[-1][0].page_indices) <= min(
            max_pages, 2 * page_count + MAX_FREE_PADDING_PAGES
        ):
            groups[-1].append(member)
        else:
            groups.append([member])
            page_count = len(member.page_indices)
    return [sorted(group, key=lambda member: member.keys.first_row) for group in groups]


def build_tables(group: list[ChunkPages]) -> list[ArrayLike]:
    """Return rows, pages, and the arguments of `build_score_mask`. Padding repeats a page, with the index -1."""
    width = max(len(member.page_indices) for member in group)
    page_indices = [indices + [-1] * (width - len(indices)) for _, indices in group]
    masks = np.empty(0, np.uint64)
    if any(keys.page_masks is not None for keys, _ in group):
        masks = np.concatenate([
            np.full((1, width), ~np.uint64(0)) if keys.page_masks is None else keys.page_masks[:, indices]
            for (keys, _), indices in zip(group, page_indices, strict=True)
        ])  # fmt: skip
    return [
        [keys.first_row for keys, _ in group],
        [
            [keys.page_table[index] for index in indices + indices[:1] * (width - len(indices))]
            for keys, indices in group
        ],
        [keys.start + offset for keys, _ in group for offset in range(len(keys.visible_ranges))],
        [ranges for keys, _ in group for ranges in keys.visible_ranges],
        page_indices,
        masks.view(np.int64),
    ]


def create_call(
    group: list[ChunkPages], tables: list[Tensor], position_bias: Tensor | None, dtype: torch.dtype
) -> SdpaCall:
    rows, pages, positions, visible_ranges, page_indices, page_masks = tables
    keys, row_count, key_count = group[0].keys, len(positions), max(member.key_count for member in group)
    is_prefill, row_slice = len(keys.visible_ranges) > 1, slice(keys.first_row, keys.first_row + row_count)
    (*_, first_stop), (*_, last_start, last_stop) = keys.visible_ranges[0], keys.visible_ranges[-1]
    if is_prefill and last_start == 0 and keys.page_masks is None and position_bias is None:
        # These masks are not materialized, so FlashAttention can run. The CPU kernel supports only a square causal one:
        # torch would materialize any other in every layer.
        if first_stop == last_stop:
            return SdpaCall(row_slice, is_prefill, pages, key_count, lambda: None)
        is_causal = first_stop == keys.start + 1 and last_stop == keys.start + row_count
        if is_causal and (pages.device.type == "cuda" or key_count == row_count):
            causal_mask = CausalMask(CausalVariant.LOWER_RIGHT, row_count, key_count)
            return SdpaCall(row_slice, is_prefill, pages, key_count, lambda: causal_mask)

    def build_mask() -> Tensor:
        mask = build_score_mask(positions, visible_ranges, page_indices, page_masks, position_bias).to(dtype)
        # The heads are the batch dimension of a prefill, and the second one of a decode call. A model with a position
        # bias has one query head per KV head. Slice last to keep the strides aligned: otherwise SDPA pads a copy.
        return (mask[:, None] if is_prefill else mask.transpose(0, 1)[:, :, None])[..., :key_count]

    stored_mask = None if keys.is_long_source else build_mask()
    get_mask = build_mask if stored_mask is None else lambda: stored_mask
    is_contiguous = group[-1].keys.first_row == keys.first_row + len(group) - 1
    return SdpaCall(row_slice if is_contiguous else rows, is_prefill, pages, key_count, get_mask)


def build_score_mask(
    positions: Tensor, visible_ranges: Tensor, page_indices: Tensor, page_masks: Tensor, position_bias: Tensor | None
) -> Tensor:
    """Return what is added to the scores, [heads or 1, rows, keys]: the bias, and minus infinity for invisible keys.

    `visible_ranges` is [rows, 4], `page_indices` [rows or 1, pages], and `page_masks` [rows, pages] or empty.
    """
    offsets = torch.arange(PAGE_SIZE, device=page_indices.device)
    key_positions = (page_indices[..., None] * PAGE_SIZE + offsets).flatten(1)
    sink_start, sink_stop, start, stop = visible_ranges.T[..., None]
    is_masked = (key_positions < sink_start) | (stop <= key_positions)
    is_masked |= (sink_stop <= key_positions) & (key_positions < start)
    if page_masks.numel():
        is_masked |= (page_masks[..., None] >> offsets & 1).flatten(1) == 0
    if position_bias is None:
        return torch.where(is_masked, -torch.inf, 0.0)[None]
    width = position_bias.shape[1]
    columns = (key_positions - positions[:, None] + width // 2).clamp(0, width - 1)
    return position_bias[:, columns].masked_fill_(is_masked, -torch.inf)
