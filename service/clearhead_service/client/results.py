"""The typed result of each method. Attributes have the names of the response's fields."""

import base64
import reprlib
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from clearhead_model.params import FinishReason

from .errors import InvalidResponseError
from .transport import JsonObject

ARRAY_DTYPES = {"weights": np.float32, "indices": np.int32}
SHORT_REPR = reprlib.Repr(maxstring=60, maxlist=4)


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class TopLogprob:
    token: str
    token_id: int
    logprob: float


@dataclass(frozen=True, slots=True)
class Extent:
    """The label of a row or column, and its half-open range of token positions."""

    label: str
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AttentionMaps:
    text: str
    tokens: list[str]
    token_ids: list[int]
    offsets: list[tuple[int, int]]
    heads: list[str]
    spans: dict[str, tuple[int, int]]
    rows: list[Extent]
    cols: list[Extent]
    # [head, row, col], or [head, row, k] with `top_cols`. Empty if the request has `stats` or no heads.
    weights: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 0, 0), np.float32))
    indices: NDArray[np.int32] | None = None  # with `top_cols`: [head, row, k], into `cols`; -1 is padding

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        pairs = ((item.name, getattr(self, item.name), getattr(other, item.name)) for item in fields(self))
        return all(np.array_equal(a, b) if name in ARRAY_DTYPES else a == b for name, a, b in pairs)

    def __repr__(self) -> str:
        text, heads = SHORT_REPR.repr(self.text), SHORT_REPR.repr(self.heads)
        return f"{type(self).__name__}(text={text}, heads={heads}, {self._describe_values()})"

    def _describe_values(self) -> str:
        return f"weights=float32{list(self.weights.shape)}"

    def _repr_html_(self) -> str | None:
        from .notebook import render_maps

        return render_maps(self) if self.weights.size else None


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AttentionResult(AttentionMaps):
    model: str
    truncated: bool = False  # whether `truncate` cut the input
    stats: dict[str, list[float | None]] | None = None  # by statistic: one value per head
    logprobs: list[float | None] | None = None
    top_logprobs: list[list[TopLogprob] | None] | None = None
    usage: Usage

    def _describe_values(self) -> str:
        if self.stats:
            return f"stats={list(self.stats)}"
        return super()._describe_values() if self.heads else f"logprobs={SHORT_REPR.repr(self.logprobs)}"

    def _repr_html_(self) -> str | None:
        from .notebook import render_stats

        return render_stats(self.heads, self.stats) if self.stats else super()._repr_html_()


@dataclass(frozen=True, kw_only=True)
class GenerateOutput:
    model: str
    text: str
    token_ids: list[int]
    logprobs: list[float] | None = None
    top_logprobs: list[list[TopLogprob]] | None = None
    attention: AttentionMaps | None = None


@dataclass(frozen=True, kw_only=True)
class GenerateResult(GenerateOutput):
    finish_reason: FinishReason
    usage: Usage


@dataclass(frozen=True, kw_only=True)
class GenerateEvent(GenerateOutput):
    """The output since the previous event of a stream. Only the last event has `finish_reason` and `usage`."""

    finish_reason: FinishReason | None = None
    usage: Usage | None = None


@dataclass(frozen=True, slots=True)
class PoolingUsage:
    prompt_tokens: int
    total_tokens: int


@dataclass(frozen=True, eq=False)
class EmbedResult:
    model: str
    embeddings: NDArray[np.float32]  # [input, dimension], also for a single input
    truncated: list[bool]  # for each input
    usage: PoolingUsage


@dataclass(frozen=True, slots=True)
class Document:
    text: str


@dataclass(frozen=True, slots=True)
class RankedDocument:
    index: int  # in the request's `documents`
    relevance_score: float
    truncated: bool = False
    document: Document | None = None


@dataclass(frozen=True)
class RerankResult:
    model: str
    results: list[RankedDocument]  # best first
    usage: PoolingUsage


@dataclass(frozen=True, slots=True)
class LabelScore:
    label: str
    score: float


@dataclass(frozen=True)
class ClassifyResult:
    model: str
    results: list[list[LabelScore]]  # one list per input, best first
    usage: PoolingUsage


@dataclass(frozen=True)
class TokenizeResult:
    tokens: list[int]
    count: int
    max_model_len: int


@dataclass(frozen=True)
class DetokenizeResult:
    prompt: str


@dataclass(frozen=True)
class TokenizerInfo:
    tokenizer_class: str
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None
    max_model_len: int


@dataclass(frozen=True)
class Limits:
    memory: int
    context: int
    cache_tokens: int
    queue: int
    body_bytes: int
    text_bytes: int
    answer_bytes: int
    json_values: int
    npz_values: int
    row_positions: int


@dataclass(frozen=True)
class Info:
    model: str
    checkpoint: str
    revision: str | None
    architecture: Literal["decoder", "encoder", "encoder-decoder"]
    device: str
    dtype: str
    kernels: str
    threads: int
    layers: int
    attention_layers: dict[str, int]
    heads: int
    kv_heads: int
    vocabulary: int
    context: int
    chat: bool
    pruned: list[str]
    limits: Limits


@dataclass(frozen=True)
class Health:
    status: Literal["ok"]


def parse_result[Result](result_class: type[Result], response: JsonObject) -> Result:
    """Arrays are not copied. Unknown fields, such as a newer server's, are ignored."""
    try:
        convert = convert_embeddings if result_class is EmbedResult else convert_arrays
        return msgspec.convert(convert(response), result_class, from_attributes=True)
    except (ValueError, TypeError, KeyError, msgspec.ValidationError) as error:
        raise InvalidResponseError(f"the response is not a valid {result_class.__name__}: {error}") from error


def convert_embeddings(response: JsonObject) -> JsonObject:
    values = (item["embedding"] for item in response["data"])
    rows = [np.frombuffer(base64.b64decode(value), "<f4") if isinstance(value, str) else value for value in values]
    truncated = [item.get("truncated", False) for item in response["data"]]
    return response | {"embeddings": np.array(rows, np.float32), "truncated": truncated}


def convert_arrays(response: JsonObject) -> JsonObject:
    converted: dict[str, Any] = {}
    if isinstance(response.get("attention"), dict):
        converted["attention"] = convert_arrays(response["attention"])
    for name, dtype in ARRAY_DTYPES.items():
        if response.get(name) is not None:
            array = np.asarray(response[name], dtype)
            # JSON drops the axes after an empty one, so every empty array gets the same shape.
            converted[name] = array if array.size else array.reshape(len(array), 0, 0)
    return response | converted
