"""The requests of the native routes."""

from typing import Annotated, Any, Literal, Self, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from clearhead_model.params import MAX_LOGPROBS, StatName

from ..errors import RequestError

MAX_HEADS, MAX_SPANS, MAX_MESSAGES, MAX_STOP_STRINGS, MAX_KEYS, MAX_TOKENS = 4096, 256, 2048, 64, 4096, 1 << 20
MAX_CONTENT_PARTS = 8192  # in all messages

Count = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Position = Annotated[int, Field(ge=0, le=MAX_TOKENS)]
TokenIds = Annotated[list[int], Field(max_length=MAX_TOKENS, fail_fast=True)]
Name = Annotated[str, StringConstraints(min_length=1, max_length=128)]
Names = Annotated[list[Name], Field(min_length=1, max_length=MAX_SPANS)]
HEADS_DESCRIPTION = (
    '"LAYER.HEAD", "5.*" or "*.0". An encoder-decoder has the prefixes "encoder.", "decoder.", "cross.".'
)
Heads = Annotated[list[Name], Field(max_length=MAX_HEADS, fail_fast=True, description=HEADS_DESCRIPTION)]
Bounds = Annotated[list[Position], Field(min_length=2, max_length=2)]
Logprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS, description="Add logprobs, and this many top tokens for each.")]
StopString = Annotated[str, StringConstraints(max_length=256)]
HeadWeights = Annotated[list[Annotated[float, Field(ge=-1e6, le=1e6)]], Field(max_length=MAX_HEADS)]
ModelName = Annotated[str | None, Field(max_length=4096, description="If given, the name of the served model.")]


class RequestModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize_fields(cls, data: object) -> object:
        """null means absent, and 8.0 is 8. Pydantic would check every key of an object before counting them."""
        if not isinstance(data, dict):
            return data
        for name, value in ((None, data), *data.items()):
            if isinstance(value, dict) and len(value) > MAX_KEYS:
                param = name and name[:128]
                raise RequestError(f"{param or 'an object'} has {len(value)} keys, and the limit is {MAX_KEYS}", param)
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in data.items()
            if value is not None
        }


class TextPart(RequestModel):
    type: Literal["text"]
    text: str


class InputMessage(RequestModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    reasoning_content: str | None = Field(None, description="An assistant's reasoning, for the chat template.")

    @model_validator(mode="before")
    @classmethod
    def _default_assistant_content(cls, data: object) -> object:
        is_empty = isinstance(data, dict) and data.get("role") == "assistant" and data.get("content") is None
        return cast(dict[str, object], data) | {"content": ""} if is_empty else data

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)


def check_part_count(messages: object) -> object:
    """Validating a part takes microseconds on the event loop, so they are counted first."""
    contents = (
        (item.get("content") for item in messages if isinstance(item, dict)) if isinstance(messages, list) else ()
    )
    if (part_count := sum(len(content) for content in contents if isinstance(content, list))) > MAX_CONTENT_PARTS:
        raise RequestError(
            f"messages have {part_count} content parts, and the limit is {MAX_CONTENT_PARTS}", "messages"
        )
    return messages


MESSAGE_LIMITS = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
Messages = Annotated[list[InputMessage], MESSAGE_LIMITS, BeforeValidator(check_part_count)]


class Span(RequestModel):
    text: str | None = Field(None, description="Must occur once in its scope.")
    chars: Bounds | None = None
    tokens: Bounds | None = None
    message: Position | Literal["output"] | None = Field(None, description="The scope of `text` and `chars`.")


class AttentionOptions(RequestModel):
    """The query for the attention row that predicted each generated token."""

    heads: Heads | None = None
    spans: dict[Name, Span] = Field(default_factory=dict, max_length=MAX_SPANS, fail_fast=True)
    group_cols: Literal["token"] | Names = "token"
    combine_heads: Literal["mean", "max", "layer_mean"] | HeadWeights | None = None
    top_cols: Count | None = None


class Pattern(RequestModel):
    """Sparse self-attention over blocks of positions: i is the row's block, and j the column's."""

    type: Literal["strided", "axial"]
    stride: Count | None = Field(None, description="Of `strided`: abs(i - j) < stride, or stride divides i - j.")
    width: Count | None = Field(None, description="Of `axial`: i and j share a row or a column of a grid this wide.")
    block_size: Count = 1


class InterventionOptions(RequestModel):
    ablate: Heads = Field(default_factory=list, description="Heads whose output is zeroed.")
    window: Count | None = Field(None, description="Each position attends to this many, ending with itself.")
    sinks: Position | None = Field(None, description="First positions that `window` and `pattern` keep. Default 4.")
    pattern: Pattern | None = None


class ChatOptions(RequestModel):
    """The arguments of the chat template."""

    add_generation_prompt: bool | None = Field(default=None, description="End with the header of an assistant message.")
    continue_final_message: bool | None = Field(default=None, description="Leave the last message open.")
    chat_template_kwargs: dict[Name, Any] = Field(default_factory=dict, description="Variables for the chat template.")


class PromptOptions(ChatOptions):
    prompt: str | TokenIds | None = None
    messages: Messages | None = None

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("give exactly one of prompt and messages", "prompt")
        return self

    @property
    def prompt_param(self) -> str:
        return "messages" if self.messages else "prompt"


class GenerationOptions(InterventionOptions):
    """The fields that the native and the OpenAI routes share."""

    max_tokens: Position | None = None
    max_new_tokens: Position | None = Field(None, description="Another name for `max_tokens`.")
    min_tokens: Position | None = Field(None, description="No end token or stop string is among this many tokens.")
    temperature: float = Field(0, ge=0, le=1e6, description="0 is greedy.")
    top_k: int = Field(0, ge=-1, description="-1 and 0 set no limit.")
    top_p: float = Field(1, ge=0, le=1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-100, le=100)
    frequency_penalty: float = Field(0, ge=-100, le=100)
    logit_bias: dict[Name, Annotated[float, Field(ge=-1e9, le=1e9)]] = Field(
        default_factory=dict, max_length=MAX_KEYS, description="By token id."
    )
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)] = Field(default_factory=list)
    ignore_eos: bool = False
    skip_special_tokens: bool = Field(True, description="false keeps control tokens in the text, except an end token.")
    json_schema: dict[str, Any] | None = None
    stream: bool = False
    attention: AttentionOptions | None = None

    @model_validator(mode="after")
    def _apply_max_tokens_alias(self) -> Self:
        if self.max_new_tokens is not None:
            if self.max_tokens is not None:
                raise RequestError("max_new_tokens is another name for max_tokens: give only one", "max_new_tokens")
            self.max_tokens = self.max_new_tokens
        return self

    @property
    def max_tokens_param(self) -> str:
        return "max_tokens" if self.max_new_tokens is None else "max_new_tokens"

    @property
    def schema_param(self) -> str:
        return "json_schema"

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class GenerateRequest(GenerationOptions, PromptOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The capital of France is", "max_tokens": 8}]})

    logprobs: Logprobs | None = None


class AttentionRequest(AttentionOptions, InterventionOptions, PromptOptions):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"prompt": "The animal didn't cross the street because it was too tired", "heads": ["4.3"]}]
        }
    )

    output: str | TokenIds | None = Field(None, description="A completion to analyse, appended to the prompt.")
    text_pair: str | None = Field(None, description='For an encoder: a second segment, which is the span "pair".')
    truncate: bool = Field(False, description="For an encoder: cut an input that exceeds the context.")
    logprobs: Logprobs | None = None
    rows: Name | TokenIds = Field("all", description='"all", "last", a span\'s name, or token positions.')
    predicting: bool = Field(False, description="For each chosen token, take the row that predicted it.")
    group_rows: Literal["token", "word", "all"] | Count | Names = "token"
    group_cols: Literal["token", "word"] | Count | Names = "token"  # type: ignore[assignment]
    stats: Annotated[list[StatName], Field(min_length=1, max_length=8)] | bool = Field(
        False, description="true is all."
    )
    format: Literal["json", "npz"] = "json"


class TokenizeRequest(PromptOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The capital of France is"}]})

    model: ModelName = None
    prompt: str | None = None
    add_special_tokens: bool | None = Field(None, description="Such as BOS. Default: true for a prompt.")


class DetokenizeRequest(RequestModel):
    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [504, 3575, 282, 4649, 314]}]})

    model: ModelName = None
    tokens: TokenIds
