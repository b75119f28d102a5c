"""Measure memory read bandwidth and peak arithmetic throughput. Each result is the best of several trials."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from time import perf_counter
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import njit, types
from numba.extending import intrinsic

TRIAL_COUNT = 5
READ_COUNT = 3  # of the whole buffer, per trial
CACHE_LINE_BYTES = 64
ACCUMULATOR_COUNT = 14  # independent sums, enough to hide an instruction's latency
ITERATION_COUNT = 2_000_000
# element bytes -> (CPU feature, multiply-add instruction, register type, products per instruction)
INSTRUCTIONS = {
    4: [("avx512f", "vfmadd231ps", "zmm", 16), ("fma", "vfmadd231ps", "ymm", 8)],
    2: [("avx512bf16", "vdpbf16ps", "zmm", 32)],
    1: [("avx512vnni", "vpdpbusd", "zmm", 64), ("avx2", "vpmaddubsw", "ymm", 32)],
}


def measure_min_seconds(function: Callable[[int], object], thread_count: int) -> float:
    """Time `function(thread_index)` on all threads concurrently."""
    times = []
    with ThreadPoolExecutor(thread_count) as pool:
        for _ in range(TRIAL_COUNT):
            start = perf_counter()
            list(pool.map(function, range(thread_count)))
            times.append(perf_counter() - start)
    return min(times)


@intrinsic  # type: ignore[untyped-decorator]
def load_word(_typing: object, _address: object) -> Any:
    """Load one word. The load is atomic only so that the compiler neither drops it nor turns it into a slow gather."""

    def generate_code(context: Any, builder: Any, _signature: object, arguments: Any) -> Any:
        builder.load_atomic(builder.inttoptr(arguments[0], ir.IntType(64).as_pointer()), "monotonic", 8)
        return context.get_dummy_value()

    return types.void(types.int64), generate_code


@cache
def compile_read_loop(stream_count: int) -> Any:
    def read_buffer(address: int, size: int) -> None:
        """Load one word of every cache line, in `stream_count` interleaved sequential streams."""
        stream_bytes = size // stream_count // CACHE_LINE_BYTES * CACHE_LINE_BYTES
        for _ in range(READ_COUNT):
            for offset in range(0, stream_bytes, CACHE_LINE_BYTES):
                for stream in range(stream_count):
                    load_word(address + stream * stream_bytes + offset)

    return njit(nogil=True)(read_buffer)


def measure_read_bandwidth(size: int, thread_count: int) -> float:
    """Return bytes per second. Pass the size of the weights as `size`, so that CPU caches have the same effect."""
    buffers = np.ones((thread_count, size // thread_count), dtype=np.uint8)

    def time_reads(stream_count: int) -> float:
        read_buffer = compile_read_loop(stream_count)
        return measure_min_seconds(
            lambda thread_index: read_buffer(buffers[thread_index].ctypes.data, buffers[thread_index].nbytes),
            thread_count,
        )

    return READ_COUNT * buffers.nbytes / min(map(time_reads, (1, 2, 4)))


@cache
def compile_register_loop(instruction: str, register: str) -> Any:
    """Compile a loop of `instruction` with no memory access: an upper bound for any kernel that uses it."""
    binding.initialize_native_asmparser()
    body = [f"{instruction} %{register}14, %{register}15, %{register}{index}" for index in range(ACCUMULATOR_COUNT)]
    code = "\n".join(["vzeroall", f"mov $${ITERATION_COUNT}, %eax", "1:", *body, "dec %eax", "jnz 1b", "vzeroupper"])
    clobbers = ",".join(f"~{{{name}}}" for name in ["eax", "flags", *(f"xmm{index}" for index in range(16))])

    def generate_code(context: Any, builder: Any, *_: object) -> Any:
        builder.asm(ir.FunctionType(ir.VoidType(), []), code, clobbers, [], side_effect=True)
        return context.get_dummy_value()

    loop = intrinsic(lambda _typing: (types.void(), generate_code))
    return njit(nogil=True)(lambda _thread_index: loop())


def measure_torch_ops(element_bytes: int, thread_count: int) -> float:
    """Return the operations per second of torch's matmul. It covers AMX and ARM, which INSTRUCTIONS lacks."""
    size = 768
    matrix = torch.ones(size, size, dtype={4: torch.float32, 2: torch.bfloat16, 1: torch.int8}[element_bytes])
    matmul = torch._int_mm if element_bytes == 1 else torch.mm
    torch.set_num_threads(thread_count)
    return 2 * size**3 / measure_min_seconds(lambda _: matmul(matrix, matrix), 1)


def measure_peak_ops(element_bytes: int, thread_count: int) -> float:
    """Return operations per second on elements of `element_bytes`, or on wider ones if that is faster."""
    features = binding.get_host_cpu_features()
    candidates = [entry for size, entries in INSTRUCTIONS.items() if size >= element_bytes for entry in entries]
    rates = [
        2
        * product_count
        * ACCUMULATOR_COUNT
        * ITERATION_COUNT
        * thread_count
        / measure_min_seconds(compile_register_loop(instruction, register), thread_count)
        for feature, instruction, register, product_count in candidates
        if features.get(feature)
    ]
    return max(measure_torch_ops(element_bytes, thread_count), *rates, 0)
