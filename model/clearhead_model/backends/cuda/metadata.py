"""Pack a step's inputs into one int32 buffer on the device, at the addresses that its graph reads.

The buffer holds token IDs, position IDs and cache slots, each padded to the step's bucket, and then the work list of
self-attention. That of cross-attention follows at a fixed offset.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...config import AttentionKind, ModelConfig, count_pages
from ...runner.input_batch import InputBatch
from ...upload import stage_array, upload_list
from ..base import Capacity
from .work_list import WorkList, get_max_size

SMALL_BUCKETS = 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 896
LARGE_BUCKET_STEP = 256


def list_buckets(max_rows: int) -> list[int]:
    """Return the row counts that have a graph. A step is padded to the next one."""
    buckets = *SMALL_BUCKETS, *range(1024, max_rows, LARGE_BUCKET_STEP)
    return [bucket for bucket in buckets if bucket < max_rows] + [max_rows]


def find_bucket(buckets: list[int], row_count: int) -> int:
    return buckets[bisect_left(buckets, row_count)]


class MetadataViews(NamedTuple):
    token_ids: Tensor
    position_ids: Tensor  # equal to the positions in a model with RoPE
    slot_mapping: Tensor
    work_list: Tensor
    cross_work_list: Tensor


class StepMetadata:
    def __init__(self, config: ModelConfig, capacity: Capacity, device: torch.device) -> None:
        max_rows, work_list_size = capacity.max_num_batched_tokens, align_section(get_max_size(config, capacity))
        self.config, self.max_partials = config, max_rows
        self.cross_offset = 3 * align_section(max_rows) + work_list_size
        self.buffer = torch.zeros(self.cross_offset + work_list_size, dtype=torch.int32, device=device)
        self.page_masks = torch.empty(max_rows * count_pages(capacity.max_model_len), dtype=torch.int64, device=device)
        self.work_lists: dict[AttentionKind, WorkList] = {}  # of the last batch

    def get_views(self, bucket: int) -> MetadataViews:
        section = align_section(bucket)
        return MetadataViews(*self.buffer.tensor_split([section, 2 * section, 3 * section, self.cross_offset]))

    def upload_batch(self, batch: InputBatch, bucket: int, tile_tokens: int) -> None:
        """`tile_tokens` is the number of tokens that one item of the attention kernel can hold."""
        padding = align_section(bucket) - len(batch.token_ids)
        zeros = [0] * padding
        values = [*batch.token_ids, *zeros, *batch.position_ids, *zeros, *batch.slot_mapping, *[-1] * padding]
        work_list = WorkList(self.config, batch, batch.stack, values, 0, tile_tokens, self.max_partials)
        self.work_lists = {batch.stack: work_list}
        upload_list(values, self.buffer)
        if work_list.page_masks:
            masks = np.concatenate(work_list.page_masks, axis=None).view(np.int64)
            self.page_masks[: len(masks)].copy_(stage_array(masks, self.buffer.device), non_blocking=True)
        if batch.chunks[0].source:
            values = []
            work_list = WorkList(self.config, batch, "cross", values, self.cross_offset, tile_tokens, self.max_partials)
            self.work_lists["cross"] = work_list
            upload_list(values, self.buffer[self.cross_offset :])


def align_section(row_count: int) -> int:
    """Keep sections aligned to 16 bytes: Triton compiles another kernel for a pointer that is not."""
    return row_count + -row_count % 4
