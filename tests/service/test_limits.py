"""The capacity that a memory budget gives, on the shapes of real models."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from fake_engine import DECODER

from clearhead_model.backends.registry import BackendConfig
from clearhead_model.config import PAGE_SIZE, count_pages
from clearhead_model.errors import ClearheadError
from clearhead_service import limits
from clearhead_service.settings import MIB, Settings

BERT_LARGE = replace(
    DECODER,
    architecture="encoder",
    num_hidden_layers=24,
    hidden_size=1024,
    intermediate_size=4096,
    num_attention_heads=16,
    num_key_value_heads=16,
    head_dim=64,
    vocab_size=30522,
    max_model_len=512,
)
BART_LARGE = replace(
    BERT_LARGE, architecture="encoder-decoder", num_hidden_layers=12, num_encoder_layers=12, max_model_len=1024
)
T5_LARGE = replace(BART_LARGE, max_model_len=32768, default_model_len=512)


@pytest.fixture(autouse=True)
def fix_available_memory(monkeypatch):
    monkeypatch.setattr(limits, "get_available_memory", lambda: 32768 * MIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (40960 * MIB, 40960 * MIB))


def create_backend(config, device="cpu"):
    return BackendConfig(SimpleNamespace(config=config, dtype=torch.float32), device, "float32", "torch")


def compute_capacity(config, device="cpu", **settings):
    return limits.compute_limits(Settings(**settings), create_backend(config, device), thread_count=2)[1]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("config", "settings", "expected_context"),
    [
        (BERT_LARGE, {}, 512),
        (BERT_LARGE, {"max_context": 100}, 100),
        (BART_LARGE, {}, 1024),
        (T5_LARGE, {}, 512),
        (T5_LARGE, {"max_context": 8000}, 8000),
    ],
)
def test_longest_request_fits_in_a_step_and_in_the_cache(config, settings, expected_context, device):
    capacity = compute_capacity(config, device, **settings)
    decode_row_count = capacity.max_num_seqs * ("decoder" in config.stacks)
    assert capacity.max_model_len == expected_context <= capacity.max_num_batched_tokens - decode_row_count
    assert capacity.page_count > len(config.stacks) * count_pages(expected_context)


@pytest.mark.parametrize("config", [BERT_LARGE, BART_LARGE])
def test_small_budget_lowers_the_default_context_and_is_not_exceeded(config):
    capacity = compute_capacity(config, memory=400 * MIB)
    assert PAGE_SIZE <= capacity.max_model_len < config.max_model_len
    assert capacity.max_model_len <= capacity.max_num_batched_tokens
    used_bytes = capacity.page_count * create_backend(config).page_bytes
    used_bytes += capacity.max_num_batched_tokens * config.row_bytes
    assert used_bytes <= limits.get_shared_bytes(400 * MIB) * (limits.CACHE_SHARE + limits.STEP_SHARE)


def test_explicit_context_that_does_not_fit_is_an_error():
    with pytest.raises(ClearheadError, match=r"--max-context is 1024, but .* at most \d+ tokens"):
        compute_capacity(BART_LARGE, memory=400 * MIB, max_context=1024)
