"""What a request changes in the forward pass, and with that, which keys a row of self-attention sees.

A key is visible if it is in the row's `VisibleRanges`, and its bit is set in the page masks of the request's pattern.
Backends and attention capture receive both as data.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from .config import PAGE_SIZE, count_pages
from .params import HeadId

VisibleRanges = tuple[int, int, int, int]  # two ordered, half-open ranges of positions: the sinks, then the window
PageMasks = NDArray[np.uint64]  # [rows, pages]: bit k stands for the page's k-th key

LOW_BITS = np.array([(1 << count) - 1 for count in range(PAGE_SIZE + 1)], np.uint64)


@dataclass(frozen=True)
class SparsePattern:
    """Over blocks of positions, a row sees a band around itself, and every `period`-th block from its own."""

    type: Literal["strided", "axial"]
    period: int  # the stride or the width, in blocks
    block_size: int = 1

    def build_page_masks(self, positions: Sequence[int], page_count: int, sinks: int) -> PageMasks:
        size, period, page_starts = self.block_size, self.period, np.arange(page_count) * PAGE_SIZE
        blocks = np.asarray(positions, np.int64)[:, None] // size
        band_start = blocks - (period - 1 if self.type == "strided" else blocks % period)
        band_stop = (blocks if self.type == "strided" else band_start) + period
        band = build_range_masks(band_start * size - page_starts, band_stop * size - page_starts)
        # [phases, pages, runs]: the start of each of a phase's blocks that can overlap a page, relative to that page.
        phases, phase_indices = np.unique(blocks[:, 0] % period, return_inverse=True)
        offsets = (page_starts - phases[:, None] * size) % (period * size)
        run_starts = np.arange(0, PAGE_SIZE + period * size, period * size) - offsets[..., None]
        periodic = np.bitwise_or.reduce(build_range_masks(run_starts, run_starts + size), -1)
        masks: PageMasks = band | periodic[phase_indices] | LOW_BITS.take(sinks - page_starts, mode="clip")
        return masks


def build_range_masks(starts: NDArray[np.int64], stops: NDArray[np.int64]) -> PageMasks:
    """Set the bits of each half-open range, which may extend beyond the page."""
    return LOW_BITS.take(stops, mode="clip") & ~LOW_BITS.take(starts, mode="clip")


def unpack_page_masks(masks: PageMasks) -> NDArray[np.bool_]:
    """[rows, pages] to [rows, keys]"""
    return np.unpackbits(np.ascontiguousarray(masks).view(np.uint8), axis=1, bitorder="little").view(np.bool_)


@dataclass(frozen=True)
class Interventions:
    """Everything about a request, besides its tokens, that changes its keys and values.

    `window`, `sinks` and `pattern` apply to self-attention, in each stack's own positions.
    """

    ablate: frozenset[HeadId] = frozenset()
    window: int | None = None
    sinks: int = 0
    pattern: SparsePattern | None = None

    @cached_property
    def cache_key(self) -> bytes:
        """Covers every field, so that a new intervention cannot reuse the pages of a request without it."""
        values = (getattr(self, field.name) for field in fields(self))
        return repr([sorted(value) if isinstance(value, frozenset) else value for value in values]).encode()

    def get_visible_ranges(self, position: int, sliding_window: int | None, key_count: int = 0) -> VisibleRanges:
        """Return the keys that `position` attends to, in a layer with the model's own `sliding_window`.

        With a `key_count`, attention is bidirectional, and `window` extends equally far in both directions.
        """
        stop = position + 1
        floor = max(0, stop - sliding_window) if sliding_window else 0
        start = max(floor, stop - self.window) if self.window else floor
        if key_count:
            stop = min(key_count, max(position + self.window, self.sinks)) if self.window else key_count
        return floor, max(floor, min(self.sinks, start)), start, stop

    def build_page_masks(self, positions: Sequence[int], page_count: int) -> PageMasks | None:
        """Return None if there is no pattern. Bits outside a row's `VisibleRanges` are arbitrary."""
        return self.pattern.build_page_masks(positions, page_count, self.sinks) if self.pattern else None

    def build_visibility(
        self, positions: Sequence[int], sliding_window: int | None, key_count: int = 0
    ) -> NDArray[np.bool_]:
        """Return [positions, keys], where the keys extend to the end of the last page that a position can see."""
        page_count = count_pages(key_count or max(positions) + 1)
        is_visible = np.zeros((len(positions), page_count * PAGE_SIZE), np.bool_)
        for row, position in zip(is_visible, positions, strict=True):
            sinks_start, sinks_stop, start, stop = self.get_visible_ranges(position, sliding_window, key_count)
            row[sinks_start:sinks_stop] = row[start:stop] = True
        masks = self.build_page_masks(positions, page_count)
        return is_visible if masks is None else is_visible & unpack_page_masks(masks)


NO_INTERVENTIONS = Interventions()
