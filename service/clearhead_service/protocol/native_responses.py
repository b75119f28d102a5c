"""The native responses, for the OpenAPI schema. Routes encode plain dicts, which is much faster."""

from dataclasses import dataclass
from typing import Literal, NotRequired, TypedDict

from pydantic import BaseModel, Field


class ErrorDetails(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    error: ErrorDetails


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class TopLogprob(BaseModel):
    token: str
    token_id: int
    logprob: float


class Extent(TypedDict):
    label: str
    start: int
    stop: int


class AttentionLayout(TypedDict):
    """The tokens, and the labels of each axis of the attention maps."""

    text: str
    tokens: list[str]
    token_ids: list[int]
    offsets: list[tuple[int, int]]
    heads: list[str]
    spans: dict[str, tuple[int, int]]
    rows: list[Extent]
    cols: list[Extent]


class AttentionMaps(AttentionLayout):
    weights: NotRequired[list[list[list[float]]]]
    indices: NotRequired[list[list[list[int]]]]


class AttentionResponse(AttentionMaps):
    model: str
    truncated: NotRequired[bool]
    stats: NotRequired[dict[str, list[float | None]]]
    logprobs: NotRequired[list[float | None]]
    top_logprobs: NotRequired[list[list[TopLogprob] | None]]
    usage: Usage


class GenerateResponse(BaseModel):
    model: str
    text: str
    token_ids: list[int]
    logprobs: list[float] | None = None
    top_logprobs: list[list[TopLogprob]] | None = None
    attention: AttentionMaps | None = None
    finish_reason: Literal["stop", "length"]
    usage: Usage


class TokenizeResponse(BaseModel):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeResponse(BaseModel):
    prompt: str


class TokenizerInfoResponse(BaseModel):
    tokenizer_class: str
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None
    max_model_len: int


@dataclass(frozen=True)
class ServerLimits:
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


class HealthResponse(BaseModel):
    status: Literal["ok"] = "ok"


class InfoResponse(BaseModel):
    model: str
    checkpoint: str = Field(description="The MODEL argument: the same as model, unless --served-model-name is set.")
    revision: str | None
    architecture: Literal["decoder", "encoder", "encoder-decoder"]
    device: str
    dtype: str
    kernels: str
    threads: int
    layers: int = Field(description="Of the only stack, or of the decoder.")
    attention_layers: dict[str, int] = Field(description="The number of layers by kind: encoder, decoder, cross.")
    heads: int
    kv_heads: int
    vocabulary: int
    context: int
    chat: bool
    pruned: list[str]
    limits: ServerLimits
