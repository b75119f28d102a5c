"""Convert the fields that requests share to tokens and model parameters, within the limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from clearhead_model.config import ModelConfig
from clearhead_model.interventions import Interventions, SparsePattern
from clearhead_model.loader.generation_config import GenerationConfig
from clearhead_model.params import HeadId

from ..errors import ContextLengthError, RequestError
from ..heads.names import parse_heads
from ..limits import Limits
from ..protocol.native import (
    ChatOptions,
    InputMessage,
    InterventionOptions,
    Pattern,
    PromptOptions,
    TokenizeRequest,
)
from ..text.chat_template import Chat, Message, RenderedChat
from ..text.offsets import TokenizedText, detokenize_ids, tokenize_text
from ..text.tokenizer import Tokenizer
from .sequence import InputSequence

PromptSource = str | Sequence[int] | Chat

DEFAULT_SINKS = 4


def create_chat(options: ChatOptions, messages: Sequence[InputMessage], disable_reasoning: bool = False) -> Chat:
    if options.add_generation_prompt and options.continue_final_message:
        raise RequestError(
            "continue_final_message and add_generation_prompt cannot both be true", "continue_final_message"
        )
    return Chat(
        [
            Message("system" if message.role == "developer" else message.role, message.text, message.reasoning_content)
            for message in messages
        ],
        options.add_generation_prompt,
        options.continue_final_message,
        {name: value for name, value in options.chat_template_kwargs.items() if value is not None},
        disable_reasoning,
    )


def get_prompt_source(body: PromptOptions) -> PromptSource:
    if body.messages:
        return create_chat(body, body.messages)
    for name in ChatOptions.model_fields:
        if getattr(body, name):
            raise RequestError(f"{name} needs messages, not a prompt", name)
    return body.prompt or ""


def convert_pattern(pattern: Pattern) -> SparsePattern:
    name, other_name = ("stride", "width") if pattern.type == "strided" else ("width", "stride")
    if getattr(pattern, other_name) is not None:
        raise RequestError(f"a pattern of type {pattern.type} takes {name}, not {other_name}", f"pattern.{other_name}")
    if (period := getattr(pattern, name)) is None:
        message = f"a pattern of type {pattern.type} needs {name}"
        raise RequestError(message, f"pattern.{name}", "missing_required_parameter")
    return SparsePattern(pattern.type, period, pattern.block_size)


@dataclass(frozen=True)
class InputProcessor:
    """Shared by all threads. `param` is always the request field that an error names."""

    tokenizer: Tokenizer
    config: ModelConfig
    limits: Limits
    generation_config: GenerationConfig
    pruned_heads: frozenset[HeadId]

    @cached_property
    def decoder_prompt(self) -> TokenizedText | None:
        """An encoder-decoder's start token, which has no text."""
        if (token_id := self.generation_config.decoder_start_token_id) is None:
            return None
        return TokenizedText([token_id], lambda: ("", [(0, 0)]), starts_response=True)

    def create_sequence(self, prompt: TokenizedText) -> InputSequence:
        """Return the tokens that precede the output."""
        tokens = prompt.concatenate(self.decoder_prompt) if self.decoder_prompt else prompt
        source_length = 0 if self.config.architecture == "decoder" else len(prompt.ids)
        return InputSequence(prompt, tokens, source_length, len(tokens.ids))

    def tokenize_prompt(self, source: PromptSource, param: str) -> TokenizedText:
        """The result has at least one token."""
        if isinstance(source, Chat):
            self.check_text_size(source.client_text, param)
            rendered = RenderedChat(self.tokenizer, source)
            self.check_text_size(rendered.text, param)  # a template can repeat its inputs
            prompt = rendered.tokenize()
            self.check_token_ids(prompt.ids, param)
        else:
            prompt = self.tokenize_input(source, param, add_special_tokens=True)
        if prompt.ids:
            return prompt
        if self.tokenizer.bos_token_id is None:
            raise RequestError(f"{param} is empty, and this model has no start token to begin from", param)
        return TokenizedText([self.tokenizer.bos_token_id], lambda: (prompt.text, [(0, 0)]))

    def tokenize_output(self, source: str | Sequence[int], param: str) -> TokenizedText:
        """A decoder's output continues its prompt. An encoder-decoder's is a whole target, like `labels`."""
        is_target = self.config.architecture == "encoder-decoder"
        return self.tokenize_input(source, param, add_special_tokens=is_target, is_target=is_target)

    def tokenize_input(
        self, source: str | Sequence[int], param: str, add_special_tokens: bool, is_target: bool = False
    ) -> TokenizedText:
        if not isinstance(source, str):
            self.check_token_ids(source, param)
            return detokenize_ids(self.tokenizer, list(source))
        self.check_text_size(source, param)
        tokenized = tokenize_text(self.tokenizer, source, add_special_tokens, is_target)
        self.check_token_ids(tokenized.ids, param)
        return tokenized

    def tokenize_request(self, body: TokenizeRequest) -> list[int]:
        if body.messages is None:
            tokenized = self.tokenize_input(body.prompt or "", "prompt", body.add_special_tokens is not False)
        elif body.add_special_tokens:
            raise RequestError("a chat has only the special tokens that its template writes", "add_special_tokens")
        else:
            tokenized = self.tokenize_prompt(get_prompt_source(body), "messages")
        return tokenized.ids

    def decode_token_ids(self, token_ids: list[int]) -> str:
        self.check_token_ids(token_ids, "tokens")
        tokenizer, limit = self.tokenizer, self.limits.text_bytes
        if (byte_count := sum(len(tokenizer.token_bytes[token_id]) for token_id in token_ids)) > limit:
            raise RequestError(f"tokens decode to {byte_count} bytes of text, and the limit is {limit}", "tokens")
        text: str = tokenizer.backend.decode_batch([token_ids], skip_special_tokens=False)[0]
        return text

    def create_interventions(self, options: InterventionOptions) -> Interventions:
        is_dense = options.window is None and options.pattern is None
        if options.sinks is not None and is_dense:
            raise RequestError("sinks needs window or pattern", "sinks")
        ablate = self.pruned_heads.union(parse_heads(self.config, options.ablate, "ablate"))
        if is_dense:
            return Interventions(ablate)
        sinks = DEFAULT_SINKS if options.sinks is None else options.sinks
        return Interventions(
            ablate, options.window, sinks, convert_pattern(options.pattern) if options.pattern else None
        )

    def check_text_size(self, text: str, param: str) -> None:
        """Call this before tokenizing, which takes hundreds of bytes of memory per byte of text."""
        try:
            byte_count = len(text.encode())
        except UnicodeEncodeError as error:  # only an in-process caller can pass one
            raise RequestError(f"{param} has a lone surrogate at character {error.start}", param) from None
        if byte_count > self.limits.text_bytes:
            cause = f"{param} has {byte_count} bytes of text, and the limit is {self.limits.text_bytes}; shorten it"
            raise ContextLengthError(self.limits.context, cause, param)

    def check_token_ids(self, token_ids: Sequence[int], param: str) -> None:
        vocab_size = self.tokenizer.vocab_size
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
            invalid_id = next(token_id for token_id in token_ids if not 0 <= token_id < vocab_size)
            raise RequestError(
                f"{param} has the token id {invalid_id}, outside the vocabulary of 0 to {vocab_size - 1}", param
            )

    def count_decoder_tokens(self, prompt_length: int) -> int:
        """Return how many tokens share the context with the output. An encoder-decoder's source has its own."""
        return len(self.decoder_prompt.ids) if self.decoder_prompt else prompt_length

    def check_context_length(self, prompt_length: int, param: str, output_length: int, output_param: str) -> None:
        max_model_len, total = self.limits.context, self.count_decoder_tokens(prompt_length) + output_length
        if prompt_length > max_model_len:
            raise ContextLengthError(max_model_len, f"{param} has {prompt_length} tokens; shorten it", param)
        if total > max_model_len and self.decoder_prompt:
            cause = f"the decoder's start token and {output_length} for {output_param} make {total}"
            raise ContextLengthError(max_model_len, f"{cause}; shorten {output_param}", output_param)
        if total > max_model_len:
            cause = f"{prompt_length} tokens of {param} and {output_length} for {output_param} make {total}"
            raise ContextLengthError(max_model_len, f"{cause}; shorten one of them", output_param)
