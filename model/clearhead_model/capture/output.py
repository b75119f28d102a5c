"""Captured attention weights, on the host."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .query import AttentionQuery


class AttentionOutput(NamedTuple):
    weights: NDArray[np.float32]  # [maps, rows, columns]
    indices: NDArray[np.int32] | None = None  # the same shape, with `top_cols`

    @classmethod
    def allocate_arrays(cls, query: AttentionQuery, row_count: int, token_count: int) -> Self:
        """No page is touched until `write_rows`, so this takes no time however large the arrays are."""
        shape = (query.map_count, row_count, query.get_output_width(token_count))
        return cls(np.zeros(shape, np.float32), np.empty(shape, np.int32) if query.top_cols else None)

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor]) -> Self:
        """`tensors` are the weights and, optionally, the indices."""
        return cls(*(tensor.cpu().numpy() for tensor in tensors))

    def get_arrays(self) -> dict[str, NDArray[np.float32] | NDArray[np.int32]]:
        return {name: array for name, array in self._asdict().items() if array is not None}

    def write_rows(self, maps: slice, rows: slice | list[int], source: "AttentionOutput") -> None:
        """`source` may be narrower, which leaves weight 0 and index -1, or extend to the end of a page."""
        width = min(self.weights.shape[2], source.weights.shape[2])
        self.weights[maps, rows, :width] = source.weights[..., :width]
        if self.indices is not None and source.indices is not None:
            self.indices[maps, rows, :width] = source.indices[..., :width]
            self.indices[maps, rows, width:] = -1
