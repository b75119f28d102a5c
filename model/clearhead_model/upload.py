"""Host-to-device copies. Each has a fixed cost, so small inputs are combined."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

MAX_UNPINNED_BYTES = 64 << 10  # CUDA copies this much pageable memory without waiting for the stream


def stage_array(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return a host tensor that a non-blocking copy can read. `array` may be modified once that copy is enqueued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if array.nbytes > MAX_UNPINNED_BYTES and device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy `array` without waiting for the device's stream."""
    return stage_array(array, device).to(device, non_blocking=True)


def upload_list(values: Sequence[float], destination: Tensor) -> None:
    """Copy `values` to the start of `destination`, a flat int32 or float32 tensor, without waiting for the stream."""
    code = "f" if destination.is_floating_point() else "i"
    packed = bytearray(struct.pack(f"{len(values)}{code}", *values))  # faster than `np.array`
    destination[: len(values)].copy_(stage_array(np.frombuffer(packed, code), destination.device), non_blocking=True)


def upload_integers(device: torch.device, *lists: ArrayLike) -> list[Tensor]:
    """Upload all `lists` in one copy, and return an int64 tensor of each one's shape."""
    arrays = [np.asarray(values, np.int64) for values in lists]
    joined = upload(np.concatenate(arrays, axis=None), device)
    parts = joined.split_with_sizes([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]
