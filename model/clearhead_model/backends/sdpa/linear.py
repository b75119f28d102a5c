"""Linear layers, with their norms and activations."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ...loader.weights import Linear, Norm
from ...models.activations import ACTIVATION_FUNCTIONS

DEFAULT_ROW_COUNT = 16  # oneDNN optimizes its layout for this row count, and accepts any other


def copy_to_device(layer: Linear, device: torch.device, dtype: torch.dtype) -> Linear:
    """Copy `layer`. On a CPU, reorder the weight to oneDNN's layout, which every product would otherwise repeat."""

    def copy_optional(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        return None if tensor is None else tensor.to(device, dtype, copy=True)

    weight = layer.weight.to(device, dtype, copy=True).contiguous()
    if device.type == "cpu" and is_onednn_supported(dtype):
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, DEFAULT_ROW_COUNT)
    norm = layer.norm and Norm(layer.norm.weight.to(device, copy=True), copy_optional(layer.norm.bias, torch.float32))
    return replace(layer, weight=weight, bias=copy_optional(layer.bias, dtype), norm=norm)


def is_onednn_supported(dtype: torch.dtype) -> bool:
    return torch._C._has_mkldnn and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())


def apply_norm(x: Tensor, norm: Norm, eps: float) -> Tensor:
    if norm.bias is None:
        return functional.rms_norm(x, list(norm.weight.shape), norm.weight, eps)
    return functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, eps)


def apply_linear(x: Tensor, layer: Linear, eps: float) -> Tensor:
    x = (apply_norm(x, layer.norm, eps) if layer.norm else x).to(layer.weight.dtype)
    y: Tensor
    if layer.weight.is_mkldnn:
        y = torch.ops.mkldnn._linear_pointwise.default(x, layer.weight, layer.bias, "none", [], "")
    else:
        y = functional.linear(x, layer.weight, layer.bias)
    if layer.activation and layer.is_gated:
        gate, up = y.chunk(2, -1)
        return ACTIVATION_FUNCTIONS[layer.activation](gate).mul_(up)
    return ACTIVATION_FUNCTIONS[layer.activation](y) if layer.activation else y
