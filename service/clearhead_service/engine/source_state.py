"""The scheduler's state of a request's source, which the encoder processes as one chunk on pages of its own."""

import hashlib
from array import array
from collections.abc import Sequence

from clearhead_model.capture.blocks import Block
from clearhead_model.config import count_pages
from clearhead_model.runner.input_batch import EncodedSource, SourceChunk
from clearhead_model.runner.io import ScheduledRequest

from .request import EngineRequest


class SourceState:
    def __init__(self, request: EngineRequest, blocks: Sequence[Block], cache_key: bytes) -> None:
        """`blocks` are those of a capture of encoder heads. `cache_key` covers the tenant and the interventions."""
        self.request, self.blocks = request, blocks
        self.length, self.page_count = len(request.source), count_pages(len(request.source))
        self.page_table: tuple[int, ...] = ()
        self.num_read_blocks = 0
        self.needs_rows = bool(blocks or request.mask_positions or request.pooling)  # which no cached page provides
        self.is_encoded = False  # its last chunk is scheduled, or its pages came from the prefix cache
        self.is_cached = False  # other requests can find its pages
        self.page_hashes: list[bytes] = []  # empty unless a decoder reads the pages
        if request.prompt:  # every page depends on the whole source
            digest = hashlib.sha256(b"source %b %r " % (cache_key, request.pair_start))
            digest.update(array("i", request.source))
            self.page_hashes = [b"%b%d" % (digest.digest(), index) for index in range(self.page_count)]

    def assign_pages(self, page_table: tuple[int, ...], is_cached: bool) -> EncodedSource:
        self.page_table = page_table
        self.is_encoded = self.is_cached = is_cached
        return EncodedSource(page_table, self.length)

    def is_last_chunk(self, scheduled: ScheduledRequest) -> bool:
        return scheduled.block_indices.stop == len(self.blocks)

    def schedule_chunk(self, request_id: int, block_count: int, preemption_count: int) -> ScheduledRequest:
        """Queries last for one step, so each step that reads blocks computes the whole source."""
        request, first_block = self.request, self.num_read_blocks
        self.num_read_blocks += block_count
        self.is_encoded = self.num_read_blocks == len(self.blocks)
        scored_positions = request.mask_positions if self.is_encoded and self.needs_rows else ()
        self.needs_rows = not self.is_encoded
        return ScheduledRequest(
            request_id=request_id,
            chunk=SourceChunk(request.source, 0, self.page_table, request.interventions, None, request.pair_start),
            preemption_count=preemption_count,
            scored_positions=scored_positions,
            block_indices=range(first_block, self.num_read_blocks),
        )
