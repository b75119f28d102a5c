"""A checkpoint's generation settings, under the names that transformers gives them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from .checkpoint import Checkpoint, report_config_errors


@dataclass(frozen=True)
class GenerationConfig:
    """Only an encoder-decoder reads more than `eos_token_ids`. Lengths count generated tokens."""

    eos_token_ids: frozenset[int] = frozenset()
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None
    min_tokens: int = 0
    max_tokens: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: tuple[tuple[int, ...], ...] = ()  # with each of `suppress_tokens` as a word of one token


def read_generation_config(checkpoint: Checkpoint, vocab_size: int, eos_token_id: int | None) -> GenerationConfig:
    """`vocab_size` and `eos_token_id` are the tokenizer's. config.json applies only without generation_config.json."""
    path, hf_config = checkpoint.directory / "generation_config.json", checkpoint.hf_config
    path = path if path.exists() else path.with_name("config.json")
    with report_config_errors(path):
        settings = {name: value for name, value in json.loads(path.read_bytes()).items() if value is not None}
        entries = getattr(hf_config, "eos_token_id", None), settings.get("eos_token_id"), eos_token_id
        eos_token_ids = frozenset(
            token_id for entry in entries for token_id in convert_to_list(entry) if 0 <= token_id < vocab_size
        )
        if checkpoint.config.architecture != "encoder-decoder":
            return GenerationConfig(eos_token_ids)
        start_id = getattr(hf_config, "decoder_start_token_id", None)
        settings.setdefault("decoder_start_token_id", settings.get("bos_token_id") if start_id is None else start_id)
        return parse_settings(path, settings, eos_token_ids, vocab_size)


def convert_to_list(entry: Any) -> list[Any]:
    return [] if entry is None else entry if isinstance(entry, list) else [entry]


def parse_settings(
    path: Path, settings: dict[str, Any], eos_token_ids: frozenset[int], vocab_size: int
) -> GenerationConfig:
    def check_token_ids(name: str, entry: Any) -> tuple[int, ...]:
        for token_id in (token_ids := convert_to_list(entry)):
            if type(token_id) is not int or token_id < 0:
                raise CheckpointError(f"{name} in {path} has {token_id!r}, which is not a token ID")
        return tuple(token_ids)

    def get_token_id(name: str) -> int | None:
        token_id = min(check_token_ids(name, settings.get(name)), default=None)
        if token_id is not None and token_id >= vocab_size:
            raise CheckpointError(f"{name} in {path} is {token_id}, but the vocabulary has {vocab_size} tokens")
        return token_id

    def get_count(name: str) -> int:
        if type(count := settings.get(name, 0)) is not int:
            raise CheckpointError(f"{name} in {path} is {count!r}, but must be an integer")
        return max(count, 0)

    def get_length(bound: str) -> int:
        """`min_length` and `max_length` include the start token."""
        name = f"{bound}_new_tokens"
        return get_count(name) if name in settings else max(get_count(f"{bound}_length") - 1, 0)

    if (start_id := get_token_id("decoder_start_token_id")) is None:
        raise CheckpointError(f"{path} has no decoder_start_token_id, which an encoder-decoder needs")
    if not (repetition_penalty := float(settings.get("repetition_penalty", 1))) > 0:
        raise CheckpointError(f"repetition_penalty in {path} is {repetition_penalty}, but must be positive")
    words = [check_token_ids("bad_words_ids", word) for word in settings.get("bad_words_ids", ())]
    words = [word for word in words if len(word) > 1 or not eos_token_ids.issuperset(word)]  # as in transformers
    words += zip(check_token_ids("suppress_tokens", settings.get("suppress_tokens")))
    return GenerationConfig(
        eos_token_ids=eos_token_ids,
        decoder_start_token_id=start_id,
        forced_bos_token_id=get_token_id("forced_bos_token_id"),
        forced_eos_token_id=get_token_id("forced_eos_token_id"),
        min_tokens=get_length("min"),
        max_tokens=get_length("max") or None,
        repetition_penalty=repetition_penalty,
        no_repeat_ngram_size=get_count("no_repeat_ngram_size"),
        bad_words_ids=tuple(word for word in words if max(word) < vocab_size),  # others are never sampled
    )
