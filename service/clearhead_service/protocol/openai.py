"""OpenAI's requests. Each also takes the options of /generate."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from ..errors import RequestError
from .native import (
    MAX_MESSAGES,
    MESSAGE_LIMITS,
    ChatOptions,
    GenerationOptions,
    InputMessage,
    Logprobs,
    ModelName,
    Position,
    RequestModel,
    TextPart,
    TokenIds,
    check_part_count,
)

MAX_N, MAX_CHOICES = 128, 1024  # `n`, and prompts x `n`
ANY_OBJECT = {"type": "object"}

PROMPT_LIST_LIMITS = Field(max_length=MAX_CHOICES, fail_fast=True)


class OpenAIBaseModel(RequestModel):
    """Clients send fields that are not implemented. One is accepted only if it would not change the response."""

    ignored_fields: ClassVar[frozenset[str]] = frozenset()  # whatever their value
    ignored_values: ClassVar[Mapping[str, Sequence[object]]] = {}  # with one of these values

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored_fields(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        for name, values in cls.ignored_values.items():
            if data.get(name) is not None and data[name] not in values:
                raise RequestError(
                    f"{name} would change the response and is not implemented: leave it out",
                    name,
                    "unsupported_parameter",
                )
        return {
            name: value
            for name, value in data.items()
            if name not in cls.ignored_fields and name not in cls.ignored_values
        }


class ChatTextPart(TextPart, OpenAIBaseModel):
    ignored_fields = frozenset({"cache_control", "prompt_cache_breakpoint"})  # the prefix cache needs no hints


class ChatMessage(InputMessage, OpenAIBaseModel):
    """Also the message of an earlier response, as the SDKs send it back."""

    ignored_fields = frozenset({"name", "annotations", "parsed", "cache_control", "provider_specific_fields"})
    ignored_values: ClassVar = {"tool_calls": [[]], "function_call": [], "refusal": [""], "audio": []}

    content: str | Annotated[list[ChatTextPart], Field(max_length=MAX_MESSAGES, fail_fast=True)]  # type: ignore[assignment]
    reasoning: str | None = Field(None, description="Another name for `reasoning_content`.")

    @model_validator(mode="after")
    def _apply_reasoning_alias(self) -> Self:
        if self.reasoning_content is None:
            self.reasoning_content = self.reasoning
        return self


class StreamOptions(OpenAIBaseModel):
    ignored_fields = frozenset({"include_obfuscation"})

    include_usage: bool = Field(default=False, description="End with a chunk that has `usage` and no choices.")
    continuous_usage_stats: bool = Field(default=False, description="Also give the usage so far in every chunk.")


class NamedSchema(OpenAIBaseModel):
    ignored_fields = frozenset({"name", "description", "strict"})  # a schema is always enforced

    definition: dict[str, Any] = Field(default_factory=lambda: dict(ANY_OBJECT), alias="schema")


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def get_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError(
                'response_format has a json_schema if and only if its type is "json_schema"', "response_format"
            )
        if self.json_schema:
            return self.json_schema.definition
        return dict(ANY_OBJECT) if self.type == "json_object" else None


class OpenAIOptions(GenerationOptions, OpenAIBaseModel):
    ignored_fields = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "parallel_tool_calls"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"}
    )
    ignored_values: ClassVar = {
        "suffix": [""],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "audio": [],
        "moderation": [],
        "verbosity": ["medium"],
        "web_search_options": [],
        # vLLM's own
        "stop_token_ids": [[]],
        "use_beam_search": [False],
        "length_penalty": [1],
        "include_stop_str_in_output": [False],
    }

    model: ModelName = None
    n: int = Field(1, ge=1, le=MAX_N, description="Choices for each prompt.")
    best_of: int | None = Field(None, description="If given, it must equal `n`.")
    temperature: float = Field(1, ge=0, le=1e6, description="0 is greedy.")
    max_completion_tokens: Position | None = Field(None, description="Overrides `max_tokens`.")
    reasoning_effort: Literal["none"] | None = Field(None, description="Disables reasoning in the chat template.")
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    @model_validator(mode="after")
    def _translate_to_native(self) -> Self:
        if self.best_of not in (None, self.n):
            raise RequestError("best_of is not implemented: leave it out, or make it equal to n", "best_of")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.response_format:
            if self.json_schema is not None:
                raise RequestError("give only one of json_schema and response_format", "response_format")
            self.json_schema = self.response_format.get_schema()
        return self

    @property
    def max_tokens_param(self) -> str:
        return super().max_tokens_param if self.max_completion_tokens is None else "max_completion_tokens"

    @property
    def schema_param(self) -> str:
        return "response_format" if self.response_format else "json_schema"


class CompletionRequest(OpenAIOptions):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}]}
    )

    prompt: str | TokenIds | Annotated[list[str], PROMPT_LIST_LIMITS] | Annotated[list[TokenIds], PROMPT_LIST_LIMITS]
    echo: bool = Field(False, description="Begin `text` and `logprobs` with the prompt.")
    logprobs: Logprobs | None = None


class ChatRequest(OpenAIOptions, ChatOptions):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 16}
            ]
        }
    )

    messages: Annotated[list[ChatMessage], MESSAGE_LIMITS, BeforeValidator(check_part_count)]
    logprobs: bool = False
    top_logprobs: Logprobs = 0
