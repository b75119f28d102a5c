"""OpenVINO GenAI as a baseline. It has its own environment, so a child process runs and times the requests."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .errors import LoadTestError
from .results import RequestTiming, RunResult
from .servers import CpuAllocation
from .workers import WorkerProcess, start_worker
from .workloads import Workload


@dataclass(frozen=True)
class OpenVinoBaseline:
    worker: WorkerProcess

    def run_workload(self, workload: Workload, prompts: list[list[int]]) -> RunResult:
        response = self.worker.call_method(
            "run_requests", client_count=workload.client_count, prompts=prompts, fields=workload.request_fields
        )
        timings = [
            RequestTiming(timing["send_time"], timing["arrival_times"], len(timing["arrival_times"]))
            for timing in response["timings"]
        ]
        if (token_counts := {timing.token_count for timing in timings}) != {workload.output_length}:
            raise LoadTestError(f"expected {workload.output_length} tokens from OpenVINO, got {sorted(token_counts)}")
        return RunResult(timings, response["seconds"])

    def score_tokens(self, token_ids: list[int], _expected: list[float]) -> list[float]:
        return list(self.worker.call_method("score_tokens", token_ids=token_ids))


@contextmanager
def start_openvino(python: Path, directory: Path, cpu: CpuAllocation) -> Iterator[OpenVinoBaseline]:
    arguments = {"directory": str(directory), "thread_count": cpu.thread_count}
    with start_worker(python, "openvino_worker", cpu.command_prefix, **arguments) as worker:
        yield OpenVinoBaseline(worker)
