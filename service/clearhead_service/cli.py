"""The `clearhead` command. Heavy modules are imported late, so that help and usage errors are fast."""

import gc
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from pydantic import ValidationError
from typer import Argument, Option

from clearhead_model.config import Device, Dtype, Kernels
from clearhead_model.errors import ClearheadError

from .heads.command import heads
from .settings import DEFAULT_MAX_MODEL_LEN, DEFAULT_MEMORY, DEFAULT_MODEL, MIB, Settings

app = typer.Typer(
    help="A fast inference server for small Transformers that shows their attention.",
    add_completion=False,
    pretty_exceptions_enable=False,
)

Model = Annotated[str | None, Argument(help="A Hugging Face name or a directory.", show_default=DEFAULT_MODEL)]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a Hugging Face model.")]


def format_default(name: str) -> str:
    """Flags default to None, so that `Settings` can tell which were given."""
    return str(Settings.model_fields[name].default)


def format_choices(literal: object) -> str:
    return "|".join(get_args(literal))


def read_settings(context: typer.Context) -> Settings:
    """Flags override CLEARHEAD_ variables."""
    flags = {name: list(value) if isinstance(value, tuple) else value for name, value in context.params.items()}
    overrides: dict[str, Any] = {name: value for name, value in flags.items() if value not in (None, [])}
    try:
        return Settings(**overrides)
    except ValidationError as error:
        details = error.errors()[0]
        name, message = str(details["loc"][0]), details["msg"].removeprefix("Value error, ")
        raise ClearheadError(f"--{name.replace('_', '-')} (CLEARHEAD_{name.upper()}): {message}") from None


@app.command()
def serve(
    context: typer.Context,
    model: Model = None,
    revision: Revision = None,
    served_model_name: Annotated[
        str | None, Option(metavar="NAME", help="The model's name in the API.", show_default="MODEL")
    ] = None,
    host: Annotated[str | None, Option(show_default=format_default("host"))] = None,
    port: Annotated[int | None, Option(show_default=format_default("port"))] = None,
    device: Annotated[str | None, Option(metavar=format_choices(Device))] = None,
    dtype: Annotated[str | None, Option(metavar=format_choices(Dtype), help="Only int8 quantises.")] = None,
    kernels: Annotated[
        str | None, Option(metavar=format_choices(Kernels), help="torch is plain torch with SDPA.")
    ] = None,
    threads: Annotated[int | None, Option(show_default="the cores that this process may use")] = None,
    speculation: Annotated[
        bool | None, Option(help="Verify draft tokens. It changes no result.", show_default="on")
    ] = None,
    max_context: Annotated[int | None, Option(show_default=f"the model's, up to {DEFAULT_MAX_MODEL_LEN}")] = None,
    memory: Annotated[
        str | None, Option(help="The budget for all but the weights.", show_default=f"{DEFAULT_MEMORY // MIB}MiB")
    ] = None,
    max_queue: Annotated[
        int | None, Option(help="Sequences that may wait.", show_default=format_default("max_queue"))
    ] = None,
    api_key: Annotated[list[str] | None, Option(help="Require this key. May be repeated.")] = None,
    allowed_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Accept this name in the Host header. May be repeated.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Let pages of this origin call the server. May be repeated.")
    ] = None,
    prune: Annotated[Path | None, Option(help="Skip the heads in this file from `clearhead heads`.")] = None,
    grace: Annotated[
        int | None, Option(help="Seconds to finish requests on SIGTERM.", show_default=format_default("grace"))
    ] = None,
) -> None:
    """Serve a model. Every flag is also a variable: CLEARHEAD_MODEL, CLEARHEAD_API_KEY, ..."""
    settings = read_settings(context)
    # While the model loads there is nothing to finish, and uvicorn raises the signal again once it has shut down.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    # These two would each start a thread for every core of the host, and no work here benefits from them.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # importing torch and transformers leaves little garbage, and looking for it takes most of a second
    from .api.server import run_server

    gc.freeze()
    gc.enable()
    run_server(settings)


@app.command()
def download(context: typer.Context, model: Model = None, revision: Revision = None) -> None:
    """Fetch a model into the Hugging Face cache, for use offline, and print its directory."""
    from clearhead_model.loader.checkpoint import Checkpoint
    from clearhead_model.loader.hub import fetch_checkpoint

    settings = read_settings(context)
    print(Checkpoint(fetch_checkpoint(settings.model, settings.revision)).directory)


app.command()(heads)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # so that an error is the only line of output
    logging.basicConfig(format="%(message)s")
    logging.getLogger("clearhead").setLevel(logging.INFO)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], standalone_mode=False))
    except (ClearheadError, typer.TyperException) as error:
        message = error.format_message() if isinstance(error, typer.TyperException) else str(error)
        sys.exit(f"error: {' '.join(message.split())}")
