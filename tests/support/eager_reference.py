"""The reference for responses: transformers' eager float32 pass, with hooks for ablation and windows."""

from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from loadtests.prose import EXCERPT_TOKENS, PromptSampler
from server_process import load_reference, post_json

ATTENTION_MODULES, OUTPUT_PROJECTIONS = ("self_attn", "attn", "attention"), ("o_proj", "c_proj", "dense")


class EagerOutput(NamedTuple):
    maps: np.ndarray  # [layers, heads, tokens, tokens]
    visible: np.ndarray  # [layers, tokens, tokens]
    logprobs: np.ndarray  # [tokens, vocab]: of the token that follows each position

    def scores(self, ids):
        """Return the logprob of each token except the first."""
        return self.logprobs[np.arange(len(ids) - 1), ids[1:]]


def build_pattern_mask(length, is_causal, window=None, sinks=4, pattern=None):
    """Return [length, length], true where visible. `pattern` is (type, stride or width, block_size)."""
    rows, columns = torch.arange(length)[:, None], torch.arange(length)
    is_visible = (rows - columns).abs() < (window or length)
    if pattern:
        pattern_type, period, block_size = pattern
        i, j = rows // block_size, columns // block_size
        is_near = (i - j).abs() < period if pattern_type == "strided" else i // period == j // period
        is_visible &= is_near | ((i - j) % period == 0)
    is_visible |= columns < sinks
    return is_visible & (columns <= rows) if is_causal else is_visible


def run_eager(model, ids, ablate=(), window=None, sinks=4, start=0):
    """`ablate` lists heads as "LAYER.HEAD". `start` is the position of the first token."""
    network, visible = load_reference(model)[1], []
    query_positions, key_positions = torch.arange(len(ids))[:, None], torch.arange(len(ids))
    is_masked = (
        (key_positions <= query_positions - window) & (key_positions >= sinks) if window else torch.tensor(False)
    )

    def apply_window(_, args, kwargs):
        mask = kwargs["attention_mask"].masked_fill(is_masked, torch.finfo(torch.float32).min)
        visible.append(mask[0, 0] == 0)
        return args, kwargs | {"attention_mask": mask}

    def create_ablation_hook(layer):
        head_count = network.config.num_attention_heads
        is_active = torch.tensor([f"{layer}.{head}" not in ablate for head in range(head_count)])
        return lambda _, args: (args[0].unflatten(-1, (head_count, -1)) * is_active[:, None]).flatten(-2)

    attentions = [module for name, module in network.named_modules() if name.split(".")[-1] in ATTENTION_MODULES]
    with ExitStack() as hooks:
        for layer, attention in enumerate(attentions):
            (projection,) = (module for name, module in attention.named_children() if name in OUTPUT_PROJECTIONS)
            hooks.enter_context(attention.register_forward_pre_hook(apply_window, with_kwargs=True))
            hooks.enter_context(projection.register_forward_pre_hook(create_ablation_hook(layer)))
        result = network(
            torch.tensor([ids]), position_ids=start + key_positions[None], output_attentions=True, use_cache=False
        )
    return EagerOutput(
        torch.cat(result.attentions).numpy(), torch.stack(visible).numpy(), result.logits[0].log_softmax(-1).numpy()
    )


def assert_close(actual, expected, tolerance):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance


def assert_greedy(response, reference, vocab_size=None):
    """`reference` covers the prompt and the response's tokens. IDs from `vocab_size` on are padding."""
    tokens = response["token_ids"]
    predictions = reference.logprobs[-len(tokens) - 1 : -1, :vocab_size]
    assert tokens == predictions.argmax(-1).tolist()
    assert_close(response["logprobs"], predictions.max(-1), 1e-3)


@cache
def score_reference_passages(model):
    """Return the passages that the load tests score, each with its reference logprobs."""
    return [(ids, run_eager(model, ids).scores(ids)) for ids in PromptSampler(model).get_fixed_excerpts(EXCERPT_TOKENS)]


def compute_mean_logprob_error(client, model):
    differences = [
        post_json(client, "/attention", prompt=ids, heads=[], logprobs=0)["logprobs"][1:] - reference
        for ids, reference in score_reference_passages(model)
    ]
    error = np.abs(differences).mean()
    print(f"{model} in {client.get('/info').json()['dtype']}: mean logprob error {error:.5f}")
    return error
