"""What is computed from an encoder's residual stream. Each op covers one request, so its bits ignore the batch."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..loader.checkpoint import WeightSource
from ..loader.weights import read_linear
from ..params import PoolingMode, PoolingParams
from .activations import ACTIVATION_FUNCTIONS
from .architecture import TransformNames

States = Any  # a float32 tensor or NumPy array


class MaskTransform:
    """The dense layer and the activation before a masked language model's head, which has the norm."""

    def __init__(self, source: WeightSource, names: TransformNames, copy_table: Callable[[Tensor], Tensor]) -> None:
        self.width = width = source.config.hidden_size
        dense = read_linear(source, [names.dense], [width], width, has_bias=True)
        assert dense.bias is not None
        self.weight, self.bias = copy_table(dense.weight.float())[:, :width], copy_table(dense.bias[None])[0, :width]
        self.activation = ACTIVATION_FUNCTIONS[names.activation or source.config.activation]

    def transform_rows(self, x: Tensor, rows: Iterable[int]) -> None:
        """Overwrite `rows` of the residual stream `x`."""
        for row in rows:
            x[row, : self.width] = self.activation(torch.addmv(self.bias, self.weight, x[row, : self.width].clone()))


def pool_states(states: States, params: PoolingParams) -> States:
    """[tokens, hidden_size] to [len(params.modes) * hidden_size]. The result may be a view of `states`."""
    vectors = [reduce_states(states[params.start :], mode, params.start) for mode in params.modes]
    return vectors[0] if len(vectors) == 1 else get_namespace(states).concat(vectors)


def get_namespace(states: States) -> ModuleType:
    return torch if isinstance(states, Tensor) else np


def reduce_states(states: States, mode: PoolingMode, start: int) -> States:
    namespace = get_namespace(states)
    match mode:
        case "cls":
            return states[0]
        case "lasttoken":
            return states[-1]
        case "max":
            return namespace.amax(states, 0)
        case "mean":
            return states.mean(0)
        case "mean_sqrt_len_tokens":
            return states.sum(0) / len(states) ** 0.5
        case "weightedmean":  # by position, from 1
            weights = namespace.arange(start + 1, start + 1 + len(states), dtype=states.dtype, device=states.device)
            return (states * weights[:, None]).sum(0) / weights.sum()
