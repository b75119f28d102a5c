"""A device that runs out of memory shrinks the batch, or fails one request."""

from unittest.mock import Mock

import pytest
import torch
from engine_cases import (
    HEADS,
    PROMPT,
    assert_results_match,
    collect_results,
    create_capture_request,
    load_sdpa_runner,
    run_every_feature,
    run_requests,
    run_to_completion,
)

from clearhead_model.capture.output import AttentionOutput
from clearhead_model.capture.query import AttentionQuery
from clearhead_service.engine.request import EngineRequest


def limit_rows(monkeypatch, backend, op, max_rows):
    """Make `op` raise if its first argument has more than `max_rows` rows. Return the refused row counts."""
    original, refused_row_counts = getattr(backend, op), []

    def run_op(tensor, *arguments):
        if len(tensor) > max_rows:
            refused_row_counts.append(len(tensor))
            raise RuntimeError("CUDA error: out of memory") if op == "compute_logprobs" else torch.OutOfMemoryError
        return original(tensor, *arguments)

    monkeypatch.setattr(backend, op, run_op)
    return refused_row_counts


@pytest.mark.parametrize(
    ("op", "max_rows"), [("compute_attention", 150), ("sample_tokens", 1), ("compute_logprobs", 2)]
)
def test_smaller_batches_give_the_same_results(architecture_directories, monkeypatch, op, max_rows):
    runner = load_sdpa_runner(architecture_directories["llama"])
    expected = run_every_feature(runner)
    refused_row_counts = limit_rows(monkeypatch, runner.model.backend, op, max_rows)
    assert_results_match(run_every_feature(runner), expected)
    assert refused_row_counts


def test_request_that_does_not_fit_alone_fails_alone(architecture_directories, monkeypatch):
    runner, short = load_sdpa_runner(architecture_directories["llama"]), EngineRequest("generate", PROMPT[:20], 4)
    expected = run_requests(runner, [short])
    limit_rows(monkeypatch, runner.model.backend, "compute_attention", 50)
    failed, succeeded = run_to_completion(runner, [EngineRequest("generate", PROMPT, 4), short])
    assert [str(update.error) for update in failed] == ["the device is out of memory"]
    assert_results_match([collect_results(short, succeeded)], expected)


def test_output_that_cannot_be_allocated_fails_only_its_request(architecture_directories, monkeypatch):
    runner = load_sdpa_runner(architecture_directories["llama"])
    monkeypatch.setattr(AttentionOutput, "allocate_arrays", Mock(side_effect=MemoryError))
    capture = create_capture_request(PROMPT, AttentionQuery(HEADS, [[0]]), runner.model.config)
    failed, succeeded = run_to_completion(runner, [capture, EngineRequest("generate", PROMPT, 2)])
    assert (type(failed[-1].error), succeeded[-1].finish_reason) == (MemoryError, "length")
