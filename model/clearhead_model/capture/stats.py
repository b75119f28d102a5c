"""The collector for statistics of each head, averaged over the rows of a prompt."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..interventions import Interventions
from ..params import StatName
from .attention import AttentionCollector, ComputeWeights
from .blocks import Block
from .plan import PromptCapture

DUPLICATE_STATS = "duplicate", "induction"  # averaged only over rows whose token occurred earlier

HeadStatistics = dict[StatName, list[float | None]]  # one value per head, or None where no row counts


class StatisticsCollector(AttentionCollector):
    def __init__(
        self, capture: PromptCapture, interventions: Interventions, source: Sequence[int], prompt: Sequence[int]
    ) -> None:
        """For cross-attention, positions count in `source` followed by `prompt`."""
        super().__init__(capture, interventions)
        kind = self.head_table.kind
        self._token_ids = np.array({"decoder": prompt, "encoder": source, "cross": [*source, *prompt]}[kind])
        self._row_offset = len(source) if kind == "cross" else 0
        self._sums = torch.zeros((len(self.query.stats), len(self.query.heads)), dtype=torch.float64)
        self._row_count = self._duplicate_row_count = 0

    @property
    def output(self) -> HeadStatistics:
        counts = [
            self._duplicate_row_count if name in DUPLICATE_STATS else self._row_count for name in self.query.stats
        ]
        return {
            name: [total / count if count else None for total in sums]
            for name, count, sums in zip(self.query.stats, counts, self._sums.tolist(), strict=True)
        }

    def collect_block(self, compute_weights: ComputeWeights, block: Block, block_size: int) -> None:
        _, positions, counts = zip(*block.members, strict=True)
        queries = np.array(positions)[:, None] + self._row_offset
        keys = np.arange(self.query.count_padded_keys(block.start))
        is_earlier = keys < (self._row_offset or queries)
        is_duplicate = (np.resize(self._token_ids, len(keys)) == self._token_ids[queries]) & is_earlier
        self._row_count += sum(counts)
        self._duplicate_row_count += int(is_duplicate.any(1) @ np.array(counts))
        follows_duplicate = np.roll(is_duplicate, 1, 1) & (keys > 0)
        arrays = {"distance": abs(queries - keys), "duplicate": is_duplicate, "induction": follows_duplicate}
        coefficients = {name: torch.from_numpy(arrays[name]).float() for name in self.query.stats if name in arrays}
        position_tensor, count_tensor = torch.from_numpy(queries[:, 0]), torch.tensor(counts, dtype=torch.float64)
        for heads in self._split_heads(len(positions) * len(keys), block_size):
            weights = compute_weights(self.head_table.heads[heads], positions)
            values = [compute_statistic(name, weights, position_tensor, coefficients) for name in self.query.stats]
            self._sums[:, heads] += torch.stack(values).cpu().double() @ count_tensor


def compute_statistic(
    name: StatName, weights: Tensor, positions: Tensor, coefficients: dict[StatName, Tensor]
) -> Tensor:
    """[heads, rows, keys] to [heads, rows]. `coefficients` has [rows, keys] for the weighted sums."""
    match name:
        case "entropy":
            return -weights.clamp(min=1e-30).log_().mul_(weights).sum(-1)
        case "max":
            return weights.amax(-1)
        case "first":
            return weights[..., 0]
        case "self" | "previous":
            keys = positions.to(weights.device) - int(name == "previous")
            clamped = keys.clamp(0, weights.shape[2] - 1)
            return weights[:, torch.arange(len(keys), device=keys.device), clamped] * (keys == clamped)
        case _:
            return (weights * coefficients[name].to(weights.device)).sum(-1)
