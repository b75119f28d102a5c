"""The arrays that the kernels read a batch from."""

import ctypes

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...config import ModelConfig
from ...params import HeadId
from ...runner.input_batch import InputBatch
from .arena import Arena, get_address
from .attention import QUERY_BLOCK_ROWS
from .compiler import pack_record
from .layouts import Layout, get_head_size
from .metadata import AttentionLayer, StepMetadata
from .microkernel import get_microkernel_address
from .vector import HALF_WIDTH, WIDTH


class StepInputs:
    """`address` is that of the `StepMetadata`, which points to arrays that `load_batch` refills."""

    def __init__(self, config: ModelConfig, max_rows: int, layout: Layout, cache: Tensor, arena: Arena) -> None:
        def allocate_ints(*shape: int) -> NDArray[np.int64]:
            return arena.allocate_tensor(shape, torch.int64).zero_().numpy()

        self.config, head_count, kv_head_count = config, config.num_attention_heads, config.num_key_value_heads
        self.query_block_tokens = max(1, QUERY_BLOCK_ROWS * kv_head_count // head_count)
        self.row_count, self.query_blocks = allocate_ints(1), allocate_ints(1 + 2 * max_rows)
        self.row_inputs = allocate_ints(6, max_rows)
        token_ids, position_ids, positions, slot_mapping, ablation_masks, self.page_tables = self.row_inputs
        self.visible_ranges = {window: allocate_ints(max_rows, 4) for window in config.sliding_windows}
        self.page_masks, self.source_page_tables, self.source_page_masks = allocate_ints(3, max_rows)
        self.source_ranges = allocate_ints(max_rows, 4)
        self.layers = allocate_ints(config.attention_layer_count, len(AttentionLayer._fields))
        self.ablation_masks: dict[frozenset[HeadId], NDArray[np.bool_]] = {}
        page_bytes, head_size = cache.shape[1], get_head_size(config)
        # Sources are often shorter than half a page, and an empty panel is neither read nor multiplied.
        key_panel_width = WIDTH if config.architecture == "decoder" else HALF_WIDTH
        step = StepMetadata(
            row_count=self.row_count.ctypes.data,
            token_ids=token_ids.ctypes.data,
            position_ids=position_ids.ctypes.data,
            positions=positions.ctypes.data,
            slot_mapping=slot_mapping.ctypes.data,
            ablation_masks=ablation_masks.ctypes.data,
            query_blocks=self.query_blocks.ctypes.data,
            layers=self.layers.ctypes.data,
            head_count=head_count,
            kv_head_count=kv_head_count,
            head_size=head_size,
            key_panel_width=key_panel_width,
            key_microkernel=get_microkernel_address(layout.with_column_count(key_panel_width)),
            value_microkernel=get_microkernel_address(layout.with_column_count(min(head_size, WIDTH))),
            query_dtype=layout.input_dtype,
            cache_dtype=layout.weight_dtype,
            group_size=layout.group_size,
            cache=get_address(cache),
            page_bytes=page_bytes,
            head_bytes=page_bytes // (config.cache_layer_count * kv_head_count * 2),
        )
        self._step_buffer = ctypes.create_string_buffer(pack_record(step))
        self.address = ctypes.addressof(self._step_buffer)

    def register_layer(self, layer: int, queries: Tensor, position_bias: Tensor | None = None) -> None:
        """Fill the `AttentionLayer` record of `layer`."""
        is_cross = self.config.get_attention_kind(layer) == "cross"
        visible_ranges = self.source_ranges if is_cross else self.visible_ranges[self.config.sliding_windows[layer]]
        self.layers[layer] = AttentionLayer(
            cache_layer=self.config.get_cache_layer(layer),
            queries=get_address(queries),
            page_tables=(self.source_page_tables if is_cross else self.page_tables).ctypes.data,
            visible_ranges=visible_ranges.ctypes.data,
            page_masks=(self.source_page_masks if is_cross else self.page_masks).ctypes.data,
            position_bias=get_address(position_bias),
            bias_width=0 if position_bias is None else position_bias.shape[1],
        )

    def load_batch(self, batch: InputBatch) -> None:
        """The arrays point into `batch`, which must stay alive while ops run."""
        row_count = len(batch.token_ids)
        pages: list[int] = []
        for chunk in batch.chunks:
            pages += chunk.page_table
            pages += chunk.source.page_table if chunk.source else ()
        self._pages = np.array(pages, np.int64)
        ablations = {chunk.interventions.ablate for chunk in batch.chunks}
        self.ablation_masks = {heads: self._get_ablation_mask(heads) for heads in ablations if heads}
        table_address, page_tables, masks = self._pages.ctypes.data, [], []
        query_blocks: list[int] = []
        self.page_masks[:row_count] = 0
        for index, chunk in enumerate(batch.chunks):
            token_count, heads, first_row = len(chunk.token_ids), chunk.interventions.ablate, batch.first_rows[index]
            rows = slice(first_row, first_row + token_count)
            page_tables += [table_address] * token_count
            masks += [self.ablation_masks[heads].ctypes.data if heads else 0] * token_count
            table_address += 8 * len(chunk.page_table)
            if source := chunk.source:
                self.source_page_tables[rows], self.source_ranges[rows, 3] = table_address, source.length
                table_address += 8 * len(source.page_table)
            if chunk.interventions.pattern and (page_masks := batch.page_masks[index]) is not None:
                assert page_masks.flags.c_contiguous
                self.page_masks[rows] = page_masks.ctypes.data + page_masks.strides[0] * np.arange(token_count)
            for offset in range(0, token_count, self.query_block_tokens):
                query_blocks += first_row + offset, min(self.query_block_tokens, token_count - offset)
        self.row_count[0] = row_count
        self.row_inputs[:, :row_count] = (
            batch.token_ids, batch.position_ids, batch.positions, batch.slot_mapping, masks, page_tables,
        )  # fmt: skip
        self.query_blocks[: 1 + len(query_blocks)] = len(query_blocks) // 2, *query_blocks
        for sliding_window, ranges in batch.visible_ranges.items():
            self.visible_ranges[sliding_window][:row_count] = ranges

    def _get_ablation_mask(self, heads: frozenset[HeadId]) -> NDArray[np.bool_]:
        if heads in self.ablation_masks:
            return self.ablation_masks[heads]
        mask = np.zeros((self.config.attention_layer_count, self.config.num_attention_heads), np.bool_)
        mask[tuple(zip(*heads, strict=True))] = True
        return mask
