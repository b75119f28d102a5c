"""The interface of a backend."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, Self, TypeVar, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..config import ModelConfig, Stack
from ..loader.weights import Linear
from ..params import SamplingMetadata
from ..runner.input_batch import InputBatch

Packed = TypeVar("Packed")  # a backend's representation of a linear layer
Precision = Literal["float32", "bfloat16", "float16", "int8"]
Role = Literal["qkv", "query", "kv", "out", "up", "down", "head", "embedding"]  # "query", "kv": of cross-attention
Forward = Callable[[Stack, int], Tensor]  # `Transformer.forward`

MAX_NUM_SEQS = 256
CPU_ATTENTION_BLOCK_SIZE = 1 << 19  # attention weights per block, which should fit in the CPU caches
GPU_ATTENTION_BLOCK_SIZE = 1 << 23


class Throughput(NamedTuple):
    """Nominal rates per second, from which the scheduler estimates a step's duration. The defaults are a GPU's."""

    multiply_adds: float = 3e13  # multiply-adds in matrix products
    kv_cache_values: float = 2e11  # values read from the KV cache
    elementwise_ops: float = 3e10  # elementwise operations on logits and attention weights

    @classmethod
    def from_cores(cls, multiply_adds_per_core: float, thread_count: int) -> Self:
        """Four cores saturate the memory bus, and attention weights are reduced on one core."""
        return cls(multiply_adds_per_core * thread_count, 8e9 * min(thread_count, 4), 1e9)


class MemoryEstimate(NamedTuple):
    weight_bytes: int  # on a CPU
    page_bytes: int  # per page of the KV cache


class Sizing(Protocol):
    """A backend's `sizing` module, whose estimates are needed before the backend is constructed."""

    def estimate_memory(
        self, config: ModelConfig, precision: Precision, stored_dtype: torch.dtype
    ) -> MemoryEstimate: ...

    def estimate_throughput(self, precision: Precision, thread_count: int) -> Throughput:
        """Return the rates on a CPU."""


@dataclass(frozen=True)
class Capacity:
    max_model_len: int
    page_count: int
    max_num_batched_tokens: int  # in one step
    max_logit_rows: int  # in one call of `compute_logits`
    throughput: Throughput = field(default_factory=Throughput)

    @property
    def max_num_seqs(self) -> int:
        """The limit on running requests. It reserves half of a step's tokens for prefill."""
        return min(self.max_num_batched_tokens // 2, MAX_NUM_SEQS)


class Backend(Protocol[Packed]):
    attention_block_size: int  # how many values a call of `compute_attention_weights` should return

    def copy_table(self, table: Tensor) -> Tensor:
        """Return a copy of a [rows, width] table in the backend's memory."""

    def pack_linear(self, linear: Linear, role: Role, /) -> Packed: ...

    def get_tied_embedding(self, head: Packed) -> Packed | None:
        """Return `head` for use as the embedding, or None if `embed_tokens` cannot read its layout."""

    def run_forward(self, forward: Forward, batch: InputBatch, layer_count: int) -> Tensor:
        """Run `forward(batch.stack, layer_count)`, which calls only the next seven ops, so it can be replayed.

        Return the float32 residual stream, whose rows and columns may be padded. The caller may overwrite it.
        """

    def embed_tokens(self, token_table: Packed, position_table: Tensor | None) -> Tensor:
        """Return the residual stream. `batch.position_ids` selects the rows of `position_table`."""

    def apply_norm(self, x: Tensor, norm_weights: Tensor) -> Tensor:
        """Normalize the residual stream. `norm_weights` has the row of the weight and, for LayerNorm, of the bias."""

    def apply_linear(self, x: Tensor, layer: Packed, add_to: Tensor | None = None) -> Tensor: ...

    def apply_rope_and_store_kv(self, qkv: Tensor, layer: int, qk_norm_weights: Tensor | None) -> Tensor:
        """Normalize and rotate queries and keys, write keys and values to the cache, and return the queries."""

    def store_cross_kv(self, kv: Tensor, layer: int) -> None:
        """In the encoder's pass, write the keys and values of the cross-attention `layer` to the source's pages."""

    def store_cross_queries(self, queries: Tensor, layer: int) -> Tensor:
        """In the decoder's pass, keep the queries of the cross-attention `layer`, and return them."""

    def compute_attention(self, queries: Tensor, layer: int, position_bias: Tensor | None) -> Tensor:
        """Return softmax(QKᵀ + bias)V over each row's visible keys, and zeros for ablated heads.

        Cross-attention sees the whole of its chunk's `source`. `position_bias` is [heads, width], at the column
        `key - query + width // 2`, clamped. Its first and its last PAGE_SIZE columns are constant.
        """

    def compute_attention_weights(self, chunk_index: int, heads: NDArray[np.int64], positions: Sequence[int]) -> Tensor:
        """Return softmax(QKᵀ) of the last forward pass, for `heads` ([n, (layer, head)]) at ascending `positions`.

        The heads are of one kind. The result is [n, positions, keys], where `keys` extends to the end of a page: the
        last position's for a decoder's self-attention, else the source's last. Masked keys are exactly 0. The caller
        may overwrite the result, which is valid until the next call.
        """

    def compute_logits(self, x: Tensor, rows: Sequence[int], head: Packed) -> Tensor:
        """Return the float32 logits of `rows` of the residual stream `x`. `head` may lack a norm, or have a bias."""

    def sample_tokens(self, logits: Tensor, metadata: Sequence[SamplingMetadata], /) -> Tensor:
        """Return a token ID per row, or -1 for a row without a finite logit."""

    def compute_logprobs(self, logits: Tensor, token_ids: Tensor, top_count: int, /) -> tuple[Tensor, Tensor]:
        """Return token IDs and logprobs, both [rows, 1 + top_count]: `token_ids`, then each row's top tokens.

        The ID is -1 where a row has too few finite logits.
        """


@runtime_checkable
class AsyncBackend(Protocol):
    """The extra methods of a backend whose ops are asynchronous, so that steps can overlap.

    Its forward pass allocates no device memory, and resolves the placeholders of `batch.get_placeholder`.
    """

    previous_token_ids: Tensor  # [max_num_seqs]: the tokens that the previous step sampled, in order

    def record_event(self) -> Callable[[], None]:
        """Return a function that waits for everything that has been enqueued so far."""

    def sum_attention_spans(self, spans: Mapping[int, Sequence[int]]) -> Tensor:
        """For each chunk index in `spans`, sum the attention weights of the chunk's last row over its spans.

        A value of `spans` is `start, stop` for each of at most MAX_FUSED_SPANS spans. The result is [len(spans),
        layers * heads, columns]. The column after a chunk's last span sums the positions that are in none of them.
        Only a decoder-only model calls it, for chunks without a sparse pattern.
        """
