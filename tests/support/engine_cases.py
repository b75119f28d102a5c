"""Requests that use every feature, and a driver that runs them through the scheduler and a model runner."""

from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np
import torch
from tiny_models import VOCAB_SIZE
from transformers import AutoModelForCausalLM

from clearhead_model.backends.base import Capacity
from clearhead_model.backends.sdpa import SdpaBackend
from clearhead_model.capture.plan import GenerationCapture, build_head_table, plan_prompt_capture
from clearhead_model.capture.query import AttentionQuery, RunColumns, SpanColumns
from clearhead_model.interventions import Interventions
from clearhead_model.loader.checkpoint import Checkpoint
from clearhead_model.models.transformer import Transformer
from clearhead_model.params import SamplingParams, StatName
from clearhead_model.runner.model_runner import ModelRunner
from clearhead_service.engine.core import EngineCore
from clearhead_service.engine.request import EngineRequest
from clearhead_service.metrics import Metrics

CPU = torch.device("cpu")
CAPACITY = Capacity(max_model_len=512, page_count=48, max_num_batched_tokens=256, max_logit_rows=64)
PROMPT = [(7 * position * position + position) % VOCAB_SIZE for position in range(150)]
HEADS = [(layer, head) for layer in range(2) for head in range(4)]
WINDOW = Interventions(window=20, sinks=4)


def load_sdpa_runner(directory, device=CPU, dtype=torch.float32):
    source = Checkpoint(directory)
    backend = SdpaBackend(source.config, CAPACITY, device, dtype)
    backend.cache.fill_(torch.nan)  # as a freed page may hold
    return ModelRunner(Transformer(source, backend), CAPACITY, VOCAB_SIZE)


class EvenTokenGrammar:
    mask_seconds = 0.0

    def copy(self):
        return self

    def compute_bitmask(self):
        return np.packbits(np.arange(VOCAB_SIZE) % 2 == 0, bitorder="little")

    def list_forced_tokens(self):
        return []

    def accept_token(self, token_id):
        assert token_id % 2 == 0


def create_generation_capture(query, config):
    return GenerationCapture(query, build_head_table(query, config))


def create_capture_request(prompt, query, config, **fields):
    return EngineRequest("capture", prompt, capture=plan_prompt_capture(query, config), **fields)


def create_feature_requests(config):
    interventions = replace(WINDOW, ablate=frozenset({(0, 1), (1, 2)}))
    all_rows, spans = [[position] for position in range(len(PROMPT))], SpanColumns([(0, 10), (5, 90)])
    prompt_queries = [
        AttentionQuery(HEADS, all_rows),
        AttentionQuery(HEADS, all_rows, stats=get_args(StatName)),
        AttentionQuery(HEADS[::-1], all_rows, top_cols=3),
        AttentionQuery(HEADS, [range(10, 140), [149]], RunColumns([0, 3, 70, 150]), "layer_mean"),
        AttentionQuery(HEADS, all_rows[-5:], spans, "max", top_cols=2),
    ]
    generation_queries = [
        AttentionQuery(HEADS, []),
        AttentionQuery(HEADS, [], spans, [0.5] * 8),
        AttentionQuery(HEADS, [], top_cols=4),
        AttentionQuery(HEADS[::-3], [], SpanColumns([(3, 151)])),
        AttentionQuery(HEADS, [], SpanColumns([(start, 2 * start) for start in range(20)])),
    ]
    all_params = [
        SamplingParams(),
        SamplingParams(1.0, seed=1),
        SamplingParams(0.8, 40, 0.9, 0.02, seed=2),
        SamplingParams(repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.2, logit_bias={5: 2.0}),
    ]
    generate, span_capture = (
        partial(EngineRequest, "generate"),
        create_generation_capture(AttentionQuery(HEADS, [], spans), config),
    )
    return [
        EngineRequest("score", PROMPT, logprobs=2, scores_prompt=True),
        generate(PROMPT, 4, interventions=interventions, logprobs=0),
        generate(PROMPT[:3], 4, SamplingParams(1.0, seed=3), grammar=EvenTokenGrammar()),
        *(generate(PROMPT[: 62 + 29 * index], 4, params, logprobs=3) for index, params in enumerate(all_params)),
        *(generate(PROMPT, 3, capture=create_generation_capture(query, config)) for query in generation_queries),
        generate(PROMPT, 3, interventions=interventions, capture=span_capture),
        create_capture_request(PROMPT, AttentionQuery(HEADS[:2], all_rows[-2:]), config),
        *(create_capture_request(PROMPT, query, config, interventions=interventions) for query in prompt_queries),
    ]


def run_to_completion(runner, requests):
    """Schedule the requests together, and return the outputs of each."""
    core, all_outputs = EngineCore(runner, Metrics()), [[] for _ in requests]
    core.scheduler.add_requests(0, requests, arrival_time=0.0)
    while (outputs := core.run_step()) is not None:
        for _, output in outputs:
            all_outputs[output.request_index].append(output)
    assert core.scheduler.allocator.kv_cache.available_count == runner.capacity.page_count
    return all_outputs


def run_requests(runner, requests):
    """Return, per request, its prompt and output tokens, and every logprob, weight and statistic of its response."""
    all_outputs = run_to_completion(runner, requests)
    assert len(requests) == 1 or any(outputs[-1].num_cached_tokens for outputs in all_outputs), "no prefix cache hit"
    return list(map(collect_results, requests, all_outputs))


def collect_results(request, outputs):
    token_ids, values = list(request.prompt), []
    for output in outputs:
        if output.error:
            raise output.error
        token_ids += output.token_ids
        for logprob, top_logprobs in (*output.prompt_logprobs, *output.logprobs):
            values.append([logprob, *(value for _, value in top_logprobs)])
        values += [attention.weights for attention in output.attention]
        values += (output.statistics or {}).values()
    assert outputs[-1].finish_reason
    return token_ids, np.concatenate([[], *values], axis=None)


def run_every_feature(runner):
    return run_requests(runner, create_feature_requests(runner.model.config))


def assert_results_match(results, expected_results):
    for (token_ids, values), (expected_ids, expected_values) in zip(results, expected_results, strict=True):
        assert token_ids == expected_ids
        np.testing.assert_allclose(values, expected_values, atol=1e-4, rtol=1e-5)


def measure_logprob_error(runner, directory, output_length):
    """Return the mean error against transformers in float32, over two chunks of a prompt and then single rows."""
    ((token_ids, logprobs),) = run_requests(
        runner, [EngineRequest("generate", PROMPT * 2, output_length, logprobs=0, scores_prompt=True)]
    )
    network = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")
    ids = torch.tensor(token_ids)
    with torch.inference_mode():
        expected = network(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]).flatten()
    return np.abs(logprobs - expected.numpy()).mean()
