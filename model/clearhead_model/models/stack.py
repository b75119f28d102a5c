"""The weights of an encoder or a decoder, in a backend's memory.

A pre-norm model's norms are fused into the linear layers that follow them. A post-norm model's are `post_norm` tables.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..backends.base import Backend
from ..config import Stack
from ..loader import weights
from ..loader.checkpoint import WeightSource
from .architecture import AttentionNames


@dataclass(frozen=True)
class Attention[Packed]:
    index: int  # among the model's attention layers
    projection: Packed  # to queries, keys and values; in cross-attention, to queries only
    source_projection: Packed | None  # in cross-attention, from the encoder's output to keys and values
    qk_norm_weights: Tensor | None
    out: Packed
    post_norm: Tensor | None


@dataclass(frozen=True)
class Layer[Packed]:
    attention: Attention[Packed]
    cross_attention: Attention[Packed] | None
    up: Packed
    down: Packed
    post_norm: Tensor | None


@dataclass(frozen=True)
class StackWeights[Packed]:
    position_table: Tensor | None
    position_bias: Tensor | None
    embedding_norm: Tensor | None
    layers: list[Layer[Packed]]
    final_norm: Tensor | None  # of an encoder; the head has the decoder's


class StackLoader[Packed]:
    """Packs each matrix as soon as it is read, so that only one is held twice."""

    def __init__(self, source: WeightSource, backend: Backend[Packed], stack: Stack) -> None:
        self.source, self.config, self.backend, self.stack = source, source.config, backend, stack
        self.names = source.architecture.stacks[stack]
        _, self.has_out_bias, self.has_mlp_bias = source.architecture.get_bias_flags(source.hf_config)

    def load_stack(self) -> StackWeights[Packed]:
        return StackWeights(
            position_table=self._copy_table(weights.read_position_table(self.source, self.stack)),
            position_bias=self._copy_table(weights.read_position_bias(self.source, self.stack)),
            embedding_norm=self._load_norm(self.names.embedding_norm),
            layers=[self._load_layer(index) for index in range(self.config.count_layers(self.stack))],
            final_norm=self._load_norm(self.names.final_norm if self.stack == "encoder" else None),
        )

    def _load_layer(self, index: int) -> Layer[Packed]:
        source, config, names, prefix = self.source, self.config, self.names, self.names.layer.format(index)
        attention = self._load_attention(prefix, names.attention, config.attention_layers[self.stack][index])
        cross_attention = None
        if names.cross_attention:
            cross_attention = self._load_attention(
                prefix, names.cross_attention, config.attention_layers["cross"][index]
            )
        pre_norm, post_norm = self._load_sublayer_norms(prefix + names.mlp_norm)
        up_names = [prefix + name for name in names.get_up_names(config)]
        width, has_bias = config.intermediate_size, self.has_mlp_bias
        up = weights.read_linear(source, up_names, [width] * len(up_names), config.hidden_size, has_bias)
        up = replace(up, norm=pre_norm, activation=config.activation, is_gated=config.is_gated)
        down = weights.read_linear(source, [prefix + names.down], [config.hidden_size], width, has_bias)
        pack_linear = self.backend.pack_linear
        return Layer(attention, cross_attention, pack_linear(up, "up"), pack_linear(down, "down"), post_norm)

    def _load_attention(self, prefix: str, names: AttentionNames, index: int) -> Attention[Packed]:
        source, config, pack_linear = self.source, self.config, self.backend.pack_linear
        pre_norm, post_norm = self._load_sublayer_norms(prefix + names.norm)
        qkv, query_size = weights.read_qkv(source, prefix, names), config.num_attention_heads * config.head_dim
        if config.get_attention_kind(index) == "cross":
            projection = pack_linear(replace(weights.select_outputs(qkv, slice(query_size)), norm=pre_norm), "query")
            source_projection = pack_linear(weights.select_outputs(qkv, slice(query_size, None)), "kv")
        else:
            projection, source_projection = pack_linear(replace(qkv, norm=pre_norm), "qkv"), None
        qk_norm_weights = self._copy_table(weights.read_qk_norms(source, prefix, names))
        out = weights.read_linear(source, [prefix + names.out], [config.hidden_size], query_size, self.has_out_bias)
        return Attention(index, projection, source_projection, qk_norm_weights, pack_linear(out, "out"), post_norm)

    def _load_sublayer_norms(self, name: str) -> tuple[weights.Norm | None, Tensor | None]:
        """Return the pre-norm and the post-norm, of which a model has one."""
        return (
            (None, self._load_norm(name)) if self.config.is_post_norm else (weights.read_norm(self.source, name), None)
        )

    def _load_norm(self, name: str | None) -> Tensor | None:
        if name is None:
            return None
        norm = weights.read_norm(self.source, name)
        return self.backend.copy_table(torch.stack([norm.weight] if norm.bias is None else [norm.weight, norm.bias]))

    def _copy_table(self, table: Tensor | None) -> Tensor | None:
        return None if table is None else self.backend.copy_table(table)
