"""Hypothesis draws of attention queries, and helpers for their responses."""

import query_reference
from hypothesis import strategies as st
from server_process import PROSE


def draw_optional_fields(draw, **fields):
    """Draw a subset of `fields`, with a value from each field's strategy."""
    return {name: draw(strategy) for name, strategy in fields.items() if draw(st.booleans())}


def draw_text(draw, lengths):
    start = draw(st.integers(0, 5000))
    return PROSE[start : start + draw(st.sampled_from(lengths))]


def draw_spans(draw, token_count):
    pairs = st.lists(st.integers(0, token_count), min_size=2, max_size=2, unique=True).map(sorted).map(tuple)
    return {name: draw(pairs) for name in ("a", "b", "c")}


def draw_reduction(draw, query, layer_count, head_count):
    count = len(query_reference.expand_heads(query.get("heads", ["*.*"]), layer_count, head_count))
    head_weights = st.lists(st.sampled_from([-1.0, 0, 0.25, 1, 2]), min_size=count, max_size=count)
    methods = st.sampled_from(["mean", "max", "layer_mean"])
    return draw_optional_fields(draw, combine_heads=methods | head_weights, top_cols=st.sampled_from([1, 3, 70]))


def get_bounds(extents):
    return [(extent["start"], extent["stop"]) for extent in extents]


def join_attention_chunks(chunks):
    """Concatenate a stream's `attention` chunks, and pad the rows as in an unstreamed response."""
    joined = dict(chunks[-1], text="".join(chunk["text"] for chunk in chunks))
    for name in "tokens", "token_ids", "offsets", "rows", "cols":
        joined[name] = [item for chunk in chunks for item in chunk[name]]
    for name in {"weights", "indices"} & set(joined):
        maps = [
            [row for chunk in chunks for row in chunk[name][head_index]] for head_index in range(len(joined["heads"]))
        ]
        joined[name] = [[row + [0] * (len(rows[-1]) - len(row)) for row in rows] for rows in maps]
    return joined
