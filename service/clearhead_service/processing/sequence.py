"""The list of tokens that an attention response indexes, and the part of it that each kind of head covers.

For an encoder-decoder, the list is the source, the decoder's start token, then the output. The engine counts positions
within each stack instead.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from clearhead_model.config import AttentionKind

from ..text.offsets import TokenizedText
from ..text.tokenizer import Range


class MapAxes(NamedTuple):
    """The positions of a map's rows and columns."""

    kind: AttentionKind
    rows: range
    columns: range

    @property
    def source_length(self) -> int:
        """As `AttentionQuery` defines it."""
        return 0 if self.kind == "decoder" else len(self.columns)

    def convert_columns(self, span: Range) -> Range:
        """Return the part of `span` that the keys cover, in their stack's positions."""
        start, stop = clip_range(span, self.columns)
        return start - self.columns.start, stop - self.columns.start


def clip_range(span: Range, bounds: range) -> Range:
    start, stop = (min(max(position, bounds.start), bounds.stop) for position in span)
    return start, stop


@dataclass(frozen=True)
class InputSequence:
    prompt: TokenizedText  # the request's prompt or chat, with its pair
    tokens: TokenizedText  # the whole list, as far as it is known
    source_length: int  # the leading tokens that the encoder reads
    output_start: int
    is_truncated: bool = False

    def append_output(self, output: TokenizedText) -> Self:
        return replace(self, tokens=self.tokens.concatenate(output))

    def get_axes(self, kind: AttentionKind, token_count: int) -> MapAxes:
        """`token_count` includes the tokens that are still to be generated."""
        source, decoder = range(self.source_length), range(self.source_length, token_count)
        return MapAxes(kind, source if kind == "encoder" else decoder, decoder if kind == "decoder" else source)
