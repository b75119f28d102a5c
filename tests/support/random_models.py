"""Random models of generated shapes, and a driver that runs them on any backend without the engine."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import strategies as st

from clearhead_model.backends.base import Capacity
from clearhead_model.config import ModelConfig, count_pages
from clearhead_model.interventions import Interventions
from clearhead_model.models.llama import LLAMA, LLAMA_STACK
from clearhead_model.models.transformer import Transformer
from clearhead_model.params import SamplingMetadata
from clearhead_model.runner.input_batch import Chunk, InputBatch

CAPACITY = Capacity(max_model_len=640, page_count=32, max_num_batched_tokens=320, max_logit_rows=320)


@dataclass
class RandomSource:
    config: ModelConfig
    dtype: torch.dtype
    has_bias: bool
    has_qk_norms: bool

    def __post_init__(self):
        self.hf_config = SimpleNamespace(attention_bias=self.has_bias, mlp_bias=self.has_bias)
        names = replace(
            LLAMA_STACK,
            attention=LLAMA_STACK.attention._replace(qk_norms=("q_norm", "k_norm") if self.has_qk_norms else None),
            up=LLAMA_STACK.up[: 1 + self.config.is_gated],
            positions=None if self.config.inv_freq else "positions",
        )
        self.architecture = replace(LLAMA, stacks={"decoder": names})

    def __contains__(self, name):
        return False

    def read(self, name, *shape):
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(sum(name.encode())))
        if len(shape) == 2:
            return (noise / shape[1] ** 0.5).to(self.dtype)
        return (noise * 0.2 + name.endswith("weight")).to(self.dtype)


@st.composite
def random_sources(draw):
    kv_heads, head_dim = draw(st.integers(1, 3)), draw(st.sampled_from([8, 24, 64, 80, 128]))
    rotary_pairs = draw(st.sampled_from([0, head_dim // 4, head_dim // 2]))
    config = ModelConfig(
        num_hidden_layers=2,
        hidden_size=draw(st.sampled_from([24, 64, 100, 192])),
        intermediate_size=draw(st.sampled_from([16, 64, 130, 1100])),
        num_attention_heads=kv_heads * draw(st.sampled_from([1, 2, 3, 7])),
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=draw(st.sampled_from([50, 64, 301])),
        max_model_len=CAPACITY.max_model_len,
        norm_eps=1e-5,
        activation=draw(st.sampled_from(["silu", "gelu", "gelu_tanh"])),
        is_gated=draw(st.booleans()),
        uses_layer_norm=draw(st.booleans()),
        tie_word_embeddings=draw(st.booleans()),
        attention_scales=(head_dim**-0.5, 2 * head_dim**-0.5),
        sliding_windows=(None, draw(st.sampled_from([None, 5, 100]))),
        inv_freq=tuple(0.7**i for i in range(rotary_pairs)),
        parallel_residual=draw(st.booleans()),
    )
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    return RandomSource(config, dtype, draw(st.booleans()), draw(st.booleans()))


intervention_sets = st.builds(
    Interventions,
    ablate=st.sampled_from([frozenset(), frozenset({(0, 0)}), frozenset({(0, 0), (1, 0)})]),
    window=st.sampled_from([None, 1, 7, 64, 200]),
    sinks=st.sampled_from([0, 4, 70]),
)
sequence_lists = st.lists(
    st.tuples(st.sampled_from([1, 2, 63, 64, 65, 130, 600]), intervention_sets), min_size=1, max_size=3
)


def run_sequences(source, backend, sequences, chunk_size):
    """Return each sequence's logits and its last token's attention weights. A step has `chunk_size` tokens of each."""
    model, config = Transformer(source, backend), source.config
    heads = np.array(
        [(layer, head) for layer in range(config.num_hidden_layers) for head in range(config.num_attention_heads)]
    )
    logits, weights = [[] for _ in sequences], {}
    for start in range(0, max(length for length, _ in sequences), chunk_size):
        chunks = {
            sequence_index: Chunk(
                [
                    (7 * position * position + position) % config.vocab_size
                    for position in range(start, min(start + chunk_size, length))
                ],
                start,
                tuple(CAPACITY.page_count - 1 - sequence_index - 3 * page for page in range(count_pages(length))),
                interventions,
            )
            for sequence_index, (length, interventions) in enumerate(sequences)
            if start < length
        }
        batch = InputBatch(list(chunks.values()), list(dict.fromkeys(config.sliding_windows)))
        x = model(batch, config.num_hidden_layers + 1)
        for index, (sequence_index, chunk) in enumerate(chunks.items()):
            logits[sequence_index].append(
                model.compute_logits(x, list(range(*batch.first_rows[index : index + 2]))).clone()
            )
            weights[sequence_index] = backend.compute_attention_weights(index, heads, [chunk.stop - 1]).clone()
    return [(torch.cat(parts), weights[sequence_index]) for sequence_index, parts in enumerate(logits)]


@st.composite
def logit_rows(draw):
    generator = np.random.default_rng(draw(st.integers(0, 1000)))
    logits = generator.normal(0, 4, (3, draw(st.sampled_from([30, 64, 1000, 4097, 9000])))).astype(np.float32)
    if draw(st.booleans()):
        logits[:, 1:][generator.random(logits[:, 1:].shape) < draw(st.sampled_from([0.5, 0.999]))] = -np.inf
    return torch.from_numpy(logits)


@st.composite
def sampling_cases(draw):
    """Three rows of logits, and the same `SamplingMetadata` for each."""
    logits = draw(logit_rows())
    parameters = SamplingMetadata(
        draw(st.sampled_from([0.0, 1e-6, 0.3, 1.0, 2.0])),
        min(draw(st.sampled_from([1, 2, 25, 800, 10**6])), logits.shape[1]),
        draw(st.sampled_from([0.0, 0.5, 0.95, 1.0])),
        draw(st.sampled_from([0.0, 0.1, 1.0])),
        draw(st.integers(1, 96)) / 97,
    )
    return logits, [parameters] * len(logits)


def assert_logprobs_match(actual, expected):
    """Both arguments are (token IDs, logprobs), as a backend returns them."""
    (ids, logprobs), (expected_ids, expected_logprobs) = actual, expected
    assert ids.tolist() == expected_ids.tolist()
    is_listed = expected_ids >= 0
    torch.testing.assert_close(logprobs.cpu()[is_listed], expected_logprobs[is_listed], atol=1e-5, rtol=0)
