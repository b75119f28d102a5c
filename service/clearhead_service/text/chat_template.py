"""Rendering and tokenization of chats. Message content is never tokenized as a special token."""

import inspect
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from jinja2.defaults import DEFAULT_NAMESPACE
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from ..errors import RequestError
from .markers import THINK_START, remove_sentinels
from .offsets import TextSegment, TokenizedText, align_offsets
from .tokenizer import Tokenizer

MAX_KWARGS_CHARACTERS, MAX_KWARGS_NUMBER = 4096, 65536  # a template can repeat a value, or loop up to a number
MAX_CAUSE_CHARACTERS = 300  # transformers' errors quote the whole chat
FIRST_SENTINEL = 0x20000  # rare ideographs: caseless and printable, so that filters and repr() keep them
RESERVED_KWARGS = frozenset(
    [
        *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
        *inspect.signature(render_jinja_template).parameters,
        *PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES,
        *DEFAULT_NAMESPACE,
        *("messages", "raise_exception", "strftime_now"),
    ]
)
# Templates use different names for this option.
NO_REASONING_KWARGS = {"enable_thinking": False, "thinking": False, "reasoning_effort": "none"}


class Message(NamedTuple):
    role: str
    content: str
    reasoning_content: str | None = None


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    disable_reasoning: bool = False

    @property
    def is_continued(self) -> bool:
        if self.add_generation_prompt is None and self.continue_final_message is None:
            return self.messages[-1].role == "assistant"
        return bool(self.continue_final_message)

    @property
    def has_generation_prompt(self) -> bool:
        return not self.is_continued if self.add_generation_prompt is None else self.add_generation_prompt

    @property
    def client_text(self) -> str:
        return "".join(message.content + (message.reasoning_content or "") for message in self.messages)


def check_template_kwargs(tokenizer: Tokenizer, chat: Chat) -> None:
    param = "chat_template_kwargs"
    for name, value in chat.template_kwargs.items():
        if name in RESERVED_KWARGS or name in tokenizer.pretrained.special_tokens_map:
            raise RequestError(f"{param} cannot set {name!r}, which is a reserved name", f"{param}.{name}")
        if chat.disable_reasoning and name in NO_REASONING_KWARGS and value != NO_REASONING_KWARGS[name]:
            raise RequestError(f'{param}.{name} contradicts reasoning_effort "none"', f"{param}.{name}")
    if (size := len(json.dumps(chat.template_kwargs, ensure_ascii=False))) > MAX_KWARGS_CHARACTERS:
        raise RequestError(f"{param} has {size} characters as JSON, and the limit is {MAX_KWARGS_CHARACTERS}", param)


class RenderedChat:
    """The text of a chat. Locating any number of messages in it takes one additional render."""

    def __init__(self, tokenizer: Tokenizer, chat: Chat) -> None:
        if not tokenizer.pretrained.chat_template:
            raise RequestError("this model has no chat template: send a prompt instead of messages", "messages")
        check_template_kwargs(tokenizer, chat)
        self.tokenizer, self.chat = tokenizer, chat
        self.sentinel = next(self._iterate_unused_characters())
        self.text, self.client_indices = self._render(chat.messages)
        if chat.disable_reasoning and chat.has_generation_prompt and self.text.rstrip().endswith(THINK_START):
            raise RequestError(
                f'reasoning_effort cannot be "none": the chat template starts every response with {THINK_START}',
                "reasoning_effort",
            )

    def tokenize(self) -> TokenizedText:
        tokenizer, chat, text = self.tokenizer, self.chat, self.text
        encoding = tokenizer.encode(text, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        if self.client_indices:
            tokens = list(zip(ids, offsets, strict=True))
            tokens = tokenizer.markers.escape_client_markers(text, tokens, self.client_indices)
            ids, offsets = [token_id for token_id, _ in tokens], [offset for _, offset in tokens]
        self.client_indices = []  # freed early, since the result references this object
        return TokenizedText(
            ids,
            lambda: (text, align_offsets(tokenizer, text, ids, offsets)),
            self.find_messages,
            starts_response=chat.has_generation_prompt or (chat.is_continued and not chat.messages[-1].content),
        )

    def find_messages(self, params: Mapping[int, str]) -> dict[int, TextSegment]:
        """Locate the content of each message whose index is a key of `params`. The values name the fields in errors.

        A search would also match equal text in the template or in another message. So the chat is rendered with the
        first visible character of each of these messages replaced by a unique one.
        """
        messages = list(self.chat.messages)
        placeholders = dict(zip(params, islice(self._iterate_unused_characters(), 1, None), strict=False))
        originals = {}
        for index, param in params.items():
            if index >= len(messages):
                raise RequestError(f"there is no message {index}: the chat has {len(messages)} messages", param)
            content = messages[index].content
            if not (first_character := content.lstrip()[:1]):
                raise RequestError(f"message {index} is empty", param)
            originals[ord(placeholders[index])] = first_character
            messages[index] = messages[index]._replace(content=content.replace(first_character, placeholders[index], 1))
        marked_text, _ = self._render(messages)
        restored_text = marked_text.translate(originals)
        segments = {}
        for index, param in params.items():
            content, start = self.chat.messages[index].content, marked_text.find(placeholders[index])
            stripped_content, start_offset = content.strip(), start - (len(content) - len(content.lstrip()))
            if start < 0 or not self.text.startswith(restored_text[:start] + stripped_content):
                raise RequestError(
                    f"the chat template rewrites message {index}, so spans cannot be located in it", param
                )
            is_untrimmed = start_offset >= 0 and self.text.startswith(content, start_offset)
            rendered_range = (
                (start_offset, start_offset + len(content)) if is_untrimmed else (start, start + len(stripped_content))
            )
            segments[index] = TextSegment(content, start_offset, rendered_range)
        return segments

    def _iterate_unused_characters(self) -> Iterator[str]:
        used_characters = set(f"{self.chat.client_text}{self.tokenizer.pretrained.chat_template}")
        used_characters.update(json.dumps(self.chat.template_kwargs, ensure_ascii=False))
        return (
            character
            for character in map(chr, range(FIRST_SENTINEL, sys.maxunicode))
            if character not in used_characters
        )

    def _render(self, messages: Sequence[Message]) -> tuple[str, list[int]]:
        """Return the text, and the indices in it of the client's characters that could start a marker."""
        chat, kwargs = self.chat, self.chat.template_kwargs
        try:
            text = self.tokenizer.pretrained.apply_chat_template(
                [self._escape_message(message) for message in messages],
                tokenize=False,
                add_generation_prompt=chat.has_generation_prompt,
                continue_final_message=chat.is_continued,
                **(NO_REASONING_KWARGS if chat.disable_reasoning else {}) | self._escape_kwarg(kwargs),
            )
        except RequestError:
            raise
        except Exception as error:  # a template can raise anything
            cause = str(error).replace(self.sentinel, "")[:MAX_CAUSE_CHARACTERS]
            inputs = "messages and chat_template_kwargs" if kwargs else "messages"
            raise RequestError(
                f"the model's chat template failed on these {inputs}: {type(error).__name__}: {cause}", "messages"
            ) from error
        return remove_sentinels(text, self.sentinel)

    def _escape_message(self, message: Message) -> dict[str, str]:
        texts = {"content": message.content, "reasoning_content": message.reasoning_content}
        return {"role": message.role} | {
            name: self.tokenizer.markers.insert_sentinels(text, self.sentinel, message.role)
            for name, text in texts.items()
            if text is not None
        }

    def _escape_kwarg(self, value: Any) -> Any:
        """Insert sentinels into every string in the JSON `value`, and check the magnitude of every number."""
        if isinstance(value, str):
            return self.tokenizer.markers.insert_sentinels(value, self.sentinel)
        if isinstance(value, list):
            return [self._escape_kwarg(item) for item in value]
        if isinstance(value, Mapping):
            return {self._escape_kwarg(key): self._escape_kwarg(item) for key, item in value.items()}
        if value is not None and not abs(value) <= MAX_KWARGS_NUMBER:  # NaN fails too
            param = "chat_template_kwargs"
            raise RequestError(f"{param} has the number {value}, and the limit is ±{MAX_KWARGS_NUMBER}", param)
        return value
