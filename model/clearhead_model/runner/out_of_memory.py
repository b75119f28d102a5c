"""Retry work in smaller parts when the device runs out of memory."""

from collections.abc import Callable, Sequence

import torch

from ..errors import ClearheadError


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only torch's allocator has an exception type for it. Loading a kernel and pinning memory can fail too."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def run_in_blocks(
    function: Callable[[slice], None], request_ids: Sequence[int], block_size: int, errors: dict[int, Exception]
) -> None:
    """Call `function` on consecutive slices of `request_ids`.

    When the device runs out of memory, halve `block_size` and retry. A block of one adds its request to `errors`.
    """
    start = 0
    while start < len(request_ids):
        stop = min(start + block_size, len(request_ids))
        try:
            function(slice(start, stop))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if stop - start > 1:
                block_size = (stop - start) // 2
                continue
            errors[request_ids[start]] = ClearheadError("the device is out of memory")
        start = stop
