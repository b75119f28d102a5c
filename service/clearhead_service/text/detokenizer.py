"""Incremental detokenization."""

import codecs
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # offsets.py imports this module
    from .offsets import TokenizedText
    from .tokenizer import Range, Tokenizer

CONTINUATION_BYTES = {bytes([byte]) for byte in range(0x80, 0xC0)}  # in UTF-8, every byte of a character but the first
REPLACEMENT_CHARACTER = "\ufffd"


class IncrementalDetokenizer:
    """Decodes one token at a time. A character that spans several tokens is returned with its last token."""

    def __init__(self, tokenizer: "Tokenizer", pending_bytes: bytes = b"") -> None:
        self.token_bytes = tokenizer.token_bytes
        self.decoded_length = 0  # in characters; the offsets of `decode_with_offsets` start here
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.decoder.decode(pending_bytes)

    @property
    def pending_bytes(self) -> bytes:
        """The leading bytes of an incomplete character."""
        return self.decoder.getstate()[0]

    @property
    def has_pending_bytes(self) -> bool:
        return bool(self.pending_bytes)

    def decode_token(self, token_id: int) -> str:
        return self.decoder.decode(self.token_bytes[token_id])

    def flush(self) -> str:
        return self.decoder.decode(b"", final=True)

    def decode_with_offsets(self, token_ids: Iterable[int], final: bool = True) -> tuple[str, list["Range"]]:
        """Return the text of `token_ids`, and the character range that each token overlaps."""
        parts, offsets = [], []
        for token_id in token_ids:
            # A truncated character becomes U+FFFD, which is not part of this token.
            is_truncated = self.has_pending_bytes and self.token_bytes[token_id][:1] not in CONTINUATION_BYTES
            start = self.decoded_length + is_truncated
            parts.append(self.decode_token(token_id))
            self.decoded_length += len(parts[-1])
            offsets.append((start, self.decoded_length + self.has_pending_bytes))
        parts.append(self.flush() if final else "")
        self.decoded_length += len(parts[-1])
        return "".join(parts), offsets


class OutputDetokenizer(IncrementalDetokenizer):
    """Decodes the tokens generated after `prompt`. Tokens in `skipped_ids` have no text.

    A character that the prompt's IDs leave incomplete is part of the output. If the output does not complete it either,
    its U+FFFD is the prompt's, and is output only with `echo`.
    """

    def __init__(
        self, tokenizer: "Tokenizer", prompt: "TokenizedText", skipped_ids: frozenset[int], echo: bool
    ) -> None:
        super().__init__(tokenizer, prompt.pending_bytes)
        self.skipped_ids = skipped_ids
        self.stripped_prefix = ""  # removed from the first text
        if prompt.pending_bytes and not echo:
            self.stripped_prefix = REPLACEMENT_CHARACTER
        elif prompt.starts_response and tokenizer.strips_leading_space:
            self.stripped_prefix = " "

    def decode_token(self, token_id: int) -> str:
        if token_id in self.skipped_ids:
            return ""
        text = self.decoder.decode(self.token_bytes[token_id])
        return self._strip_prefix(text) if self.stripped_prefix and text else text

    def flush(self) -> str:
        return self._strip_prefix(super().flush())

    def _strip_prefix(self, text: str) -> str:
        prefix, self.stripped_prefix = self.stripped_prefix, ""
        return text.removeprefix(prefix)
