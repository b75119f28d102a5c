"""The input of the attention kernel: the item count, the items, and the tables to which items refer by offset.

An item is: first row, start position, stop position, page table offset, offset of its first visibility record (-1 for
none), offset of its ablation flags (-1 for none), source length (0 if causal), segment (-1 for all), and the index of
its row's first partial state.
"""

from collections.abc import Sequence

from ...config import PAGE_SIZE, AttentionKind, ModelConfig, count_pages
from ...interventions import PageMasks
from ...params import HeadId
from ...runner.input_batch import Chunk, InputBatch
from ..base import Capacity
from .kernels.attention import ITEM_SIZE
from .kernels.visibility import SEGMENT_PAGES, VISIBILITY_RECORD_SIZE

NO_WINDOW = 1 << 30
SEGMENT_SIZE = SEGMENT_PAGES.value * PAGE_SIZE
RECORD_SIZE: int = VISIBILITY_RECORD_SIZE.value


def clamp_window(window: int | None) -> int:
    """Return `window` as an int32 value. NO_WINDOW is wider than any context."""
    return min(window or NO_WINDOW, NO_WINDOW)


def get_max_size(config: ModelConfig, capacity: Capacity) -> int:
    """Return the values of the longest work list. A row is at most one item, one partial state and one record."""
    flag_count = config.attention_layer_count * config.num_attention_heads
    table_size = capacity.max_num_seqs * (count_pages(capacity.max_model_len) + flag_count)
    return 1 + capacity.max_num_batched_tokens * (2 * int(ITEM_SIZE.value) + RECORD_SIZE) + table_size


def get_keys(chunk: Chunk, kind: AttentionKind) -> tuple[Sequence[int], int]:
    """Return the page table that attention of `kind` reads, and the source length, which is 0 if it is causal."""
    if kind == "cross" and chunk.source:
        return chunk.source
    return chunk.page_table, chunk.stop if kind == "encoder" else 0


class WorkList:
    """For the attention layers of one `kind`. It appends itself to `values`, which go to `offset` in the buffer."""

    def __init__(
        self,
        config: ModelConfig,
        batch: InputBatch,
        kind: AttentionKind,
        values: list[int],
        offset: int,
        tile_tokens: int,
        max_partials: int,
    ) -> None:
        self.config, self.batch, self.kind = config, batch, kind
        self.page_masks: list[PageMasks] = []  # to which the records refer, by offset in their concatenation
        self._tables: list[int] = []
        self._page_table_offsets: list[int] = []  # by chunk index
        self._record_offsets: dict[int, int] = {}  # by chunk index
        self._ablation_offsets: dict[frozenset[HeadId], int] = {}
        self._mask_count = 0
        items = self._build_items(tile_tokens, max_partials)
        values.append(len(items) // ITEM_SIZE.value)
        values += items
        self._tables_offset = offset + len(values)
        values += self._tables

    def get_page_table_offset(self, chunk_index: int) -> int:
        """Return an offset in the metadata buffer."""
        return self._tables_offset + self._page_table_offsets[chunk_index]

    def get_record_offset(self, chunk_index: int, row_index: int = 0) -> int:
        """Return the offset in the metadata buffer of the visibility record of a chunk's row, or -1 if it has none."""
        if (offset := self._record_offsets.get(chunk_index)) is None:
            return -1
        return self._tables_offset + offset + row_index * RECORD_SIZE

    def _build_items(self, tile_tokens: int, max_partials: int) -> list[int]:
        """Return the items, long ones first, and fill the tables."""
        prefill_items: list[int] = []
        decode_items: list[int] = []
        kind, tables, partial_count = self.kind, self._tables, 0
        for chunk, row in zip(self.batch.chunks, self.batch.first_rows, strict=False):
            start, token_count, interventions = chunk.start, len(chunk.token_ids), chunk.interventions
            # A decode step has hundreds of chunks, and a GPU waits for this loop.
            page_table, source_length = (chunk.page_table, 0) if kind == "decoder" else get_keys(chunk, kind)
            records = -1
            if (interventions.window or interventions.pattern) and kind != "cross":
                records = self._append_records(len(self._page_table_offsets), source_length)
            ablation = self._append_ablation_flags(interventions.ablate) if interventions.ablate else -1
            self._page_table_offsets.append(table := len(tables))
            tables += page_table
            last_segment = (source_length - 1 if source_length else start) // SEGMENT_SIZE
            if token_count > 1:
                for index in reversed(range(0, token_count, tile_tokens)):
                    stop = start + min(index + tile_tokens, token_count)
                    record = records + index * RECORD_SIZE if records >= 0 else -1
                    prefill_items += row + index, start + index, stop, table, record, ablation, source_length, -1, 0
            elif not last_segment or partial_count + last_segment >= max_partials:
                decode_items += row, start, start + 1, table, records, ablation, source_length, -1, 0
            else:
                fields = row, start, start + 1, table, records, ablation, source_length
                for segment in range(last_segment + 1):
                    decode_items += *fields, segment, partial_count
                partial_count += last_segment + 1
        return prefill_items + decode_items

    def _append_records(self, chunk_index: int, source_length: int) -> int:
        """Append a visibility record for each row of the chunk, and return the offset of the first."""
        chunk = self.batch.chunks[chunk_index]
        self._record_offsets[chunk_index] = len(self._tables)
        mask_offsets: Sequence[int] = [-1] * len(chunk.token_ids)
        if chunk.interventions.pattern and (masks := self.batch.page_masks[chunk_index]) is not None:
            mask_offsets = range(self._mask_count, self._mask_count + masks.size, masks.shape[1])
            self._mask_count += masks.size
            self.page_masks.append(masks)
        for position, mask_offset in enumerate(mask_offsets, chunk.start):
            _, sinks_stop, start, stop = chunk.interventions.get_visible_ranges(position, None, source_length)
            self._tables += sinks_stop, start, stop, mask_offset
        return self._record_offsets[chunk_index]

    def _append_ablation_flags(self, heads: frozenset[HeadId]) -> int:
        """Return the offset of a flag per head of every attention layer. Chunks with equal `heads` share them."""
        if heads not in self._ablation_offsets:
            flags = [0] * (self.config.attention_layer_count * self.config.num_attention_heads)
            for layer, head in heads:
                flags[layer * self.config.num_attention_heads + head] = 1
            self._ablation_offsets[heads] = len(self._tables)
            self._tables += flags
        return self._ablation_offsets[heads]
