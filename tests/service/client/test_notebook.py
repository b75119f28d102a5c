"""The HTML and the repr of attention results."""

import base64
import io
import re

import numpy as np
import pytest
from matplotlib.image import imread

from clearhead import AttentionResult, Extent, Usage

MARKUP = "<img src=x>$&"
MAX_HTML_BYTES = 800_000


def create_result(shape, label="token", col_count=None, **fields):
    map_count, row_count, last_size = shape
    extents = [Extent(label, index, index + 1) for index in range(max(row_count, col_count or last_size))]
    defaults = {
        "model": "m",
        "text": label * len(extents),
        "tokens": [label] * len(extents),
        "token_ids": [1] * len(extents),
        "offsets": [],
        "heads": [f"{index // 12}.{index % 12}" for index in range(map_count)],
        "spans": {},
        "rows": extents[:row_count],
        "cols": extents[: col_count or last_size],
        "weights": np.random.default_rng(0).random(shape, np.float32),
        "usage": Usage(1, 0, 0),
    }
    return AttentionResult(**defaults | fields)


def decode_opacity(html):
    (source,) = re.findall(r"base64,([^\"]+)", html)
    return imread(io.BytesIO(base64.b64decode(source)))[..., 3]


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 48, 48), (12, 1, 200), (4, 700, 700), (1000, 40, 40), (2, 1, 30000)])
def test_output_is_bounded_escaped_and_self_contained(shape):
    result = create_result(shape, MARKUP * 100)
    html = result._repr_html_()
    assert len(html.encode()) < MAX_HTML_BYTES
    assert not re.search(r"<img src=x|<script|https?:|url\(", html)
    assert len(repr(result)) < 200


def test_table_has_labels_and_weights():
    html = create_result((1, 1, 2), "<b>", weights=np.array([[[0.25, -0.75]]], np.float32))._repr_html_()
    assert html.count("&lt;b&gt;") == 3
    assert re.findall(r'<td title="([^"]+)"', html) == ["0.25", "-0.75"]


def test_pooled_image_preserves_a_single_weight():
    weights = np.zeros((1, 1024, 1024), np.float32)
    weights[0, 801, 42] = 1
    opacity = decode_opacity(create_result(weights.shape, weights=weights)._repr_html_())
    assert np.argwhere(opacity).tolist() == [[200, 10]]


def test_top_cols_are_drawn_at_their_indices():
    weights, indices = np.tile(np.float32([1, 0]), (1, 100, 1)), np.tile(np.int32([70, -1]), (1, 100, 1))
    opacity = decode_opacity(create_result((1, 100, 2), col_count=100, weights=weights, indices=indices)._repr_html_())
    assert np.flatnonzero(opacity.any(axis=0)).tolist() == [70]


@pytest.mark.parametrize("head_count", [2, 4096])
def test_statistics_are_drawn_with_missing_values(head_count):
    stats = {"entropy": [1.25] * head_count, "induction": [None] * head_count}
    result = create_result((head_count, 0, 0), stats=stats)
    html = result._repr_html_()
    assert ">1.25<" in html
    assert "nan" not in html
    assert len(html.encode()) < MAX_HTML_BYTES
    assert "stats=['entropy', 'induction']" in repr(result)


def test_result_without_maps_has_only_a_repr():
    result = create_result((0, 0, 0), logprobs=[None, -1.5])
    assert result._repr_html_() is None
    assert "logprobs=[None, -1.5]" in repr(result)
