"""Named parts of the input, as token positions."""

from collections.abc import Mapping

import numpy as np

from ..errors import RequestError
from ..protocol.native import Span
from ..text.offsets import TextSegment
from ..text.tokenizer import Range
from .sequence import InputSequence

RESERVED_NAMES = "prompt", "output", "other", "all", "last"


class SpanTable:
    def __init__(self, spans: Mapping[str, Span], sequence: InputSequence, token_count: int, param: str) -> None:
        """`token_count` includes the tokens that are still to be generated."""
        self.sequence, self.token_count, prompt = sequence, token_count, sequence.prompt
        self.offsets = np.array(sequence.tokens.offsets).T if spans else np.empty((2, 0))
        self.ranges: dict[str, Range] = {"prompt": (0, len(prompt.ids))}
        if prompt.pair_range:
            self.ranges["pair"] = prompt.pair_range
        if token_count > sequence.output_start:
            self.ranges["output"] = (sequence.output_start, token_count)
        params = {span.message: f"{param}.{name}" for name, span in spans.items() if isinstance(span.message, int)}
        self.message_scopes = prompt.find_messages(params) if params and prompt.find_messages else {}
        for name, span in spans.items():
            if name in RESERVED_NAMES or name in self.ranges:
                raise RequestError(f"the span name {name!r} is built in: choose another", f"{param}.{name}")
            self.ranges[name] = self._resolve_span(name, span, f"{param}.{name}")

    def get_range(self, name: str, param: str) -> Range:
        if name not in self.ranges:
            raise RequestError(f"there is no span {name!r}; there are: {', '.join(self.ranges)}", param)
        return self.ranges[name]

    def clip_ranges(self, token_count: int) -> dict[str, Range]:
        return {name: (min(start, token_count), min(stop, token_count)) for name, (start, stop) in self.ranges.items()}

    def _resolve_span(self, name: str, span: Span, param: str) -> Range:
        locator_count = sum(value is not None for value in (span.text, span.chars, span.tokens))
        if (
            locator_count > 1
            or (locator_count == 0 and span.message is None)
            or (span.tokens and span.message is not None)
        ):
            raise RequestError(
                f"span {name!r} needs one of text, chars and tokens, or message, alone or with text or chars", param
            )
        if span.tokens:
            return check_range(name, span.tokens, self.token_count, "tokens", param)
        if span.message == "output" and locator_count == 0:
            return self.get_range("output", param)
        scope = self._get_scope(span, param)
        start, stop = 0, len(scope.content)
        if span.chars:
            start, stop = check_range(name, span.chars, stop, "characters", param)
        elif span.text is not None:
            start, stop = find_unique_text(name, span.text, scope.content, param)
        start, stop = (
            max(scope.start_offset + start, scope.rendered_range[0]),
            min(scope.start_offset + stop, scope.rendered_range[1]),
        )
        starts, stops = self.offsets
        (overlapping,) = np.nonzero(np.maximum(starts, start) < np.minimum(stops, stop))
        if not len(overlapping):
            raise RequestError(f"span {name!r} is empty: it contains no token", param)
        return int(overlapping[0]), int(overlapping[-1]) + 1

    def _get_scope(self, span: Span, param: str) -> TextSegment:
        prompt, text = self.sequence.prompt, self.sequence.tokens.text
        if span.message is None:
            return TextSegment(text, 0, (0, len(text)))
        if span.message == "output":
            if len(self.sequence.tokens.ids) == self.sequence.output_start:
                raise RequestError("no output was given, so text and chars cannot be located in it", param)
            origin = len(prompt.text)
            return TextSegment(text[origin:], origin, (origin, len(text)))
        if prompt.find_messages is None:
            raise RequestError("a span with a message index needs messages, not a prompt", param)
        return self.message_scopes[span.message]


def check_range(name: str, bounds: list[int], length: int, unit: str, param: str) -> Range:
    start, stop = bounds
    if start >= stop:
        raise RequestError(f"span {name!r} is empty: ranges are half-open, and {start} is not below {stop}", param)
    if stop > length:
        raise RequestError(f"span {name!r} ends at {stop}, but there are only {length} {unit}", param)
    return start, stop


def find_unique_text(name: str, text: str, content: str, param: str) -> Range:
    if not text:
        raise RequestError(f"span {name!r} is empty", param)
    if (start := content.find(text)) < 0:
        raise RequestError(f"span {name!r} is absent: its text is not found in its scope", param)
    if (second_start := content.find(text, start + 1)) >= 0:
        raise RequestError(
            f"span {name!r} is ambiguous: its text occurs more than once, at characters {start} and {second_start}; "
            "lengthen it, scope it with message, or give chars",
            param,
        )
    return start, start + len(text)
