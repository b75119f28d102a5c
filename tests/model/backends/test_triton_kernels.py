"""The Triton kernels against the SDPA backend, on irregular shapes, and their batch invariance."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import assert_logprobs_match, logit_rows, sampling_cases
from triton_shapes import CAPACITY, SOURCES
from triton_support import DEVICE, HAS_GPU, create_backend, mark_exhaustive, require_gpu

from clearhead_model.backends.sdpa import SdpaBackend
from clearhead_model.backends.sdpa import logits as reference
from clearhead_model.config import count_pages
from clearhead_model.interventions import Interventions, SparsePattern
from clearhead_model.models.transformer import Transformer
from clearhead_model.params import SamplingMetadata
from clearhead_model.runner.input_batch import Chunk, InputBatch

pytestmark = pytest.mark.slow

UNMODIFIED, ABLATED = Interventions(), Interventions(frozenset({(0, 0), (1, 1)}))
WINDOWED = Interventions(window=70, sinks=4)
BLOCK_STRIDED = Interventions(sinks=4, pattern=SparsePattern("strided", 3, 64))


def run_schedule(model, interventions_list, schedule):
    """`schedule` lists the steps, and a step is {sequence index: stop position}.

    Return the logits and the attention weights of each chunk's last row, by (sequence index, stop position).
    """
    config, starts, page_tables, results = model.config, {}, {}, {}
    heads = np.array(
        [(layer, head) for layer in range(config.num_hidden_layers) for head in range(config.num_attention_heads)]
    )
    free_pages = list(range(CAPACITY.page_count))
    for step in schedule:
        chunks = []
        for index, stop in step.items():
            start, page_table = starts.get(index, 0), page_tables.setdefault(index, [])
            page_table += [free_pages.pop() for _ in range(count_pages(stop) - len(page_table))]
            token_ids = [
                (7 * position * position + position + index) % config.vocab_size for position in range(start, stop)
            ]
            chunks.append(
                Chunk(token_ids, start, tuple(page_table), interventions_list[index % len(interventions_list)])
            )
        starts |= step
        batch = InputBatch(chunks, list(dict.fromkeys(config.sliding_windows)))
        hidden_states = model(batch, config.num_hidden_layers + 1)
        logits = model.compute_logits(hidden_states, [row - 1 for row in batch.first_rows[1:]]).cpu().clone()
        for chunk_index, (index, stop) in enumerate(list(step.items())[: len(interventions_list)]):
            weights = model.backend.compute_attention_weights(chunk_index, heads, [stop - 1])
            results[index, stop] = logits[chunk_index], weights.cpu()
    return results


def run_on_both_backends(name, dtype, interventions_list, schedule):
    source = SOURCES[name]
    backends = (
        create_backend(source.config, CAPACITY, dtype),
        SdpaBackend(source.config, CAPACITY, DEVICE, torch.float32),
    )
    actual, expected = (
        run_schedule(Transformer(source, backend), interventions_list, schedule) for backend in backends
    )
    return zip(actual.values(), expected.values(), strict=True)


def assert_float32_matches(name, interventions_list, schedule):
    for (logits, weights), (expected_logits, expected_weights) in run_on_both_backends(
        name, torch.float32, interventions_list, schedule
    ):
        torch.testing.assert_close(logits, expected_logits, atol=1e-4, rtol=0)
        torch.testing.assert_close(weights, expected_weights, atol=1e-5, rtol=0)
        assert torch.equal(weights == 0, expected_weights == 0)


SHORT_SCHEDULE = [{0: 1, 1: 63, 2: 30}, {0: 2, 1: 64, 2: 141}, {0: 3, 1: 65, 2: 142}]  # prefill, mixed, decode


@pytest.mark.parametrize(
    "name", ["rms_norm", "layer_norm", "qk_norm", *map(mark_exhaustive, ["one_kv_head", "wide_heads"])]
)
def test_float32_matches_sdpa(name):
    assert_float32_matches(name, [UNMODIFIED, ABLATED, WINDOWED], SHORT_SCHEDULE)


@pytest.mark.parametrize(
    ("name", "length", "interventions_list"),
    [
        mark_exhaustive("layer_norm", 512, [ABLATED]),
        mark_exhaustive(
            "rms_norm", 5000 if HAS_GPU else 1100, [UNMODIFIED, ABLATED, WINDOWED, Interventions(window=600)]
        ),
        mark_exhaustive("rms_norm", 5000 if HAS_GPU else 700, [BLOCK_STRIDED]),
    ],
)
def test_decode_over_several_segments_matches_sdpa(name, length, interventions_list):
    indices = range(len(interventions_list))
    prefill = [{index: stop} for index in indices for stop in (*range(2000, length, 2000), length)]
    decode = [dict.fromkeys(indices, length + 1), dict.fromkeys(indices, length + 2) | {len(interventions_list): 5}]
    assert_float32_matches(name, interventions_list, prefill + decode)


@pytest.mark.exhaustive
def test_pages_that_a_pattern_hides_are_not_read():
    """A page that is masked and not skipped would give NaN, since 0 * NaN is NaN."""
    source, page_table = SOURCES["layer_norm"], range(10)
    model = Transformer(source, backend := create_backend(source.config, CAPACITY))
    backend.kv_cache[:, [0, 3, 6, 7, 8, 9]] = 0.5  # the sinks, every third page, and the band
    chunks = [Chunk([1] * token_count, 9 * 64, page_table, BLOCK_STRIDED) for token_count in (1, 20)]
    for chunk in chunks:
        assert model(InputBatch([chunk], []), 3)[: len(chunk.token_ids)].isfinite().all()
    backend.kv_cache[:, 3] = torch.nan
    assert model(InputBatch(chunks[:1], []), 3)[0].isnan().all()


@pytest.mark.parametrize(
    ("name", "dtype", "max_mean_error"),
    [
        ("rms_norm", torch.float16, 0.0025),
        *(require_gpu(name, torch.bfloat16, 0.02) for name in SOURCES),
    ],
)
def test_16_bit_logits_are_close_to_float32(name, dtype, max_mean_error):
    for (logits, _), (expected_logits, _) in run_on_both_backends(
        name, dtype, [UNMODIFIED, ABLATED], SHORT_SCHEDULE[:2]
    ):
        assert (logits - expected_logits).abs().mean() < max_mean_error


@pytest.mark.cuda  # the interpreter multiplies with NumPy, whose order of summation depends on the shape
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.bfloat16) for name in ("smollm2", "qwen3", "llama_1b", "gpt2", "rms_norm", "qk_norm")),
        ("smollm2", torch.float16),
        ("gpt2", torch.float32),
        ("qwen3", torch.float32),
    ],
    ids=str,
)
def test_results_are_invariant_to_batch_and_chunking(name, dtype):
    """The schedules reach every tile class, and compute each position once as prefill and once as split decode."""
    source, stops = SOURCES[name], range(1100, 1106)
    model = Transformer(source, create_backend(source.config, CAPACITY, dtype))
    other_counts = 255, 100, 40, 15, 3, 0
    for interventions in UNMODIFIED, Interventions(frozenset({(0, 1)}), window=600, sinks=70), BLOCK_STRIDED:
        decode_steps = [
            {0: stop} | dict.fromkeys(range(1, 1 + count), step_index + 1)
            for step_index, (stop, count) in enumerate(zip(stops, other_counts, strict=True))
        ]
        prefill_steps = [{0: stop} for stop in (2, 15, 70, 300, 1099)]
        decoded = run_schedule(model, [interventions], prefill_steps + decode_steps)
        mixed = run_schedule(model, [interventions], [{0: 1099}, *({0: stop, stop: 150} for stop in stops)])
        for stop in stops:
            prefilled = run_schedule(model, [interventions], [{0: stop}])
            for other in decoded, mixed:
                assert all(map(torch.equal, other[0, stop], prefilled[0, stop])), f"stop={stop}"


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_split_decode_is_bit_identical_to_prefill(name, monkeypatch):
    """The interpreter's products are rounded from float64 here, which hides NumPy's order of summation."""
    matmul = np.matmul
    monkeypatch.setattr(np, "matmul", lambda left, right, dtype: matmul(left, right, dtype=np.float64).astype(dtype))
    source, interventions_list = SOURCES[name], [Interventions(frozenset({(0, 1)}), window=300, sinks=70)]
    model = Transformer(source, create_backend(source.config, CAPACITY))
    decoded = run_schedule(model, interventions_list, [{0: 2}, {0: 70}, {0: 519}, {0: 520, 1: 1, 2: 1}])
    prefilled = run_schedule(model, interventions_list, [{0: 520}])
    assert all(map(torch.equal, decoded[0, 520], prefilled[0, 520]))


@pytest.fixture(scope="module")
def backend():
    return create_backend(replace(SOURCES["rms_norm"].config, vocab_size=9000), CAPACITY)


@settings(max_examples=300 if HAS_GPU else 40)
@given(sampling_cases())
def test_sampling_matches_sdpa(backend, case):
    logits, metadata = case
    assert (
        backend.sample_tokens(logits.to(DEVICE), metadata).tolist()
        == reference.sample_tokens(logits, metadata).tolist()
    )


@settings(max_examples=60 if HAS_GPU else 10)
@given(logit_rows(), st.sampled_from([0, 1, 5, 20]))
def test_logprobs_match_sdpa(backend, logits, top_count):
    token_ids = torch.tensor([0, 7, 29])
    actual = backend.compute_logprobs(logits.to(DEVICE), token_ids.to(DEVICE), top_count)
    assert_logprobs_match(actual, reference.compute_logprobs(logits, token_ids, top_count))


def test_ties_are_kept_and_ordered_by_token_id(backend):
    logits = torch.zeros(4, 5000, device=DEVICE)
    logits[:, [4500, 7, 90]] = 1
    metadata = [
        SamplingMetadata(0.0, 5000, 1.0, 0.0, 0.9),
        *(SamplingMetadata(1.0, 2, 0.1, 0.0, uniform) for uniform in (0.0, 0.5, 1 - 1e-12)),
    ]
    assert backend.sample_tokens(logits, metadata).tolist() == [7, 7, 90, 4500]
    ids, _ = backend.compute_logprobs(logits[:1], torch.tensor([3], device=DEVICE), 5)
    assert ids.tolist() == [[3, 7, 90, 4500, 0, 1]]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_row_without_finite_maximum_does_not_affect_other_rows(backend, temperature):
    logits = (torch.arange(100.0, device=DEVICE) * 100).repeat(4, 1)
    logits[0, 5], logits[1, 5], logits[2] = torch.nan, torch.inf, -torch.inf
    assert backend.sample_tokens(logits, [SamplingMetadata(temperature, 100, 1.0, 0.0, 0.5)] * 4).tolist() == [
        -1,
        -1,
        -1,
        99,
    ]
    _, logprobs = backend.compute_logprobs(logits, torch.tensor([99] * 4, device=DEVICE), 2)
    assert logprobs[:, 0].isnan().tolist() == [True, True, True, False]
