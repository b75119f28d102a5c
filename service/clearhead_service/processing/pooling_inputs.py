"""Convert the items of an embedding, rerank or classify request to encoder inputs, within the model's limit."""

from collections.abc import Sequence
from typing import NamedTuple

from clearhead_model.pooled_heads import TextSettings

from ..errors import ContextLengthError, RequestError
from ..text.batches import BatchTokenizer, EncoderInput, divide_token_budget
from .inputs import InputProcessor


class Item(NamedTuple):
    param: str  # such as "input.3"
    content: str | list[int]  # token IDs are used as they are
    text_pair: str | None = None

    @property
    def size(self) -> int:
        return len(self.content) + len(self.text_pair or "")


class PoolingInputProcessor:
    """Shared by all threads."""

    def __init__(self, inputs: InputProcessor, settings: TextSettings) -> None:
        self.inputs, self.settings = inputs, settings
        self.tokenizer = BatchTokenizer(inputs.tokenizer, settings.do_lower_case)
        model_limit = settings.max_seq_length or inputs.tokenizer.pretrained.model_max_length
        self.max_length = int(min(model_limit, inputs.limits.context))

    def get_prompt(self, name: str | None) -> str:
        if name is None:
            return self.settings.default_prompt
        if name not in self.settings.prompts:
            names = ", ".join(self.settings.prompts) or "none"
            raise RequestError(f"the checkpoint has no prompt named {name!r}; it has: {names}", "prompt_name")
        return self.settings.prompts[name]

    def count_prompt_tokens(self, prompt: str) -> int:
        """Return the positions that `include_prompt: false` leaves out, which include the first special token."""
        return len(self.tokenizer.prefix) + len(self.tokenizer.encode_texts([prompt])[0]) if prompt else 0

    def convert_items(self, prompt: str, truncate: bool, items: Sequence[Item]) -> list[EncoderInput]:
        """A pair loses tokens from its longer text first."""
        texts = [
            (item.param, text)
            for item in items
            if isinstance(item.content, str)
            for text in (prompt + item.content, item.text_pair)
            if text is not None
        ]
        encoded, results = iter(self._encode_texts(texts, truncate)), []
        for item in items:
            if not isinstance(item.content, str):
                results.append(self._convert_token_ids(item.content, item.param, truncate))
                continue
            first, second = next(encoded), None if item.text_pair is None else next(encoded)
            special_count = self.tokenizer.count_special_tokens(second is not None)
            length = len(first) + len(second or ()) + special_count
            if is_truncated := self._check_length(length, item.param, truncate):
                lengths = divide_token_budget(len(first), len(second or ()), max(self.max_length - special_count, 0))
                first, second = first[: lengths[0]], second and second[: lengths[1]]
            results.append(self._build_input(first, second, is_truncated, item.param))
        return results

    def encode_query(self, query: str) -> list[int]:
        (token_ids,) = self._encode_texts([("query", self.settings.default_prompt + query)], truncate=False)
        if len(token_ids) + self.tokenizer.count_special_tokens(is_pair=True) >= self.max_length:
            cause = f"query has {len(token_ids)} tokens, which leave none for a document; shorten it"
            raise ContextLengthError(self.max_length, cause, "query")
        return token_ids

    def convert_documents(
        self, query: list[int], max_tokens: int | None, truncate: bool, items: Sequence[Item]
    ) -> list[EncoderInput]:
        """Pair `query` with each document. Only documents are cut."""
        query_length = len(query) + self.tokenizer.count_special_tokens(is_pair=True)
        budget = min(self.max_length - query_length, max_tokens or self.max_length)
        encoded, results = self._encode_texts([(item.param, str(item.content)) for item in items], truncate), []
        for item, document in zip(items, encoded, strict=True):
            self._check_length(query_length + len(document[:max_tokens]), item.param, truncate, " with the query")
            results.append(self._build_input(query, document[:budget], len(document) > budget, item.param))
        return results

    def _encode_texts(self, texts: Sequence[tuple[str, str]], truncate: bool) -> list[list[int]]:
        """`texts` has a param and a text. With `truncate`, the start of a text that is too large may be enough."""
        max_characters = self.inputs.limits.text_bytes // 4
        if not truncate:
            for param, text in texts:
                self.inputs.check_text_size(text, param)
        encoded = self.tokenizer.encode_texts([text[:max_characters] if truncate else text for _, text in texts])
        for index, (param, text) in enumerate(texts):
            # The margin keeps the word that was cut out of the result.
            if truncate and len(text) > max_characters and len(encoded[index]) < 2 * self.max_length:
                (encoded[index],) = self._encode_texts([(param, text)], truncate=False)
        return encoded

    def _convert_token_ids(self, token_ids: list[int], param: str, truncate: bool) -> EncoderInput:
        if is_truncated := self._check_length(len(token_ids), param, truncate):
            suffix = self.tokenizer.suffix if token_ids[-len(self.tokenizer.suffix) :] == self.tokenizer.suffix else []
            token_ids = token_ids[: self.max_length - len(suffix)] + suffix
        return self._check_input(EncoderInput(token_ids, None, is_truncated), param)

    def _build_input(self, first: list[int], second: list[int] | None, is_truncated: bool, param: str) -> EncoderInput:
        return self._check_input(self.tokenizer.build_input(first, second, is_truncated), param)

    def _check_input(self, encoder_input: EncoderInput, param: str) -> EncoderInput:
        if not encoder_input.ids:
            raise RequestError(f"{param} is empty: it has no token", param)
        self._check_length(len(encoder_input.ids), param, truncate=False)  # the special tokens alone may be too many
        self.inputs.check_token_ids(encoder_input.ids, param)
        return encoder_input

    def _check_length(self, length: int, param: str, truncate: bool, scope: str = "") -> bool:
        """Return whether an input of `length` tokens must be cut. Raise ContextLengthError unless it may be."""
        if length > self.max_length and not truncate:
            cause = f"{param} has {length} tokens{scope}; shorten it, or set truncate to true"
            raise ContextLengthError(self.max_length, cause, param)
        return length > self.max_length
