"""Find a checkpoint's directory: on disk, in the Hugging Face cache, or on the hub."""

import glob
import json
import logging
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from huggingface_hub import HfApi, constants, get_cached_repo_tree, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from ..errors import CheckpointError
from .checkpoint import (
    GGUF_ERROR,
    WEIGHTS_FILE,
    read_config,
    read_shard_names,
    report_config_errors,
    validate_file_names,
)

log = logging.getLogger("clearhead")

VOCABULARY_FILES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
MARIAN_FILES = "source.spm", "target.spm"
METADATA_PATTERNS = ["*.json", "*.jinja", "merges.txt", *VOCABULARY_FILES, *MARIAN_FILES]
MODULES_FILE = "modules.json"
# A model loads without these, but behaves differently.
OPTIONAL_FILES = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"
OPTIONAL_ENCODER_FILES = MODULES_FILE, "sentence_bert_config.json", "config_sentence_transformers.json"
SUBDIRECTORY_PATTERNS = ["*/*"]  # other runtimes' copies
PROBE_TIMEOUT_SECONDS = 5
MAX_TIMEOUT_SECONDS = 86400

# A huge HF_HUB_ETAG_TIMEOUT is the usual way to switch the timeout off, but it overflows in the hub's HTTP client.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)


def read_modules(directory: Path) -> list[tuple[str, str]]:
    """Return the full class name and the subdirectory of each sentence-transformers module, in order."""
    if not (path := directory / MODULES_FILE).exists():
        return []
    with report_config_errors(path):
        return [(str(module["type"]), str(module["path"])) for module in json.loads(path.read_bytes())]


def list_module_files(directory: Path) -> list[str]:
    """Return the files that the sentence-transformers modules need from subdirectories."""
    files_by_class = {"Pooling": ["config.json"], "Dense": ["config.json", WEIGHTS_FILE]}
    return [
        f"{subdirectory}/{file_name}"
        for class_name, subdirectory in read_modules(directory)
        for file_name in files_by_class.get(class_name.rpartition(".")[2], [])
    ]


def fetch_metadata(name: str, revision: str | None, *, local_files_only: bool = False) -> Path:
    """Return the snapshot directory, with the configuration, shard index and tokenizer files in it."""
    return Path(
        snapshot_download(
            name,
            revision=revision,
            allow_patterns=METADATA_PATTERNS,
            ignore_patterns=SUBDIRECTORY_PATTERNS,
            local_files_only=local_files_only,
        )
    )


def fetch_files(name: str, commit: str, file_names: list[str]) -> None:
    if file_names:
        snapshot_download(name, revision=commit, allow_patterns=[glob.escape(file_name) for file_name in file_names])


def find_cached_checkpoint(name: str, revision: str | None) -> Path | None:
    """Return the cached snapshot, or None if it is missing or incomplete."""
    try:
        directory = fetch_metadata(name, revision, local_files_only=True)
    except OSError:
        return None
    file_names = ["config.json", *read_shard_names(directory), *list_module_files(directory)]
    has_model = all((directory / file_name).exists() for file_name in file_names)
    return directory if has_model and any((directory / name).exists() for name in VOCABULARY_FILES) else None


def list_optional_files(directory: Path) -> list[str]:
    _, hf_config, config = read_config(directory)
    if config.architecture == "encoder":
        return ["tokenizer.json", "tokenizer_config.json", *OPTIONAL_ENCODER_FILES]
    return [*OPTIONAL_FILES, *(MARIAN_FILES if hf_config.model_type == "marian" else ())]


def find_unverified_files(name: str, directory: Path) -> list[str]:
    """Return the optional files that are neither cached nor recorded as absent from the repository."""
    commit = directory.name
    with suppress(CachedRepoTreeNotFoundError):
        get_cached_repo_tree(name, revision=commit)
        return []  # `fetch_metadata` has compared the snapshot with this listing
    return [
        file for file in list_optional_files(directory) if try_to_load_from_cache(name, file, revision=commit) is None
    ]


def complete_snapshot(name: str, directory: Path) -> None:
    """Add what another program's download may have omitted. The commit stays, and the hub is not required."""
    if not (file_names := find_unverified_files(name, directory)):
        return
    commit = directory.name
    try:
        HfApi().model_info(name, revision=commit, timeout=PROBE_TIMEOUT_SECONDS)  # `snapshot_download` has no timeout
        fetch_files(name, commit, list_module_files(fetch_metadata(name, commit)))
    except Exception:  # the hub's errors share no base class
        log.warning("The cached copy of %s lacks %s, which the hub did not supply", name, ", ".join(file_names))


def download_checkpoint(name: str, revision: str | None) -> Path:
    """Download the weights last, after every check that does not need them."""
    cache_directory = Path(constants.HF_HUB_CACHE)
    try:  # the hub's client would warn several times before it failed
        cache_directory.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=cache_directory).close()
    except OSError as error:
        raise CheckpointError(
            f"cannot download {name}: {cache_directory} is not writable ({error.strerror})"
        ) from error
    file_names = set(HfApi().list_repo_files(name, revision=revision))
    validate_file_names(name, file_names)
    directory = fetch_metadata(name, revision)
    read_config(directory)
    if file_names.isdisjoint(VOCABULARY_FILES):
        raise CheckpointError(f"{name} has no tokenizer: none of {', '.join(VOCABULARY_FILES)}")
    shard_names = [WEIGHTS_FILE] if WEIGHTS_FILE in file_names else read_shard_names(directory)
    if missing_names := set(shard_names) - file_names:
        raise CheckpointError(f"{name} lacks the shard {min(missing_names)}, which its index names")
    module_files = list_module_files(directory)
    if missing_names := set(module_files) - file_names:
        raise CheckpointError(f"{name} lacks {min(missing_names)}, which a module in {MODULES_FILE} needs")
    fetch_files(name, directory.name, [*module_files, *shard_names])
    return directory


def fetch_checkpoint(name: str, revision: str | None = None) -> Path:
    """Return the checkpoint's directory. Download it, with a progress bar, unless it is local or cached."""
    if (path := Path(name).expanduser()).is_dir():
        return path
    if path.suffix.lower() == ".gguf":
        raise CheckpointError(f"{name}: {GGUF_ERROR}")
    if path.is_file():
        raise CheckpointError(f"{name} is a file: pass the directory that contains config.json and the weights")
    if name.startswith((".", "~")) or path.is_absolute():
        raise CheckpointError(f"{name} is not a directory")
    try:
        if (directory := find_cached_checkpoint(name, revision)) is None:
            return download_checkpoint(name, revision)
        complete_snapshot(name, directory)
        return directory
    except CheckpointError:
        raise
    except Exception as error:  # the hub's errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"cannot get the model {name}: check the name and revision, the network, "
            f"and HF_TOKEN if it is gated ({cause})"
        ) from error
