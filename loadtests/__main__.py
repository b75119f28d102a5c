"""The command line."""

import sys
from collections.abc import Callable

import httpx
import typer
from transformers.utils import logging

from .commands.attention import measure_attention
from .commands.compare import compare_engines
from .commands.encoders import compare_encoders
from .commands.features import measure_features
from .commands.host import measure_host_limit
from .commands.isolation import check_isolation
from .commands.latency import measure_latency
from .commands.run import measure_server
from .commands.soak import run_soak_test
from .commands.sparse import measure_sparse_attention
from .commands.speculation import measure_speculation
from .commands.sweep import run_sweep
from .errors import LoadTestError

COMMANDS: dict[str, Callable[..., None]] = {
    "run": measure_server,
    "compare": compare_engines,
    "sweep": run_sweep,
    "speculation": measure_speculation,
    "encoders": compare_encoders,
    "sparse": measure_sparse_attention,
    "attention": measure_attention,
    "features": measure_features,
    "host": measure_host_limit,
    "latency": measure_latency,
    "soak": run_soak_test,
    "isolation": check_isolation,
}

app = typer.Typer(help="Load tests and benchmarks for Clearhead.", add_completion=False, no_args_is_help=True)
for name, command in COMMANDS.items():
    app.command(name)(command)

if __name__ == "__main__":
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        app(prog_name="python -m loadtests")
    except (LoadTestError, OSError, httpx.HTTPError) as error:
        sys.exit(f"error: {str(error) or type(error).__name__}")
