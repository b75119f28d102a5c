"""Sampling parameters and logprobs on /generate, tested against transformers."""

from collections import Counter

import pytest
import torch
from api_helpers import TINY_PROMPT
from server_process import load_reference
from tiny_models import EOS, VOCAB_SIZE
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


@pytest.fixture
def compute_reference_logits(tiny_server):
    """A function that returns transformers' logits at each position, including those of padding token IDs."""
    return lambda token_ids: load_reference(tiny_server.model)[1](torch.tensor([token_ids])).logits[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "warpers"),
    [
        ({"temperature": 0.4}, []),
        ({"temperature": 1.5, "top_k": 5}, [TopKLogitsWarper(5)]),
        ({"temperature": 0.7, "top_p": 0.3}, [TopPLogitsWarper(0.3)]),
        ({"temperature": 1.0, "min_p": 0.4}, [MinPLogitsWarper(0.4)]),
        (
            {"temperature": 0.8, "top_k": 20, "top_p": 0.7, "min_p": 0.2},
            [TopKLogitsWarper(20), TopPLogitsWarper(0.7), MinPLogitsWarper(0.2)],
        ),
    ],
)
def test_samples_follow_the_transformers_distribution(generate, compute_reference_logits, fields, warpers):
    scores = compute_reference_logits(TINY_PROMPT)[-1:, :VOCAB_SIZE]
    for warper in TemperatureLogitsWarper(fields["temperature"]), *warpers:
        scores = warper(None, scores)
    expected, sample_count = scores[0].softmax(0), 400
    counts = Counter(generate(max_tokens=1, seed=seed, **fields)["token_ids"][0] for seed in range(sample_count))
    assert all(expected[token] > 0 for token in counts)
    assert all(counts[token] for token in range(VOCAB_SIZE) if expected[token] > 0.03)
    order = expected.argsort(descending=True)
    observed = torch.tensor([counts[token] / sample_count for token in order.tolist()])
    assert (observed - expected[order]).cumsum(0).abs().max() < 1.63 / sample_count**0.5  # Kolmogorov-Smirnov, at 1%


@pytest.mark.parametrize("penalty", [0.7, 1.8])
def test_repetition_penalty_matches_transformers(tiny_server, generate, penalty):
    expected = load_reference(tiny_server.model)[1].generate(
        torch.tensor([TINY_PROMPT]),
        max_new_tokens=24,
        do_sample=False,
        repetition_penalty=penalty,
        suppress_tokens=[EOS, *range(VOCAB_SIZE, 416)],
    )
    response = generate(repetition_penalty=penalty, logit_bias={EOS: -1e9})
    assert response["token_ids"] == expected[0, len(TINY_PROMPT) :].tolist() != generate()["token_ids"]


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 0.7), (-1.5, 0.4)])
def test_penalties_and_logit_bias_follow_the_openai_formula(generate, compute_reference_logits, presence, frequency):
    tokens = generate(presence_penalty=presence, frequency_penalty=frequency, logit_bias={"9": 4.5})["token_ids"]
    counts, biases = torch.zeros(VOCAB_SIZE), 4.5 * (torch.arange(VOCAB_SIZE) == 9)
    for token, row in zip(
        tokens, compute_reference_logits(TINY_PROMPT + tokens)[len(TINY_PROMPT) - 1 : -1, :VOCAB_SIZE], strict=True
    ):
        assert token == (row + biases - frequency * counts - presence * (counts > 0)).argmax()
        counts[token] += 1
    assert counts[9]


def test_logprobs_ignore_sampling_parameters(generate, compute_reference_logits):
    response = generate(temperature=3, top_k=50, seed=1, repetition_penalty=2, logit_bias={"9": 5}, logprobs=3)
    rows = compute_reference_logits(TINY_PROMPT + response["token_ids"])[len(TINY_PROMPT) - 1 : -1].log_softmax(-1)
    for row, token, logprob, top_logprobs in zip(
        rows, *(response[name] for name in ("token_ids", "logprobs", "top_logprobs")), strict=True
    ):
        assert logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert [entry["token_id"] for entry in top_logprobs] == row.topk(3).indices.tolist()
        assert [entry["logprob"] for entry in top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-9}, {"temperature": 1e-5}, {"top_p": 0}, {"top_k": 1}, {"top_k": 1.0}, {"min_p": 1}]
)
def test_extreme_values_equal_greedy_decoding(generate, fields):
    assert generate(**{"temperature": 1} | fields)["token_ids"] == generate()["token_ids"]


@pytest.mark.parametrize("fields", [{"top_p": 1}, {"top_k": -1}, {"top_k": 0}, {"top_k": 2**31}, {"top_k": 2**70}])
def test_extreme_values_disable_top_k_and_top_p(generate, fields):
    assert generate(temperature=1, seed=3, **fields) == generate(temperature=1, seed=3)


def test_seeds_are_reproducible_and_distinct(generate):
    seeds = [0, 1, -1, 2**63 - 1, -(2**63), 2**64 - 2]
    samples = [tuple(generate(temperature=1, seed=seed)["token_ids"]) for seed in [*seeds, *seeds, None, None]]
    assert samples[:6] == samples[6:12]
    assert len(set(samples)) == 8


def test_padding_token_ids_are_never_sampled(generate):
    assert max(generate(temperature=1e6, seed=0, max_tokens=600)["token_ids"]) < VOCAB_SIZE
