"""Tokenize many texts without offsets, and join texts with the model's special tokens."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import normalizers

from .tokenizer import Tokenizer


class EncoderInput(NamedTuple):
    ids: list[int]
    pair_start: int | None = None  # the first position of token type 1
    is_truncated: bool = False


class BatchTokenizer:
    """Special tokens are added to lists of IDs, so that a query is tokenized once for all its documents."""

    def __init__(self, tokenizer: Tokenizer, lower_case: bool) -> None:
        self._backend = backend = tokenizer.backend
        if lower_case:
            self._backend = copy.deepcopy(backend)
            later_steps = [] if backend.normalizer is None else [backend.normalizer]
            self._backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later_steps])
        word = backend.encode("a", add_special_tokens=False)
        single, pair = backend.post_process(word), backend.post_process(word, word)
        start = single.special_tokens_mask.index(0)
        first_stop = start + len(word)
        second_start = pair.special_tokens_mask.index(0, first_stop)
        self.prefix: list[int] = single.ids[:start]
        self.suffix: list[int] = single.ids[first_stop:]
        self._separator: list[int] = pair.ids[first_stop:second_start]
        self._pair_suffix: list[int] = pair.ids[second_start + len(word) :]
        self._pair_offset = pair.type_ids.index(1) - len(word) if 1 in pair.type_ids else None

    def count_special_tokens(self, is_pair: bool) -> int:
        return len(self.prefix) + (len(self._separator) + len(self._pair_suffix) if is_pair else len(self.suffix))

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def build_input(self, first: list[int], second: list[int] | None, is_truncated: bool) -> EncoderInput:
        if second is None:
            return EncoderInput(self.prefix + first + self.suffix, None, is_truncated)
        pair_start = None if self._pair_offset is None else self._pair_offset + len(first)
        return EncoderInput(
            self.prefix + first + self._separator + second + self._pair_suffix, pair_start, is_truncated
        )


def divide_token_budget(first_length: int, second_length: int, budget: int) -> tuple[int, int]:
    """Return the lengths of a pair after transformers' truncation "longest_first"."""
    if first_length > second_length:
        return divide_token_budget(second_length, first_length, budget)[::-1]
    first_length = min(first_length, budget // 2)
    return first_length, min(second_length, budget - first_length)
