"""Position encodings that are computed: rotary (RoPE), sinusoidal, and T5's relative bias.

For RoPE, the loader permutes each head so that a pair's dimensions are adjacent.
"""

import math

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..config import PAGE_SIZE, ModelConfig, count_pages
from ..errors import CheckpointError
from .architecture import HfConfig

STATIC_ROPE_TYPES = "linear", "llama3", "yarn"  # their frequencies do not depend on the sequence length


def compute_inv_freq(hf_config: HfConfig, head_dim: int) -> tuple[float, ...]:
    """Compute in float32, as in training: at large positions, the rounding affects the result."""
    parameters = hf_config.rope_parameters
    rope_type = parameters["rope_type"]
    if rope_type == "default":  # transformers defines this one per model, not in ROPE_INIT_FUNCTIONS
        rotary_dim = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
        return tuple((1.0 / parameters["rope_theta"] ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim)).tolist())
    if rope_type not in STATIC_ROPE_TYPES:
        raise CheckpointError(f"the rope scaling {rope_type!r} is not implemented")
    inv_freq, attention_factor = ROPE_INIT_FUNCTIONS[rope_type](hf_config)
    if attention_factor != 1:
        raise CheckpointError(
            f"the rope scaling {rope_type!r} is not implemented for attention_factor={attention_factor:g}, only for 1"
        )
    return tuple(inv_freq.tolist())


def build_cos_sin_cache(config: ModelConfig, max_model_len: int, pair_count: int) -> Tensor:
    """Return [max_model_len, pair_count, (cos, sin)]. Pairs beyond `config.inv_freq` have the angle 0."""
    angles = torch.zeros(max_model_len, pair_count)
    angles[:, : len(config.inv_freq)] = torch.arange(max_model_len)[:, None] * torch.tensor(config.inv_freq)
    return torch.stack([angles.cos(), angles.sin()], -1)


def build_rotation_table(config: ModelConfig, max_model_len: int, width: int) -> Tensor:
    """Return [max_model_len, 2, width], where RoPE at position p is x * table[p, 0] + swap_pairs(x) * table[p, 1]."""
    cos, sin = build_cos_sin_cache(config, max_model_len, width // 2).unbind(-1)
    return torch.stack([torch.stack([cos, cos], -1), torch.stack([-sin, sin], -1)], 1).flatten(2)


def get_rotary_permutation(config: ModelConfig) -> Tensor:
    """Checkpoints pair dimension i with i + rotary_dim / 2. Permuting queries and keys alike preserves QKᵀ."""
    rotary_dim = 2 * len(config.inv_freq)
    permutation = torch.arange(config.head_dim)
    permutation[:rotary_dim] = torch.arange(rotary_dim).view(2, rotary_dim // 2).T.flatten()
    return permutation


def build_sinusoidal_table(max_model_len: int, width: int) -> Tensor:
    """Return [max_model_len, width] in Marian's layout: all sines, then all cosines."""
    exponents = torch.arange(0, width, 2, dtype=torch.float64) / width
    angles = torch.arange(max_model_len)[:, None] / 10000**exponents
    return torch.cat([angles.sin(), angles.cos()[:, : width // 2]], 1).float()


def build_position_bias(buckets: Tensor, max_distance: int, is_bidirectional: bool) -> Tensor:
    """Expand T5's [buckets, heads] to the [heads, width] of `Backend.compute_attention`.

    Half of a direction's buckets are one distance each, and the others grow geometrically up to `max_distance`.
    """
    half_width = (count_pages(max_distance) + 1) * PAGE_SIZE
    offsets = torch.arange(-half_width, half_width)  # of the key from the query
    count = len(buckets) // 2 if is_bidirectional else len(buckets)
    distances, exact_count = offsets.abs() if is_bidirectional else offsets.neg().clamp(min=0), count // 2
    fractions = (distances.clamp(min=exact_count) / exact_count).log() / math.log(max_distance / exact_count)
    far_indices = (exact_count + (fractions * (count - exact_count)).long()).clamp(max=count - 1)
    indices = torch.where(distances < exact_count, distances, far_indices) + count * (offsets > 0) * is_bidirectional
    return buckets[indices].T.float().contiguous()
