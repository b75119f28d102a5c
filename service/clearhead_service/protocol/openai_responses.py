"""OpenAI's responses, for the OpenAPI schema. Routes encode plain dicts, which is much faster."""

from typing import Literal

from pydantic import BaseModel, Field

from .native_responses import AttentionMaps


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class OpenAIUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class OpenAIResponse(BaseModel):
    id: str
    created: int
    model: str
    usage: OpenAIUsage


class Choice(BaseModel):
    index: int = Field(description="Ordered by prompt, and then by the index among its `n` choices.")
    finish_reason: Literal["stop", "length"]
    attention: AttentionMaps | None = None


class TextLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Choice):
    text: str
    logprobs: TextLogprobs | None


class CompletionResponse(OpenAIResponse):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class TokenLogprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class SampledLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(BaseModel):
    content: list[SampledLogprob]
    refusal: None


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str
    refusal: None


class ChatChoice(Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatResponse(OpenAIResponse):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "clearhead"
    max_model_len: int


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]
