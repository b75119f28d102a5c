"""Compile every kernel ahead of time, without a GPU: the interpreter accepts code that the compiler rejects."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from triton_shapes import CAPACITY, SOURCES

pytestmark = pytest.mark.slow

pytest.importorskip("triton")

KERNEL_NAMES = {
    *("embedding", "norm", "qkv", "linear", "rope", "attention", "residual"),
    *("group_maxima", "sample", "logprobs", "scores", "span_sums"),
}


def compile_model(name, dtype, capability, max_rows):
    """Return each kernel's name, and whether it fits in the shared memory of `capability`.

    `name` is a key of SOURCES, or the directory of a checkpoint.
    """
    from loadtests.offline_target import SHARED_MEMORY_BYTES, activate_offline_target

    from clearhead_model.backends.cuda.backend import TritonBackend
    from clearhead_model.loader.checkpoint import Checkpoint
    from clearhead_model.models.transformer import Transformer

    source, limit = SOURCES.get(name) or Checkpoint(Path(name)), SHARED_MEMORY_BYTES[capability]
    capacity = replace(CAPACITY, max_num_batched_tokens=max_rows, max_logit_rows=min(max_rows, CAPACITY.max_logit_rows))
    backend = TritonBackend(source.config, capacity, activate_offline_target(capability, limit), getattr(torch, dtype))
    model = Transformer(source, backend)
    kernels = backend.graphs.compile_kernels(backend.list_launches(model.forward, model.head), os.cpu_count())
    return [(kernel.name.removesuffix("_kernel"), kernel.metadata.shared <= limit) for kernel in kernels]


def compile_in_subprocess(*cases):
    """Return the kernel names. This process may have imported Triton as an interpreter, which cannot be undone."""
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, __file__, json.dumps(cases)], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = json.loads(result.stdout)
    assert [name for name, fits in kernels if not fits] == []
    return {name for name, _ in kernels}


def test_every_kernel_compiles_for_ampere_and_hopper():
    cases = [("qk_norm", "float32", 80, 2), ("rms_norm", "bfloat16", 90, 2)]
    assert compile_in_subprocess(*cases) == KERNEL_NAMES


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [80, 86, 90])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "bfloat16") for name in ("smollm2", "qwen3", "llama_1b", "wide_heads")),
        *((name, "float32") for name in ("gpt2", "qwen3")),
        ("smollm2", "float16"),
    ],
)
def test_every_tile_compiles_and_fits_in_shared_memory(name, dtype, capability):
    compiled_names = compile_in_subprocess((name, dtype, capability, CAPACITY.max_num_batched_tokens))
    assert len(KERNEL_NAMES - compiled_names) == 1  # qkv or rope


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [80, 86, 90])
@pytest.mark.parametrize(
    ("family", "dtype", "config"),
    [
        ("bert", "float16", {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}),
        ("t5", "bfloat16", {"d_model": 512, "num_heads": 8, "d_kv": 64, "d_ff": 2048}),
        ("t5", "float32", {"d_model": 512, "num_heads": 8, "d_kv": 64, "d_ff": 2048}),
        ("marian", "bfloat16", {"d_model": 256}),
    ],
)
def test_every_tile_of_an_encoder_compiles_and_fits_in_shared_memory(tmp_path, family, dtype, config, capability):
    from encoder_models import create_encoder_checkpoint  # imports transformers, which the subprocess does not need

    directory = create_encoder_checkpoint(tmp_path, family, **config)
    compiled_names = compile_in_subprocess((directory, dtype, capability, CAPACITY.max_num_batched_tokens))
    assert KERNEL_NAMES - compiled_names == {"rope", "span_sums"}


if __name__ == "__main__":
    print(json.dumps([kernel for case in json.loads(sys.argv[1]) for kernel in compile_model(*case)]))
