"""The file that `clearhead heads` writes and `clearhead serve --prune` reads."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from clearhead_model.config import ModelConfig
from clearhead_model.errors import ClearheadError
from clearhead_model.params import HeadId

from ..errors import RequestError
from ..settings import is_same_model
from .names import HEAD_SELECTOR, expand_selector

HeadName = Annotated[str, StringConstraints(pattern=f"^{HEAD_SELECTOR.pattern}$")]


class Evidence(BaseModel):
    """The measurements behind the selection. Losses are in nats per token."""

    tokens: int
    budget: float
    loss: float  # with no head ablated
    pruned_loss: float  # with all selected heads ablated
    rises: dict[HeadName, float]  # the loss increase with each single head ablated, in descending order


class PruningFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1]
    model: str
    heads: list[HeadName]
    evidence: Evidence | None = None


def read_utf8(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ClearheadError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ClearheadError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise ClearheadError(f"{path} contains NUL bytes, as UTF-16 and binary files do. Save it as UTF-8.")
    return text


def read_pruned_heads(path: Path, model: str, config: ModelConfig, served_name: str | None = None) -> frozenset[HeadId]:
    """Return the file's heads, validated against the model's name and dimensions."""

    def reject_duplicate_keys(members: list[tuple[str, object]]) -> None:
        for key, count in Counter(key for key, _ in members).items():
            if count > 1:
                raise ClearheadError(f"{path} has the key {key!r} {count} times in one object. Keep one.")

    text = read_utf8(path)
    try:
        file = PruningFile.model_validate_json(text)
    except ValidationError as error:
        raise ClearheadError(f"{path} {_describe_validation_error(error, text)}") from error
    json.loads(text, object_pairs_hook=reject_duplicate_keys)  # pydantic keeps the last value
    if file.model != served_name and not is_same_model(file.model, model):
        raise ClearheadError(f"{path} is for the model {file.model!r}, not {model!r}. Run `clearhead heads` again.")
    try:
        return frozenset(head for name in file.heads for head in expand_selector(config, name, "heads"))
    except RequestError as error:
        raise ClearheadError(f"{path} does not fit {model}: {error}.") from error


def _describe_validation_error(error: ValidationError, text: str) -> str:
    errors = error.errors()
    for details in errors:  # another version may differ in any field, so report the version first
        if details["loc"] == ("version",) and details["type"] == "literal_error":
            return f"has version {details['input']!r}, but this Clearhead reads version 1."
    first_error = errors[0]
    location = first_error["loc"]
    if location[:1] == ("heads",) and first_error["type"].startswith("string"):
        head = repr(first_error["input"])
        if isinstance(first_error["input"], float):  # quote the source: the number 1.10 would print as head 1.1
            head = json.loads(text, parse_float=str)["heads"][location[1]]
        return f'names the head {head}. A head is a string in quotes, such as "5.1" or "cross.5.1".'
    suffix = f" at {'.'.join(map(str, location))!r}" if location else ""
    return f"is not a file of `clearhead heads`: {first_error['msg']}{suffix}."
