"""The SDPA backend's ops and its paged KV cache."""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...config import PAGE_SIZE, ModelConfig, count_pages
from ...loader.weights import Linear, Norm
from ...models.positions import build_cos_sin_cache
from ...params import SamplingMetadata
from ...runner.input_batch import InputBatch
from ...upload import upload, upload_integers
from ..base import CPU_ATTENTION_BLOCK_SIZE, GPU_ATTENTION_BLOCK_SIZE, Capacity, Forward, Role
from . import linear
from . import logits as sampling
from .calls import ChunkKeys, SdpaCall, build_score_mask, list_self_keys, list_source_keys, plan_calls

# cuDNN's kernel is excluded: it builds a plan per shape, and shapes change at every step.
SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

KeySet = int | Literal["source"] | None  # what a layer attends to: its sliding window, or the source


class SdpaBackend:
    def __init__(self, config: ModelConfig, capacity: Capacity, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.capacity, self.device, self.dtype = config, capacity, device, dtype
        self.attention_block_size = GPU_ATTENTION_BLOCK_SIZE if device.type == "cuda" else CPU_ATTENTION_BLOCK_SIZE
        cache_heads = 2 * config.num_key_value_heads  # key heads, then value heads
        shape = config.cache_layer_count, cache_heads, capacity.page_count, PAGE_SIZE, config.head_dim
        self.cache = torch.empty(shape, dtype=dtype, device=device)
        self.cos_sin_cache = None  # [max_model_len, pairs], complex
        if config.inv_freq:
            cos_sin = build_cos_sin_cache(config, capacity.max_model_len, len(config.inv_freq))
            self.cos_sin_cache = torch.view_as_complex(cos_sin).to(device)
        self.queries: dict[int, Tensor] = {}  # these two by layer, for `compute_attention_weights`
        self.position_biases: dict[int, Tensor | None] = {}

    def copy_table(self, table: Tensor) -> Tensor:
        return table.to(self.device, copy=True)

    def pack_linear(self, layer: Linear, role: Role, /) -> Linear:
        if role == "embedding":
            return Linear(self.copy_table(layer.weight))
        # A product has the dtype of its inputs, and 16 bits are too coarse for logits.
        return linear.copy_to_device(layer, self.device, torch.float32 if role == "head" else self.dtype)

    def get_tied_embedding(self, head: Linear) -> Linear | None:
        return None if head.weight.is_mkldnn else head

    def run_forward(self, forward: Forward, batch: InputBatch, layer_count: int) -> Tensor:
        self.batch = batch
        self.token_ids, self.positions, self.slot_mapping, new_pages = upload_integers(
            self.device, batch.token_ids, batch.position_ids, batch.slot_mapping, batch.new_pages
        )
        self.row_cos_sin = None if self.cos_sin_cache is None else self.cos_sin_cache[self.positions, None]
        self.chunk_keys: dict[KeySet, list[ChunkKeys]] = {"source": list_source_keys(batch)}
        self.chunk_keys.update((window, list_self_keys(batch, window)) for window in batch.sliding_windows)
        self.calls: dict[KeySet, list[SdpaCall]] = {}
        self.ablation_mask = self._build_ablation_mask()
        if batch.new_pages:
            self.cache.index_fill_(2, new_pages, 0)
        with sdpa_kernel(SDPA_KERNELS):
            return forward(batch.stack, layer_count)

    def _get_key_set(self, layer: int) -> KeySet:
        return "source" if self.config.get_attention_kind(layer) == "cross" else self.config.sliding_windows[layer]

    def _build_ablation_mask(self) -> Tensor | None:
        """Return [layers, rows, heads, 1], or None if no head is ablated."""
        batch = self.batch
        if not any(chunk.interventions.ablate for chunk in batch.chunks):
            return None
        mask = np.zeros(
            (self.config.attention_layer_count, len(batch.token_ids), self.config.num_attention_heads, 1), np.bool_
        )
        for chunk, row in zip(batch.chunks, batch.first_rows, strict=False):
            for layer, head in chunk.interventions.ablate:
                mask[layer, row : row + len(chunk.token_ids), head] = True
        return upload(mask, self.device)

    def embed_tokens(self, token_table: Linear, position_table: Tensor | None) -> Tensor:
        x = token_table.weight[self.token_ids].float()
        return x if position_table is None else x + position_table[self.positions]

    def apply_norm(self, x: Tensor, norm_weights: Tensor) -> Tensor:
        norm = Norm(norm_weights[0], norm_weights[1] if len(norm_weights) > 1 else None)
        return linear.apply_norm(x, norm, self.config.norm_eps)

    def apply_linear(self, x: Tensor, layer: Linear, add_to: Tensor | None = None) -> Tensor:
        y = linear.apply_linear(x, layer, self.config.norm_eps)
        return y if add_to is None else add_to.add_(y)

    def apply_rope_and_store_kv(self, qkv: Tensor, layer: int, qk_norm_weights: Tensor | None) -> Tensor:
        config = self.config
        head_count = config.num_attention_heads
        qkv = qkv.view(len(qkv), -1, config.head_dim)
        qk = normalized = qkv[:, : head_count + config.num_key_value_heads]
        if qk_norm_weights is not None:
            normalized = functional.rms_norm(qk.float(), [config.head_dim], eps=config.norm_eps)
            normalized[:, :head_count].mul_(qk_norm_weights[0])
            normalized[:, head_count:].mul_(qk_norm_weights[1])
            qk.copy_(normalized)
        if self.row_cos_sin is not None:
            rotary_dim = 2 * len(config.inv_freq)
            pairs = normalized[..., :rotary_dim].float().contiguous().view(torch.complex64)
            qk[..., :rotary_dim] = pairs.mul_(self.row_cos_sin).view(torch.float32)
        self._store_kv(qkv[:, head_count:], layer)
        self.queries[layer] = qkv[:, :head_count].clone()  # a view would keep the keys and values alive too
        return self.queries[layer]  # [rows, heads, dim]

    def store_cross_kv(self, kv: Tensor, layer: int) -> None:
        self._store_kv(kv.view(len(kv), -1, self.config.head_dim), layer)

    def store_cross_queries(self, queries: Tensor, layer: int) -> Tensor:
        self.queries[layer] = queries.view(len(queries), -1, self.config.head_dim)
        return self.queries[layer]

    def _store_kv(self, kv: Tensor, layer: int) -> None:
        cache = self.cache[self.config.get_cache_layer(layer)]
        cache.flatten(1, 2).index_copy_(1, self.slot_mapping, kv.transpose(0, 1))

    def compute_attention(self, queries: Tensor, layer: int, position_bias: Tensor | None) -> Tensor:
        self.position_biases[layer] = position_bias
        if (key_set := self._get_key_set(layer)) not in self.calls:  # the layers of a stack share one position bias
            chunks, page_count = self.chunk_keys[key_set], self.capacity.page_count
            self.calls[key_set] = plan_calls(chunks, position_bias, page_count, self.device, self.dtype)
        calls = self.calls[key_set]
        grouped = queries.view(len(queries), self.config.num_key_value_heads, -1, self.config.head_dim)
        if len(calls) == 1:
            attn_output = self._run_call(grouped, layer, calls[0])
        else:
            attn_output = torch.empty_like(grouped)
            for call in calls:
                attn_output[call.rows] = self._run_call(grouped[call.rows], layer, call)
        attn_output = attn_output.flatten(1, 2)
        if self.ablation_mask is not None:
            attn_output.masked_fill_(self.ablation_mask[layer], 0)
        return attn_output.flatten(1)

    def _run_call(self, queries: Tensor, layer: int, call: SdpaCall) -> Tensor:
        """`queries` and the result are [rows, KV heads, group size, head_dim].

        `enable_gqa` is not used: the memory-efficient GPU kernel, which masks and float32 need, does not support it.
        """
        config = self.config
        gathered = self.cache[config.get_cache_layer(layer)].index_select(1, call.pages.flatten())
        kv = gathered.view(2 * config.num_key_value_heads, len(call.pages), -1, config.head_dim)[:, :, : call.key_count]
        if call.is_prefill:  # KV heads form the batch dimension, and are expanded without a copy
            queries = queries.permute(1, 2, 0, 3)
            keys, values = kv.expand(-1, queries.shape[1], -1, -1).chunk(2)
        else:  # the query heads of a group form the row dimension
            keys, values = kv.transpose(0, 1).chunk(2, 1)
        attn_output = functional.scaled_dot_product_attention(
            queries, keys, values, call.get_mask(), scale=config.attention_scales[layer]
        )
        return attn_output.permute(2, 0, 1, 3) if call.is_prefill else attn_output

    def compute_attention_weights(self, chunk_index: int, heads: NDArray[np.int64], positions: Sequence[int]) -> Tensor:
        config = self.config
        chunk_keys = {layer: self.chunk_keys[self._get_key_set(layer)][chunk_index] for layer in heads[:, 0].tolist()}
        keys = next(iter(chunk_keys.values()))  # the layers of one kind differ only in their visible ranges
        offsets = [position - keys.start for position in positions]
        is_causal = config.get_attention_kind(heads[0, 0].item()) == "decoder"
        page_count = count_pages(positions[-1] + 1 if is_causal else keys.visible_ranges[-1][3])
        page_masks = np.empty(0, np.uint64) if keys.page_masks is None else keys.page_masks[offsets, :page_count]
        visible_ranges = {self._get_key_set(layer): keys.visible_ranges for layer, keys in chunk_keys.items()}
        rows, head_ids, pages, position_ids, page_indices, device_masks, *device_ranges = upload_integers(
            self.device,
            [keys.first_row + offset for offset in offsets],
            heads[:, 1:],
            keys.page_table[:page_count],
            positions,
            [range(page_count)],
            page_masks.view(np.int64),
            *([ranges[offset] for offset in offsets] for ranges in visible_ranges.values()),
        )
        bias = self.position_biases.get(heads[0, 0])
        head_bias = None if bias is None else bias[head_ids[:, 0]]
        masks = {
            key_set: build_score_mask(position_ids, ranges, page_indices, device_masks, head_bias)
            for key_set, ranges in zip(visible_ranges, device_ranges, strict=True)
        }
        scores = torch.empty((len(heads), len(rows), page_count * PAGE_SIZE), dtype=torch.float32, device=self.device)
        stop, group_size = 0, config.num_attention_heads // config.num_key_value_heads
        for (layer, kv_head), group in groupby((heads // [1, group_size]).tolist()):
            start, stop = stop, stop + len(list(group))
            queries = self.queries[layer][rows, head_ids[start:stop]].float()  # [heads, rows, dim]
            key_states = self.cache[config.get_cache_layer(layer), kv_head].index_select(0, pages).flatten(0, 1).float()
            block, mask = torch.matmul(queries, key_states.T, out=scores[start:stop]), masks[self._get_key_set(layer)]
            block.mul_(config.attention_scales[layer]).add_(mask if bias is None else mask[start:stop])
        return scores.softmax(-1)

    def compute_logits(self, x: Tensor, rows: Sequence[int], head: Linear) -> Tensor:
        (row_indices,) = upload_integers(self.device, rows)
        return self.apply_linear(x[row_indices], head)

    def sample_tokens(self, logits: Tensor, metadata: Sequence[SamplingMetadata], /) -> Tensor:
        return sampling.sample_tokens(logits, metadata)

    def compute_logprobs(self, logits: Tensor, token_ids: Tensor, top_count: int, /) -> tuple[Tensor, Tensor]:
        return sampling.compute_logprobs(logits, token_ids, top_count)
