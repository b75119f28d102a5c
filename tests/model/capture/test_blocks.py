"""A query about a prompt is read in blocks of bounded work, and its result does not depend on the steps."""

from dataclasses import replace

import numpy as np
import pytest
from engine_cases import (
    CAPACITY,
    HEADS,
    PROMPT,
    assert_results_match,
    create_capture_request,
    create_feature_requests,
    load_sdpa_runner,
    run_every_feature,
    run_requests,
)
from in_process import create_app_client, post_npz
from tiny_models import VOCAB_SIZE

from clearhead_model.backends.base import Throughput
from clearhead_model.backends.registry import select_backend
from clearhead_model.capture import blocks
from clearhead_model.capture.plan import plan_prompt_capture
from clearhead_model.capture.query import AttentionQuery, RunColumns
from clearhead_model.loader.checkpoint import Checkpoint

SLOW_CAPACITY = replace(
    CAPACITY, throughput=Throughput(multiply_adds=8e6, elementwise_ops=4e5)
)  # a few rows or one block per step
OVERLAPPING_ROWS = [range(start, start + 70) for start in range(0, 80, 7)]


def run_with_overlapping_rows(runner):
    config = runner.model.config
    query = AttentionQuery(HEADS, OVERLAPPING_ROWS, combine_heads="max", top_cols=5)
    return run_requests(runner, [*create_feature_requests(config), create_capture_request(PROMPT, query, config)])


@pytest.mark.parametrize(
    "query",
    [
        AttentionQuery([(0, 0)] * 4096, [[position] for position in range(8128, 8192)], combine_heads="max"),
        AttentionQuery([(0, 0)] * 4096, [range(8128, 8192)], stats=["entropy"]),
        AttentionQuery([(0, 0)] * 270, [range(start, 8192) for start in range(7936, 8192)], top_cols=100),
    ],
    ids=["rows", "stats", "spans"],
)
def test_block_exceeds_the_limit_by_at_most_one_row(query):
    planned = blocks.plan_blocks(query, dict(enumerate(query.rows)))
    assert max(block.value_count for block in planned) < 2 * blocks.MAX_BLOCK_VALUES
    assert sum(len(block.members) for block in planned) == sum(map(len, query.rows))


@pytest.mark.slow
def test_small_blocks_give_the_same_results(architecture_directories, monkeypatch):
    runner = load_sdpa_runner(architecture_directories["llama"])
    expected = run_with_overlapping_rows(runner)
    monkeypatch.setattr(blocks, "MAX_BLOCK_VALUES", 40_000)
    runner.capacity = SLOW_CAPACITY
    assert_results_match(run_with_overlapping_rows(runner), expected)


@pytest.mark.bit_exact
def test_small_steps_change_no_bit(architecture_directories, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_VALUES", 40_000)
    runner = select_backend(Checkpoint(architecture_directories["mistral"]), "cpu", "float32").load_model(
        CAPACITY, 1, VOCAB_SIZE
    )
    expected = run_every_feature(runner) + run_with_overlapping_rows(runner)[-1:]
    runner.capacity = SLOW_CAPACITY
    results = run_every_feature(runner) + run_with_overlapping_rows(runner)[-1:]
    assert [(ids, values.tolist()) for ids, values in results] == [(ids, values.tolist()) for ids, values in expected]


def test_runs_wider_than_the_keys_are_reduced_in_small_arrays(architecture_directories, monkeypatch):
    runner, sizes, sum_runs = load_sdpa_runner(architecture_directories["llama"]), [], RunColumns.sum_weights
    monkeypatch.setattr(
        RunColumns, "sum_weights", lambda runs, weights: sizes.append((sums := sum_runs(runs, weights)).numel()) or sums
    )
    query = AttentionQuery(HEADS * 16, [[position] for position in range(64)], RunColumns(range(501)), "mean")
    prompt = (PROMPT * 4)[:500]
    run_requests(runner, [create_capture_request(prompt, query, runner.model.config)])
    assert 0 < max(sizes) <= runner.model.backend.attention_block_size


def test_repeated_heads_cannot_make_one_position_too_costly(architecture_directories):
    fields = {"heads": ["*.*"] * 512, "top_cols": 1000}
    with create_app_client(architecture_directories["llama"]) as client:
        for route, body in ("/attention", fields | {"rows": "last"}), ("/generate", {"attention": fields}):
            response = client.post(route, json=body | {"prompt": [5] * 1900})
            assert "lists 4096 heads" in response.json()["error"]["message"]


def test_repeated_rows_are_computed_once(architecture_directories):
    config, rows = Checkpoint(architecture_directories["llama"]).config, [63, 5] * 20_000
    capture = plan_prompt_capture(AttentionQuery(HEADS * 500, [[row] for row in rows], combine_heads="mean"), config)
    assert [block.members for block in capture.blocks] == [[(1, 5, 1), (0, 63, 1)]]
    with create_app_client(architecture_directories["llama"]) as client:
        body = {"prompt": PROMPT[:64], "heads": ["*.*"] * 500, "combine_heads": "mean", "top_cols": 3}
        repeated, single = post_npz(client, **body, rows=rows), post_npz(client, **body, rows=rows[:2])
    for name in "weights", "indices":
        np.testing.assert_array_equal(repeated[name], np.tile(single[name], (1, 20_000, 1)))
