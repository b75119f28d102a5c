"""The reductions that every query shares, and the collector for generated tokens."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..config import PAGE_SIZE
from ..interventions import NO_INTERVENTIONS, Interventions
from ..upload import upload
from .output import AttentionOutput
from .plan import GenerationCapture, PromptCapture
from .query import SpanColumns

# A backend's `compute_attention_weights`, bound to a chunk.
ComputeWeights = Callable[[NDArray[np.int64], Sequence[int]], Tensor]

MAX_FUSED_SPANS = 15  # with the remainder, one tile of an asynchronous backend's `sum_attention_spans`


class AttentionCollector:
    """Sums columns, combines heads and selects the top columns, in that order."""

    def __init__(self, capture: GenerationCapture | PromptCapture, interventions: Interventions) -> None:
        self.query, self.head_table = capture.query, capture.head_table
        self.interventions = NO_INTERVENTIONS if self.head_table.kind == "cross" else interventions  # for visibility

    def _split_heads(self, values_per_head: int, block_size: int) -> list[slice]:
        head_count = max(1, block_size // values_per_head)
        return [slice(start, start + head_count) for start in range(0, len(self.query.heads), head_count)]

    def _sum_columns(self, weights: Tensor) -> Tensor:
        return self.query.columns.sum_weights(weights) if self.query.columns else weights

    def _combine_heads(self, combined: Tensor | None, heads: slice, weights: Tensor) -> Tensor:
        """Accumulate the `weights` of `heads` into `combined`, [maps, rows, columns]."""
        if combined is None:
            combined = weights.new_zeros((self.query.map_count, *weights.shape[1:]))
        if self.query.combine_heads == "max":
            return torch.maximum(combined, weights.amax(0, keepdim=True))
        # A product, since `index_add_` sums in no fixed order on a GPU.
        map_indices = self.head_table.map_indices[heads]
        maps = slice(min(map_indices), max(map_indices) + 1)
        combine_weights = upload(self.head_table.combine_weights[maps, heads], weights.device)
        combined[maps].flatten(1).addmm_(combine_weights, weights.flatten(1))
        return combined

    def _build_masks(self, rows: Sequence[Sequence[int]], key_count: int) -> dict[int, Tensor]:
        """Return, by sliding window, [rows, columns]: true where none of a row's positions attends to a column."""
        masks = {}
        for sliding_window in set(self.head_table.sliding_windows) if self.query.top_cols else ():
            is_visible = np.zeros((len(rows), key_count), np.float32)
            for row, positions in zip(is_visible, rows, strict=True):
                distinct = list(set(positions))
                for start in range(0, len(distinct), PAGE_SIZE):  # bounds the temporary array
                    keys = self.interventions.build_visibility(
                        distinct[start : start + PAGE_SIZE], sliding_window, self.query.source_length
                    ).any(0)
                    row[: len(keys)] += keys
            masks[sliding_window] = self._sum_columns(torch.from_numpy(is_visible)) == 0
        return masks

    def _select_columns(self, maps: slice, weights: Tensor, masks: dict[int, Tensor]) -> list[Tensor]:
        """Return the tensors of an `AttentionOutput`."""
        if not self.query.top_cols:
            return [weights]
        windows = self.head_table.sliding_windows[maps] if len(masks) > 1 else masks  # a single mask is broadcast
        mask = upload(torch.stack([masks[window] for window in windows]).numpy(), weights.device)
        values, indices = find_top_columns(weights.masked_fill(mask, -torch.inf), self.query.top_cols)
        is_padding = values == -torch.inf
        return [values.masked_fill(is_padding, 0), indices.masked_fill(is_padding, -1).int()]


class GenerationCollector(AttentionCollector):
    def __init__(self, capture: GenerationCapture, interventions: Interventions) -> None:
        super().__init__(capture, interventions)
        ranges = columns.ranges if isinstance(columns := capture.query.columns, SpanColumns) else ()
        # The argument of `sum_attention_spans`, or nothing if that op cannot compute this query.
        is_fusable = len(ranges) <= MAX_FUSED_SPANS and interventions.pattern is None
        self.fused_spans = [bound for span in ranges for bound in span] if is_fusable else []
        self._span_selection = capture.head_table.flat_heads, None, slice(len(ranges) + 1)

    def collect_row(self, compute_weights: ComputeWeights, position: int, block_size: int) -> list[Tensor]:
        """Return the tensors of an `AttentionOutput`, on the device."""
        width = self.query.get_working_width(self.query.count_padded_keys(position))
        blocks = (
            (heads, self._sum_columns(compute_weights(self.head_table.heads[heads], [position])))
            for heads in self._split_heads(width, block_size)
        )
        return self._reduce_row(blocks, position)

    def reduce_span_sums(self, sums: NDArray[np.float32], position: int) -> AttentionOutput:
        """Return the row at `position` from this request's part of the result of `sum_attention_spans`."""
        weights = sums[self._span_selection].copy()  # a view would keep the sums of the whole batch alive
        if self.query.combine_heads is None and not self.query.top_cols:
            return AttentionOutput(weights)
        return AttentionOutput.from_tensors(self._reduce_row([(slice(None), torch.from_numpy(weights))], position))

    def _reduce_row(self, blocks: Iterable[tuple[slice, Tensor]], position: int) -> list[Tensor]:
        """`blocks` are slices of the heads with their weights, each valid until the next is taken."""
        query, masks = self.query, self._build_masks([[position]], self.query.count_padded_keys(position))
        if query.combine_heads is not None:
            combined = None
            for heads, weights in blocks:
                combined = self._combine_heads(combined, heads, weights)
            blocks = [] if combined is None else [(slice(None), combined)]
        if query.top_cols or query.columns:
            parts = [self._select_columns(maps, weights, masks) for maps, weights in blocks]
        else:
            parts = [[weights[..., : query.count_keys(position)].clone()] for _, weights in blocks]
        return parts[0] if len(parts) == 1 else [torch.cat(tensors) for tensors in zip(*parts, strict=True)]


def find_top_columns(weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each row's `count` largest weights and their columns, with ties in order. Short rows give fewer."""
    if weights.device.type != "cpu":  # the test for ties below would synchronize with the device
        values, indices = weights.sort(descending=True, stable=True)
        return values[..., :count], indices[..., :count]
    values, indices = weights.topk(min(count + 1, weights.shape[-1]))  # one more reveals a tie at the last rank
    has_tie = ((values[..., 1:] == values[..., :-1]) & (values[..., 1:] > -torch.inf)).any(-1)
    if has_tie.any():  # `topk` orders ties arbitrarily, and a stable sort is too slow for every row
        indices[has_tie] = weights[has_tie].argsort(descending=True, stable=True)[:, : count + 1]
    return values[..., :count], indices[..., :count]
