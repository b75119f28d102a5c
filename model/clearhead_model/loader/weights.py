"""Read the tensors of any architecture into one layout, so that backends do not depend on the architecture."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..config import Activation, ModelConfig, Stack
from ..models.architecture import AttentionNames
from ..models.positions import build_position_bias, build_sinusoidal_table, get_rotary_permutation
from .checkpoint import WeightSource


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # [width]
    bias: Tensor | None  # [width]; LayerNorm has one, RMSNorm none


@dataclass(frozen=True)
class Linear:
    """activation(norm(x) Wᵀ + bias). If gated, the first half of the outputs is activated and multiplies the second."""

    weight: Tensor  # [out, in]
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation | None = None
    is_gated: bool = False


def read_embedding(source: WeightSource) -> Tensor:
    table = read_token_table(source, source.architecture.embedding, source.architecture.head)
    return table if source.config.embedding_scale == 1 else table.float() * source.config.embedding_scale


def read_head(source: WeightSource) -> Linear:
    """It includes the decoder's final norm, or the norm of a masked language model's transform."""
    config, architecture = source.config, source.architecture
    table = read_token_table(source, architecture.head, architecture.embedding)
    bias = next((source.read(name, config.vocab_size) for name in architecture.head_biases if name in source), None)
    transform = architecture.head_transform
    norm_name = transform.norm if transform else architecture.stacks["decoder"].final_norm
    norm = read_norm(source, norm_name, config.logit_scale) if norm_name else None
    return Linear(table, None if bias is None else bias.float(), norm)


def read_token_table(source: WeightSource, name: str, tied_name: str) -> Tensor:
    """Return [vocab_size, hidden_size]. A tied checkpoint may store its table under either name."""
    config = source.config
    if config.tie_word_embeddings and f"{name}.weight" not in source and f"{tied_name}.weight" in source:
        name = tied_name
    return source.read(f"{name}.weight", config.vocab_size, config.hidden_size)


def read_position_table(source: WeightSource, stack: Stack) -> Tensor | None:
    """Return [max_model_len, hidden_size], with token type 0 added. With `has_token_types`, that of type 1 follows."""
    config, names = source.config, source.architecture.stacks[stack]
    if names.positions is None:
        return None
    name, offset = f"{names.positions}.weight", config.position_offset
    if source.architecture.has_sinusoidal_positions and name not in source:
        return build_sinusoidal_table(config.max_model_len, config.hidden_size)
    table = source.read(name, offset + config.max_model_len, config.hidden_size)[offset:]
    if names.token_types is None:
        return table
    token_types = source.read(f"{names.token_types}.weight", source.hf_config.type_vocab_size, config.hidden_size)
    return (token_types[:2, None].float() + table).flatten(0, 1)


def read_position_bias(source: WeightSource, stack: Stack) -> Tensor | None:
    if (name := source.architecture.stacks[stack].relative_bias) is None:
        return None
    hf_config, head_count = source.hf_config, source.config.num_attention_heads
    buckets = source.read(f"{name}.weight", hf_config.relative_attention_num_buckets, head_count)
    return build_position_bias(buckets, hf_config.relative_attention_max_distance, is_bidirectional=stack == "encoder")


def read_norm(source: WeightSource, name: str, scale: float = 1.0) -> Norm:
    width = source.config.hidden_size
    bias = source.read(f"{name}.bias", width).float() * scale if source.config.uses_layer_norm else None
    return Norm(source.read(f"{name}.weight", width).float() * scale, bias)


def read_linear(
    source: WeightSource, names: Sequence[str], output_sizes: Sequence[int], input_size: int, has_bias: bool
) -> Linear:
    """Concatenate the outputs of several modules. A single name stands for their fused matrix."""
    parts = list(zip(names, output_sizes if len(names) > 1 else [sum(output_sizes)], strict=True))
    if source.architecture.is_transposed:
        weights = [source.read(f"{name}.weight", input_size, output_size).T for name, output_size in parts]
    else:
        weights = [source.read(f"{name}.weight", output_size, input_size) for name, output_size in parts]
    biases = [source.read(f"{name}.bias", output_size).float() for name, output_size in parts if has_bias]
    return Linear(torch.cat(weights), torch.cat(biases) if biases else None)


def read_qkv(source: WeightSource, prefix: str, names: AttentionNames) -> Linear:
    """The outputs are [heads + 2 * kv_heads, head_dim], and the dimensions of a rotary pair are adjacent."""
    config, architecture = source.config, source.architecture
    query_size, key_size = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    has_bias, modules = architecture.get_bias_flags(source.hf_config)[0], [prefix + name for name in names.qkv]
    qkv = read_linear(source, modules, [query_size, key_size, key_size], config.hidden_size, has_bias)
    return select_outputs(qkv, get_qkv_permutation(config, architecture.is_qkv_interleaved))


def read_qk_norms(source: WeightSource, prefix: str, names: AttentionNames) -> Tensor | None:
    """Return [2, head_dim]: the weights of the RMSNorm of each query and key."""
    if names.qk_norms is None:
        return None
    weights = [source.read(f"{prefix}{name}.weight", source.config.head_dim) for name in names.qk_norms]
    return torch.stack(weights).float()[:, get_rotary_permutation(source.config)]


def select_outputs(linear: Linear, outputs: Tensor | slice) -> Linear:
    return Linear(linear.weight[outputs], None if linear.bias is None else linear.bias[outputs])


def get_qkv_permutation(config: ModelConfig, is_interleaved: bool) -> Tensor:
    head_count = config.num_attention_heads + 2 * config.num_key_value_heads
    rows = torch.arange(head_count * config.head_dim).view(head_count, config.head_dim)
    if is_interleaved:
        rows = rows.view(config.num_attention_heads, 3, config.head_dim).transpose(0, 1).flatten(0, 1)
    qk_head_count = config.num_attention_heads + config.num_key_value_heads
    return torch.cat([rows[:qk_head_count, get_rotary_permutation(config)], rows[qk_head_count:]]).flatten()
