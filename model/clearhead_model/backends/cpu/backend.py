"""The CPU backend. The forward pass is recorded once as a list of ops, and replayed at every step."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...config import PAGE_SIZE, ModelConfig, count_pages
from ...loader.weights import Linear
from ...models.positions import build_rotation_table
from ...params import SamplingMetadata
from ...runner.input_batch import InputBatch
from ..base import CPU_ATTENTION_BLOCK_SIZE, Capacity, Forward, Precision, Role
from . import attention, attention_weights, embedding, kv_cache, linear, norm, sampling
from .arena import Arena, get_address
from .compiler import compile_function, pack_record
from .layouts import (
    BFLOAT16_LAYOUT,
    DTYPE_CODES,
    PACKED_BFLOAT16,
    TORCH_DTYPES,
    get_head_size,
    round_up,
    select_cache_layout,
    select_weight_layout,
)
from .microkernel import MAX_TILE_ROWS, get_microkernel_address
from .panels import Panels, find_exact_dtype, pack_panels, pad_dimension
from .sizing import get_page_bytes
from .step_inputs import StepInputs
from .thread_pool import LINE_WORDS, Op, Program, ThreadPool
from .vector import LOG2E

ACTIVATIONS = {
    None: linear.IDENTITY,
    "silu": linear.SILU,
    "gelu": linear.GELU,
    "gelu_tanh": linear.GELU_TANH,
    "relu": linear.RELU,
}
OPS = (
    embedding.embed_tokens,
    kv_cache.apply_rope_and_store_kv,
    linear.apply_linear,
    attention.compute_attention,
    attention_weights.compute_attention_weights,
    sampling.sample_tokens,
    sampling.compute_logprobs,
)


class CpuBackend:
    attention_block_size = CPU_ATTENTION_BLOCK_SIZE

    def __init__(
        self, config: ModelConfig, capacity: Capacity, precision: Precision, thread_count: int, arena: Arena
    ) -> None:
        self.config, self.capacity, self.precision, self.arena = config, capacity, precision, arena
        head_size, self.cache_layout = get_head_size(config), select_cache_layout(config, precision)
        self.query_width = config.num_attention_heads * head_size
        self.query_dtype = TORCH_DTYPES[self.cache_layout.input_dtype]
        cache = arena.allocate_tensor((capacity.page_count, get_page_bytes(config, precision)), torch.uint8)
        self.cache = cache.numpy()
        self.inputs = StepInputs(config, capacity.max_num_batched_tokens, self.cache_layout, cache, arena)
        self.max_query_rows = self.inputs.query_block_tokens * config.num_attention_heads // config.num_key_value_heads
        scratch_bytes = max(
            linear.get_scratch_bytes(round_up(max(config.intermediate_size, config.hidden_size, self.query_width))),
            attention.get_scratch_bytes(max(self.max_query_rows, MAX_TILE_ROWS), head_size),
            sampling.get_scratch_bytes(config.vocab_size),
        )
        self.pool = ThreadPool(arena, thread_count, scratch_bytes)
        max_linear_count = 5 * config.attention_layer_count  # in one program
        self.cursors = arena.allocate_tensor((max_linear_count, thread_count, LINE_WORDS), torch.int64).numpy()
        self.cos_sin_cache = None
        if config.inv_freq:
            table = build_rotation_table(config, capacity.max_model_len, round_up(head_size))
            self.cos_sin_cache = arena.copy_tensor(table)
        self.logit_row_count, self.logit_row_indices = (
            arena.allocate_tensor((size,), torch.int64).numpy() for size in (1, capacity.max_logit_rows)
        )
        self.buffers: dict[Hashable, Tensor] = {}
        self.programs: dict[Hashable, tuple[Program, Tensor]] = {}
        self.recorded_ops: list[tuple[Op, tuple[Any, ...]]] = []
        self.attention_weights = torch.empty(0)
        for op in (*OPS, norm.apply_norm) if "encoder" in config.stacks else OPS:
            compile_function(op)

    def _get_buffer(self, key: Hashable, width: int, dtype: torch.dtype, row_count: int | None = None) -> Tensor:
        if key not in self.buffers:
            shape = row_count or self.capacity.max_num_batched_tokens, width
            self.buffers[key] = self.arena.allocate_tensor(shape, dtype)
        return self.buffers[key]

    def _get_queries(self, layer: int) -> Tensor:
        """Each layer has its own buffer, for `compute_attention_weights`."""
        return self._get_buffer(("queries", layer), self.query_width, self.query_dtype)

    # Loading

    def copy_table(self, table: Tensor) -> Tensor:
        return self.arena.copy_tensor(pad_dimension(table, 1))

    def pack_linear(self, layer: Linear, role: Role) -> Panels:
        layout = select_weight_layout(self.precision, find_exact_dtype(layer.weight), role)
        if role != "embedding":
            get_microkernel_address(layout)  # compiles it before the first request
        return pack_panels(self.arena, self.config, layer, role, layout)

    def get_tied_embedding(self, head: Panels) -> Panels | None:
        return None if head.layout.has_scales else head

    # The forward pass

    def run_forward(self, forward: Forward, batch: InputBatch, layer_count: int) -> Tensor:
        self.batch = batch
        self.inputs.load_batch(batch)
        if self.cache_layout.group_size > 1:  # only then does PV read a value beyond the last visible one
            for page in batch.new_pages:
                self.cache[page].fill(0)
        return self._replay_program((batch.stack, layer_count), lambda: forward(batch.stack, layer_count))

    def _replay_program(self, key: Hashable, record_ops: Callable[[], Tensor]) -> Tensor:
        if key not in self.programs:
            self.recorded_ops = []
            result = record_ops()
            self.programs[key] = Program(self.recorded_ops), result
        program, result = self.programs[key]
        self.cursors[:, :, 0] = 0
        self.pool.run_program(program, self.pool.thread_count)
        return result

    def embed_tokens(self, token_table: Panels, position_table: Tensor | None) -> Tensor:
        x = self._get_buffer("residual", token_table.k_size, torch.float32)
        operands = embedding.EmbeddingOp(
            step=self.inputs.address,
            token_table=get_address(token_table.weights),
            token_dtype=token_table.layout.weight_dtype,
            group_size=token_table.layout.group_size,
            column_count=token_table.layout.column_count,
            position_table=get_address(position_table),
            position_dtype=0 if position_table is None else DTYPE_CODES[position_table.dtype],
            width=token_table.k_size,
            output=get_address(x),
        )
        self.recorded_ops.append((embedding.embed_tokens, operands))
        return x

    def apply_norm(self, x: Tensor, norm_weights: Tensor) -> Tensor:
        operands = norm.NormOp(
            row_count=self.inputs.row_count.ctypes.data,
            rows=get_address(x),
            stride=x.shape[1],
            width=self.config.hidden_size,
            weight=get_address(norm_weights),
            bias=get_address(norm_weights[1]) if len(norm_weights) > 1 else 0,
            eps=self.config.norm_eps,
        )
        self.recorded_ops.append((norm.apply_norm, operands))
        return x

    def apply_linear(self, x: Tensor, layer: Panels, add_to: Tensor | None = None) -> Tensor:
        is_head, layout, y = layer.role == "head", layer.layout, add_to
        if y is None:  # only the down projection reads the up projection's output, so it is stored in the input dtype
            dtype = TORCH_DTYPES.get(layout.input_dtype, torch.bfloat16) if layer.role == "up" else torch.float32
            y = self._get_buffer(
                layer.role, layer.output_width, dtype, self.capacity.max_logit_rows if is_head else None
            )
        operands = linear.LinearOp(
            microkernel=get_microkernel_address(layout),
            unpacked_microkernel=get_microkernel_address(BFLOAT16_LAYOUT) if layout == PACKED_BFLOAT16 else 0,
            row_count=(self.logit_row_count if is_head else self.inputs.row_count).ctypes.data,
            row_indices=self.logit_row_indices.ctypes.data if is_head else 0,
            source=get_address(x),
            source_dtype=DTYPE_CODES[x.dtype],
            input_width=layer.input_width,
            k_size=layer.k_size,
            norm_weight=get_address(layer.norm_weight),
            norm_bias=get_address(layer.norm_bias),
            eps=self.config.norm_eps,
            input_dtype=layout.input_dtype,
            weights=get_address(layer.weights),
            panel_count=len(layer.weights),
            panel_bytes=layer.weights[0].nbytes,
            scales=get_address(layer.scales),
            zero_point_sums=get_address(layer.zero_point_sums),
            bias=get_address(layer.bias),
            activation=ACTIVATIONS[layer.activation],
            is_gated=layer.is_gated,
            accumulate=add_to is not None,
            output=get_address(y),
            output_dtype=DTYPE_CODES[y.dtype],
            output_width=layer.output_width,
            cursors=self.cursors[sum(op is linear.apply_linear for op, _ in self.recorded_ops)].ctypes.data,
        )
        self.recorded_ops.append((linear.apply_linear, operands))
        return y

    def apply_rope_and_store_kv(self, qkv: Tensor, layer: int, qk_norm_weights: Tensor | None) -> Tensor:
        return self._store_heads(qkv, layer, "qkv", qk_norm_weights)

    def store_cross_kv(self, kv: Tensor, layer: int) -> None:
        self._store_heads(kv, layer, "kv")

    def store_cross_queries(self, queries: Tensor, layer: int) -> Tensor:
        return self._store_heads(queries, layer, "query")

    def _store_heads(self, source: Tensor, layer: int, role: Role, qk_norm_weights: Tensor | None = None) -> Tensor:
        """Store the output of a projection with `role`, and return the layer's queries."""
        config, queries = self.config, self._get_queries(layer)
        self.inputs.register_layer(layer, queries)
        query_head_count = 0 if role == "kv" else config.num_attention_heads
        operands = kv_cache.RopeOp(
            step=self.inputs.address,
            layer=layer,
            source=get_address(source),
            source_width=source.shape[1],
            source_head_count=query_head_count + (0 if role == "query" else 2 * config.num_key_value_heads),
            query_head_count=query_head_count,
            norm_weights=get_address(qk_norm_weights),
            head_dim=config.head_dim,
            eps=config.norm_eps,
            cos_sin_cache=get_address(self.cos_sin_cache) if role == "qkv" else 0,
            scale=config.attention_scales[layer] * LOG2E,
        )
        self.recorded_ops.append((kv_cache.apply_rope_and_store_kv, operands))
        return queries

    def compute_attention(self, queries: Tensor, layer: int, position_bias: Tensor | None) -> Tensor:
        self.inputs.register_layer(layer, queries, position_bias)
        output = self._get_buffer("attn_output", round_up(self.query_width), queries.dtype)
        output[:, self.query_width :] = 0
        operands = attention.AttentionOp(
            self.inputs.address, layer, self.max_query_rows, get_address(output), output.shape[1]
        )
        self.recorded_ops.append((attention.compute_attention, operands))
        return output

    # Outputs

    def compute_logits(self, x: Tensor, rows: Sequence[int], head: Panels) -> Tensor:
        self.logit_row_count[0], self.logit_row_indices[: len(rows)] = len(rows), rows
        return self._replay_program("head", lambda: self.apply_linear(x, head))[: len(rows), : self.config.vocab_size]

    def compute_attention_weights(self, chunk_index: int, heads: NDArray[np.int64], positions: Sequence[int]) -> Tensor:
        chunk, kind = self.batch.chunks[chunk_index], self.config.get_attention_kind(int(heads[0, 0]))
        row_offset = self.batch.first_rows[chunk_index] - chunk.start
        rows = np.array([position + row_offset for position in positions])
        key_count = positions[-1] + 1 if kind == "decoder" else chunk.source.length if chunk.source else chunk.stop
        page_count = count_pages(key_count)
        shape = len(heads), len(positions), page_count * PAGE_SIZE
        if (size := shape[0] * shape[1] * shape[2]) > len(self.attention_weights):
            self.attention_weights = torch.empty(2 * size)
        operands = attention_weights.AttentionWeightsOp(
            self.inputs.address,
            heads.ctypes.data,
            len(heads),
            rows.ctypes.data,
            len(rows),
            page_count,
            get_address(self.attention_weights),
        )
        program = Program([(attention_weights.compute_attention_weights, operands)])
        self.pool.run_program(program, len(heads) * len(rows))
        return self.attention_weights.as_strided(shape, (shape[1] * shape[2], shape[2], 1))

    def sample_tokens(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> Tensor:
        records = ctypes.create_string_buffer(b"".join(map(pack_record, metadata)))
        token_ids = np.empty(len(metadata), np.int64)
        operands = sampling.SampleOp(
            get_address(logits),
            logits.stride(0),
            len(token_ids),
            logits.shape[1],
            ctypes.addressof(records),
            token_ids.ctypes.data,
        )
        self.pool.run_program(Program([(sampling.sample_tokens, operands)]), len(metadata))
        return torch.from_numpy(token_ids)

    def compute_logprobs(self, logits: Tensor, token_ids: Tensor, top_count: int) -> tuple[Tensor, Tensor]:
        shape = len(token_ids), 1 + top_count
        ids, logprobs = np.empty(shape, np.int64), np.empty(shape, np.float32)
        ids[:, 0] = token_ids.numpy()
        operands = sampling.LogprobsOp(
            get_address(logits),
            logits.stride(0),
            len(ids),
            logits.shape[1],
            top_count,
            ids.ctypes.data,
            logprobs.ctypes.data,
        )
        self.pool.run_program(Program([(sampling.compute_logprobs, operands)]), len(ids))
        return torch.from_numpy(ids), torch.from_numpy(logprobs)
