"""Call a baseline that runs in its own Python environment. Each call and each result is one line of JSON.

The worker imports this module too, so it uses only the standard library.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import LoadTestError


@dataclass(frozen=True)
class WorkerProcess:
    module: str
    process: subprocess.Popen[str]

    def call_method(self, method: str, **arguments: object) -> Any:
        assert self.process.stdout
        if self.process.poll() is None:
            print(json.dumps([method, arguments]), file=self.process.stdin, flush=True)
        if not (response := self.process.stdout.readline()):
            raise LoadTestError(f"{self.module} exited during {method}; see its error output above")
        return json.loads(response)


@contextmanager
def start_worker(
    python: Path, module: str, command_prefix: Sequence[str], **arguments: object
) -> Iterator[WorkerProcess]:
    """Run `module` of this package with the interpreter `python`, and construct its worker from `arguments`."""
    command = [*command_prefix, str(python.absolute()), "-P", "-m", f"{__package__}.{module}", json.dumps(arguments)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "CI": "true"}  # CI: no OpenVINO telemetry
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        yield WorkerProcess(module, process)  # the worker exits when its stdin closes


def serve_calls(create_worker: Callable[..., object]) -> None:
    """The main loop of a worker's module."""
    worker = create_worker(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(**arguments)), flush=True)
