"""Search for the Triton backend's fastest tiles on this GPU, by coordinate descent on the time of a graph replay.

`python -m loadtests.gpu_tiles --help`
"""

import argparse
import multiprocessing
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from clearhead_model.backends.base import Capacity
from clearhead_model.backends.cuda.backend import StepShape, TritonBackend
from clearhead_model.backends.cuda.device import query_device
from clearhead_model.backends.cuda.graph_runner import KernelLaunch, select_variants
from clearhead_model.backends.cuda.tiles import TABLE_PATH, Tile, TileKey, read_tile_table, write_tile_table
from clearhead_model.config import PAGE_SIZE, count_pages
from clearhead_model.models.transformer import Transformer
from clearhead_model.runner.input_batch import Chunk, InputBatch

from .offline_target import activate_offline_target
from .random_models import SHAPES, RandomModel

# block_m, block_n, block_k, num_warps, num_stages
SMALL_TILES = [
    (16, 16, 64, 2, 10), (16, 16, 128, 2, 6), (16, 16, 256, 2, 5), (16, 16, 256, 4, 8), (16, 16, 512, 4, 4),
    (16, 32, 128, 4, 6), (16, 32, 256, 4, 4), (16, 64, 128, 4, 4), (16, 64, 64, 4, 6), (16, 128, 64, 4, 4),
]  # fmt: skip
MEDIUM_TILES = [
    (16, 16, 256, 2, 5), (16, 32, 128, 4, 6), (32, 32, 128, 4, 5), (64, 16, 128, 4, 5), (64, 32, 64, 4, 6),
    (64, 32, 128, 4, 5), (64, 64, 64, 4, 5), (64, 64, 128, 4, 4), (64, 128, 64, 4, 4), (128, 128, 64, 8, 3),
    (128, 256, 64, 8, 4),
]  # fmt: skip
LARGE_TILES = [*MEDIUM_TILES[-3:], (64, 64, 64, 4, 5), (128, 64, 64, 4, 3), (128, 128, 64, 4, 3)]
DECODE_ATTENTION_TILES = [(16, PAGE_SIZE, 0, warps, stages) for warps in (1, 2, 4) for stages in (3, 5, 7)]
PREFILL_ATTENTION_TILES = [(rows, PAGE_SIZE, 0, rows // 16, stages) for rows in (64, 128) for stages in (2, 3, 5)]
PREFETCH_BYTES = 0, 512, 1024, 2048, 4096, 16384

CAPACITY = Capacity(max_model_len=2048, page_count=1024, max_num_batched_tokens=2048, max_logit_rows=256)
MIN_GAIN = 0.005  # over the current tile; a smaller one is noise
ROUND_COUNT, REPLAY_COUNT = 3, 3


class Case(NamedTuple):
    request_count: int
    token_count: int  # per request
    start_position: int
    linear_tiles: list[tuple[int, int, int, int, int]]


CASES = [
    Case(1, 1, 1000, SMALL_TILES),  # two segments
    Case(16, 1, 191, SMALL_TILES),
    *(Case(count, 1, 191, MEDIUM_TILES) for count in (64, 256)),
    Case(2, 1024, 0, LARGE_TILES),
]


class TileSearch:
    """The search for one model and one case."""

    def __init__(self, model: Transformer[Any], backend: TritonBackend, case: Case) -> None:
        self.model, self.backend, self.case = model, backend, case
        self.row_count, self.is_decode = case.request_count * case.token_count, case.token_count == 1
        self.shape = StepShape("decoder", self.row_count, self.is_decode)
        self.record_step()
        self.keys = [key for key in backend.tiles.selected if key.row_count == self.row_count]

    def record_step(self) -> list[KernelLaunch]:
        launches = self.backend.record_forward(self.model.forward, self.shape)
        if self.is_decode and self.model.head:
            launches += self.backend.record_logits(self.model.head, self.row_count)
        return launches

    def list_candidates(self, key: TileKey) -> list[Tile]:
        attention_tiles = DECODE_ATTENTION_TILES if self.is_decode else PREFILL_ATTENTION_TILES
        prefetch_bytes = self.backend.tiles.selected[key].prefetch_bytes
        sizes = attention_tiles if key.op.endswith("attention") else self.case.linear_tiles
        return [self.backend.tiles.fit_tile(key, Tile(*size, prefetch_bytes)) for size in sizes]

    def list_launches(self) -> Iterator[KernelLaunch]:
        """Yield a launch of every kernel variant that the search will run."""
        selected = self.backend.tiles.selected
        for key in self.keys:
            for tile in [*self.list_candidates(key), selected[key]]:  # the last one restores the selection
                selected[key] = tile
                yield from self.record_step()

    def measure_step(self) -> float:
        """Return microseconds per replay, with the tiles that are selected now."""
        case, page_count = self.case, count_pages(self.case.start_position + self.case.token_count)
        token_ids = torch.randint(self.model.config.vocab_size, (case.request_count, case.token_count)).tolist()
        chunks = [
            Chunk(ids, case.start_position, range(index * page_count, (index + 1) * page_count))
            for index, ids in enumerate(token_ids)
        ]
        self.backend.upload_batch(InputBatch(chunks, []), self.shape)
        launches = self.record_step()
        self.backend.graphs.launch_kernels(launches[:8] + launches[-3:])  # loads the kernels, or raises OutOfResources
        replay = self.backend.graphs.capture_graph(launches)
        events = [torch.Event("cuda", enable_timing=True) for _ in range(ROUND_COUNT + 1)]
        for event in events:
            for _ in range(REPLAY_COUNT):
                replay()
            event.record()
        events[-1].synchronize()
        return min(map(torch.Event.elapsed_time, events, events[1:])) * 1000 / REPLAY_COUNT

    def select_fastest_tile(self, key: TileKey, candidates: list[Tile]) -> None:
        selected = self.backend.tiles.selected
        times = {selected[key]: self.measure_step() * (1 - MIN_GAIN)}
        for tile in set(candidates) - times.keys():
            selected[key] = tile
            with suppress(OutOfResources):
                times[tile] = self.measure_step()
        selected[key] = min(times, key=times.__getitem__)

    def tune_tiles(self) -> dict[TileKey, Tile]:
        tiles = self.backend.tiles
        for key in self.keys:
            self.select_fastest_tile(key, self.list_candidates(key))
            if self.backend.properties.has_dependent_launch and not key.op.endswith("attention"):
                variants = [tiles.selected[key]._replace(prefetch_bytes=size) for size in PREFETCH_BYTES]
                self.select_fastest_tile(key, [tiles.fit_tile(key, tile) for tile in variants])
        return {key: tiles.selected[key] for key in self.keys}


def compile_in_processes(backend: TritonBackend, launches: list[KernelLaunch]) -> None:
    """Fill Triton's disk cache. Its front end holds the GIL, so threads would not scale. No worker calls CUDA."""

    def compile_partition(worker_index: int) -> None:
        activate_offline_target(backend.properties.capability, backend.properties.shared_memory_bytes)
        backend.graphs.compile_kernels(launches[worker_index::worker_count], thread_count=1)

    worker_count, context = len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")
    workers = [context.Process(target=compile_partition, args=[index]) for index in range(worker_count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def tune_shape(shape: str) -> dict[TileKey, Tile]:
    device = torch.device("cuda")
    source = RandomModel(shape, CAPACITY.max_model_len, device)
    backend = TritonBackend(source.config, CAPACITY, query_device(device), source.dtype)
    backend.kv_cache.normal_()
    model: Transformer[Any] = Transformer(source, backend)
    searches = [TileSearch(model, backend, case) for case in CASES]
    compile_in_processes(backend, select_variants(launch for search in searches for launch in search.list_launches()))
    table: dict[TileKey, Tile] = {}
    for search in searches:
        initial_microseconds = search.measure_step()
        table |= search.tune_tiles()
        print(
            f"| {shape} | {search.row_count} | {initial_microseconds:,.0f} | {search.measure_step():,.0f} |", flush=True
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser("python -m loadtests.gpu_tiles", description=__doc__.splitlines()[0])
    parser.add_argument("--shape", choices=SHAPES, nargs="+", default=list(SHAPES))
    parser.add_argument("--output", type=Path, help=f"write the tuned table here; the backend reads {TABLE_PATH}")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    print("| shape | rows | step with the current tiles, µs | with the tuned tiles |\n|---|---|---|---|")
    table = read_tile_table()
    for shape in options.shape:
        table |= tune_shape(shape)
        if options.output:
            write_tile_table(table, options.output)


if __name__ == "__main__":
    main()
