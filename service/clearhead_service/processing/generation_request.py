"""The common form of the native and the OpenAI generation requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from ..errors import RequestError
from ..protocol.native import GenerateRequest, GenerationOptions
from ..protocol.openai import MAX_CHOICES, ChatRequest, CompletionRequest
from ..text.chat_template import Chat
from .inputs import PromptSource, create_chat, get_prompt_source

GenerationBody = GenerateRequest | CompletionRequest | ChatRequest

DEFAULT_GENERATE_TOKENS, DEFAULT_COMPLETION_TOKENS = 256, 16


@dataclass(frozen=True)
class GenerationRequest:
    """`n` completions of each prompt."""

    options: GenerationOptions
    prompts: Sequence[PromptSource]
    is_streamed: bool
    default_max_tokens: int | None  # None is as many as fit
    logprobs: int | None = None
    n: int = 1
    is_prompt_list: bool = False  # so that an error names the item
    echo: bool = False
    records_token_texts: bool = False

    @property
    def sequence_count(self) -> int:
        return len(self.prompts) * self.n

    @property
    def uses_checkpoint_length(self) -> bool:
        """Whether the checkpoint's length replaces `default_max_tokens`. OpenAI specifies that of a completion."""
        return not isinstance(self.options, CompletionRequest)

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    def get_prompt_param(self, index: int) -> str:
        if self.is_prompt_list:
            return f"prompt.{index}"
        return "messages" if isinstance(self.prompts[index], Chat) else "prompt"


def create_generation_request(body: GenerationBody, is_streamed: bool) -> GenerationRequest:
    if isinstance(body, GenerateRequest):
        return GenerationRequest(body, [get_prompt_source(body)], is_streamed, DEFAULT_GENERATE_TOKENS, body.logprobs)
    if isinstance(body, CompletionRequest):
        return convert_completion_request(body, is_streamed)
    return convert_chat_request(body, is_streamed)


def convert_completion_request(body: CompletionRequest, is_streamed: bool) -> GenerationRequest:
    if body.prompt == []:
        raise RequestError("prompt is an empty list: give at least one prompt", "prompt")
    is_single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    prompts = cast(list[PromptSource], [body.prompt] if is_single else body.prompt)
    if (choice_count := len(prompts) * body.n) > MAX_CHOICES:
        raise RequestError(
            f"{len(prompts)} prompts x n of {body.n} make {choice_count} choices, and the limit is {MAX_CHOICES}", "n"
        )
    return GenerationRequest(
        body,
        prompts,
        is_streamed,
        DEFAULT_COMPLETION_TOKENS,
        body.logprobs,
        body.n,
        is_prompt_list=not is_single,
        echo=body.echo,
        records_token_texts=body.logprobs is not None,
    )


def convert_chat_request(body: ChatRequest, is_streamed: bool) -> GenerationRequest:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    logprobs = body.top_logprobs if body.logprobs else None
    chat = create_chat(body, body.messages, disable_reasoning=body.reasoning_effort == "none")
    return GenerationRequest(body, [chat], is_streamed, None, logprobs, body.n, records_token_texts=body.logprobs)
