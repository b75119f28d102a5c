"""The rows of one step, packed from several requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Final, NamedTuple

from ..config import PAGE_SIZE, Stack, count_pages
from ..interventions import NO_INTERVENTIONS, Interventions, PageMasks, VisibleRanges


def get_placeholder(sample_index: int) -> int:
    """Return the ID that stands for the `sample_index`-th token of the previous step, which is still on the device."""
    return -1 - sample_index


class EncodedSource(NamedTuple):
    """The keys and values that a decoder's cross-attention reads."""

    page_table: Sequence[int]
    length: int


@dataclass(slots=True)  # `Final`, not frozen: one is built per token, and a frozen one is slower to build
class Chunk:
    """Consecutive tokens of one request."""

    token_ids: Final[Sequence[int]]
    start: Final[int]
    page_table: Final[Sequence[int]]  # covers at least the positions before `stop`
    interventions: Final[Interventions] = NO_INTERVENTIONS
    source: Final[EncodedSource | None] = None  # in an encoder-decoder

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)


@dataclass(slots=True)
class SourceChunk(Chunk):
    """The whole input of the encoder: bidirectional attention cannot be chunked."""

    pair_start: Final[int | None] = None  # the first position of token type 1


class InputBatch:
    """Lists with one entry per row, which each backend copies into its own buffers. The chunks are of one stack."""

    def __init__(self, chunks: Sequence[Chunk], sliding_windows: Sequence[int | None], pair_offset: int = 0) -> None:
        """The position table has the embeddings of token type 1 from row `pair_offset` on."""
        self.chunks, self.sliding_windows, self.pair_offset = chunks, sliding_windows, pair_offset
        self.stack: Stack = "encoder" if isinstance(chunks[0], SourceChunk) else "decoder"
        first_rows = [0]
        token_ids: list[int] = []
        positions: list[int] = []
        slot_mapping: list[int] = []
        for chunk in chunks:
            chunk_ids, start, page_table = chunk.token_ids, chunk.start, chunk.page_table
            token_ids += chunk_ids
            first_rows.append(len(token_ids))
            if len(chunk_ids) == 1:  # a decode step has hundreds of these, and a GPU waits for this loop
                positions.append(start)
                slot_mapping.append(page_table[start // PAGE_SIZE] * PAGE_SIZE + start % PAGE_SIZE)
                continue
            stop = start + len(chunk_ids)
            positions += range(start, stop)
            for page_start in range(start - start % PAGE_SIZE, stop, PAGE_SIZE):
                offset = page_table[page_start // PAGE_SIZE] * PAGE_SIZE - page_start
                slot_mapping += range(max(start, page_start) + offset, min(stop, page_start + PAGE_SIZE) + offset)
        self.first_rows, self.token_ids = first_rows, token_ids
        self.positions, self.slot_mapping = positions, slot_mapping

    @cached_property
    def visible_ranges(self) -> dict[int | None, list[VisibleRanges]]:
        """Of self-attention: by sliding window, for each row."""
        is_bidirectional = self.stack == "encoder"
        return {
            window: [
                chunk.interventions.get_visible_ranges(position, window, chunk.stop if is_bidirectional else 0)
                for chunk in self.chunks
                for position in range(chunk.start, chunk.stop)
            ]
            for window in self.sliding_windows
        }

    @cached_property
    def page_masks(self) -> list[PageMasks | None]:
        """Of self-attention: for each chunk, [rows, pages up to `stop`], which narrows `visible_ranges`."""
        return [
            chunk.interventions.build_page_masks(range(chunk.start, chunk.stop), count_pages(chunk.stop))
            for chunk in self.chunks
        ]

    @cached_property
    def position_ids(self) -> list[int]:
        """The rows of the position table."""
        if not self.pair_offset:
            return self.positions
        position_ids: list[int] = []
        for chunk in self.chunks:
            split = chunk.pair_start if isinstance(chunk, SourceChunk) and chunk.pair_start is not None else chunk.stop
            position_ids += *range(split), *range(self.pair_offset + split, self.pair_offset + chunk.stop)
        return position_ids

    @cached_property
    def new_pages(self) -> list[int]:
        """The pages to zero before the step. A masked position has the weight 0, and 0 * NaN is NaN."""
        return [slot // PAGE_SIZE for slot in self.slot_mapping if slot % PAGE_SIZE == 0]
