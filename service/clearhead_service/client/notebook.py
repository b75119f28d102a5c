"""Attention results as HTML for notebooks: no scripts, no network access, and a bounded size.

Text inherits the page's colour and cells are translucent, so the output suits light and dark themes.
"""

import base64
import math
import struct
import zlib
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np
from numpy.typing import NDArray

from .results import AttentionMaps, Extent

MAX_CELL_COUNT = 2400  # in all tables of one output; larger maps are drawn as images
MAX_TABLE_COUNT, MAX_TABLE_SIDE = 12, 48
MAX_IMAGE_COUNT, MAX_IMAGE_SIDE, MAX_PIXEL_COUNT = 288, 256, 1 << 18
MAX_LABEL_LENGTH = 20
POSITIVE_RGB, NEGATIVE_RGB = (240, 110, 20), (50, 130, 240)  # weights of `combine_heads` may be negative
MAX_LEVEL = 127  # of opacity: a PNG palette holds this many for each sign

STYLE = """<style>
.clearhead{font:12px/1.3 system-ui,sans-serif}
.clearhead p{margin:4px 0}
.clearhead .panels{display:flex;flex-wrap:wrap;gap:8px 12px;align-items:flex-start;max-height:640px;overflow:auto}
div.clearhead .panels table{border:0;border-collapse:collapse;table-layout:auto;margin:0;font:inherit;color:inherit}
div.clearhead .panels table tr{background:none}
div.clearhead .panels table th{border:0;padding:1px 4px;font-weight:400;text-align:right;white-space:pre}
div.clearhead .panels table td{border:1px solid #8883;padding:0 2px;min-width:12px;text-align:right}
div.clearhead .panels table th.col{padding:4px 0;text-align:center;vertical-align:bottom}
.clearhead .vertical span{writing-mode:vertical-rl;transform:rotate(180deg)}
.clearhead .text span{white-space:pre-wrap}
.clearhead img{display:block;margin:0;border:1px solid #8885;image-rendering:pixelated}
</style>"""


def render_maps(maps: AttentionMaps) -> str:
    """Draw small maps as labelled tables, single rows as shaded text, and anything else as images."""
    map_count, row_count, col_count = maps.weights.shape
    if maps.indices is not None:
        col_count = max(len(maps.cols), int(maps.indices.max()) + 1)
    caption = f"{map_count} × {row_count} × {col_count} (maps × rows × columns). "
    caption += "Opacity is the square root of a weight, relative to the largest in its map."
    if map_count <= MAX_TABLE_COUNT and map_count * row_count * col_count <= MAX_CELL_COUNT:
        row_labels, col_labels = get_labels(maps.rows, row_count), get_labels(maps.cols, col_count)
        matrices = (pool_map(maps, index, col_count, max(row_count, col_count)) for index in range(map_count))
        if max(row_count, col_count) <= MAX_TABLE_SIDE:
            panels = [render_table(matrix, row_labels, col_labels, show_values=col_count <= 8) for matrix in matrices]
            return render_panels(caption, maps.heads, panels)
        if row_count == 1:
            return render_panels(caption, maps.heads, [render_text(matrix[0], col_labels) for matrix in matrices])
    image_count = min(map_count, MAX_IMAGE_COUNT)
    max_side = min(MAX_IMAGE_SIDE, math.isqrt(MAX_PIXEL_COUNT // image_count))
    if max(row_count, col_count) > max_side:
        caption += " Each pixel is the largest weight of a block."
    if image_count < map_count:
        caption += f" Only the first {image_count} maps are drawn."
    labels = " | ".join(format_label(extent.label) for extent in maps.cols[:MAX_TABLE_SIDE])
    caption += f"<br>Columns: {labels}{' | …' if len(maps.cols) > MAX_TABLE_SIDE else ''}" if labels else ""
    width = 64 if image_count > MAX_TABLE_COUNT else MAX_IMAGE_SIDE
    height = min(width, max(16, width * row_count // col_count))
    panels = [render_image(pool_map(maps, index, col_count, max_side), width, height) for index in range(image_count)]
    return render_panels(caption, maps.heads, panels)


def render_stats(heads: Sequence[str], stats: Mapping[str, Sequence[float | None]]) -> str:
    """Draw each statistic as a table of layers by heads."""
    cells = [head.rpartition(".")[::2] for head in heads]
    all_layers, all_numbers = (
        sorted(set(axis), key=lambda name: (len(name), name)) for axis in zip(*cells, strict=True)
    )
    numbers = all_numbers[:MAX_TABLE_SIDE]
    layers = all_layers[: max(1, MAX_CELL_COUNT // (len(stats) * len(numbers)))]
    caption = "Rows are layers, and columns are heads."
    if (layers, numbers) != (all_layers, all_numbers):
        caption += f" Only the first {len(layers)} layers and {len(numbers)} heads of each are drawn."
    panels = []
    for values in stats.values():
        value_by_cell = dict(zip(cells, values, strict=True))
        matrix = np.array([[value_by_cell.get((layer, number)) for number in numbers] for layer in layers], np.float32)
        panels.append(render_table(matrix, layers, numbers, show_values=True))
    return render_panels(caption, list(stats), panels)


def get_labels(extents: Sequence[Extent], count: int) -> list[str]:
    """A stream's event has only its new `cols`, so its columns are labelled by index."""
    return [extent.label for extent in extents] if len(extents) == count else list(map(str, range(count)))


def pool_map(maps: AttentionMaps, map_index: int, col_count: int, max_side: int) -> NDArray[np.float32]:
    """Return one map as a dense [row, col] matrix, max-pooled to at most `max_side` on each axis."""
    weights = maps.weights[map_index]
    row_count = len(weights)
    row_step, col_step = math.ceil(row_count / max_side), math.ceil(col_count / max_side)
    row_starts, col_starts = np.arange(0, row_count, row_step), np.arange(0, col_count, col_step)

    def reduce_blocks(extremum: np.ufunc) -> NDArray[np.float32]:
        if maps.indices is None:
            return np.asarray(extremum.reduceat(extremum.reduceat(weights, col_starts, axis=1), row_starts, axis=0))
        pooled = np.zeros((len(row_starts), len(col_starts)), np.float32)
        cols = maps.indices[map_index].clip(min=0)  # padding has weight 0, which changes no block
        extremum.at(pooled, (np.arange(row_count)[:, None] // row_step, cols // col_step), weights)
        return pooled

    maxima, minima = reduce_blocks(np.maximum), reduce_blocks(np.minimum)
    return np.where(maxima >= -minima, maxima, minima)


def compute_levels(values: NDArray[np.float32]) -> NDArray[np.int_]:
    """Return signed opacities from -MAX_LEVEL to MAX_LEVEL. The square root keeps small weights visible."""
    values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
    magnitudes = np.abs(values)
    return np.asarray(np.rint(np.sign(values) * np.sqrt(magnitudes / (magnitudes.max() or 1)) * MAX_LEVEL), np.int_)


def get_rgba(level: int) -> bytes:
    """The largest opacity is 80%, at which light and dark text both stay legible."""
    return bytes((*(POSITIVE_RGB if level >= 0 else NEGATIVE_RGB), round(204 * abs(level) / MAX_LEVEL)))


def format_label(label: str) -> str:
    truncated = label if len(label) <= MAX_LABEL_LENGTH else label[: MAX_LABEL_LENGTH - 1] + "…"
    # `$` would start a formula in Jupyter.
    return escape(truncated.replace("\n", "↵")).replace("$", "<span>$</span>")


def render_cell(tag: str, value: float, level: int, content: str) -> str:
    return f'<{tag} title="{value:.3g}" style="background:#{get_rgba(level).hex()}">{content}</{tag}>'


def render_table(
    matrix: NDArray[np.float32], row_labels: Sequence[str], col_labels: Sequence[str], show_values: bool
) -> str:
    col_class = "col vertical" if max(map(len, col_labels)) > 2 else "col"
    header = "".join(f'<th class="{col_class}"><span>{format_label(label)}</span></th>' for label in col_labels)
    lines = [f"<tr><th></th>{header}</tr>"]
    for label, values, levels in zip(row_labels, matrix.tolist(), compute_levels(matrix).tolist(), strict=True):
        cells = (
            "<td></td>" if math.isnan(value) else render_cell("td", value, level, f"{value:.2f}" if show_values else "")
            for value, level in zip(values, levels, strict=True)
        )
        lines.append(f"<tr><th>{format_label(label)}</th>{''.join(cells)}</tr>")
    return f"<table>{''.join(lines)}</table>"


def render_text(row: NDArray[np.float32], labels: Sequence[str]) -> str:
    cells = zip(row.tolist(), compute_levels(row).tolist(), map(format_label, labels), strict=True)
    return f'<div class="text">{"".join(render_cell("span", *cell) for cell in cells)}</div>'


def render_image(matrix: NDArray[np.float32], width: int, height: int) -> str:
    source = base64.b64encode(encode_png(compute_levels(matrix))).decode()
    return f'<img alt="attention map" style="width:{width}px;height:{height}px" src="data:image/png;base64,{source}">'


def encode_png(levels: NDArray[np.int_]) -> bytes:
    """Encode an indexed-colour PNG whose palette has only the levels that occur."""
    used_levels, pixels = np.unique(levels, return_inverse=True)
    palette = [get_rgba(level) for level in used_levels.tolist()]
    scanlines = np.pad(pixels.reshape(levels.shape).astype(np.uint8), ((0, 0), (1, 0)))  # each starts with filter 0
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", levels.shape[1], levels.shape[0], 8, 3, 0, 0, 0),
        b"PLTE" + b"".join(rgba[:3] for rgba in palette),
        b"tRNS" + b"".join(rgba[3:] for rgba in palette),
        b"IDAT" + zlib.compress(scanlines.tobytes()),
        b"IEND",
    )
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def render_panels(caption: str, titles: Sequence[str], panels: Sequence[str]) -> str:
    body = "".join(
        f"<div><b>{format_label(title)}</b>{panel}</div>" for title, panel in zip(titles, panels, strict=False)
    )
    return f'<div class="clearhead">{STYLE}<p>{caption}</p><div class="panels">{body}</div></div>'
