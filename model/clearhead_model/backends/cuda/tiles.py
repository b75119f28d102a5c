"""Select tile sizes. They change the speed of a kernel and no bit of its result.

`tiles.csv` holds tiles for a few shapes, and others use their nearest entry. `python -m loadtests.gpu_tiles` tunes it.
"""

import csv
from math import log2
from pathlib import Path
from typing import NamedTuple

import torch
from triton import next_power_of_2

from .device import DeviceProperties

TABLE_PATH = Path(__file__).with_name("tiles.csv")
MIN_BLOCK = 16  # of a matrix product on tensor cores
MAX_INTERPRETER_BLOCK = 1024


class TileKey(NamedTuple):
    op: str  # a linear layer's role, "decode_attention" or "prefill_attention"
    row_count: int
    n: int  # output features; for attention, KV heads
    k: int  # input features; for attention, the head size


class Tile(NamedTuple):
    """For attention, `block_m` counts (token, head) pairs, and `block_n` and `block_k` are a page's keys and size."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    prefetch_bytes: int = 0  # of each weight row, while the previous kernel runs


def read_tile_table(path: Path = TABLE_PATH) -> dict[TileKey, Tile]:
    _header, *rows = csv.reader(path.read_text().splitlines())
    return {TileKey(row[0], *map(int, row[1:4])): Tile(*map(int, row[4:])) for row in rows}


def write_tile_table(table: dict[TileKey, Tile], path: Path = TABLE_PATH) -> None:
    rows = [TileKey._fields + Tile._fields, *(key + tile for key, tile in sorted(table.items()))]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def round_up_block(size: int) -> int:
    return max(MIN_BLOCK, int(next_power_of_2(size)))


class TileSelector:
    def __init__(self, properties: DeviceProperties, dtype: torch.dtype) -> None:
        self.properties, self.dtype, self.table = properties, dtype, read_tile_table()
        self.selected: dict[TileKey, Tile] = {}

    def select_tile(self, key: TileKey) -> Tile:
        if key not in self.selected:
            self.selected[key] = self.fit_tile(key, self.table[self._find_nearest_key(key)])
        return self.selected[key]

    def _find_nearest_key(self, key: TileKey) -> TileKey:
        def get_distance(other: TileKey) -> tuple[float, int, float]:
            shape_distance = abs(log2(other.n / key.n)) + abs(log2(other.k / key.k))
            return abs(log2(other.row_count / key.row_count)), -other.row_count, shape_distance

        return min((other for other in self.table if other.op == key.op), key=get_distance)

    def fit_tile(self, key: TileKey, tile: Tile) -> Tile:
        """Adapt a tile that was tuned for 16 bits and another shape to `key`, the dtype and the shared memory."""
        block_m, block_n, block_k, num_warps, num_stages, prefetch_bytes = tile
        is_attention = key.op.endswith("attention")
        if self.dtype == torch.float32:  # its three-part product is summed per block, so `block_k` must not vary
            block_m, block_n, block_k = min(block_m, 32 if is_attention else 64), min(block_n, 64), 64
            num_warps, num_stages = 4, min(num_stages, 4)
        if is_attention:
            block_k = round_up_block(key.k)
            stage_bytes, other_bytes = 2 * block_n * block_k * self.dtype.itemsize, 4 * block_m * block_k
        else:
            # With a single iteration, the compiler would move the epilogue's addition into the product.
            block_k = min(block_k, round_up_block((key.k + 1) // 2))
            stage_bytes, other_bytes = (block_m + block_n) * block_k * self.dtype.itemsize, 0
        if self.dtype == torch.float32:
            other_bytes += stage_bytes
        num_stages = max(1, min(num_stages, (self.properties.shared_memory_bytes - other_bytes) // stage_bytes))
        if self.properties.device.type == "cpu" and not is_attention:  # the interpreter pays per tile, not per value
            block_n, block_k = (min(round_up_block((size + 1) // 2), MAX_INTERPRETER_BLOCK) for size in (key.n, key.k))
        prefetch_bytes = min(prefetch_bytes, key.k * self.dtype.itemsize)
        return Tile(block_m, block_n, block_k, num_warps, num_stages, prefetch_bytes)
