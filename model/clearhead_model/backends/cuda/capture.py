"""The launches that read attention from the last forward pass."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...capture.attention import MAX_FUSED_SPANS
from ...config import PAGE_SIZE, count_pages
from ...runner.input_batch import InputBatch
from ...upload import upload, upload_list
from .graph_runner import KernelLaunch
from .kernels.capture import RECORD_HEADER_SIZE, scores_kernel, span_sums_kernel
from .recorder import ForwardRecorder, get_bias_arguments
from .tiles import MIN_BLOCK, round_up_block
from .work_list import clamp_window, get_keys

KEY_BYTES_PER_WARP, MAX_PIPELINED_KEY_BYTES = 4 << 10, 16 << 10  # more would spill registers or shared memory


class CaptureRecorder:
    """Each method uploads its inputs, and returns a launch and the tensor that the launch fills."""

    def __init__(self, forward: ForwardRecorder, max_num_seqs: int) -> None:
        self.config, self.metadata, self.device = forward.config, forward.metadata, forward.properties.device
        self.position_biases = forward.position_biases
        sliding_windows = [clamp_window(window) for window in self.config.sliding_windows]
        key_bytes = PAGE_SIZE * forward.block_d * forward.dtype.itemsize  # of one head in one page
        self.arguments = {
            "queries": forward.queries,
            "kv_cache": forward.kv_cache,
            "scales": torch.tensor(self.config.attention_scales, dtype=torch.float32, device=self.device),
            "sliding_windows": torch.tensor(sliding_windows, dtype=torch.int32, device=self.device),
            "metadata": self.metadata.buffer,
            "page_masks": self.metadata.page_masks,
            "query_stride": forward.queries.stride(0),
            "cache_stride": forward.kv_cache.stride(0),
            **forward.head_shape,
            "BLOCK_D": forward.block_d,
            "num_warps": min(max(key_bytes // KEY_BYTES_PER_WARP, 2), 8),
            "num_stages": 2 if key_bytes <= MAX_PIPELINED_KEY_BYTES else 1,
        }
        # Static, so that one request's allocation cannot fail the others in its launch.
        record_size = RECORD_HEADER_SIZE.value + 2 * MAX_FUSED_SPANS
        self.records = torch.empty(max_num_seqs * record_size, dtype=torch.int32, device=self.device)
        head_count = self.config.num_hidden_layers * self.config.num_attention_heads
        sum_count = max_num_seqs * head_count * (MAX_FUSED_SPANS + 1)
        self.span_sums = torch.empty(sum_count, device=self.device)

    def record_scores(
        self, batch: InputBatch, chunk_index: int, heads: NDArray[np.int64], positions: Sequence[int]
    ) -> tuple[KernelLaunch, Tensor]:
        chunk, first_layer = batch.chunks[chunk_index], int(heads[0, 0])
        kind = self.config.get_attention_kind(first_layer)
        work_list, (_, source_length) = self.metadata.work_lists[kind], get_keys(chunk, kind)
        page_count = count_pages(source_length or positions[-1] + 1)
        scores = torch.empty(len(heads), len(positions), page_count * PAGE_SIZE, device=self.device)
        arguments = self.arguments | {
            "selection": upload(np.concatenate([heads, positions], axis=None, dtype=np.int32), self.device),
            "outputs": scores,
            "head_count": len(heads),
            "position_count": len(positions),
            "first_row": batch.first_rows[chunk_index],
            "start": chunk.start,
            "page_table_offset": work_list.get_page_table_offset(chunk_index),
            "records_offset": work_list.get_record_offset(chunk_index),
            "source_length": source_length,
            "cache_layer_shift": self.config.get_cache_layer(first_layer) - first_layer,
            **get_bias_arguments(self.position_biases.get(kind)),
            "BLOCK_Q": MIN_BLOCK,
        }
        return KernelLaunch(scores_kernel, (len(heads), page_count, -(-len(positions) // MIN_BLOCK)), arguments), scores

    def record_span_sums(self, batch: InputBatch, spans: Mapping[int, Sequence[int]]) -> tuple[KernelLaunch, Tensor]:
        config, work_list, bound_count = self.config, self.metadata.work_lists["decoder"], max(map(len, spans.values()))
        values: list[int] = []
        for chunk_index, bounds in spans.items():
            row, table = batch.first_rows[chunk_index + 1] - 1, work_list.get_page_table_offset(chunk_index)
            visibility_record = work_list.get_record_offset(chunk_index, row - batch.first_rows[chunk_index])
            values += row, batch.positions[row], table, visibility_record, len(bounds) // 2
            values += bounds
            if len(bounds) < bound_count:
                values += [0] * (bound_count - len(bounds))
        upload_list(values, self.records)
        head_count, column_count = config.num_hidden_layers * config.num_attention_heads, bound_count // 2 + 1
        sums = self.span_sums[: len(spans) * head_count * column_count].view(-1, head_count, column_count)
        arguments = self.arguments | {
            "records": self.records,
            "outputs": sums,
            "column_count": column_count,
            "BLOCK_Q": round_up_block(config.num_attention_heads // config.num_key_value_heads),
            "BLOCK_C": MAX_FUSED_SPANS + 1,
        }
        grid = (config.num_hidden_layers * config.num_key_value_heads, len(spans))
        return KernelLaunch(span_sums_kernel, grid, arguments), sums
