"""Select the device, precision and backend for a checkpoint, and load it.

Only the selected backend is imported, since each import costs time and memory.
"""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from ..config import Device, Dtype, Kernels
from ..errors import ClearheadError
from ..loader.checkpoint import WeightSource
from ..models.transformer import Transformer
from ..runner.model_runner import ModelRunner
from . import sizing
from .base import Capacity, Precision, Sizing, Throughput
from .cpu import target


@dataclass(frozen=True)
class BackendConfig:
    source: WeightSource
    device: str
    precision: Precision
    kernels: str  # "torch", "triton", or the instruction set that the CPU kernels are built for

    @property
    def uses_cpu_kernels(self) -> bool:
        return self.kernels not in ("torch", "triton")

    def _get_sizing(self) -> Sizing:
        if not self.uses_cpu_kernels:
            return sizing
        from .cpu import sizing as cpu_sizing

        return cpu_sizing

    @property
    def page_bytes(self) -> int:
        return self._get_sizing().estimate_memory(self.source.config, self.precision, self.source.dtype).page_bytes

    @property
    def weight_bytes(self) -> int:
        """On a CPU. `fit_gpu` accounts for the weights on a GPU."""
        return self._get_sizing().estimate_memory(self.source.config, self.precision, self.source.dtype).weight_bytes

    def estimate_throughput(self, thread_count: int) -> Throughput:
        if self.device == "cuda":
            return Throughput()
        return self._get_sizing().estimate_throughput(self.precision, thread_count)

    def fit_gpu(self, max_model_len: int) -> Capacity:
        """Return the largest capacity that fits in the GPU's free memory with the weights."""
        free_bytes, _ = torch.cuda.mem_get_info()
        return sizing.fit_capacity(self.source.config, getattr(torch, self.precision), max_model_len, free_bytes)

    def load_model(
        self, capacity: Capacity, thread_count: int, vocab_size: int | None = None, speculation: bool = True
    ) -> ModelRunner:
        """Only the CPU kernels speculate: SDPA is not batch-invariant, and Triton would lose its overlap of steps."""
        # Start no OpenMP team while loading: with a second team in the engine thread, both would sleep between ops.
        torch.set_num_threads(1)
        config, device = self.source.config, torch.device(self.device)
        model: Transformer[Any]
        if self.kernels == "triton":
            from .cuda.backend import TritonBackend
            from .cuda.device import query_device

            backend = TritonBackend(config, capacity, query_device(device), getattr(torch, self.precision))
            model = Transformer(self.source, backend)
            if self.device == "cuda":
                backend.warm_up(model.forward, model.head, thread_count)
        elif self.kernels == "torch":
            from .sdpa import SdpaBackend

            model = Transformer(self.source, SdpaBackend(config, capacity, device, getattr(torch, self.precision)))
            torch.set_num_threads(thread_count)  # with other backends, torch's threads would spin on needed cores
        else:
            from .cpu.arena import Arena
            from .cpu.backend import CpuBackend

            model = Transformer(self.source, CpuBackend(config, capacity, self.precision, thread_count, Arena()))
        return ModelRunner(model, capacity, vocab_size, speculates=speculation and self.uses_cpu_kernels)


def select_kernels(device: str, kernels: Kernels) -> str:
    """Raise ClearheadError if the Triton kernels are requested and cannot run on `device`."""
    if kernels != "triton":  # `auto` does not select them until `make test-cuda` has passed on a GPU
        return target.NAME if kernels == "auto" and device == "cpu" and target.SUPPORTED else "torch"
    if find_spec("triton") is None:
        raise ClearheadError("--kernels triton needs the triton package, which torch's CUDA builds for Linux install")
    from .cuda.device import query_device

    query_device(torch.device(device))
    return "triton"


def select_backend(
    source: WeightSource, device: Device = "auto", dtype: Dtype = "auto", kernels: Kernels = "auto"
) -> BackendConfig:
    if device == "cuda" and not torch.cuda.is_available():
        raise ClearheadError("--device cuda was requested, but torch finds no GPU")
    if device == "auto":
        device = "cuda" if dtype != "int8" and torch.cuda.is_available() else "cpu"
    selected = select_kernels(device, kernels)
    uses_cpu_kernels, is_interpreted = selected == target.NAME, selected == "triton" and device == "cpu"
    if dtype == "int8" and not uses_cpu_kernels:
        raise ClearheadError("--dtype int8 needs the CPU kernels: --device cpu, --kernels auto, and AVX2 or NEON")
    if dtype == "float16" and source.config.overflows_float16:
        raise ClearheadError("this architecture's activations overflow --dtype float16: use float32 or bfloat16")
    if dtype == "float16" and device == "cpu" and not is_interpreted:
        raise ClearheadError("--dtype float16 needs a GPU: on a CPU, use bfloat16")
    if dtype == "bfloat16" and is_interpreted:
        raise ClearheadError("Triton's interpreter cannot multiply in --dtype bfloat16: use float32 or float16")
    if dtype == "auto":
        has_bfloat16 = torch.cuda.is_bf16_supported(False) if device == "cuda" else target.HAS_BFLOAT16_DOT
        is_faster = (uses_cpu_kernels or has_bfloat16) and not is_interpreted
        # Rounding float16 weights to bfloat16 would lose three bits of each.
        is_accurate = source.dtype == torch.bfloat16 and not source.config.needs_float32
        dtype = "bfloat16" if is_faster and is_accurate else "float32"
    return BackendConfig(source, device, dtype, selected)
