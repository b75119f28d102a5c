"""Markers: the tokens that structure a chat. Text from a client is never tokenized as one.

Before rendering, a sentinel character is inserted after each client character that could start a marker. The sentinels
then locate those characters in the rendered text, however the template has moved, joined or edited the messages.
"""

import copy
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import Any

import tokenizers
from jinja2 import Environment

LocatedToken = tuple[int, tuple[int, int]]  # token id, character range

THINK_START, THINK_END = "<think>", "</think>"
PUNCTUATION = re.compile(r"[^\w\s▁]")
SPECIAL_TOKEN_NAME = re.compile(f"<[|｜].+[|｜]>|{THINK_START}|{THINK_END}")
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
COMPATIBILITY_FORMS = range(0xFE10, 0xFFEF)  # small and full-width punctuation, which NFKC folds to ASCII
PROBE_ROLES = "system user assistant tool user", "system user assistant user", "user assistant user"


def get_template_literals(template: str) -> str:
    """Return the template's raw text and string constants, one per line."""
    tokens = Environment().lexer.tokenize(template)
    return "\n".join(token.value for token in tokens if token.type in ("data", "string"))


def render_probe(pretrained: Any) -> str:
    """Render a chat with as many roles as the template accepts. Return "" if it accepts no probe."""
    for roles in PROBE_ROLES:
        with suppress(Exception):  # a template can raise anything
            messages = [{"role": role, "content": "text"} for role in roles.split()]
            return str(pretrained.apply_chat_template(messages, tokenize=False))
    return ""


def compile_escape_pattern(names: Collection[str], tags: set[str]) -> re.Pattern[str]:
    """Match each character that may start one of `names`, and, as group `tag`, those `tags` that overlap no name.

    A lone "<" matches, since a template can join or edit fragments into a marker. Tags are skipped whole, so that the
    template still finds them.
    """
    first_characters = {name[0] for name in names if PUNCTUATION.match(name)}
    first_characters |= {
        form for form in map(chr, COMPATIBILITY_FORMS) if unicodedata.normalize("NFKC", form) in first_characters
    }
    non_marker_tags = [tag for tag in tags.difference(names) if not any(name in tag or tag in name for name in names)]
    branches = [f"(?P<tag>{'|'.join(map(re.escape, non_marker_tags)) or '(?!)'})", *map(re.escape, first_characters)]
    branches += [f"(?={re.escape(name)})." for name in names if name[0] not in first_characters]
    return re.compile("|".join(branches), re.DOTALL)


def remove_sentinels(text: str, sentinel: str) -> tuple[str, list[int]]:
    """Return `text` without `sentinel`, and the sorted indices of the characters that it followed."""
    parts = text.split(sentinel)
    return "".join(parts), [stop - 1 for stop in accumulate(map(len, parts[:-1]))]


class Markers:
    """The special tokens, and the other added tokens that are named like one or that the template uses.

    An assistant message keeps the markers that the model generates inside a turn, such as `<think>`.
    """

    def __init__(self, pretrained: Any, is_byte_level: bool) -> None:
        self.backend, self.is_byte_level = pretrained.backend_tokenizer, is_byte_level
        literals = get_template_literals(pretrained.get_chat_template())
        probe = render_probe(pretrained) or literals
        self.tokens = {
            token_id: token
            for token_id, token in self.backend.get_added_tokens_decoder().items()
            if token.special
            or SPECIAL_TOKEN_NAME.fullmatch(token.content)
            or (PUNCTUATION.search(token.content) and token.content in f"{literals}\n{probe}")
        }
        turn_markers = [
            token.content
            for token in self.tokens.values()
            if token.special or (token.content in probe and token.content not in (THINK_START, THINK_END))
        ]
        names = [token.content for token in self.tokens.values()]
        tags = {*TAG.findall(literals), *names}
        self.assistant_pattern = compile_escape_pattern(turn_markers, tags)
        self.default_pattern = compile_escape_pattern(names, tags)

    def insert_sentinels(self, text: str, sentinel: str, role: str = "user") -> str:
        pattern = self.assistant_pattern if role == "assistant" else self.default_pattern
        return pattern.sub(lambda match: match[0] if match["tag"] else match[0] + sentinel, text)

    def escape_client_markers(
        self, text: str, tokens: Sequence[LocatedToken], client_indices: Sequence[int]
    ) -> list[LocatedToken]:
        """Retokenize as plain text each segment between template markers in which a marker covers a client index."""
        result: list[LocatedToken] = []
        segment: list[LocatedToken] = []
        segment_start, has_client_marker = 0, False
        for token_id, (start, stop) in tokens:
            if token_id not in self.tokens:
                segment.append((token_id, (start, stop)))
            elif bisect_left(client_indices, start) < bisect_left(client_indices, stop):
                has_client_marker = True
            else:
                result += self._encode_plain(text, segment_start, start) if has_client_marker else segment
                result.append((token_id, (start, stop)))
                segment, segment_start, has_client_marker = [], stop, False
        return result + (self._encode_plain(text, segment_start, len(text)) if has_client_marker else segment)

    def _encode_plain(self, text: str, start: int, stop: int) -> list[LocatedToken]:
        encoding = self._plain_backend.encode_batch([text[start:stop]], add_special_tokens=False)[0]
        tokens: list[LocatedToken] = []
        for plain_id, (token_start, token_stop) in zip(encoding.ids, encoding.offsets, strict=True):
            token_id = self._added_ids.get(plain_id, plain_id)
            if token_id in self.tokens and not self.is_byte_level:  # a SentencePiece model has markers as pieces too
                tokens += [
                    (piece.id, (index, index + 1))
                    for index in range(start + token_start, start + token_stop)
                    for piece in self.backend.model.tokenize(
                        unicodedata.normalize("NFKC", text[index]).replace(" ", "▁")
                    )
                ]
            else:
                tokens.append((token_id, (start + token_start, start + token_stop)))
        return tokens

    @cached_property
    def _plain_backend(self) -> Any:
        """A tokenizer that matches no marker, for segments after a template marker. It shares the vocabulary."""
        backend = tokenizers.Tokenizer(self.backend.model)
        backend.normalizer, backend.post_processor = self.backend.normalizer, self.backend.post_processor
        if (pre_tokenizer := copy.deepcopy(self.backend.pre_tokenizer)) is not None:
            state = pre_tokenizer.__getstate__()
            pre_tokenizer.__setstate__(state.replace(b'"prepend_scheme":"first"', b'"prepend_scheme":"never"'))
            backend.pre_tokenizer = pre_tokenizer
        added_tokens = self.backend.get_added_tokens_decoder()
        backend.add_tokens([token for token_id, token in added_tokens.items() if token_id not in self.tokens])
        return backend

    @cached_property
    def _added_ids(self) -> dict[int, int]:
        """The original ID of each added token of `_plain_backend`, which renumbers them."""
        added_tokens = self._plain_backend.get_added_tokens_decoder()
        return {plain_id: self.backend.token_to_id(token.content) for plain_id, token in added_tokens.items()}
