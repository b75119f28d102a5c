"""The architecture-independent configuration of a model."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from .errors import CheckpointError

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
ArchitectureType = Literal["decoder", "encoder", "encoder-decoder"]
Stack = Literal["decoder", "encoder"]
AttentionKind = Literal["decoder", "cross", "encoder"]
Device = Literal["auto", "cpu", "cuda"]
Dtype = Literal["auto", "float32", "bfloat16", "float16", "int8"]
Kernels = Literal["auto", "torch", "triton"]

PAGE_SIZE = 64  # tokens in a page of the KV cache


def count_pages(token_count: int) -> int:
    return -(-token_count // PAGE_SIZE)


@dataclass(frozen=True)
class ModelConfig:
    """All attention layers of a model share one numbering, which head IDs and backends use: see `attention_layers`."""

    num_hidden_layers: int  # of the only stack, or of the decoder
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int  # rows of the embedding, padding included
    max_model_len: int  # of each stack
    norm_eps: float
    activation: Activation
    is_gated: bool
    uses_layer_norm: bool  # else RMSNorm
    tie_word_embeddings: bool
    attention_scales: tuple[float, ...]  # per attention layer: the factor of QKᵀ
    sliding_windows: tuple[int | None, ...]  # per attention layer; only a decoder-only model has any
    inv_freq: tuple[float, ...] = ()  # of the rotary embedding; empty if there is none
    parallel_residual: bool = False
    needs_float32: bool = False  # its attention scores are too large for 16 bits
    overflows_float16: bool = False  # its projections exceed 65504
    architecture: ArchitectureType = "decoder"
    num_encoder_layers: int = 0  # of an encoder-decoder
    is_post_norm: bool = False  # norms follow the residual additions
    has_token_types: bool = False  # the second text of a pair has its own embedding
    has_lm_head: bool = True
    position_offset: int = 0  # unused rows at the start of the stored position table
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    default_model_len: int | None = None  # the length in training, if relative positions allow longer inputs

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise CheckpointError(
                f"num_attention_heads={self.num_attention_heads} is not a multiple of "
                f"num_key_value_heads={self.num_key_value_heads}"
            )
        if 2 * len(self.inv_freq) > self.head_dim:
            raise CheckpointError(f"head_dim={self.head_dim} is too small for {len(self.inv_freq)} rotary pairs")
        if not 0 <= self.norm_eps < math.inf:
            raise CheckpointError(
                f"the norm epsilon in config.json is {self.norm_eps}, but must be finite and non-negative"
            )
        if not all(map(math.isfinite, self.inv_freq)):
            raise CheckpointError("rope_theta and the rope scaling in config.json give NaN or infinite frequencies")

    @cached_property
    def attention_layers(self) -> dict[AttentionKind, range]:
        """An encoder-decoder numbers the decoder's self-attention first, then its cross-attention, then the encoder."""
        count = self.num_hidden_layers
        if self.architecture != "encoder-decoder":
            return {self.architecture: range(count)}
        encoder_layers = range(2 * count, 2 * count + self.num_encoder_layers)
        return {"decoder": range(count), "cross": range(count, 2 * count), "encoder": encoder_layers}

    @property
    def stacks(self) -> list[Stack]:
        return [kind for kind in self.attention_layers if kind != "cross"]

    @property
    def attention_layer_count(self) -> int:
        return sum(map(len, self.attention_layers.values()))

    @property
    def cache_layer_count(self) -> int:
        """The layers of one page of the KV cache."""
        return self.num_hidden_layers + self.num_encoder_layers

    @property
    def pair_offset(self) -> int:
        """The row of the position table at which token type 1 begins."""
        return self.max_model_len if self.has_token_types else 0

    def count_layers(self, stack: Stack) -> int:
        return len(self.attention_layers.get(stack, ()))

    def get_attention_kind(self, layer: int) -> AttentionKind:
        return next(kind for kind, layers in self.attention_layers.items() if layer in layers)

    def get_cache_layer(self, layer: int) -> int:
        """Cross-attention reads only the source's pages, so it shares the indices of the decoder's self-attention."""
        return layer if layer < self.num_hidden_layers else layer - self.num_hidden_layers

    def count_row_weights(self, stack: Stack) -> int:
        """Return the matrix weights that a row of `stack` multiplies. The encoder projects the cross-attention keys."""
        query_width, kv_width = (
            2 * self.head_dim * count for count in (self.num_attention_heads, self.num_key_value_heads)
        )
        layer_width = query_width + kv_width + (2 + self.is_gated) * self.intermediate_size
        cross_width = len(self.attention_layers.get("cross", ())) * (query_width if stack == "decoder" else kv_width)
        return self.hidden_size * (self.count_layers(stack) * layer_width + cross_width)

    @property
    def layer_weight_count(self) -> int:
        """The number of weights in all layers' matrices."""
        return sum(map(self.count_row_weights, self.stacks))

    @property
    def row_bytes(self) -> int:
        """A token's memory during a step: its queries in every layer, for capture, and one layer's activations."""
        qkv_size = (self.num_attention_heads + 2 * self.num_key_value_heads) * self.head_dim
        return 4 * (
            self.attention_layer_count * self.num_attention_heads * self.head_dim
            + 2 * qkv_size
            + 4 * self.hidden_size
            + 3 * self.intermediate_size
        )
