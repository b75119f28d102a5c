"""The Triton backend on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch
from engine_cases import CAPACITY
from tiny_models import VOCAB_SIZE

pytest.importorskip("triton")

from clearhead_model.backends.cuda.backend import TritonBackend
from clearhead_model.backends.cuda.device import query_device
from clearhead_model.loader.checkpoint import Checkpoint
from clearhead_model.models.transformer import Transformer
from clearhead_model.runner.model_runner import ModelRunner

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")


def require_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.cuda)


def mark_exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def create_backend(config, capacity, dtype=torch.float32):
    """Every float buffer starts as NaN, which exposes uninitialized reads."""
    backend = TritonBackend(config, capacity, query_device(DEVICE), dtype)
    for name, value in (vars(backend) | backend.outputs | vars(backend.sampling)).items():
        if torch.is_tensor(value) and value.is_floating_point() and name != "cos_sin_cache":
            value.fill_(torch.nan)
    return backend


def load_triton_runner(directory, dtype=torch.float32, capacity=CAPACITY):
    source = Checkpoint(directory)
    return ModelRunner(Transformer(source, create_backend(source.config, capacity, dtype)), capacity, VOCAB_SIZE)


def forbid_compilation(monkeypatch):
    monkeypatch.setattr(
        "triton.knobs.runtime.jit_cache_hook", lambda **kernel: pytest.fail(f"compiled {kernel['repr']}")
    )
