"""Run a list of ops on several threads, without the GIL and without returning to Python between ops.

Each op has one partition per thread. A monotonic counter of finished partitions identifies the current op. A thread
runs its own partition and then steals unclaimed ones, so a descheduled or sleeping thread causes no delay.
Workers sleep on CPython's locks, which are portable and need no GIL.
"""

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir

from . import target
from .arena import Arena, get_address
from .compiler import (
    I32,
    Bytes,
    Ints,
    Ir,
    compile_function,
    emit_call,
    emit_indirect_call,
    kernel,
    pack_record,
    primitive,
    to_pointer,
    unpack_record,
)

Op = Callable[[Bytes, int, int, Bytes], None]  # operands, thread_index, thread_count, scratch

# The state is an array of 64-bit words. Words that different threads write are in different cache lines.
LINE_WORDS = 16
FINISHED_COUNT = 0
FIRST_OP, END_OP, PROGRAM, THREAD_COUNT, STOPPING = range(LINE_WORDS, LINE_WORDS + 5)
NEXT_OP, ASLEEP, LOCK, SCRATCH = 0, 1, 2, 3  # offsets in a thread's state

SPINS_BEFORE_YIELD = 300
SPINS_BEFORE_SLEEP = 1000


class Instruction(NamedTuple):
    function: int
    operands: Bytes


INSTRUCTION_BYTES = 8 * len(Instruction._fields)

atomic_load = primitive(int, Ints)(lambda builder, word: builder.load_atomic(word, "seq_cst", 8))
atomic_add = primitive(int, Ints, int)(  # returns the previous value
    lambda builder, word, amount: builder.atomic_rmw("add", word, amount, "seq_cst")
)
call_op = primitive(None, int, Bytes, int, int, Bytes)(emit_indirect_call)
acquire_lock = primitive(None, Bytes)(
    lambda builder, lock: emit_call(builder, "PyThread_acquire_lock", I32, lock, I32(1))
)
release_lock = primitive(None, Bytes)(
    lambda builder, lock: emit_call(builder, "PyThread_release_lock", ir.VoidType(), lock)
)
yield_thread = primitive(None)(
    lambda builder: emit_call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)
)


@primitive(None)
def pause_cpu(builder: Ir) -> None:
    if target.IS_ARM:
        emit_call(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))
    else:
        emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(bool, Ints, int, int)
def compare_exchange(builder: Ir, word: Ir, expected: Ir, value: Ir) -> Ir:
    return builder.extract_value(builder.cmpxchg(word, expected, value, "seq_cst", "seq_cst"), 1)


@kernel
def split_range(count: int, index: int, partition_count: int) -> tuple[int, int]:
    return count * index // partition_count, count * (index + 1) // partition_count


@kernel
def get_thread_state(state: Ints, thread_index: int) -> Ints:
    return state + (2 + thread_index) * LINE_WORDS


@kernel
def has_work(state: Ints) -> bool:
    return bool(atomic_load(state + FINISHED_COUNT) < atomic_load(state + END_OP) * state[THREAD_COUNT])


@kernel
def spin_once(spin_count: int) -> None:
    if spin_count < SPINS_BEFORE_YIELD:
        pause_cpu()
    else:
        yield_thread()


@kernel
def run_ops(state: Ints, thread_index: int) -> None:
    thread_count, scratch = state[THREAD_COUNT], to_pointer(get_thread_state(state, thread_index)[SCRATCH])
    while True:
        op = atomic_load(state + FINISHED_COUNT) // thread_count
        if op == atomic_load(state + END_OP):
            return
        for offset in range(thread_count):
            partition = (thread_index + offset) % thread_count
            next_op = get_thread_state(state, partition) + NEXT_OP
            if atomic_load(next_op) == op and compare_exchange(next_op, op, op + 1):
                instruction_pointer = to_pointer(state[PROGRAM]) + (op - state[FIRST_OP]) * INSTRUCTION_BYTES
                instruction = unpack_record(Instruction, instruction_pointer)
                call_op(instruction.function, instruction.operands, partition, thread_count, scratch)
                atomic_add(state + FINISHED_COUNT, 1)
        spin_count = 0
        while atomic_load(state + FINISHED_COUNT) < (op + 1) * thread_count:
            spin_once(spin_count)
            spin_count += 1


def launch_program(state: Ints, program: int, op_count: int, active_thread_count: int) -> None:
    state[PROGRAM], state[FIRST_OP] = program, state[END_OP]
    atomic_add(state + END_OP, op_count)
    for thread_index in range(1, active_thread_count):
        thread_state = get_thread_state(state, thread_index)
        if atomic_load(thread_state + ASLEEP) and compare_exchange(thread_state + ASLEEP, 1, 0):
            release_lock(to_pointer(thread_state[LOCK]))
    run_ops(state, 0)


def run_worker_loop(state: Ints, thread_index: int) -> None:
    thread_state, spin_count = get_thread_state(state, thread_index), 0
    while not atomic_load(state + STOPPING):
        if has_work(state):
            run_ops(state, thread_index)
            spin_count = 0
        elif spin_count < SPINS_BEFORE_SLEEP:
            spin_once(spin_count)
            spin_count += 1
        else:
            atomic_add(thread_state + ASLEEP, 1)
            # Work may have arrived. If `launch_program` has already cleared the flag, consume its wake-up.
            if not (
                (has_work(state) or atomic_load(state + STOPPING)) and compare_exchange(thread_state + ASLEEP, 1, 0)
            ):
                acquire_lock(to_pointer(thread_state[LOCK]))
            spin_count = 0


class Program:
    """A list of ops with their operands, which can be run repeatedly."""

    def __init__(self, ops: list[tuple[Op, tuple[Any, ...]]]) -> None:
        self.operands = [ctypes.create_string_buffer(pack_record(operands)) for _, operands in ops]
        self.code = ctypes.create_string_buffer(
            b"".join(
                pack_record(Instruction(compile_function(op).address, ctypes.addressof(operands)))
                for (op, _), operands in zip(ops, self.operands, strict=True)
            )
        )
        self.address, self.op_count = ctypes.addressof(self.code), len(ops)


class ThreadPool:
    """`thread_count` includes the calling thread."""

    def __init__(self, arena: Arena, thread_count: int, scratch_bytes: int) -> None:
        self.thread_count = thread_count
        words = arena.allocate_tensor((2 + thread_count, LINE_WORDS), torch.int64).zero_()
        state = words.view(-1).numpy()
        state[THREAD_COUNT] = thread_count
        self._state = get_address(words)
        self._launch = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(compile_function(launch_program).address)
        run_worker = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(compile_function(run_worker_loop).address)
        allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_int64)(("PyThread_allocate_lock", ctypes.pythonapi))
        try_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_int)(
            ("PyThread_acquire_lock", ctypes.pythonapi)
        )
        workers = []
        for thread_index, thread_state in enumerate(words[2:].numpy()):
            thread_state[SCRATCH] = get_address(arena.allocate_bytes(scratch_bytes))
            if thread_index:
                thread_state[LOCK] = lock = allocate_lock()
                try_acquire_lock(lock, 0)
                workers.append(threading.Thread(None, run_worker, "kernels", (self._state, thread_index), daemon=True))
                workers[-1].start()
        weakref.finalize(self, stop_workers, state, self._launch, workers).atexit = False

    def run_program(self, program: Program, task_count: int) -> None:
        """Run `program` to completion, and wake no more threads than its `task_count` can use."""
        self._launch(self._state, program.address, program.op_count, min(task_count, self.thread_count))


def stop_workers(state: np.ndarray[Any, Any], launch: Callable[..., None], workers: list[threading.Thread]) -> None:
    state[STOPPING] = 1
    launch(state.ctypes.data, 0, 0, len(workers) + 1)
    for worker in workers:
        worker.join()
