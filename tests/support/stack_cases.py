"""Run any checkpoint on any backend without the engine, and compare it with transformers' eager attention."""

from contextlib import ExitStack
from dataclasses import astuple
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
import transformers
from eager_reference import build_pattern_mask

from clearhead_model.backends.base import Capacity
from clearhead_model.config import count_pages
from clearhead_model.interventions import Interventions, SparsePattern
from clearhead_model.runner.input_batch import Chunk, EncodedSource, InputBatch, SourceChunk

CAPACITY = Capacity(max_model_len=255, page_count=40, max_num_batched_tokens=576, max_logit_rows=256)


class Case(NamedTuple):
    """A model ignores the length of a stack that it lacks."""

    source_length: int
    prompt_length: int
    interventions: Interventions = Interventions()
    pair_start: int | None = None
    token_ids: dict[str, list[int]] | None = None  # by stack

    def get_token_ids(self, stack):
        """No ID is special: RoBERTa gives its padding token no position."""
        if self.token_ids:
            return self.token_ids[stack]
        length = self.source_length if stack == "encoder" else self.prompt_length
        return [5 + (7 * position * position + position + length) % 390 for position in range(length)]


def create_cases(config):
    last_heads = frozenset((layers[-1], 1) for layers in config.attention_layers.values())
    return [
        Case(1, 2),
        Case(64, 65, Interventions(ablate=last_heads | {(0, 0)}), pair_start=20),
        Case(70, 30, Interventions(window=9, sinks=12, pattern=SparsePattern("strided", 3))),
        Case(200, 200, Interventions(pattern=SparsePattern("axial", 2, 64))),
        Case(230, 70, Interventions(sinks=4, pattern=SparsePattern("strided", 5, 7)), pair_start=100),
    ]


def run_cases(model, cases, chunk_size):
    """Return, for each case, its logits and each kind's maps, [layers * heads, rows, keys].

    All sources share one pass. Each pass of the decoder has `chunk_size` tokens of every prompt, or its last token.
    """
    config, page_ids = model.config, count(CAPACITY.page_count - 1, -1)
    results = [{kind: [] for kind in ("logits", *config.attention_layers)} for _ in cases]

    def run_pass(stack, chunks):
        batch = InputBatch(list(chunks.values()), list(dict.fromkeys(config.sliding_windows)), config.pair_offset)
        x = model(batch, config.count_layers(stack) + 1)
        for chunk_index, (index, chunk) in enumerate(chunks.items()):
            for kind, layers in config.attention_layers.items():
                if (kind == "encoder") == (stack == "encoder"):
                    heads = np.array([(layer, head) for layer in layers for head in range(config.num_attention_heads)])
                    maps = model.backend.compute_attention_weights(chunk_index, heads, range(chunk.start, chunk.stop))
                    key_count = cases[index].prompt_length if kind == "decoder" else cases[index].source_length
                    assert not maps[..., key_count:].any()
                    results[index][kind].append(
                        torch.nn.functional.pad(maps, (0, key_count - maps.shape[2])).cpu().clone()
                    )
            if stack == config.stacks[0]:
                rows = list(range(*batch.first_rows[chunk_index : chunk_index + 2]))
                if model.mask_transform:
                    model.mask_transform.transform_rows(x, rows)
                results[index]["logits"].append(model.compute_logits(x, rows).cpu().clone()[None])

    def allocate_pages(length):
        return tuple(next(page_ids) for _ in range(count_pages(length)))

    sources = [None] * len(cases)
    if "encoder" in config.stacks:
        sources = [EncodedSource(allocate_pages(case.source_length), case.source_length) for case in cases]
        chunks = [
            SourceChunk(case.get_token_ids("encoder"), 0, source.page_table, case.interventions, None, case.pair_start)
            for case, source in zip(cases, sources, strict=True)
        ]
        run_pass("encoder", dict(enumerate(chunks)))
    if "decoder" in config.stacks:
        page_tables, starts = (
            [allocate_pages(case.prompt_length) for case in cases],
            dict.fromkeys(range(len(cases)), 0),
        )
        while starts:
            chunks = {}
            for index, start in starts.items():
                token_ids = cases[index].get_token_ids("decoder")[start:]
                token_ids = token_ids[: max(1, min(chunk_size, len(token_ids) - 1))]
                chunks[index] = Chunk(token_ids, start, page_tables[index], cases[index].interventions, sources[index])
            run_pass("decoder", chunks)
            starts = {index: chunk.stop for index, chunk in chunks.items() if chunk.stop < cases[index].prompt_length}
    return [{name: torch.cat(parts, 1) for name, parts in result.items()} for result in results]


@lru_cache(1)
def load_network(directory, architecture):
    model_class = {
        "decoder": transformers.AutoModelForCausalLM,
        "encoder": transformers.AutoModelForMaskedLM,
        "encoder-decoder": transformers.AutoModelForSeq2SeqLM,
    }[architecture]
    return model_class.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager").eval()


def find_output_projections(network, config):
    """Return the output projection of each attention layer."""
    suffixes = ("attention.output.dense", ".out_lin", ".o", ".out_proj", ".o_proj", "attn.c_proj", "attention.dense")
    by_kind = {kind: [] for kind in config.attention_layers}
    for name, module in network.named_modules():
        if name.endswith(suffixes):
            kind = "decoder" if "decoder." in name else "encoder"
            kind = "cross" if "EncDecAttention" in name or "encoder_attn" in name else kind
            by_kind[kind if len(by_kind) > 1 else config.architecture].append(module)
    return [module for modules in by_kind.values() for module in modules]


def run_reference(directory, config, case):
    """Return what `run_cases` does for `case`, from transformers."""
    network, interventions, inputs = load_network(directory, config.architecture), case.interventions, {}
    for stack in config.stacks:
        prefix = "decoder_" if stack == "decoder" and len(config.stacks) > 1 else ""
        token_ids, pattern = case.get_token_ids(stack), interventions.pattern
        is_visible = build_pattern_mask(
            len(token_ids), stack == "decoder", interventions.window, interventions.sinks, pattern and astuple(pattern)
        )
        inputs[f"{prefix}input_ids"] = torch.tensor([token_ids])
        inputs[f"{prefix}attention_mask"] = torch.where(is_visible, 0, torch.finfo(torch.float32).min)[None, None]
    if config.has_token_types and case.pair_start:
        inputs["token_type_ids"] = (torch.arange(case.source_length) >= case.pair_start).long()[None]
    with ExitStack() as hooks, torch.inference_mode():
        for layer, projection in enumerate(find_output_projections(network, config)):
            is_active = [(layer, head) not in interventions.ablate for head in range(config.num_attention_heads)]
            factors = torch.tensor(is_active).repeat_interleave(config.head_dim)
            hooks.enter_context(
                projection.register_forward_pre_hook(lambda _, args, factors=factors: args[0] * factors)
            )
        if len(config.stacks) > 1:  # the source's mask would apply to cross-attention too
            inputs["encoder_outputs"] = network.get_encoder()(
                inputs.pop("input_ids"), attention_mask=inputs.pop("attention_mask"), output_attentions=True
            )
        output = network(**inputs, output_attentions=True)
    if len(config.stacks) > 1:
        output.encoder_attentions = inputs["encoder_outputs"].attentions
    names = {kind: f"{kind}_attentions" if len(config.stacks) > 1 else "attentions" for kind in config.attention_layers}
    return {"logits": output.logits} | {kind: torch.cat(output[name]).flatten(0, 1) for kind, name in names.items()}


def assert_matches_transformers(model, directory, cases=None, chunk_size=100):
    """`model` is a float32 `Transformer` with CAPACITY."""
    cases = cases or create_cases(model.config)
    for case, result in zip(cases, run_cases(model, cases, chunk_size), strict=True):
        for name, expected in run_reference(directory, model.config, case).items():
            np.testing.assert_allclose(result[name], expected, atol=1e-4, rtol=0, err_msg=f"{name} of {case}")
            assert name == "logits" or not result[name][expected == 0].any()


def assert_batch_invariant(model, cases=None):
    cases = cases or create_cases(model.config)
    for case, together in zip(cases, run_cases(model, cases, 100), strict=True):
        (alone,) = run_cases(model, [case], 37)
        assert [name for name in alone if not alone[name].equal(together[name])] == [], case
