"""The attention fields of a response: of `/attention`, and of generated tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from clearhead_model.capture.output import AttentionOutput
from clearhead_model.capture.plan import GenerationCapture

from ..protocol.native_responses import AttentionLayout
from ..text.detokenizer import REPLACEMENT_CHARACTER, IncrementalDetokenizer
from ..text.tokenizer import Tokenizer
from .queries import create_span_extents, create_token_extents
from .spans import SpanTable


@dataclass(frozen=True)
class GenerationAttentionPlan:
    capture: GenerationCapture
    map_names: list[str]
    spans: SpanTable
    column_names: list[str]  # of spans; empty for one column per token


class AttentionOutputBuilder:
    """Its text has every token, also those that the completion's text skips, so it has its own detokenizer."""

    def __init__(self, tokenizer: Tokenizer, plan: GenerationAttentionPlan) -> None:
        self.tokenizer, self.plan, self.prompt = tokenizer, plan, plan.spans.sequence.tokens
        self.detokenizer = IncrementalDetokenizer(tokenizer, self.prompt.pending_bytes)
        self.token_count = self.character_count = 0  # in the increments so far

    def build_increment(
        self, token_ids: list[int], rows: Sequence[AttentionOutput], is_last: bool
    ) -> dict[str, object]:
        """Return the fields for the new `token_ids`. The first increment also has the prompt."""
        plan, prompt, is_first = self.plan, self.prompt, self.token_count == 0
        start = self.character_count + (len(prompt.complete_text) if is_first else 0)
        self.detokenizer.decoded_length = start
        text, offsets = self.detokenizer.decode_with_offsets(token_ids, is_last)
        padded_text = text + REPLACEMENT_CHARACTER  # for a character that is still incomplete
        labels = [padded_text[first - start : stop - start] for first, stop in offsets]
        row_extents = create_token_extents(labels, self.token_count or len(prompt.ids))
        if is_first:
            labels = prompt.get_token_labels(self.tokenizer, prompt.complete_text + padded_text) + labels
            text, token_ids, offsets = prompt.complete_text + text, prompt.ids + token_ids, prompt.offsets + offsets
        first_position, sequence, kind = self.token_count, plan.spans.sequence, plan.capture.head_table.kind
        self.token_count += len(token_ids)
        self.character_count += len(text)
        length = self.token_count if is_last else plan.spans.token_count  # until the end, spans reach to `max_tokens`
        keys = sequence.get_axes(kind, self.token_count).columns
        if not plan.column_names:
            column_extents = [
                extent for extent in create_token_extents(labels, first_position) if extent["start"] in keys
            ]
        elif is_first:
            column_extents = create_span_extents(plan.spans, plan.column_names, sequence.get_axes(kind, length).columns)
        else:
            column_extents = []
        layout = AttentionLayout(
            text=text,
            tokens=labels,
            token_ids=token_ids,
            offsets=offsets,
            heads=plan.map_names,
            spans=plan.spans.clip_ranges(length),
            rows=row_extents,
            cols=column_extents,
        )
        joined = AttentionOutput.allocate_arrays(plan.capture.query, len(rows), len(keys))
        for index, row in enumerate(rows):
            joined.write_rows(slice(None), slice(index, index + 1), row)
        return {**layout, **joined.get_arrays()}
