"""The allocator of the kernels' buffers."""

import math

import numpy as np
import torch
from torch import Tensor

BLOCK_BYTES = 256 << 20
ALIGNMENT = 128


class Arena:
    """A bump allocator over large NumPy blocks, which use huge pages where the system has them.

    Pages become resident on first access, and are freed with the arena.
    """

    def __init__(self) -> None:
        self.blocks: list[Tensor] = []
        self.free_space = torch.empty(0, dtype=torch.uint8)

    def allocate_bytes(self, size: int) -> Tensor:
        if size > len(self.free_space):
            self.blocks.append(torch.from_numpy(np.empty(max(BLOCK_BYTES, size) + ALIGNMENT, np.uint8)))
            self.free_space = self.blocks[-1][-self.blocks[-1].data_ptr() % ALIGNMENT :]
        allocated, self.free_space = self.free_space[:size], self.free_space[size + -size % ALIGNMENT :]
        return allocated

    def allocate_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.allocate_bytes(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        return self.allocate_tensor(tuple(tensor.shape), tensor.dtype).copy_(tensor)


def get_address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
