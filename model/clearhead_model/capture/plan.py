"""A query with the tables that are derived from it. Plans are immutable, and built off the engine thread."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..config import PAGE_SIZE, AttentionKind, ModelConfig
from .blocks import WEIGHT_PASSES, Block, count_row_passes, plan_blocks
from .output import AttentionOutput
from .query import AttentionQuery

MEMBER_BYTES = 320  # of Python objects, for each member of a block
COPY_VALUES = 1 << 18  # that are copied at once


@dataclass(frozen=True, eq=False)
class HeadTable:
    """Depends only on a query's `heads` and `combine_heads`, so all prompts of a call share one."""

    heads: NDArray[np.int64]  # [heads, 2]: layer, head
    flat_heads: slice | NDArray[np.int64]  # selects them from all heads of the model
    map_indices: Sequence[int]  # the map that each head contributes to
    combine_weights: NDArray[np.float32]  # [maps, heads]; empty without `combine_heads`
    sliding_windows: Sequence[int]  # the widest among each map's heads
    layer_count: int  # that the forward pass of their stack must reach
    kind: AttentionKind


@dataclass(frozen=True, eq=False)
class GenerationCapture:
    """One row for each generated token: that of the position which predicted it."""

    query: AttentionQuery
    head_table: HeadTable

    @property
    def values_per_key(self) -> float:
        """A single row shares no key reads with others, which doubles the cost of its weights."""
        return len(self.query.heads) * (2 * WEIGHT_PASSES + count_row_passes(self.query))


@dataclass(frozen=True, eq=False)
class PromptCapture:
    """Rows or statistics of a prompt. Equal rows are computed once, and copied by `fill_repeated_rows`."""

    query: AttentionQuery
    head_table: HeadTable
    blocks: Sequence[Block]
    source_rows: NDArray[np.int64]  # for each output row, the first one with the same positions

    def count_row_blocks(self) -> Counter[int]:
        return Counter(row for block in self.blocks for row in block.list_rows())

    def estimate_working_bytes(self, token_count: int) -> int:
        """Return the memory besides the output: this plan, partial sums, and one block's combined maps."""
        query, key_count = self.query, token_count + PAGE_SIZE
        plan_bytes = MEMBER_BYTES * sum(len(block.members) for block in self.blocks)
        if query.stats:
            return plan_bytes
        block_counts, partial_rows, max_partial_count, max_row_count = self.count_row_blocks(), set(), 0, 0
        for block in self.blocks:
            block_counts.subtract(rows := block.list_rows())
            partial_rows.update(rows)
            partial_rows.difference_update(row for row in rows if not block_counts[row])
            max_partial_count, max_row_count = max(max_partial_count, len(partial_rows)), max(max_row_count, len(rows))
        combined_count = 0 if query.combine_heads is None else 3 * query.map_count * max_row_count
        column_count = query.columns.count if query.columns else key_count
        value_count = column_count * (2 * max_partial_count * len(query.heads) + combined_count)
        return plan_bytes + 4 * (value_count + 6 * max_row_count * key_count) + query.estimate_column_bytes(key_count)

    def fill_repeated_rows(self, output: AttentionOutput) -> None:
        """Complete the engine's `output` in place. Its size is unbounded, so this is no part of a step."""
        (repeated,) = np.nonzero(self.source_rows != np.arange(len(self.source_rows)))
        step = max(1, COPY_VALUES // output.weights.shape[2])
        for start in range(0, len(repeated), step):
            rows = repeated[start : start + step]
            for array in output.get_arrays().values():
                for matrix in array:
                    matrix[rows] = matrix[self.source_rows[rows]]


def build_head_table(query: AttentionQuery, config: ModelConfig) -> HeadTable:
    heads, combine_heads = np.array(query.heads, np.int64), query.combine_heads
    map_indices, combine_weights = list(range(len(heads))), np.empty(0, np.float32)
    if combine_heads is not None:
        map_indices = [query.layers.index(layer) if combine_heads == "layer_mean" else 0 for layer, _ in query.heads]
        head_counts = Counter(map_indices)
        combine_weights = np.zeros((query.map_count, len(heads)), np.float32)
        combine_weights[map_indices, range(len(heads))] = (
            [1 / head_counts[index] for index in map_indices] if isinstance(combine_heads, str) else combine_heads
        )
    sliding_windows = [0] * query.map_count
    for index, (layer, _) in zip(map_indices, query.heads, strict=True):
        sliding_windows[index] = max(sliding_windows[index], config.sliding_windows[layer] or config.max_model_len)
    flat_heads = heads[:, 0] * config.num_attention_heads + heads[:, 1]
    has_every_head = np.array_equal(flat_heads, np.arange(config.num_hidden_layers * config.num_attention_heads))
    selection = slice(None) if has_every_head else flat_heads
    kind = config.get_attention_kind(query.layers[0])
    # A pass exits after a layer's self-attention queries, so cross-attention needs it to reach the next layer.
    layer_count = config.attention_layers[kind].index(max(query.layers)) + 1 + (kind == "cross")
    return HeadTable(heads, selection, map_indices, combine_weights, sliding_windows, layer_count, kind)


def plan_prompt_capture(query: AttentionQuery, config: ModelConfig) -> PromptCapture:
    rows = [[position for row in query.rows for position in row]] if query.stats else query.rows
    first_rows: dict[tuple[int, ...], int] = {}
    source_rows = np.array([first_rows.setdefault(tuple(positions), row) for row, positions in enumerate(rows)])
    blocks = plan_blocks(query, {row: positions for positions, row in first_rows.items()})
    return PromptCapture(query, build_head_table(query, config), blocks, source_rows)
