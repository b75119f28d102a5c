"""Let Triton compile for a GPU that this process does not use. The kernels go to Triton's disk cache."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from clearhead_model.backends.cuda.device import DeviceProperties

SHARED_MEMORY_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}  # per block, from the CUDA programming guide


def activate_offline_target(capability: int, shared_memory_bytes: int) -> DeviceProperties:
    """Return properties for a backend whose tensors have no storage: it can record and compile, but not launch."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda _device: 0,
    )
    triton.runtime.driver.set_active(driver)
    return DeviceProperties(torch.device("meta"), capability, shared_memory_bytes=shared_memory_bytes)
