"""Kernel launches as data, and their replay as CUDA graphs."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
import triton

from .device import DeviceProperties


class KernelLaunch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # by name, with `num_warps` and `num_stages`

    def get_variant(self) -> Hashable:
        """Return what distinguishes the compiled kernels of one model, apart from the alignment of pointers."""
        return self.kernel, *(
            (name, value.dtype if isinstance(value, torch.Tensor) else value)
            for name, value in self.arguments.items()
            if name.isupper() or name.startswith("num_") or not isinstance(value, int | float)
        )


def select_variants(launches: Iterable[KernelLaunch]) -> list[KernelLaunch]:
    """Return one launch per compiled kernel."""
    return list({launch.get_variant(): launch for launch in launches}.values())


class GraphRunner:
    def __init__(self, properties: DeviceProperties) -> None:
        pdl = properties.has_dependent_launch
        self.options = {"PDL": pdl, "launch_pdl": pdl, "enable_fp_fusion": False}
        self.capture_stream = torch.Stream(properties.device) if properties.device.type == "cuda" else None
        self.replays: dict[Hashable, Callable[[], None]] = {}

    def launch_kernels(self, launches: Iterable[KernelLaunch]) -> None:
        for kernel, grid, arguments in launches:
            kernel[grid](**arguments, **self.options)

    def compile_kernels(self, launches: Iterable[KernelLaunch], thread_count: int) -> list[Any]:
        """Compile in parallel, or load from Triton's disk cache. Nothing is launched."""
        with ThreadPoolExecutor(thread_count) as executor, triton.AsyncCompileMode(executor):
            kernels = [kernel.warmup(**arguments, **self.options, grid=grid) for kernel, grid, arguments in launches]
        return [kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel for kernel in kernels]

    def replay_graph(self, key: Hashable, record_launches: Callable[[], Sequence[KernelLaunch]]) -> None:
        """Run the launches of `key`. The first call records them, runs them one by one, and captures the graph."""
        if replay := self.replays.get(key):
            replay()
        else:
            launches = record_launches()
            self.launch_kernels(launches)
            self.replays[key] = self.capture_graph(launches)

    def capture_graph(self, launches: Sequence[KernelLaunch]) -> Callable[[], None]:
        """The graph holds addresses, not references: the caller keeps every tensor in `launches` alive."""
        if self.capture_stream is None:  # the interpreter
            return partial(self.launch_kernels, launches)
        graph = torch.cuda.CUDAGraph()
        with self.capture_stream:  # `torch.cuda.graph` would also synchronize and collect garbage
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.launch_kernels(launches)
            finally:
                graph.capture_end()
        return graph.replay
