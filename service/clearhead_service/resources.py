"""The CPU, memory and file limits of this process, which in a container are below the host's."""

import ctypes
import math
import os
import platform
import sys
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
CPU_DIRECTORY = Path("/sys/devices/system/cpu")


def read_cgroup_limits(*names: str) -> list[list[int]]:
    """Return the numbers in each file of `names` that sets a limit, for this process's group and those above it."""
    membership = Path("/proc/self/cgroup")
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = {Path(), *(Path(line.split(":", 2)[2].lstrip("/")) for line in lines)}
    limits = []
    for group in groups.union(*(group.parents for group in groups)):
        for name in names:
            controller, _, file = name.rpartition("/")
            path = CGROUPS / controller / group / file
            if path.exists() and (fields := path.read_text().split())[0].isdigit():
                limits.append([int(field) for field in fields])
    return limits


def read_core_id(cpu: int) -> str:
    """Return a value that is equal for the hyperthreads of one physical core. Some sandboxes hide the topology."""
    path = CPU_DIRECTORY / f"cpu{cpu}" / "topology" / "thread_siblings_list"
    return path.read_text() if path.exists() else str(cpu)


def count_usable_cores() -> int:
    """Physical cores, since two threads on one share its vector units, within the affinity and the quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len({read_core_id(cpu) for cpu in os.sched_getaffinity(0)}))
    limits += [quota // period for quota, period in read_cgroup_limits("cpu.max")]
    if quotas := read_cgroup_limits("cpu/cpu.cfs_quota_us"):
        limits.append(math.floor(min(quotas)[0] / max(read_cgroup_limits("cpu/cpu.cfs_period_us"))[0]))
    return max(1, min(limits))


def raise_open_file_limit(target: int) -> int:
    """Raise the limit on open files, which is often 1,024 or 256, towards `target`. Return the value reached."""
    if sys.platform == "win32":
        return min(target, 512)  # what select() can watch
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = target if hard == resource.RLIM_INFINITY else min(target, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed


def get_available_memory() -> int:
    """Bytes that this process may still allocate. Above `memory.high` the kernel throttles it."""
    limits = [limit for (limit,) in read_cgroup_limits("memory.max", "memory.high", "memory/memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *limits]) - get_resident_memory()


def get_resident_memory() -> int:
    return psutil.Process().memory_info().rss


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MB for reuse, in a heap for each thread."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def limit_primitive_caches() -> None:
    """For SDPA on a CPU: oneDNN and torch each cache 1,024 primitives, one per row count, which takes 600 MB."""
    for variable in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(variable, "64")
