"""The `clearhead heads` command: its options, and its input and output files."""

import math
from pathlib import Path
from typing import Annotated

import typer

from clearhead_model.errors import ClearheadError

from ..client.errors import InvalidResponseError
from ..errors import NotFoundError, UnauthorizedError
from .names import list_layer_names
from .pruning_file import PruningFile, read_utf8
from .report import print_report


def heads(
    text_file: Annotated[Path, typer.Argument(help="UTF-8 text that is representative of the model's input.")],
    url: Annotated[str, typer.Option(help="The URL of a running Clearhead server.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, typer.Option(envvar="CLEARHEAD_API_KEY", help="The server's API key.")] = None,
    tokens: Annotated[int, typer.Option(min=2, help="The maximum number of tokens to score each head on.")] = 2048,
    budget: Annotated[float, typer.Option(min=0, help="The maximum loss increase, in nats per token.")] = 0.05,
    out: Annotated[Path, typer.Option(help="The output file, for `serve --prune`.")] = Path("heads.json"),
    targets: Annotated[
        Path | None, typer.Option(help="For an encoder-decoder: the target of each line. Default: the model's output.")
    ] = None,
) -> None:
    """Rank every head by the loss increase on a text when it is ablated, and select a set of heads to prune."""
    # These import NumPy, which `clearhead serve` must not load before it has set OPENBLAS_NUM_THREADS.
    from ..client.sync_client import Client
    from .samples import Sample, sample_chunks, sample_pairs
    from .search import LossScorer, select_prunable_heads

    text = _read_text(text_file)
    if not math.isfinite(budget):
        raise ClearheadError(f"--budget must be a finite number of nats, such as 0.05, not {budget}.")
    _check_writable(out, [text_file, targets] if targets else [text_file])
    first_key = (api_key or "").split(",")[0]  # CLEARHEAD_API_KEY may be the server's list of keys
    with Client(url, first_key) as client:
        try:
            info = client.info()
        except UnauthorizedError as error:
            raise ClearheadError("The server requires a valid API key. Pass one with --api-key.") from error
        except (NotFoundError, InvalidResponseError) as error:
            raise ClearheadError(f"{client.url} is not a Clearhead server. Check --url.") from error
        if info.pruned:
            raise ClearheadError("This server already prunes heads. Use one that was started without --prune.")
        if info.architecture == "encoder":
            raise ClearheadError(
                "The server's model is an encoder, which has no next-token loss to rank heads by. Compare your task's "
                "results with `ablate` instead, and list the heads to prune in a file for `clearhead serve --prune`."
            )
        if info.architecture == "encoder-decoder":
            if not (samples := sample_pairs(client, info, _read_lines(text_file, targets), tokens)):
                raise ClearheadError(
                    f"No sampled line of {text_file} fits, with its target, in --tokens {tokens} and the context of "
                    f"{info.context} tokens. An encoder-decoder needs one source per line."
                )
        elif targets:
            raise ClearheadError("--targets needs an encoder-decoder, but the server's model is a decoder.")
        elif not (
            samples := list(map(Sample, sample_chunks(client, text, tokens, info.context, info.limits.text_bytes)))
        ):
            raise ClearheadError(f"{text_file} is too short: computing a loss requires at least two tokens.")
        layer_names = list_layer_names(info.attention_layers)
        names = [f"{layer}.{head}" for layer in layer_names for head in range(info.heads)]
        pruned_heads, evidence = select_prunable_heads(LossScorer(client, samples), names, budget)
    print_report(pruned_heads, evidence, layer_names, info.heads)
    pruning_file = PruningFile(version=1, model=info.checkpoint, heads=pruned_heads, evidence=evidence)
    try:
        out.write_text(pruning_file.model_dump_json(indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise ClearheadError(f"Cannot write {out}: {error.strerror}.") from error
    typer.echo(f"Wrote {out}, for `clearhead serve --prune`.")


def _read_text(path: Path) -> str:
    text = read_utf8(path).strip()
    if not text:
        raise ClearheadError(f"{path} contains no text.")
    return text


def _read_lines(source_path: Path, target_path: Path | None) -> list[tuple[str, str | None]]:
    """Return each source that is not blank, with the same line of `target_path`."""
    sources = read_utf8(source_path).rstrip().split("\n")
    if target_path is None:
        return [(source.strip(), None) for source in sources if source.strip()]
    targets = read_utf8(target_path).rstrip().split("\n")
    if len(sources) != len(targets):
        raise ClearheadError(f"{source_path} has {len(sources)} lines, but {target_path} has {len(targets)}.")
    pairs = zip(map(str.strip, sources), map(str.strip, targets), strict=True)
    return [(source, target) for source, target in pairs if source and target]


def _check_writable(output_path: Path, input_paths: list[Path]) -> None:
    """Fail before the long measurement instead of after it. Leaves `output_path` unchanged."""
    try:
        existed = output_path.exists()
        if existed and any(path.exists() and output_path.samefile(path) for path in input_paths):
            raise ClearheadError(f"Cannot write {output_path}: --out must differ from the input file.")
        output_path.open("a").close()
        if not existed:
            output_path.resolve().unlink()
    except OSError as error:
        raise ClearheadError(f"Cannot write {output_path}: {error.strerror}. Choose another --out.") from error
