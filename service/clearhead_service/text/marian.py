"""Marian's tokenizer: a SentencePiece model for each language, whose pieces are numbered by one `vocab.json`."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from transformers import PreTrainedTokenizerFast

from clearhead_model.errors import CheckpointError
from clearhead_model.loader.hub import MARIAN_FILES

SPECIAL_TOKENS = {"unk_token": "<unk>", "eos_token": "</s>", "pad_token": "<pad>"}
SPECIAL_TOKEN = re.compile(f"({'|'.join(SPECIAL_TOKENS.values())})")
LANGUAGE_CODE = re.compile(">>.*?<<", re.DOTALL)  # selects the target language of a multilingual model


class MarianEncoding(NamedTuple):
    """The attributes of `tokenizers.Encoding` that `tokenize_text` reads for a model without a BOS token."""

    ids: list[int]
    offsets: list[tuple[int, int]]


class MarianEncoder:
    """Encodes like transformers' `MarianTokenizer`, which has no offsets and is not thread-safe.

    `pretrained` holds only the vocabulary and the decoder.
    """

    def __init__(self, directory: Path) -> None:
        from sentencepiece import SentencePieceProcessor  # no other model needs it

        if (directory / "target_vocab.json").exists():
            raise CheckpointError("the setting separate_vocabs is not implemented")
        self._source_model, self._target_model = (
            SentencePieceProcessor(model_file=str(directory / name)) for name in MARIAN_FILES
        )
        self._vocabulary: dict[str, int] = json.loads((directory / "vocab.json").read_bytes())
        self._unk_token_id = self._vocabulary[SPECIAL_TOKENS["unk_token"]]
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(self._vocabulary, SPECIAL_TOKENS["unk_token"]))
        backend.decoder = tokenizers.decoders.Metaspace()
        self.pretrained: Any = PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIAL_TOKENS)  # type: ignore[no-untyped-call]

    def encode(self, text: str, add_special_tokens: bool, is_target: bool) -> MarianEncoding:
        model = self._target_model if is_target else self._source_model
        pieces: list[str] = []
        offsets: list[tuple[int, int]] = []
        position = 0
        for segment in SPECIAL_TOKEN.split(text):
            if match := SPECIAL_TOKEN.match(segment) or LANGUAGE_CODE.match(segment):
                pieces.append(match[0])
                offsets.append((position, position + match.end()))
                segment, position = segment[match.end() :], position + match.end()
            result = model.encode(segment, return_type="offset_mapping")
            pieces += result["pieces"]
            offsets += [(position + start, position + stop) for start, stop in result["offsets"]]
            position += len(segment)
        if add_special_tokens:
            pieces.append(SPECIAL_TOKENS["eos_token"])
            offsets.append((0, 0))
        return MarianEncoding([self._vocabulary.get(piece, self._unk_token_id) for piece in pieces], offsets)
