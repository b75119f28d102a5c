"""What follows pooling: sentence-transformers' modules, and the head of a sequence classifier.

Each takes the vector of one input, so that its result does not depend on the batch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from .params import PoolingMode

Vector = NDArray[np.float32]
VectorFunction = Callable[[Vector], Vector]

MIN_NORM = 1e-12  # as in `torch.nn.functional.normalize`


def apply_sigmoid(vector: Vector) -> Vector:
    return np.exp(-np.logaddexp(0, -vector))


def apply_softmax(vector: Vector) -> Vector:
    weights: Vector = np.exp(vector - vector.max())
    return weights / weights.sum()


def normalize_vector(vector: Vector) -> Vector:
    return vector / max(float(np.dot(vector, vector)) ** 0.5, MIN_NORM)


ACTIVATIONS: dict[str, VectorFunction] = {
    "identity": lambda vector: vector,
    "relu": lambda vector: np.maximum(vector, 0),
    "sigmoid": apply_sigmoid,
    "softmax": apply_softmax,
    "tanh": np.tanh,
}


@dataclass(frozen=True)
class Dense:
    weight: Vector  # [output, input]
    bias: Vector | None
    activation: str = "identity"  # a key of ACTIVATIONS

    def __call__(self, vector: Vector) -> Vector:
        product: Vector = np.vecdot(self.weight, vector)  # `@` would wake BLAS threads, which compete with the kernels
        return ACTIVATIONS[self.activation](product if self.bias is None else product + self.bias)


@dataclass(frozen=True)
class TextSettings:
    """How sentence-transformers prepares a text."""

    max_seq_length: int | None = None
    do_lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # prefixes, by name
    default_prompt: str = ""


@dataclass(frozen=True)
class Embedder:
    pooling_modes: tuple[PoolingMode, ...]
    dimensions: int  # after the last module
    include_prompt: bool = True
    modules: tuple[VectorFunction, ...] = ()
    truncate_dim: int | None = None

    def compute_embedding(self, pooled: Vector, dimensions: int | None) -> Vector:
        """A unit vector stays one with `dimensions`, as in OpenAI's API. `truncate_dim` only slices."""
        for module in self.modules:
            pooled = module(pooled)
        if dimensions is None or dimensions == self.dimensions:
            return pooled[: dimensions or self.truncate_dim]
        is_normalized = self.modules[-1:] == (normalize_vector,)
        return normalize_vector(pooled[:dimensions]) if is_normalized else pooled[:dimensions]


@dataclass(frozen=True)
class Classifier:
    dense: Dense
    output: Dense
    labels: tuple[str, ...]
    score_activation: Literal["identity", "sigmoid", "softmax"]

    def compute_logits(self, first_state: Vector) -> Vector:
        return self.output(self.dense(first_state))
