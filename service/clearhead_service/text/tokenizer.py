"""The checkpoint's tokenizer, and the bytes of each token."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from clearhead_model.errors import CheckpointError
from clearhead_model.loader.hub import MARIAN_FILES, VOCABULARY_FILES
from clearhead_model.loader.metadata_cache import read_cached_metadata

from .marian import MarianEncoder
from .markers import Markers

Range = tuple[int, int]  # half-open

# Byte-level vocabularies map printable bytes to themselves, and the others to code points from U+0100.
PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_BY_CODE_POINT = {256 + rank: byte for rank, byte in enumerate(sorted(set(range(256)) - set(PRINTABLE_BYTES)))}
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def load_auto_tokenizer(directory: Path) -> Any:
    from transformers import AutoTokenizer  # slow, and usually needed only on a cache miss

    return AutoTokenizer.from_pretrained(directory, trust_remote_code=False)


def read_special_tokens(directory: Path) -> dict[str, Any]:
    return dict(load_auto_tokenizer(directory).special_tokens_map)


def load_tokenizer(directory: Path) -> Any:
    """Return a transformers tokenizer that runs the pipeline in `tokenizer.json` unchanged, if that file exists.

    `AutoTokenizer` selects a model-specific class, which replaces the file's normalizer and pre-tokenizer with its own.
    That class is still needed for its default special tokens: GPT-2's files name none.
    """
    if not (directory / "tokenizer.json").exists():
        return load_auto_tokenizer(directory)
    default_tokens = read_cached_metadata(read_special_tokens, directory)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(directory)
    for name, token in default_tokens.items():
        if name not in tokenizer.special_tokens_map and tokenizer.backend_tokenizer.token_to_id(token) is not None:
            setattr(tokenizer, name, token)
    return tokenizer


class Tokenizer:
    """Immutable after loading, since all threads share it."""

    def __init__(self, directory: Path, embedding_count: int) -> None:
        if not any((directory / name).exists() for name in VOCABULARY_FILES):
            raise CheckpointError(
                f"{directory} has no tokenizer files ({', '.join(VOCABULARY_FILES)}): "
                "save the model's tokenizer there with tokenizer.save_pretrained()"
            )
        try:
            self._marian = MarianEncoder(directory) if (directory / MARIAN_FILES[0]).exists() else None
            self.pretrained = self._marian.pretrained if self._marian else load_tokenizer(directory)
            self.backend = self.pretrained.backend_tokenizer
        except Exception as error:  # transformers raises many exception types
            raise CheckpointError(f"cannot read the tokenizer in {directory}: {error}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        added_tokens = self.backend.get_added_tokens_decoder()
        if self.backend.get_vocab_size(with_added_tokens=False) <= len(added_tokens):
            raise CheckpointError(f"the tokenizer in {directory} has an empty vocabulary")
        self.special_tokens: dict[int, str] = {
            token_id: token.content for token_id, token in added_tokens.items() if token.special
        }
        self.added_token_ids = frozenset(added_tokens)  # split off before pre-tokenization
        self.eos_token_id: int | None = self.pretrained.eos_token_id
        self.mask_token_id: int | None = self.pretrained.mask_token_id
        self.is_byte_level = "ByteLevel" in repr(self.backend.decoder)
        self.is_word_piece = type(self.backend.model).__name__ == "WordPiece"
        if not (self.is_byte_level or self.is_word_piece or "▁" in repr(self.backend.decoder)):
            raise CheckpointError("only byte-level, WordPiece and SentencePiece-style tokenizers are implemented")
        self._subword_prefix: str = self.backend.model.continuing_subword_prefix if self.is_word_piece else ""
        # An added token is not in the byte-level alphabet, but its "▁" is a space like that of any other piece.
        verbatim_ids = added_tokens if self.is_byte_level else self.special_tokens
        self.token_bytes = [
            added_tokens[token_id].content.encode()
            if token_id in verbatim_ids
            else self._convert_to_bytes(self.backend.id_to_token(token_id) or "")
            for token_id in range(embedding_count)
        ]
        # SentencePiece adds a space to the start of a text, and its decoder removes it.
        self.strips_leading_space = self.is_word_piece or self.backend.decoder.decode(["▁a"]) == "a"
        # The embedding matrix may have padding rows after the last token.
        self.vocab_size = 1 + max(token_id for token_id, data in enumerate(self.token_bytes) if data)
        bos_id = self.pretrained.bos_token_id  # transformers adds its class's default if the vocabulary lacks it
        self.bos_token_id: int | None = bos_id if bos_id is not None and bos_id < self.vocab_size else None

    def _convert_to_bytes(self, name: str) -> bytes:
        if self.is_byte_level:
            return name.translate(BYTE_BY_CODE_POINT).encode("latin-1", "replace")
        if self.is_word_piece and name:  # every word follows a space
            return (
                name.removeprefix(self._subword_prefix) if name.startswith(self._subword_prefix) else f" {name}"
            ).encode()
        if match := BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(match[1])
        return name.replace("▁", " ").encode()

    def encode(self, text: str, add_special_tokens: bool, is_target: bool = False) -> Any:
        """Return a `tokenizers.Encoding`. `is_target` marks a decoder's text, which Marian segments differently."""
        if self._marian:
            return self._marian.encode(text, add_special_tokens, is_target)
        # Unlike `encode`, `encode_batch` releases the GIL.
        return self.backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    @cached_property
    def markers(self) -> Markers:
        return Markers(self.pretrained, self.is_byte_level)

    def get_token_name(self, token_id: int) -> str:
        """Return the text of a single token. Incomplete characters are escaped, so that their names differ."""
        if self.is_word_piece:
            return self.backend.id_to_token(token_id) or ""  # with the prefix "##" instead of spaces
        return self.token_bytes[token_id].decode(errors="backslashreplace")
