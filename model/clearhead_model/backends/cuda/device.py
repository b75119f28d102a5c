"""The device properties that the Triton backend depends on."""

from dataclasses import dataclass

import torch
import triton

from ...errors import ClearheadError

MIN_CAPABILITY = 80  # bfloat16 and TF32 tensor cores, and asynchronous copies


@dataclass(frozen=True)
class DeviceProperties:
    """The defaults describe Triton's interpreter."""

    device: torch.device
    capability: int = MIN_CAPABILITY
    multiprocessor_count: int = 1
    shared_memory_bytes: int = 99 << 10  # per block

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90


def query_device(device: torch.device) -> DeviceProperties:
    """Raise ClearheadError if Triton cannot run kernels on `device`."""
    if triton.knobs.runtime.interpret != (device.type == "cpu"):
        raise ClearheadError("the Triton kernels need either --device cuda, or --device cpu with TRITON_INTERPRET=1")
    if device.type == "cpu":
        return DeviceProperties(device)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip or (capability := 10 * properties.major + properties.minor) < MIN_CAPABILITY:
        raise ClearheadError(f"the Triton kernels need NVIDIA compute capability 8.0, which {properties.name} lacks")
    try:
        triton.runtime.driver.active.get_current_target()  # builds Triton's driver module on first use
    except Exception as error:
        raise ClearheadError(f"Triton needs a C compiler, Python's headers and a writable cache: {error}") from error
    return DeviceProperties(
        device, capability, properties.multi_processor_count, properties.shared_memory_per_block_optin
    )
