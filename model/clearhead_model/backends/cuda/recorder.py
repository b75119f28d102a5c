"""Record the layer loop as a list of kernel launches over static buffers.

Two fusions rewrite the previous launch, so that the layer loop need not know about them: an RMSNorm moves into the
kernel that wrote the residual stream, and RoPE and the cache write move into the projection before them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from ...config import PAGE_SIZE, AttentionKind, ModelConfig
from ...loader.weights import Linear, Norm
from ...models.positions import build_cos_sin_cache
from ..base import Capacity, Role
from .device import DeviceProperties
from .graph_runner import KernelLaunch
from .kernels.attention import LOG2_E, attention_kernel
from .kernels.linear import linear_kernel, qkv_kernel, residual_kernel
from .kernels.norm import SQUARE_GROUP_SIZE, embedding_kernel, norm_kernel
from .kernels.rope import rope_kernel
from .metadata import StepMetadata
from .tiles import Tile, TileKey, TileSelector, round_up_block
from .work_list import clamp_window

WARP_SIZE = 32
EMBEDDING_TILE = 4, 128
ROPE_TILE_ROWS = 8
ATTENTION_BLOCKS_PER_MULTIPROCESSOR = 2
ROLE_ALIASES: dict[Role, Role] = {"query": "qkv", "kv": "qkv"}  # roles that use another's tiles and output buffer


@dataclass(frozen=True)
class DeviceLinear(Linear):
    """On the device. If it is gated, the rows of the gate and up projections alternate."""

    role: Role = "embedding"


def get_bias_arguments(position_bias: Tensor | None) -> dict[str, Any]:
    return {"position_bias": position_bias, "BIAS_WIDTH": 0 if position_bias is None else position_bias.shape[1]}


class ForwardRecorder:
    def __init__(
        self, config: ModelConfig, capacity: Capacity, properties: DeviceProperties, dtype: torch.dtype
    ) -> None:
        self.config, self.properties, self.dtype = config, properties, dtype
        self.metadata = StepMetadata(config, capacity, properties.device)
        self.tiles = TileSelector(properties, dtype)
        self.head_shape = {
            "HEADS": config.num_attention_heads,
            "KV_HEADS": config.num_key_value_heads,
            "HEAD_DIM": config.head_dim,
        }
        self.block_d = round_up_block(config.head_dim)

        def allocate(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=properties.device)

        max_rows, max_partials = capacity.max_num_batched_tokens, self.metadata.max_partials
        square_groups = cdiv(config.hidden_size, SQUARE_GROUP_SIZE.value)
        self.norm_levels = (square_groups - 1).bit_length()
        self.kv_cache = allocate(
            config.cache_layer_count, capacity.page_count, 2 * config.num_key_value_heads, PAGE_SIZE, config.head_dim
        )
        # Attention capture needs the queries of every layer.
        self.queries = allocate(config.attention_layer_count, max_rows, config.num_attention_heads * config.head_dim)
        self.hidden_states = allocate(max_rows, config.hidden_size, dtype=torch.float32)
        self.normalized = allocate(max_rows, config.hidden_size)
        self.partial_squares = allocate(max_rows, square_groups, dtype=torch.float32)
        self.attn_output = allocate(max_rows, config.num_attention_heads * config.head_dim)
        self.outputs = {
            "qkv": allocate(
                max_rows,
                (config.num_attention_heads + 2 * config.num_key_value_heads) * config.head_dim,
                dtype=torch.float32,
            ),
            "up": allocate(max_rows, config.intermediate_size),
            "head": allocate(capacity.max_logit_rows, config.vocab_size + -config.vocab_size % 32, dtype=torch.float32),
        }
        self.partial_stats = allocate(max_partials, config.num_attention_heads, 2, dtype=torch.float32)
        self.partial_outputs = allocate(max_partials, config.num_attention_heads, self.block_d, dtype=torch.float32)
        self.arrival_counts = allocate(max_partials, config.num_key_value_heads, dtype=torch.int32).zero_()
        self.previous_token_ids = allocate(capacity.max_num_seqs, dtype=torch.int64).zero_()
        self.logit_row_indices = allocate(capacity.max_logit_rows, dtype=torch.int32).zero_()
        self.position_biases: dict[AttentionKind, Tensor | None] = {}  # for attention capture
        self.cos_sin_cache = None
        if config.inv_freq:
            cos_sin = build_cos_sin_cache(config, capacity.max_model_len, (config.head_dim + 1) // 2)
            self.cos_sin_cache = cos_sin.flatten(1).to(properties.device)
        self._start_recording(1, is_decode=True)

    def record_launches(self, run_ops: Callable[[], object], bucket: int, is_decode: bool) -> list[KernelLaunch]:
        """Return the launches of the ops that `run_ops` calls. `is_decode` means that every chunk is one token."""
        self._start_recording(bucket, is_decode)
        run_ops()
        return self.launches

    def _start_recording(self, bucket: int, is_decode: bool) -> None:
        self.launches: list[KernelLaunch] = []
        self.row_count, self.is_decode, self.views = bucket, is_decode, self.metadata.get_views(bucket)
        self.has_stream_copy = False  # whether `normalized` holds the residual stream itself, rounded to `dtype`

    def _append_launch(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        self.launches.append(KernelLaunch(kernel, grid, arguments))

    def select_attention_tile(self, bucket: int, is_decode: bool) -> Tile:
        config, op = self.config, "decode_attention" if is_decode else "prefill_attention"
        tile = self.tiles.select_tile(TileKey(op, bucket, config.num_key_value_heads, config.head_dim))
        return tile._replace(
            block_m=max(tile.block_m, round_up_block(config.num_attention_heads // config.num_key_value_heads))
        )

    def embed_tokens(self, token_table: DeviceLinear, position_table: Tensor | None) -> Tensor:
        block_m, block_n = EMBEDDING_TILE
        self._append_launch(
            embedding_kernel,
            (cdiv(self.row_count, block_m), cdiv(self.config.hidden_size, block_n)),
            token_ids=self.views.token_ids,
            previous_token_ids=self.previous_token_ids,
            position_ids=self.views.position_ids,
            token_table=token_table.weight,
            position_table=position_table,
            **self._get_residual_arguments(),
            row_count=self.row_count,
            N=self.config.hidden_size,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
        )
        return self.hidden_states

    def _get_residual_arguments(self) -> dict[str, Tensor | None]:
        """`_fuse_norm` may fill the three that are None."""
        return {"hidden_states": self.hidden_states, "scaled": None, "partial_squares": None, "norm_weight": None}

    def _fuse_norm(self, norm: Norm) -> bool:
        """Move the first half of `norm` into the previous launch, if that one writes the residual stream."""
        if norm.bias is not None or self.dtype == torch.float16:  # in float16, the unnormalized stream can overflow
            return False
        if not self.launches or self.launches[-1].kernel not in (embedding_kernel, residual_kernel):
            return False
        arguments = self.launches[-1].arguments
        arguments.update(scaled=self.normalized, partial_squares=self.partial_squares, norm_weight=norm.weight)
        return True

    def _append_norm(self, norm: Norm | None, row_indices: Tensor | None = None, in_place: bool = False) -> None:
        """Write the residual stream to `normalized`. Without a `norm`, it is only rounded to `dtype`."""
        self._append_launch(
            norm_kernel,
            (self.row_count,),
            hidden_states=self.hidden_states,
            row_indices=row_indices,
            weight=norm and norm.weight,
            bias=norm and norm.bias,
            outputs=self.normalized,
            eps=self.config.norm_eps,
            IN_PLACE=in_place,
            N=self.config.hidden_size,
            BLOCK_N=round_up_block(self.config.hidden_size),
        )
        self.has_stream_copy = in_place or norm is None

    def apply_norm(self, x: Tensor, norm_weights: Tensor) -> Tensor:
        self._append_norm(Norm(norm_weights[0], norm_weights[1] if len(norm_weights) > 1 else None), in_place=True)
        return self.hidden_states

    def apply_linear(self, x: Tensor, layer: DeviceLinear, add_to: Tensor | None = None) -> Tensor:
        is_norm_fused = layer.norm is not None and self._fuse_norm(layer.norm)
        if x is self.hidden_states:
            if not is_norm_fused and (layer.norm or not self.has_stream_copy):
                self._append_norm(layer.norm, self.logit_row_indices if layer.role == "head" else None)
            x = self.normalized
        (n, k), role = layer.weight.shape, ROLE_ALIASES.get(layer.role, layer.role)
        tile = self.tiles.select_tile(TileKey(role, self.row_count, n, k))
        grid = cdiv(self.row_count, tile.block_m), cdiv(n, tile.block_n)
        arguments = {
            "inputs": x,
            "weight": layer.weight,
            "bias": layer.bias,
            "row_count": self.row_count,
            "prefetch_bytes": tile.prefetch_bytes,
            "N": n,
            "K": k,
            "TILE": (tile.block_m, tile.block_n, tile.block_k, tile.num_warps * WARP_SIZE),
            "num_warps": tile.num_warps,
            "num_stages": tile.num_stages,
        }
        if add_to is not None:
            self._append_launch(residual_kernel, grid, **arguments, **self._get_residual_arguments())
            self.has_stream_copy = False
            return self.hidden_states
        outputs = self.outputs[role]
        self._append_launch(
            linear_kernel,
            grid,
            **arguments,
            partial_squares=self.partial_squares if is_norm_fused else None,
            eps=self.config.norm_eps,
            NORM_LEVELS=self.norm_levels,
            outputs=outputs,
            ACTIVATION=layer.activation,
            GATED=layer.is_gated,
            OUTPUT_STRIDE=outputs.stride(0),
        )
        return outputs

    def _get_store_arguments(self, layer: int) -> dict[str, Any]:
        return {
            "positions": self.views.position_ids,
            "slot_mapping": self.views.slot_mapping,
            "cos_sin_cache": self.cos_sin_cache,
            "queries": self.queries[layer],
            "kv_cache": self.kv_cache[self.config.get_cache_layer(layer)],
            **self.head_shape,
        }

    def _fuse_store(self, arguments: dict[str, Any]) -> None:
        """Replace the previous launch, a projection, by one that writes to the queries and the KV cache."""
        _, grid, projection = self.launches.pop()
        names = *qkv_kernel.arg_names, "num_warps", "num_stages"
        shared = {name: value for name, value in projection.items() if name in names}
        self._append_launch(qkv_kernel, grid, **shared, **arguments)

    def store_cross_kv(self, kv: Tensor, layer: int) -> None:
        self._fuse_store(self._get_store_arguments(layer) | {"cos_sin_cache": None, "HEADS": 0})

    def store_cross_queries(self, queries: Tensor, layer: int) -> Tensor:
        self._fuse_store(self._get_store_arguments(layer) | {"cos_sin_cache": None, "KV_HEADS": 0})
        return self.queries[layer]

    def apply_rope_and_store_kv(self, qkv: Tensor, layer: int, qk_norm_weights: Tensor | None) -> Tensor:
        config, arguments = self.config, self._get_store_arguments(layer)
        if qk_norm_weights is None and (config.head_dim % 2 == 0 or self.cos_sin_cache is None):
            self._fuse_store(arguments)
        else:
            self._append_launch(
                rope_kernel,
                (cdiv(self.row_count, ROPE_TILE_ROWS), config.num_attention_heads + 2 * config.num_key_value_heads),
                **arguments,
                qkv=qkv,
                qk_norm_weights=qk_norm_weights,
                eps=config.norm_eps,
                row_count=self.row_count,
                BLOCK_M=ROPE_TILE_ROWS,
                BLOCK_D=self.block_d,
            )
        return self.queries[layer]

    def compute_attention(self, queries: Tensor, layer: int, position_bias: Tensor | None) -> Tensor:
        config, tile = self.config, self.select_attention_tile(self.row_count, self.is_decode)
        group_size, kind = config.num_attention_heads // config.num_key_value_heads, config.get_attention_kind(layer)
        self.position_biases[kind] = position_bias
        # One program per item where the bucket predicts their number, and enough to fill the device with segments.
        item_count = self.row_count if self.is_decode else 2 * cdiv(self.row_count, tile.block_m // group_size)
        min_programs = ATTENTION_BLOCKS_PER_MULTIPROCESSOR * self.properties.multiprocessor_count
        self._append_launch(
            attention_kernel,
            (config.num_key_value_heads, max(item_count, min_programs // config.num_key_value_heads)),
            queries=queries,
            kv_cache=self.kv_cache[config.get_cache_layer(layer)],
            outputs=self.attn_output,
            work_list=self.views.cross_work_list if kind == "cross" else self.views.work_list,
            page_masks=self.metadata.page_masks,
            partial_stats=self.partial_stats,
            partial_outputs=self.partial_outputs,
            arrival_counts=self.arrival_counts,
            layer_index=layer,
            sliding_window=clamp_window(config.sliding_windows[layer]),
            scale=config.attention_scales[layer] * LOG2_E.value,
            **get_bias_arguments(position_bias),
            **self.head_shape,
            BLOCK_Q=tile.block_m,
            BLOCK_G=1 << (group_size - 1).bit_length(),
            BLOCK_D=self.block_d,
            THREADS=tile.num_warps * WARP_SIZE,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )
        return self.attn_output
