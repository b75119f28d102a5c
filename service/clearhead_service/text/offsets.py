"""Token IDs with their text, and the character range of each token."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from .detokenizer import IncrementalDetokenizer
from .tokenizer import Range, Tokenizer

MAX_PENDING_BYTES = 3  # of an incomplete UTF-8 character


class TextSegment(NamedTuple):
    """A part of a `TokenizedText`, such as one message, as the client sent it."""

    content: str
    start_offset: int  # of `content[0]` in the whole text
    rendered_range: Range  # in the whole text; shorter than `content` if a chat template trimmed white space


@dataclass
class TokenizedText:
    ids: list[int]
    compute_offsets: Callable[[], tuple[str, list[Range]]]  # lazy, since plain generation needs only `ids`
    find_messages: Callable[[Mapping[int, str]], dict[int, TextSegment]] | None = None  # for a chat
    starts_response: bool = False  # whether the next token is the first of a chat message
    pending_bytes: bytes = b""  # an incomplete last character, which `text` shows as U+FFFD
    rebuild_from_ids: Callable[[list[int]], "TokenizedText"] | None = None  # set if `text` is decoded from `ids`
    pair_start: int | None = None  # the first position of token type 1
    pair_range: Range | None = None  # the tokens of a pair's second text, without the separators

    @cached_property
    def _text_and_offsets(self) -> tuple[str, list[Range]]:
        return self.compute_offsets()

    @property
    def text(self) -> str:
        return self._text_and_offsets[0]

    @property
    def complete_text(self) -> str:
        """`text` without the incomplete character that later tokens may complete."""
        return self.text.removesuffix(self.pending_bytes.decode(errors="replace"))

    @property
    def offsets(self) -> list[Range]:
        """In code points. A token that the tokenizer added, such as BOS, has an empty range."""
        return self._text_and_offsets[1]

    def get_token_labels(self, tokenizer: Tokenizer, continued_text: str | None = None) -> list[str]:
        """Return the whole characters that each token overlaps. `continued_text` includes the text of later tokens."""
        text = continued_text or self.text
        return [
            text[start:stop] or tokenizer.get_token_name(token_id)
            for token_id, (start, stop) in zip(self.ids, self.offsets, strict=True)
        ]

    def concatenate(self, other: "TokenizedText") -> "TokenizedText":
        if self.pending_bytes and other.rebuild_from_ids:
            return other.rebuild_from_ids(self.ids + other.ids)
        offsets = self.offsets + shift_offsets(other.offsets, len(self.text))
        return TokenizedText(self.ids + other.ids, lambda: (self.text + other.text, offsets), self.find_messages)


def detokenize_ids(tokenizer: Tokenizer, ids: list[int]) -> TokenizedText:
    def decode_text() -> tuple[str, list[Range]]:
        detokenizer = IncrementalDetokenizer(tokenizer)
        return detokenizer.decode_with_offsets(ids)

    last_bytes = b"".join(tokenizer.token_bytes[token_id] for token_id in ids[-MAX_PENDING_BYTES:])
    return TokenizedText(
        ids,
        decode_text,
        pending_bytes=IncrementalDetokenizer(tokenizer, last_bytes).pending_bytes,
        rebuild_from_ids=partial(detokenize_ids, tokenizer),
    )


def tokenize_text(tokenizer: Tokenizer, text: str, add_special_tokens: bool, is_target: bool = False) -> TokenizedText:
    """`is_target` marks the text of an encoder-decoder's decoder."""
    encoding = tokenizer.encode(text, add_special_tokens, is_target)
    ids = encoding.ids
    duplicate_bos_count = int(
        len(ids) > 1 and ids[0] == ids[1] == tokenizer.bos_token_id and encoding.sequence_ids[0] is None
    )
    return TokenizedText(
        ids[duplicate_bos_count:],
        lambda: (text, align_offsets(tokenizer, text, ids, encoding.offsets)[duplicate_bos_count:]),
    )


def tokenize_pair(tokenizer: Tokenizer, text: str, text_pair: str) -> TokenizedText:
    """Tokenize two texts with the model's separators. Offsets index `text + text_pair`."""
    (encoding,) = tokenizer.backend.encode_batch([(text, text_pair)])
    ids, sequence_ids = encoding.ids, encoding.sequence_ids
    start = sequence_ids.index(1) if 1 in sequence_ids else len(ids) - 1

    def compute_offsets() -> tuple[str, list[Range]]:
        first = align_offsets(tokenizer, text, ids[:start], encoding.offsets[:start])
        second = align_offsets(tokenizer, text_pair, ids[start:], encoding.offsets[start:])
        return text + text_pair, first + shift_offsets(second, len(text))

    return TokenizedText(
        ids,
        compute_offsets,
        pair_start=find_pair_start(encoding.type_ids),
        pair_range=(start, start + sequence_ids.count(1)),
    )


def find_pair_start(type_ids: list[int]) -> int | None:
    return type_ids.index(1) if 1 in type_ids else None


def shift_offsets(offsets: Sequence[Range], shift: int) -> list[Range]:
    return [(start + shift, stop + shift) for start, stop in offsets]


def align_offsets(
    tokenizer: Tokenizer, text: str, ids: Sequence[int], reported_offsets: Sequence[Range]
) -> list[Range]:
    """Correct the tokenizer's offsets, which shift after a dropped byte and may omit spaces and accents."""
    if tokenizer.is_word_piece:  # its tokens do not record white space
        return fill_offset_gaps(text, reported_offsets)
    if exact_offsets := compute_offsets_from_bytes(tokenizer, text, ids, reported_offsets):
        return exact_offsets
    # A lone "▁" that the pre-tokenizer inserted is reported at the first character of its word.
    reported_offsets = [
        (start, start if tokenizer.token_bytes[token_id] == b" " and not text[start:stop].isspace() else stop)
        for token_id, (start, stop) in zip(ids, reported_offsets, strict=True)
    ]
    return fill_offset_gaps(text, reported_offsets)


def compute_offsets_from_bytes(
    tokenizer: Tokenizer, text: str, ids: Sequence[int], reported_offsets: Sequence[Range]
) -> list[Range]:
    """Return exact offsets, or [] if normalization made the tokens' bytes differ from those of `text`."""
    token_bytes = [
        b"" if token_id in tokenizer.special_tokens and start == stop else tokenizer.token_bytes[token_id]
        for token_id, (start, stop) in zip(ids, reported_offsets, strict=True)
    ]
    joined_bytes = b"".join(token_bytes)
    data = np.frombuffer(text.encode(), np.uint8)
    # A byte that the vocabulary lacks is dropped everywhere.
    is_kept = np.isin(data, np.frombuffer(joined_bytes, np.uint8))
    if not joined_bytes or data[is_kept].tobytes() != joined_bytes:
        return []
    character_indices = [*(np.cumsum(data & 0xC0 != 0x80) - 1)[is_kept].tolist(), len(text)]  # of each kept byte
    offsets, byte_index = [], 0
    for piece in token_bytes:
        start = character_indices[byte_index]
        byte_index += len(piece)
        offsets.append((start, character_indices[byte_index - 1] + 1 if piece else start))
    return offsets


def fill_offset_gaps(text: str, reported_offsets: Sequence[Range]) -> list[Range]:
    """Extend each token over the preceding spaces, and over the combining marks that normalization merged into it."""
    offsets: list[Range] = []
    covered_length = 0
    for index, (start, stop) in enumerate(reported_offsets):
        if text[covered_length:start].isspace():
            start = covered_length
        next_start = next(
            (later_start for later_start, _ in reported_offsets[index + 1 : index + 5] if later_start >= stop),
            len(text),
        )
        while start < stop < next_start and (unicodedata.combining(text[stop]) or "\u1160" <= text[stop] <= "\u11ff"):
            stop += 1
        offsets.append((start, stop) if stop else (covered_length, covered_length))
        covered_length = max(covered_length, stop)
    if covered_length and text[covered_length:].isspace():  # trimmed from the last token's range
        last_index = max(index for index, (_, stop) in enumerate(reported_offsets) if stop)
        offsets[last_index:] = [
            (start if index == 0 else len(text), len(text)) for index, (start, _) in enumerate(offsets[last_index:])
        ]
    return offsets
