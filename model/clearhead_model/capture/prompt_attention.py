"""The collector for the rows of a prompt."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..interventions import Interventions
from .attention import AttentionCollector, ComputeWeights
from .blocks import Block
from .output import AttentionOutput
from .plan import PromptCapture


class PromptCollector(AttentionCollector):
    """`output` is complete once every block of the plan has been collected, once each and in order."""

    def __init__(self, capture: PromptCapture, interventions: Interventions, token_count: int) -> None:
        super().__init__(capture, interventions)
        self._token_count = token_count
        self._position_counts: dict[int, int] = {}  # by output row that spans blocks: the positions summed so far
        self._partial_sums: dict[int, Tensor] = {}  # and their sum, [heads, columns]

    @cached_property
    def output(self) -> AttentionOutput:
        """Allocated while the first block is collected, where a failure affects only this request."""
        return AttentionOutput.allocate_arrays(self.query, len(self.query.rows), self._token_count)

    def collect_block(self, compute_weights: ComputeWeights, block: Block, block_size: int) -> None:
        """Compute about `block_size` weights at a time."""
        query, positions = self.query, sorted({position for _, position, _ in block.members})
        key_count = query.count_padded_keys(block.start)
        complete_rows, partial_rows = self._partition_rows(block)
        rows, complete_count = complete_rows + partial_rows, len(complete_rows)
        mean_matrix = self._build_mean_matrix(rows, block, positions)
        masks = self._build_masks([query.rows[row] for row in complete_rows], key_count)
        earlier_sums = {
            index: self._partial_sums.pop(row) for index, row in enumerate(rows) if row in self._partial_sums
        }
        values_per_head = max(len(positions), len(rows)) * query.get_working_width(key_count)
        combined = None
        for heads in self._split_heads(values_per_head, block_size):
            weights = compute_weights(self.head_table.heads[heads], positions)
            weights = self._sum_columns(weights if mean_matrix is None else mean_matrix.to(weights.device) @ weights)
            for index, sums in earlier_sums.items():
                weights[:, index, : sums.shape[1]] += sums[heads]
            for index, row in enumerate(partial_rows, complete_count):
                if row not in self._partial_sums:
                    self._partial_sums[row] = weights.new_empty((len(query.heads), weights.shape[2]))
                self._partial_sums[row][heads] = weights[:, index]
            if complete_rows and query.combine_heads is not None:
                combined = self._combine_heads(combined, heads, weights[:, :complete_count])
            elif complete_rows:
                self._write_rows(heads, complete_rows, weights[:, :complete_count], masks)
        if combined is not None:
            self._write_rows(slice(None), complete_rows, combined, masks)

    def _partition_rows(self, block: Block) -> tuple[list[int], list[int]]:
        """Return the output rows that `block` completes, and those that later blocks continue."""
        counts, rows = self._position_counts, block.list_rows()
        for row, _, count in block.members:
            counts[row] = counts.get(row, 0) + count
        complete_rows = [row for row in rows if counts[row] == len(self.query.rows[row])]
        for row in complete_rows:
            del counts[row]
        return complete_rows, [row for row in rows if row in counts]

    def _build_mean_matrix(self, rows: list[int], block: Block, positions: list[int]) -> Tensor | None:
        """Return [rows, positions]: each position's weight in each row's mean. None stands for the identity."""
        if [tuple(self.query.rows[row][:2]) for row in rows] == [(position,) for position in positions]:
            return None
        row_indices = {row: index for index, row in enumerate(rows)}
        matrix = np.zeros((len(rows), len(positions)), np.float32)
        for row, position, count in block.members:
            matrix[row_indices[row], positions.index(position)] = count / len(self.query.rows[row])
        return torch.from_numpy(matrix)

    def _write_rows(self, maps: slice, rows: list[int], weights: Tensor, masks: dict[int, Tensor]) -> None:
        is_consecutive = rows == list(range(rows[0], rows[0] + len(rows)))
        source = AttentionOutput.from_tensors(self._select_columns(maps, weights, masks))
        self.output.write_rows(maps, slice(rows[0], rows[-1] + 1) if is_consecutive else rows, source)
