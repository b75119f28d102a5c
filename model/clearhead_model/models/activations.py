"""The activations as torch ops."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

from ..config import Activation

ACTIVATION_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
