"""Encoders, encoder-decoders and sparse patterns on tiny random checkpoints, against transformers."""

from pathlib import Path

import pytest
from encoder_models import ENCODER_DECODERS, ENCODERS, create_encoder_checkpoint
from in_process import BACKENDS
from stack_cases import CAPACITY, Case, assert_batch_invariant, assert_matches_transformers
from tiny_models import create_tiny_checkpoint

from clearhead_model.backends.registry import select_backend
from clearhead_model.backends.sdpa import calls
from clearhead_model.errors import ClearheadError
from clearhead_model.interventions import Interventions, SparsePattern
from clearhead_model.loader.checkpoint import Checkpoint


@pytest.fixture(scope="module", params=[*ENCODERS, *ENCODER_DECODERS, "llama"])
def directory(request, tmp_path_factory):
    create_checkpoint = create_tiny_checkpoint if request.param == "llama" else create_encoder_checkpoint
    return Path(create_checkpoint(tmp_path_factory.mktemp(request.param), request.param))


def load_model(directory, dtype, kernels="auto"):
    return select_backend(Checkpoint(directory), "cpu", dtype, kernels).load_model(CAPACITY, 1).model


@pytest.mark.parametrize("kernels", BACKENDS)
def test_float32_matches_transformers(directory, kernels):
    assert_matches_transformers(load_model(directory, "float32", kernels), directory)


@pytest.mark.bit_exact
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_bits_depend_on_neither_batch_nor_chunks(directory, dtype):
    assert_batch_invariant(load_model(directory, dtype))


@pytest.mark.parametrize("family", ["t5", "bert"])
def test_sdpa_builds_the_mask_of_a_long_source_in_parts(tmp_path, monkeypatch, family):
    directory = Path(create_encoder_checkpoint(tmp_path, family))
    build_score_mask, row_counts = calls.build_score_mask, []

    def record_row_count(positions, *arguments):
        row_counts.append(len(positions))
        return build_score_mask(positions, *arguments)

    monkeypatch.setattr(calls, "build_score_mask", record_row_count)
    monkeypatch.setattr(calls, "MAX_STORED_MASK_LENGTH", 100)
    cases = [
        Case(129, 3),
        Case(129, 3, Interventions(window=9, sinks=2)),
        Case(1, 2),
        Case(200, 3, Interventions(window=70, sinks=4, pattern=SparsePattern("strided", 5, 7))),
    ]
    assert_matches_transformers(load_model(directory, "float32", "torch"), directory, cases)
    assert max(row_counts) == calls.SPLIT_CALL_ROWS


def test_float16_is_refused_for_t5(tmp_path):
    with pytest.raises(ClearheadError, match="overflow --dtype float16"):
        load_model(Path(create_encoder_checkpoint(tmp_path, "t5")), "float16")
