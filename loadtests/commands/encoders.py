"""`encoders`: Clearhead over HTTP against OpenVINO or CTranslate2 in process, on encoders and encoder-decoders."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from typer import BadParameter, Option

from .. import options
from ..corpus import Corpus, generate_unique_texts, load_corpus
from ..encoder_targets import PeerConfig, list_peer_configs, run_on_clearhead, run_on_peer
from ..encoder_tasks import ENCODER_WORKLOADS, Batch, BatchRun, EncoderWorkload
from ..errors import LoadTestError
from ..report import format_median, format_ratio, print_progress, print_table
from ..rounds import alternate_targets
from ..servers import CpuAllocation, start_clearhead
from ..workers import WorkerProcess, start_worker
from ..workloads import select_cases

BatchRunner = Callable[[list[Batch]], BatchRun]
CLEARHEAD, PEER = "Clearhead", "peer"
MAX_TEXT_TOKENS = 240  # with a prefix, a text still fits all-MiniLM-L6-v2's limit of 256, and a pair fits 512
DEFAULT_BATCH_SIZES = [1, 4, 8, 16, 32]
WORKLOAD_HELP = f"{', '.join(ENCODER_WORKLOADS)}. Repeat for several of one route."


def create_text_streams(corpus: Corpus, model_directory: Path) -> list[Iterator[str]]:
    """Return endless iterators of sentences and of paragraphs, which omit those over MAX_TEXT_TOKENS."""
    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    tokenizer.no_truncation()
    return [
        generate_unique_texts([text for text in texts if sum(tokenizer.encode(text).attention_mask) <= MAX_TEXT_TOKENS])
        for texts in (corpus.sentences, corpus.paragraphs)
    ]


def select_peer_config(
    peer: WorkerProcess, configs: list[PeerConfig], workload: EncoderWorkload, batch: Batch
) -> PeerConfig:
    """Time every configuration on `batch`, then the best three again: a first run includes one-time costs."""
    if len(configs) == 1:
        return configs[0]
    seconds = {config: run_on_peer(peer, config, workload, [batch]).seconds for config in configs}
    for config in sorted(configs, key=seconds.__getitem__)[:3]:
        seconds[config] = min(seconds[config], run_on_peer(peer, config, workload, [batch]).seconds)
    for config in configs:
        print_progress(f"peer with {config}: {len(batch) / seconds[config]:,.1f} items/s")
    return min(configs, key=seconds.__getitem__)


def run_batch_rounds(
    runners: dict[str, BatchRunner], rounds: list[list[Batch]], workload_name: str
) -> dict[str, list[BatchRun]]:
    """In a round, every target gets the same batches."""
    runs: dict[str, list[BatchRun]] = {name: [] for name in runners}
    for round_index, name in alternate_targets(runners, len(rounds)):
        runs[name].append(run := runners[name](rounds[round_index]))
        print_progress(f"{workload_name}, round {round_index + 1}, {name}: {run.items_per_second:,.1f} items/s")
    return runs


def check_outputs(workload: EncoderWorkload, dtype: str, runs: list[BatchRun], peer_runs: list[BatchRun]) -> float:
    """Return the difference of the outputs. Raise LoadTestError unless both targets did the same work."""
    token_count, peer_token_count = (sum(run.input_token_count for run in side) for side in (runs, peer_runs))
    if token_count != peer_token_count:
        raise LoadTestError(f"Clearhead read {token_count} input tokens, but the peer read {peer_token_count}")
    outputs, peer_outputs = ([output for run in side for output in run.outputs] for side in (runs, peer_runs))
    if workload.output_length and (lengths := set(map(len, outputs + peer_outputs))) != {workload.output_length}:
        raise LoadTestError(f"expected outputs of {workload.output_length} tokens, got {sorted(lengths)}")
    task = workload.task
    difference, max_difference = (
        task.compute_difference(outputs, peer_outputs),
        task.max_differences[dtype != "float32"],
    )
    if not difference <= max_difference:
        raise LoadTestError(
            f"the {task.difference_name} is {difference:.2g}, over {max_difference}: does --peer-model match --model?"
        )
    return difference


def measure_workload(
    name: str,
    workload: EncoderWorkload,
    batches: Iterator[Batch],
    *,
    url: str,
    peer: WorkerProcess | None,
    peer_configs: list[PeerConfig],
    dtype: str,
    round_count: int,
) -> list[str]:
    """Return the workload's table row."""
    runners: dict[str, BatchRunner] = {CLEARHEAD: partial(run_on_clearhead, url, workload)}
    if peer:
        config = select_peer_config(peer, peer_configs, workload, next(batches))
        runners[PEER] = partial(run_on_peer, peer, config, workload)
    warm_up, *rounds = (list(islice(batches, workload.batch_count)) for _ in range(1 + round_count))
    for runner in runners.values():
        runner(warm_up)
    runs = run_batch_rounds(runners, rounds, name)
    rates = {target: [run.items_per_second for run in target_runs] for target, target_runs in runs.items()}
    item_count = round_count * workload.batch_count * workload.batch_size
    mean_length = sum(run.input_token_count for run in runs[CLEARHEAD]) / item_count
    cells = [name, f"{mean_length:.0f}", format_median(rates[CLEARHEAD])]
    if peer:
        difference = check_outputs(workload, dtype, runs[CLEARHEAD], runs[PEER])
        cells += [format_median(rates[PEER]), format_ratio(*rates.values()), str(config), f"{difference:.2g}"]
    return cells


def compare_encoders(
    workload_names: Annotated[list[str] | None, Option("--workload", "-w", help=WORKLOAD_HELP)] = None,
    model: Annotated[str | None, Option(help="A Hugging Face name or a directory. Default: the workload's.")] = None,
    dtype: Annotated[str, Option(help="The precision of both targets.")] = "float32",
    data_file: options.DataFile = None,
    peer_python: Annotated[
        Path | None, Option(envvar="PEER_PYTHON", exists=True, help="A Python interpreter with the peer installed.")
    ] = None,
    peer_model: Annotated[Path | None, Option(exists=True, help="The model, converted for the peer.")] = None,
    peer_batch_sizes: Annotated[
        list[int] | None, Option("--peer-batch-size", min=1, help="A batch size to try. Repeat for several.")
    ] = None,
    batch_count: Annotated[int | None, Option("--batches", min=1, help="Overrides the batches per round.")] = None,
    round_count: options.RoundCount = 5,
    thread_count: options.ThreadCount = None,
) -> None:
    """Measure items per second of embedding, reranking, translation or summarization, against a peer if given."""
    workload_names = workload_names or ["query", "index"]
    workloads = select_cases(ENCODER_WORKLOADS, workload_names)
    task, model, cpu = workloads[0].task, model or workloads[0].default_model, CpuAllocation(thread_count)
    if any(workload.task is not task for workload in workloads):
        raise BadParameter(f"one server runs all workloads, so each must use the route of the first, {task.path}")
    if peer_model and not peer_python:
        raise BadParameter("--peer-model needs --peer-python")
    json_files = ["tokenizer.json", "generation_config.json"]
    model_directory = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=json_files))
    text_streams = create_text_streams(load_corpus(data_file), model_directory)
    columns, table_rows = ["workload", "input tokens per item", "Clearhead, items/s"], []
    with ExitStack() as stack:
        peer = None
        if peer_python and peer_model:
            paths = {"directory": str(peer_model), "model_directory": str(model_directory)}
            peer = stack.enter_context(
                start_worker(peer_python, task.peer_module, [], dtype=dtype, thread_count=cpu.thread_count, **paths)
            )
            columns += [peer.call_method("get_description"), "ratio", "the peer's best", task.difference_name]
        url = stack.enter_context(start_clearhead(model, cpu, "--dtype", dtype)).url
        measure = partial(measure_workload, url=url, peer=peer, dtype=dtype, round_count=round_count)
        for name, workload in zip(workload_names, workloads, strict=True):
            configs = list_peer_configs(workload, peer_batch_sizes or DEFAULT_BATCH_SIZES, cpu.thread_count)
            resized_workload = replace(workload, batch_count=batch_count or workload.batch_count)
            table_rows.append(
                measure(name, resized_workload, workload.generate_batches(*text_streams), peer_configs=configs)
            )
    print_table(f"{model}, dtype {dtype}, threads {cpu.thread_count}, rounds {round_count}", columns, table_rows)
