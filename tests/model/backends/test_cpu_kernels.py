"""The CPU kernels against the torch backend, on generated shapes, with guard regions around every buffer."""

import ctypes
import mmap
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import stack_cases
import torch
from encoder_models import create_encoder_checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import (
    CAPACITY,
    RandomSource,
    assert_logprobs_match,
    logit_rows,
    random_sources,
    run_sequences,
    sampling_cases,
    sequence_lists,
)

from clearhead_model.backends.cpu import target
from clearhead_model.backends.cpu.arena import Arena
from clearhead_model.backends.cpu.backend import CpuBackend
from clearhead_model.backends.sdpa import SdpaBackend
from clearhead_model.config import PAGE_SIZE, ModelConfig
from clearhead_model.interventions import Interventions, SparsePattern
from clearhead_model.loader.checkpoint import Checkpoint
from clearhead_model.loader.weights import Linear
from clearhead_model.models.transformer import Transformer
from clearhead_model.params import SamplingMetadata
from clearhead_model.runner.input_batch import Chunk, InputBatch

pytestmark = pytest.mark.skipif(not target.SUPPORTED, reason="the kernels need AVX2 or NEON")

POISON = 0xFF  # NaN in every float format, which exposes uninitialized reads
ONE_LAYER_CONFIG = ModelConfig(1, 64, 64, 1, 1, 64, 128, PAGE_SIZE, 1e-5, "silu", False, False, True, (1.0,), (None,))


class GuardedArena(Arena):
    """Each buffer is filled with NaN, preceded by poison bytes, and followed by an unreadable page."""

    def __init__(self):
        super().__init__()
        self.guards = []

    def allocate_bytes(self, size):
        page = mmap.PAGESIZE
        usable = page + size + -size % page
        block = torch.frombuffer(mmap.mmap(-1, usable + page), dtype=torch.uint8).fill_(POISON)
        if sys.platform != "win32":
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.data_ptr() + usable), page, 0) == 0
        start = usable - size - -size % 8
        self.blocks.append(block)
        self.guards += [block[:start], block[start + size : usable]]
        return block[start : start + size]

    def are_guards_intact(self):
        return all((guard == POISON).all() for guard in self.guards)


def run_kernels(source, sequences, chunk_size, precision, thread_count):
    arena = GuardedArena()
    results = run_sequences(
        source, CpuBackend(source.config, CAPACITY, precision, thread_count, arena), sequences, chunk_size
    )
    assert arena.are_guards_intact()
    return results


def create_sdpa_backend(config):
    return SdpaBackend(config, CAPACITY, torch.device("cpu"), torch.float32)


@settings(max_examples=40)
@given(random_sources(), sequence_lists, st.sampled_from([13, 64, 101]), st.integers(1, 4))
@pytest.mark.slow
def test_float32_matches_torch(source, sequences, chunk_size, thread_count):
    expected = run_sequences(source, create_sdpa_backend(source.config), sequences, 100)
    for (logits, weights), (expected_logits, expected_weights) in zip(
        run_kernels(source, sequences, chunk_size, "float32", thread_count), expected, strict=True
    ):
        torch.testing.assert_close(logits, expected_logits, atol=1e-4, rtol=0)
        torch.testing.assert_close(weights, expected_weights, atol=1e-5, rtol=0)
        assert torch.equal(weights == 0, expected_weights == 0)


@settings(max_examples=30)
@given(random_sources(), sequence_lists, st.sampled_from([("bfloat16", 0.02), ("int8", 0.08)]))
@pytest.mark.slow
def test_low_precision_error_is_bounded(source, sequences, case):
    precision, max_mean_error = case
    expected = run_sequences(source, create_sdpa_backend(source.config), sequences, 100)
    for (logits, _), (expected_logits, _) in zip(
        run_kernels(source, sequences, 100, precision, 2), expected, strict=True
    ):
        assert (logits - expected_logits).abs().mean() < max_mean_error


@settings(max_examples=25)
@given(random_sources(), sequence_lists, st.sampled_from(["float32", "bfloat16", "int8"]), st.sampled_from([1, 7, 65]))
@pytest.mark.slow
def test_results_are_invariant_to_batch_chunking_and_thread_count(source, sequences, precision, chunk_size):
    (single,) = run_kernels(source, sequences[:1], 320, precision, 1)
    batched = run_kernels(source, sequences, chunk_size, precision, 2 if chunk_size == 1 else 3)[0]
    assert torch.equal(single[0], batched[0])
    assert torch.equal(single[1], batched[1])


@pytest.mark.parametrize("family", ["distilbert", "flan-t5"])  # padded widths; position bias and cross-attention
def test_stacks_stay_within_their_buffers(family, tmp_path):
    create_encoder_checkpoint(tmp_path, family)
    source, arena = Checkpoint(tmp_path), GuardedArena()
    backend = CpuBackend(source.config, stack_cases.CAPACITY, "float32", 3, arena)
    stack_cases.assert_matches_transformers(Transformer(source, backend), tmp_path)
    assert arena.are_guards_intact()


@pytest.mark.parametrize("token_count", [1, 20])
def test_pages_that_a_pattern_hides_are_not_read(token_count):
    """A masked key has the weight 0, but 0 * NaN is NaN: only skipping its page keeps the output finite."""
    config = replace(ONE_LAYER_CONFIG, max_model_len=CAPACITY.max_model_len)
    backend = CpuBackend(config, CAPACITY, "float32", 2, GuardedArena())
    model = Transformer(RandomSource(config, torch.float32, has_bias=False, has_qk_norms=False), backend)
    interventions = Interventions(pattern=SparsePattern("axial", 2, PAGE_SIZE))

    def run_chunk(start, stop):
        chunk = Chunk([position % 128 for position in range(start, stop)], start, range(5), interventions)
        return model(InputBatch([chunk], [None]), 2)[: stop - start].clone()

    run_chunk(0, 4 * PAGE_SIZE)
    expected = run_chunk(4 * PAGE_SIZE, 4 * PAGE_SIZE + token_count)
    backend.cache[[1, 3]] = POISON
    assert torch.equal(run_chunk(4 * PAGE_SIZE, 4 * PAGE_SIZE + token_count), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_weights_are_narrowed_only_if_all_are_exact(dtype):
    torch.manual_seed(0)
    backend, weight = CpuBackend(ONE_LAYER_CONFIG, CAPACITY, "float32", 1, Arena()), torch.randn(128, 64)
    weight = weight.to(dtype).float()
    assert backend.pack_linear(Linear(weight), "up").weights.dtype == dtype
    weight[-1, -1] = 1 + 2**-20
    assert backend.pack_linear(Linear(weight), "up").weights.dtype == torch.float32


@pytest.mark.parametrize("row_count", [1, 64])  # unpacked in the microkernel, and before it
def test_packed_bfloat16_is_exact_near_the_row_maximum(row_count):
    torch.manual_seed(0)
    weight = (
        torch.randn(128, 64) * 2.0 ** torch.randint(-20, 1, (128, 64)) * torch.logspace(-9, 9, 128)[:, None]
    ).bfloat16()
    weight[7], weight[:, 9] = 0, 0
    backend = CpuBackend(ONE_LAYER_CONFIG, CAPACITY, "bfloat16", 1, GuardedArena())
    head, identity = backend.pack_linear(Linear(weight), "head"), backend.arena.copy_tensor(torch.eye(64))
    outputs = [
        backend.compute_logits(identity, range(start, start + row_count), head).clone()
        for start in range(0, 64, row_count)
    ]
    error, threshold = (torch.cat(outputs).T - weight).abs(), weight.abs().amax(1, keepdim=True) * 2.0**-15
    assert not error[weight.abs() >= threshold].any()
    assert (error <= threshold).all()


@pytest.fixture(scope="module")
def backends():
    config = replace(ONE_LAYER_CONFIG, vocab_size=9000)
    arena = GuardedArena()
    yield CpuBackend(config, CAPACITY, "float32", 2, arena), create_sdpa_backend(config), arena
    assert arena.are_guards_intact()


@settings(max_examples=300)
@given(sampling_cases())
@pytest.mark.slow
def test_sampling_matches_torch(backends, case):
    (kernels, reference, arena), (logits, metadata) = backends, case
    assert (
        kernels.sample_tokens(arena.copy_tensor(logits), metadata).tolist()
        == reference.sample_tokens(logits, metadata).tolist()
    )


@settings(max_examples=60)
@given(logit_rows(), st.sampled_from([0, 1, 5, 20]))
def test_logprobs_match_torch(backends, logits, top_count):
    (kernels, reference, arena), token_ids = backends, torch.tensor([0, 7, 29])
    assert_logprobs_match(
        kernels.compute_logprobs(arena.copy_tensor(logits), token_ids, top_count),
        reference.compute_logprobs(logits, token_ids, top_count),
    )


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_row_without_finite_logit_does_not_affect_other_rows(backends, value, temperature):
    logits = torch.full((2, 100), value)
    logits[1] = torch.arange(100) * 100
    for backend in backends[:2]:
        assert backend.sample_tokens(logits, [SamplingMetadata(temperature, 100, 1.0, 0.0, 0.5)] * 2).tolist() == [
            -1,
            99,
        ]


@pytest.mark.skipif(target.NAME != "avx512", reason="only an AVX-512 host has a second build to test")
def test_avx2_build_passes_this_module():
    env = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    name = "from clearhead_model.backends.cpu.target import NAME; print(NAME)"
    assert subprocess.check_output([sys.executable, "-c", name], env=env, text=True).strip() == "avx2"
    result = subprocess.run([sys.executable, "-m", "pytest", "-qx", __file__], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
