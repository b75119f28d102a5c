"""A fake GPU that needs no CUDA.

torch's FakeTensor has no values, and a step branches on values. These are CPU tensors that report the device "cuda",
so results can be compared too. The device rules are stricter than CUDA's: indices must be on the device too.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda")
SYNCHRONIZING_OPS = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal"}


class WrongDeviceError(AssertionError):
    pass


class FakeGpuTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device = CUDA


@dataclass
class DeviceCalls:
    uploads: int = 0
    downloads: int = 0
    attention: list = field(default_factory=list)  # per SDPA call: queries, keys, values, mask


class FakeGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = DeviceCalls()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name == "pin_memory":
            return args[0]
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if type(leaf) in (Tensor, FakeGpuTensor)]
        from_gpu = any(type(tensor) is FakeGpuTensor for tensor in tensors)
        devices = [torch.device(leaf) for leaf in leaves if isinstance(leaf, torch.device) or is_device_name(leaf)]
        to_gpu = devices[0].type == "cuda" if devices else from_gpu and name != "cpu"
        if from_gpu and name in ("numpy", "__array__"):
            raise WrongDeviceError("NumPy cannot read a tensor on the GPU")
        if from_gpu and any(type(tensor) is Tensor and tensor.ndim for tensor in tensors):
            raise WrongDeviceError(f"{name} got tensors on both devices")
        self.calls.uploads += to_gpu and not from_gpu and name in ("to", "tensor", "as_tensor")
        self.calls.downloads += from_gpu and (name in SYNCHRONIZING_OPS or not to_gpu)
        if func is scaled_dot_product_attention:
            self.calls.attention.append(args)
            args = tree_map_only(
                FakeGpuTensor, lambda tensor: tensor.as_subclass(Tensor), args
            )  # it reads their device

        args = [replace_device_with_cpu(argument) for argument in args]
        result = func(*args, **{key: replace_device_with_cpu(value) for key, value in kwargs.items()})
        if not (from_gpu or to_gpu):
            return result
        tensor_type = FakeGpuTensor if to_gpu else Tensor
        return tree_map_only(
            Tensor, lambda tensor: tensor if type(tensor) is tensor_type else tensor.as_subclass(tensor_type), result
        )


def is_device_name(value):
    return isinstance(value, str) and value in ("cpu", "cuda")


def replace_device_with_cpu(argument):
    return "cpu" if isinstance(argument, torch.device) or is_device_name(argument) else argument
