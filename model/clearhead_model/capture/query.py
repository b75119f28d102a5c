"""Which attention weights to capture and how to reduce them, in token positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..config import PAGE_SIZE, count_pages
from ..params import HeadId, StatName
from ..upload import upload

CombineHeads = Literal["mean", "max", "layer_mean"] | Sequence[float]


class RunColumns:
    """One column for each run of consecutive positions."""

    def __init__(self, edges: Sequence[int]) -> None:
        self.edges, self.count = torch.tensor(edges), len(edges) - 1

    def sum_weights(self, weights: Tensor) -> Tensor:
        """[..., keys] to [..., count]"""
        prefix_sums = torch.nn.functional.pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
        return prefix_sums[..., self.edges.to(weights.device).clamp(max=weights.shape[-1])].diff().float()


class SpanColumns:
    """One column for each range, and a last one for the positions in none of them. Ranges may overlap."""

    def __init__(self, ranges: Sequence[tuple[int, int]]) -> None:
        self.ranges, self.count = ranges, len(ranges) + 1
        self._membership = np.empty(0, np.float32)  # [count, keys], cached for the latest number of keys

    def sum_weights(self, weights: Tensor) -> Tensor:
        """[..., keys] to [..., count]"""
        if self._membership.shape[-1] != weights.shape[-1]:
            keys, (start, stop) = np.arange(weights.shape[-1]), np.array(self.ranges).T[..., None]
            is_inside = (start <= keys) & (keys < stop)
            self._membership = np.vstack([is_inside, ~is_inside.any(0)], dtype=np.float32)
        return torch.nn.functional.linear(weights, upload(self._membership, weights.device))


@dataclass(frozen=True)
class AttentionQuery:
    """The heads are of one kind. Rows count the positions of their own stack, and columns those of the keys' stack."""

    heads: Sequence[HeadId]
    rows: Sequence[Sequence[int]]  # each output row is the mean over these positions; empty while generating
    columns: RunColumns | SpanColumns | None = None  # None keeps one column per token
    combine_heads: CombineHeads | None = None
    top_cols: int | None = None
    stats: Sequence[StatName] = ()
    source_length: int = 0  # the number of keys of encoder and cross-attention heads; 0 for causal heads

    def count_keys(self, position: int) -> int:
        """Return the length of the row at `position`."""
        return self.source_length or position + 1

    def count_padded_keys(self, position: int) -> int:
        return count_pages(self.count_keys(position)) * PAGE_SIZE

    @cached_property
    def layers(self) -> list[int]:
        return list(dict.fromkeys(layer for layer, _ in self.heads))

    @property
    def map_count(self) -> int:
        """The number of maps after heads are combined."""
        if self.combine_heads is None:
            return len(self.heads)
        return len(self.layers) if self.combine_heads == "layer_mean" else 1

    def get_output_width(self, token_count: int) -> int:
        return self.top_cols or (self.columns.count if self.columns else token_count)

    def get_working_width(self, key_count: int) -> int:
        """Return the width of one head's row while it is reduced. An early row has fewer keys than columns."""
        return max(key_count, self.columns.count if self.columns else 0)

    def estimate_column_bytes(self, key_count: int) -> int:
        """Return the size of the table that `SpanColumns` caches, and of its temporaries."""
        return 6 * self.columns.count * key_count if isinstance(self.columns, SpanColumns) else 0
