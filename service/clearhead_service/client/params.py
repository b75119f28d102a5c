"""The keywords of each method, which mirror `protocol`, and their conversion to JSON values."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, Literal, Required, TypedDict

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ..errors import RequestError
from .transport import JsonObject

type Int = int | np.integer[Any]
type Float = float | np.floating[Any] | np.integer[Any]
type Ints = Sequence[Int] | NDArray[np.integer[Any]]
type Floats = Sequence[Float] | NDArray[np.floating[Any]]
type Names = Sequence[str] | NDArray[np.str_]
type ClassifyItem = str | Sequence[str] | Mapping[str, str]  # a text or a pair
type Statistic = Literal["entropy", "distance", "max", "self", "previous", "first", "duplicate", "induction"]


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class Message(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant"]]
    content: str | Sequence[TextPart] | None
    reasoning_content: str | None


class Span(TypedDict, total=False):
    text: str
    chars: Ints
    tokens: Ints
    message: Int | Literal["output"]


class Pattern(TypedDict, total=False):
    type: Required[Literal["strided", "axial"]]
    stride: Int
    width: Int
    block_size: Int


class ChatParams(TypedDict, total=False):
    messages: Sequence[Message | Mapping[str, Any]] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


class InterventionParams(TypedDict, total=False):
    """The fields of every route that runs the model."""

    ablate: Names | None
    window: Int | None
    sinks: Int | None
    pattern: Pattern | Mapping[str, Any] | None


class ForwardParams(ChatParams, InterventionParams, total=False):
    prompt: str | Ints | None
    logprobs: Int | None


class QueryParams(TypedDict, total=False):
    heads: Names | None
    spans: Mapping[str, Span | Mapping[str, Any]] | None
    combine_heads: Literal["mean", "max", "layer_mean"] | Floats | None
    top_cols: Int | None


class AttentionOptions(QueryParams, total=False):
    """The `attention` field of `generate`."""

    group_cols: Literal["token"] | Names | None


class GenerateParams(ForwardParams, total=False):
    """All fields but `stream`, which selects the return type and so is a parameter of its own."""

    max_tokens: Int | None
    max_new_tokens: Int | None
    min_tokens: Int | None
    temperature: Float | None
    top_k: Int | None
    top_p: Float | None
    min_p: Float | None
    repetition_penalty: Float | None
    presence_penalty: Float | None
    frequency_penalty: Float | None
    logit_bias: Mapping[int, Float] | Mapping[str, Float] | None
    seed: Int | None
    stop: str | Names | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    json_schema: Mapping[str, Any] | type[BaseModel] | None
    attention: AttentionOptions | None


class AttentionParams(ForwardParams, QueryParams, total=False):
    output: str | Ints | None
    text_pair: str | None
    truncate: bool | None
    rows: str | Ints | None
    predicting: bool | None
    group_rows: Literal["token", "word", "all"] | Int | Names | None
    group_cols: Literal["token", "word"] | Int | Names | None
    stats: Sequence[Statistic] | bool | None
    format: Literal["json", "npz"] | None  # the encoding in transit, "npz" by default; the result is the same


class PoolingParams(InterventionParams, total=False):
    model: str | None
    truncate: bool | None


class EmbedParams(PoolingParams, total=False):
    """All fields but `input`, which may also be positional, as may the required fields of the next two."""

    dimensions: Int | None
    prompt_name: str | None
    encoding_format: Literal["float", "base64"] | None  # in transit, "base64" by default; the result is the same


class RerankParams(PoolingParams, total=False):
    top_n: Int | None
    return_documents: bool | None
    raw_scores: bool | None
    max_tokens_per_doc: Int | None


class ClassifyParams(PoolingParams, total=False):
    raw_scores: bool | None


class TokenizeParams(ChatParams, total=False):
    model: str | None
    prompt: str | None
    add_special_tokens: bool | None


class DetokenizeParams(TypedDict, total=False):
    model: str | None
    tokens: Required[Ints]


def convert_fields(fields: Mapping[str, object]) -> JsonObject:
    """Copy `fields` as JSON values, so that both transports validate the same request. Omit those that are None."""
    return {name: convert_value(value, name) for name, value in fields.items() if value is not None}


def convert_value(value: object, param: str) -> object:
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Enum):
        return convert_value(value.value, param)
    if isinstance(value, str):
        try:
            return value.encode().decode()
        except UnicodeEncodeError as error:
            message = f"{param} has a lone surrogate at index {error.start}, which UTF-8 cannot encode"
            raise RequestError(message, param, "invalid_value") from None
    if isinstance(value, type):
        if issubclass(value, BaseModel):
            return value.model_json_schema()
    elif hasattr(value, "tolist"):  # NumPy arrays and scalars, and torch tensors
        return convert_value(value.tolist(), param)
    elif isinstance(value, Mapping):
        return {str(convert_value(key, param)): convert_value(item, f"{param}.{key}") for key, item in value.items()}
    elif isinstance(value, BaseModel):
        return value.model_dump(mode="json", exclude_none=True)
    elif isinstance(value, Iterable) and not isinstance(value, bytes | bytearray):
        return [item if type(item) is int else convert_value(item, f"{param}.{i}") for i, item in enumerate(value)]
    raise RequestError(
        f"{param}: cannot convert a value of type {type(value).__name__} to JSON", param, "invalid_value"
    )
