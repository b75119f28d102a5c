"""Command-line options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # not imported: scoring.py runs without Clearhead installed
WORKLOAD_HELP = "single, busy, long, or CLIENTSxREQUESTSxPROMPTxOUTPUT."

Model = Annotated[str, Option(help="A Hugging Face name or a directory.")]
Dtype = Annotated[str, Option(help="Clearhead's --dtype. Give the baselines models of the same precision.")]
ThreadCount = Annotated[int | None, Option("--threads", min=1, help="Threads per target. Default: the usable cores.")]
OneCore = Annotated[bool, Option("--one-core", help="Pin every server to one core with taskset.")]
RoundCount = Annotated[int, Option("--rounds", min=1, help="Runs of each case per target.")]
Workloads = Annotated[list[str] | None, Option("--workload", "-w", help=f"{WORKLOAD_HELP} Repeat for several.")]
CaseNames = Annotated[list[str] | None, Option("--only", help="Run only this case. Repeat for several.")]
DataFile = Annotated[
    Path | None,
    Option("--data", exists=True, dir_okay=False, help="SQuAD's .json, .jsonl with `source`, or plain text."),
]
LlamaServer = Annotated[Path | None, Option(envvar="LLAMA_SERVER", exists=True, help="llama.cpp's llama-server.")]
Gguf = Annotated[Path | None, Option(envvar="LLAMA_GGUF", exists=True, help="The model for llama.cpp.")]
OpenVinoPython = Annotated[
    Path | None, Option(envvar="OPENVINO_PYTHON", exists=True, help="A Python interpreter with openvino-genai.")
]
OpenVinoModel = Annotated[Path | None, Option(envvar="OPENVINO_MODEL", exists=True, help="The model for OpenVINO.")]
