"""Start and stop the servers under test, each on a free loopback port."""

import socket
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from .errors import LoadTestError
from .workloads import Workload

HOST = "127.0.0.1"
START_TIMEOUT_SECONDS = 300  # the first start compiles the kernels
STOP_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Server:
    url: str
    pid: int


@dataclass(frozen=True)
class CpuAllocation:
    """The CPU resources of each server."""

    requested_thread_count: int | None = None  # None selects Clearhead's default
    is_pinned: bool = False  # to one core

    @property
    def thread_count(self) -> int:
        if self.requested_thread_count or self.is_pinned:
            return self.requested_thread_count or 1
        # Imported here, because scoring.py imports this module without Clearhead installed.
        from clearhead_service.resources import count_usable_cores

        return count_usable_cores()

    @property
    def command_prefix(self) -> list[str]:
        return ["taskset", "-c", str(psutil.Process().cpu_affinity()[0])] if self.is_pinned else []


def find_free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until_healthy(process: subprocess.Popen[bytes], url: str) -> bool:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    with httpx.Client(trust_env=False) as http:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if http.get(f"{url}/health").is_success:
                    return True
            time.sleep(0.1)
    return False


@contextmanager
def start_server(command: Sequence[str]) -> Iterator[Server]:
    port = find_free_port()
    url = f"http://{HOST}:{port}"
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([*command, "--host", HOST, "--port", str(port)], stdout=log, stderr=log)
        try:
            if not wait_until_healthy(process, url):
                log.seek(0)
                raise LoadTestError(
                    f"{' '.join(command)} did not start:\n{log.read()[-1500:].decode(errors='replace')}"
                )
            yield Server(url, process.pid)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_TIMEOUT_SECONDS)
            process.kill()
            process.wait()


@contextmanager
def start_clearhead(model: str, cpu: CpuAllocation, *flags: str) -> Iterator[Server]:
    executable = Path(sysconfig.get_path("scripts"), "clearhead")
    with start_server(
        [*cpu.command_prefix, str(executable), "serve", model, "--threads", str(cpu.thread_count), *flags]
    ) as server:
        yield server


@contextmanager
def start_llama_cpp(
    executable: Path, gguf: Path, cpu: CpuAllocation, workloads: Sequence[Workload], *extra_flags: str
) -> Iterator[Server]:
    """Start llama-server with one slot per client, each large enough for the longest request."""
    slot_count = max(workload.client_count for workload in workloads)
    slot_size = (max(workload.prompt_length + workload.output_length for workload in workloads) // 256 + 1) * 256
    flags = ["-m", gguf, "-t", cpu.thread_count, "-fa", "on", "--cache-ram", 0]
    flags += ["-np", slot_count, "-c", slot_count * slot_size, *extra_flags]
    with start_server([*cpu.command_prefix, str(executable.absolute()), *map(str, flags)]) as server:
        yield server
