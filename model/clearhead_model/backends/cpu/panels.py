"""Pack a linear layer's weights into the microkernel's panels."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from ...config import ModelConfig
from ...loader.weights import Linear
from ..base import Role
from . import packed_bf16
from .arena import Arena
from .layouts import INT8, PACKED_BFLOAT16, TORCH_DTYPES, Layout, get_head_size, round_up
from .vector import WIDTH

HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6)
PACKING_BLOCK_ROWS = 16 * WIDTH  # bounds the temporary copies


def pad_dimension(tensor: Tensor, dim: int, part_count: int = 1, multiple: int = WIDTH) -> Tensor:
    """Zero-pad each of `part_count` equal parts of `dim` to a multiple of `multiple`."""
    dim %= tensor.ndim
    split = torch.unflatten(tensor, dim, (part_count, -1))
    padding = -split.shape[dim + 1] % multiple
    if not padding:
        return tensor
    return torch.nn.functional.pad(split, [0, 0] * (tensor.ndim - dim - 1) + [0, padding]).flatten(dim, dim + 1)


def pad_heads(tensor: Tensor, dim: int, config: ModelConfig) -> Tensor:
    return pad_dimension(tensor, dim, tensor.shape[dim] // config.head_dim, get_head_size(config))


@dataclass(frozen=True)
class Panels:
    role: Role
    layout: Layout
    weights: Tensor  # [panels, k_size / group_size, one step]
    input_width: int  # without padding
    scales: Tensor | None
    zero_point_sums: Tensor | None
    bias: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    activation: str | None
    is_gated: bool

    @property
    def k_size(self) -> int:
        return self.weights.shape[1] * self.layout.group_size

    @property
    def output_width(self) -> int:
        return len(self.weights) * self.layout.column_count // (2 if self.is_gated else 1)


def find_exact_dtype(weight: Tensor) -> torch.dtype:
    """Return the narrowest dtype that holds `weight` exactly. Some checkpoints store 16-bit weights as float32."""
    for dtype in (torch.bfloat16, torch.float16) if weight.dtype == torch.float32 else ():
        if all(block.to(dtype).float().equal(block) for block in torch.split(weight, WIDTH)):
            return dtype
    return weight.dtype


def pack_panels(arena: Arena, config: ModelConfig, linear: Linear, role: Role, layout: Layout) -> Panels:
    def arrange_outputs(outputs: Tensor) -> Tensor:
        """Pad each head separately, and interleave the panels of the gate and up projections."""
        if role in ("qkv", "query", "kv"):
            outputs = pad_heads(outputs, 0, config)
        if linear.is_gated:
            return torch.unflatten(pad_dimension(outputs, 0, 2), 0, (2, -1, WIDTH)).transpose(0, 1).flatten(0, 2)
        return outputs

    def copy_vector(vector: Tensor | None) -> Tensor | None:
        return None if vector is None else arena.copy_tensor(pad_dimension(vector, 0))

    matrix = arrange_outputs(pad_dimension(pad_heads(linear.weight, 1, config) if role == "out" else linear.weight, 1))
    column_count, k_size = round_up(len(matrix)), matrix.shape[1]
    step_count, dtype = k_size // layout.group_size, TORCH_DTYPES.get(layout.weight_dtype, torch.int8)
    shape = column_count // layout.column_count, step_count, layout.step_bytes // dtype.itemsize
    weights = arena.allocate_tensor(shape, dtype)
    scales = arena.allocate_tensor((column_count,), torch.float32) if layout.has_scales else None
    zero_point_sums = arena.allocate_tensor((column_count,), torch.int32) if layout == INT8 else None
    for start in range(0, column_count, PACKING_BLOCK_ROWS):
        rows = slice(start, start + PACKING_BLOCK_ROWS)
        block = pad_dimension(matrix[rows], 0)  # padding `matrix` would copy all of a token table
        if scales is not None:
            block, scales[rows] = quantize_rows(block) if layout == INT8 else packed_bf16.normalize_rows(block)
        if zero_point_sums is not None:
            zero_point_sums[rows] = 128 * block.sum(1, dtype=torch.int32)
        block = transpose_groups(block.to(dtype), layout)
        weights[start // layout.column_count : rows.stop // layout.column_count] = (
            packed_bf16.pack_steps(block) if layout == PACKED_BFLOAT16 else block
        )
    bias = None if linear.bias is None else copy_vector(arrange_outputs(linear.bias))
    norm_weight, norm_bias = (
        (copy_vector(linear.norm.weight), copy_vector(linear.norm.bias)) if linear.norm else (None, None)
    )
    input_width = linear.weight.shape[1]
    return Panels(
        role,
        layout,
        weights,
        input_width,
        scales,
        zero_point_sums,
        bias,
        norm_weight,
        norm_bias,
        linear.activation,
        linear.is_gated,
    )


def transpose_groups(rows: Tensor, layout: Layout) -> Tensor:
    """Rearrange [panels * column_count, k_size] to [panels, k_size / group_size, column_count * group_size].

    Each group is copied as one integer, which is up to 20 times as fast as a copy with `group_size` innermost.
    """
    groups = rows.contiguous().view(torch.uint8).numpy().view(f"u{layout.group_size * rows.itemsize}")
    steps = groups.reshape(-1, layout.column_count, groups.shape[1]).transpose(0, 2, 1).copy()
    return torch.from_numpy(steps).view(rows.dtype)


def quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 rows and their scales, after the inverse of the inputs' Hadamard rotation."""
    rotated = (rows.float().reshape(-1, WIDTH) @ (HADAMARD / WIDTH)).view(rows.shape)
    scales = rotated.abs().amax(1).clamp(min=1e-30) / 127
    return (rotated / scales[:, None]).round().to(torch.int8), scales
