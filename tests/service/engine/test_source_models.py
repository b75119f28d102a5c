"""The scheduler with a real encoder-decoder, in a cache so small that requests are preempted, against transformers."""

from dataclasses import replace

import numpy as np
import torch
from encoder_models import PAD, create_encoder_checkpoint
from engine_cases import PROMPT, collect_results, load_sdpa_runner, run_to_completion
from stack_cases import load_network

from clearhead_service.engine.request import EngineRequest


def test_preempted_translations_with_shared_sources_match_transformers(tmp_path):
    directory = create_encoder_checkpoint(tmp_path, "t5")
    runner = load_sdpa_runner(tmp_path)
    runner.capacity = replace(runner.capacity, page_count=7)
    sources = [PROMPT[:100], PROMPT[:100], PROMPT[:64], PROMPT[:3], PROMPT[:100]]
    requests = [EngineRequest("generate", [PAD, *PROMPT[:55]], 12, logprobs=0, source=source) for source in sources]
    start_step, preemption_counts = runner.start_step, []

    def record_step(scheduled_requests):
        preemption_counts.extend(scheduled.preemption_count for scheduled in scheduled_requests)
        start_step(scheduled_requests)

    runner.start_step = record_step
    all_outputs = run_to_completion(runner, requests)
    assert any(preemption_counts)
    assert [outputs[0].num_cached_tokens for outputs in all_outputs[:4]] == [0, 100, 0, 0]
    for request, outputs in zip(requests, all_outputs, strict=True):
        token_ids, logprobs = collect_results(request, outputs)
        with torch.inference_mode():
            network = load_network(directory, "encoder-decoder")
            logits = network(torch.tensor([request.source]), decoder_input_ids=torch.tensor([token_ids[:-1]])).logits
        expected = logits[0, -12:].log_softmax(-1)
        assert token_ids[-12:] == expected[:, : runner.vocab_size].argmax(-1).tolist()
        np.testing.assert_allclose(logprobs, expected[range(12), token_ids[-12:]], atol=1e-4)
