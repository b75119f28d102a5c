"""Word boundaries in a tokenized text."""

import re
from itertools import pairwise

from .offsets import TokenizedText
from .tokenizer import Range, Tokenizer

# Ideographs, kana, Hangul syllables, and their punctuation
CJK_CHARACTER = re.compile(
    "[\u3000-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]"
)
WORD_WITH_LEADING_SPACE = re.compile(r"\s*\S+")


def find_word_boundaries(tokenizer: Tokenizer, tokenized: TokenizedText, prompt_token_count: int) -> list[int]:
    """Return the position of each word's first token, followed by the token count.

    A word is a pre-token or a CJK character, and words that share a token merge.
    """
    text, offsets = tokenized.text, tokenized.offsets
    segment_boundaries = {0, len(text)}  # each segment was pre-tokenized separately
    segment_boundaries.update(start for start, _ in offsets[prompt_token_count : prompt_token_count + 1])
    for token_id, (start, stop) in zip(tokenized.ids, offsets, strict=True):
        if token_id in tokenizer.added_token_ids and not is_unknown_piece(tokenizer, token_id, text[start:stop]):
            segment_boundaries.update((start, stop))
    word_starts = set(segment_boundaries)
    if tokenizer.is_word_piece:  # its pieces record the pre-tokens, which were split after normalization
        word_starts.update(
            start
            for token_id, (start, _) in zip(tokenized.ids, offsets, strict=True)
            if tokenizer.token_bytes[token_id].startswith(b" ")
        )
    else:
        for segment_start, segment_stop in pairwise(sorted(segment_boundaries)):
            word_starts.update(
                segment_start + start for start in find_pre_token_starts(tokenizer, text[segment_start:segment_stop])
            )
    for match in CJK_CHARACTER.finditer(text):
        word_starts.update(match.span())
    boundaries = [
        position
        for position in range(1, len(offsets))
        if offsets[position - 1][1] <= offsets[position][0]
        and not word_starts.isdisjoint(range(offsets[position - 1][1], offsets[position][0] + 1))
        and not is_word_prefix(tokenizer, tokenized.ids[position - 1], offsets[position - 1])
    ]
    return [0, *boundaries, len(offsets)]


def is_unknown_piece(tokenizer: Tokenizer, token_id: int, token_text: str) -> bool:
    """Return whether the token replaces characters inside a word. WordPiece's unknown token replaces a whole word."""
    is_unknown = not tokenizer.is_word_piece and token_id == tokenizer.pretrained.unk_token_id
    return is_unknown and tokenizer.get_token_name(token_id) not in token_text


def is_word_prefix(tokenizer: Tokenizer, token_id: int, token_range: Range) -> bool:
    """Return whether the token is a "▁" that the tokenizer inserted before a word, and that covers no character."""
    return token_range[0] == token_range[1] and tokenizer.token_bytes[token_id] == b" "


def find_pre_token_starts(tokenizer: Tokenizer, text: str) -> list[int]:
    if not tokenizer.is_byte_level:  # SentencePiece-style tokenizers often have no pre-tokenizer that splits
        return [match.start() for match in WORD_WITH_LEADING_SPACE.finditer(text)]
    return [start for _, (start, _) in tokenizer.backend.pre_tokenizer.pre_tokenize_str(text)]
