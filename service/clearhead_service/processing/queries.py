"""Convert a request's query fields to an `AttentionQuery`, with labels for the rows and columns of the response."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import get_args

from clearhead_model.capture.query import AttentionQuery, RunColumns, SpanColumns
from clearhead_model.config import ModelConfig
from clearhead_model.params import HeadId, StatName

from ..errors import RequestError
from ..heads.names import format_head_names, format_layer_name, parse_heads
from ..protocol.native import AttentionOptions, AttentionRequest
from ..protocol.native_responses import Extent
from ..text.tokenizer import Tokenizer
from ..text.words import find_word_boundaries
from .sequence import MapAxes, clip_range
from .spans import SpanTable


def create_token_extents(labels: Sequence[str], first_position: int = 0) -> list[Extent]:
    return [
        {"label": label, "start": position, "stop": position + 1}
        for position, label in enumerate(labels, first_position)
    ]


def create_span_extents(spans: SpanTable, names: Sequence[str], columns: range) -> list[Extent]:
    """Return a column for each span, clipped to `columns`, and for "other", which is not a single range."""
    ranges = {name: clip_range(spans.ranges[name], columns) for name in names} | {"other": (0, 0)}
    return [Extent(label=name, start=ranges[name][0], stop=ranges[name][1]) for name in [*names, "other"]]


def create_span_columns(spans: SpanTable, names: Sequence[str], axes: MapAxes, param: str) -> SpanColumns:
    return SpanColumns([axes.convert_columns(spans.get_range(name, param)) for name in names])


def select_heads(config: ModelConfig, body: AttentionOptions, param_prefix: str = "") -> list[HeadId]:
    """The result has at least one head, and all are of one kind."""
    default, param = "cross.*.*" if config.architecture == "encoder-decoder" else "*.*", f"{param_prefix}heads"
    heads = parse_heads(config, [default] if body.heads is None else body.heads, param)
    if not heads:
        raise RequestError("heads is empty: choose at least one, or request only logprobs from /attention", param)
    if len(kinds := sorted(set(map(config.get_attention_kind, {layer for layer, _ in heads})))) > 1:
        message = f"{param} has {' and '.join(kinds)} heads, whose rows or columns differ: send one request per kind"
        raise RequestError(message, param)
    if isinstance(body.combine_heads, list) and len(body.combine_heads) != len(heads):
        message = f"combine_heads has {len(body.combine_heads)} weights for {len(heads)} heads"
        raise RequestError(message, f"{param_prefix}combine_heads")
    return heads


def get_map_names(config: ModelConfig, query: AttentionQuery) -> list[str]:
    if query.combine_heads is None:
        return format_head_names(config, query.heads)
    if query.combine_heads == "layer_mean":
        return [f"{format_layer_name(config, layer)}.*" for layer in query.layers]
    return [query.combine_heads if isinstance(query.combine_heads, str) else "weighted"]


def split_evenly(count: int, run_count: int) -> list[int]:
    """Return the boundaries of at most `run_count` runs whose lengths differ by at most 1."""
    run_count = min(run_count, count)
    return [count * run // run_count for run in range(run_count + 1)]


class AttentionQueryBuilder:
    """Resolves the rows and columns that an `/attention` request selects. The query has a stack's own positions."""

    def __init__(
        self,
        body: AttentionRequest,
        tokenizer: Tokenizer,
        spans: SpanTable,
        labels: Sequence[str],
        axes: MapAxes,
        max_positions: int,
    ) -> None:
        """`max_positions` limits the sum over all rows of the response."""
        self.body, self.tokenizer, self.spans, self.max_positions = body, tokenizer, spans, max_positions
        self.tokens, self.labels, self.axes = spans.sequence.tokens, labels, axes

    def build_query(self, heads: Sequence[HeadId]) -> tuple[AttentionQuery, list[Extent], list[Extent]]:
        body, axes = self.body, self.axes
        if body.predicting and axes.kind == "encoder":
            raise RequestError(
                "predicting needs decoder or cross heads: an encoder row predicts no token", "predicting"
            )
        (groups, rows), (columns, column_extents) = self._group_rows(), self._group_columns()
        names = list(dict.fromkeys(get_args(StatName) if body.stats is True else body.stats or ()))
        if names and (body.combine_heads is not None or body.top_cols):
            raise RequestError("stats are per head and over all columns: drop combine_heads and top_cols", "stats")
        if names and isinstance(body.group_rows, list):  # spans may share tokens, which count once
            groups = [sorted({position for group in groups for position in group})]
        if shift := axes.rows.start + body.predicting:
            groups = [[position - shift for position in group] for group in groups]
        query = AttentionQuery(heads, groups, columns, body.combine_heads, body.top_cols, names, axes.source_length)
        return query, rows, column_extents

    @cached_property
    def _word_boundaries(self) -> list[int]:
        sequence = self.spans.sequence
        boundaries = find_word_boundaries(self.tokenizer, self.tokens, len(sequence.prompt.ids))
        if not sequence.source_length:
            return boundaries
        return sorted({*boundaries, sequence.source_length, sequence.output_start})  # the start token is a word

    def _create_extent(self, positions: Sequence[int], label: str | None = None) -> Extent:
        start, stop, offsets = min(positions), max(positions) + 1, self.tokens.offsets
        if label is None and stop - start == len(positions):
            label = self.tokens.text[offsets[start][0] : offsets[stop - 1][1]]
        label = label or "".join(self.labels[position] for position in positions)
        return Extent(label=label, start=start, stop=stop)

    def _describe_rows(self) -> str:
        kind, rows, _ = self.axes
        if len(rows) == len(self.labels):
            return f"the input has {len(rows)} tokens"
        return f"of the {len(self.labels)} tokens, {kind} heads have the rows {rows[0]} to {rows[-1]}"

    def _filter_positions(self, positions: Sequence[int], param: str) -> Sequence[int]:
        if self.body.predicting:
            positions = [position for position in positions if position != self.axes.rows.start]
        if not positions:
            reason = f": nothing predicts position {self.axes.rows.start}" if self.body.predicting else ""
            raise RequestError(f"the selection of rows is empty{reason}", param)
        return positions

    def _get_span_rows(self, name: str, param: str) -> range:
        if not (rows := range(*clip_range(self.spans.get_range(name, param), self.axes.rows))):
            raise RequestError(f"the span {name!r} contains no row: {self._describe_rows()}", param)
        return rows

    def _select_positions(self) -> Sequence[int]:
        rows, all_rows, token_count = self.body.rows, self.axes.rows, len(self.labels)
        if isinstance(rows, str):
            return {"all": all_rows, "last": all_rows[-1:]}.get(rows) or self._get_span_rows(rows, "rows")
        if len(rows) > self.max_positions:
            raise RequestError(f"rows lists {len(rows)} positions, and the limit is {self.max_positions}", "rows")
        positions = [row + token_count if row < 0 else row for row in rows]
        for row, position in zip(rows, positions, strict=True):
            if position not in all_rows:
                raise RequestError(f"there is no row {row}: {self._describe_rows()}", "rows")
        return positions

    def _group_rows(self) -> tuple[Sequence[Sequence[int]], list[Extent]]:
        grouping = self.body.group_rows
        groups: list[Sequence[int]]
        if isinstance(grouping, list):
            ranges = [self._get_span_rows(name, "group_rows") for name in grouping]
            if (count := sum(map(len, ranges))) > self.max_positions:
                message = f"group_rows covers {count} tokens, and the limit is {self.max_positions}"
                raise RequestError(message, "group_rows")
            groups = [self._filter_positions(positions, "group_rows") for positions in ranges]
            return groups, [self._create_extent(group, name) for group, name in zip(groups, grouping, strict=True)]
        positions = self._filter_positions(self._select_positions(), "rows")
        if grouping == "all":
            return [positions], [self._create_extent(positions, "all")]
        if grouping == "word":
            words: dict[int, list[int]] = {}
            for position in positions:
                words.setdefault(bisect_right(self._word_boundaries, position), []).append(position)
            groups = list(words.values())
        else:
            edges = split_evenly(len(positions), grouping if isinstance(grouping, int) else len(positions))
            groups = [positions[start:stop] for start, stop in pairwise(edges)]
        return groups, [self._create_extent(group) for group in groups]

    def _group_columns(self) -> tuple[RunColumns | SpanColumns | None, list[Extent]]:
        grouping, keys = self.body.group_cols, self.axes.columns
        if grouping == "token":
            return None, create_token_extents(self.labels[keys.start : keys.stop], keys.start)
        if isinstance(grouping, list):
            columns = create_span_columns(self.spans, grouping, self.axes, "group_cols")
            return columns, create_span_extents(self.spans, grouping, keys)
        if isinstance(grouping, int):
            edges = split_evenly(len(keys), grouping)
        else:
            edges = [edge - keys.start for edge in self._word_boundaries if keys.start <= edge <= keys.stop]
        return RunColumns(edges), [self._create_extent(keys[start:stop]) for start, stop in pairwise(edges)]
