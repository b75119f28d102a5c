"""Two-layer random models: irregular shapes that reach every branch of the kernels, and the shapes of real models."""

from dataclasses import replace

import torch
from random_models import RandomSource

from clearhead_model.backends.base import Capacity
from clearhead_model.config import ModelConfig

CAPACITY = Capacity(max_model_len=5120, page_count=400, max_num_batched_tokens=2048, max_logit_rows=256)


def create_source(
    hidden_size,
    intermediate_size,
    head_count,
    kv_head_count,
    head_dim,
    rotary_pairs,
    has_bias=False,
    has_qk_norms=False,
    **overrides,
):
    config = ModelConfig(
        num_hidden_layers=2,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_attention_heads=head_count,
        num_key_value_heads=kv_head_count,
        head_dim=head_dim,
        vocab_size=301,
        max_model_len=CAPACITY.max_model_len,
        norm_eps=1e-5,
        activation="silu",
        is_gated=True,
        uses_layer_norm=False,
        tie_word_embeddings=True,
        attention_scales=(head_dim**-0.5, 2 * head_dim**-0.5),
        sliding_windows=(None, None),
        inv_freq=tuple(0.7**index for index in range(rotary_pairs)),
    )
    return RandomSource(replace(config, **overrides), torch.bfloat16, has_bias, has_qk_norms)


LAYER_NORM = {"uses_layer_norm": True, "is_gated": False, "has_bias": True}
SOURCES = {
    "rms_norm": create_source(40, 50, 3, 1, 24, 12, sliding_windows=(None, 100)),
    "layer_norm": create_source(24, 70, 2, 2, 9, 0, **LAYER_NORM, activation="gelu_tanh", tie_word_embeddings=False),
    "qk_norm": create_source(20, 16, 2, 1, 80, 10, True, True, activation="gelu", parallel_residual=True),
    "one_kv_head": create_source(100, 1100, 20, 1, 8, 2),
    "wide_heads": create_source(192, 130, 4, 2, 256, 128),
    "smollm2": create_source(576, 1536, 9, 3, 64, 32, vocab_size=49152),
    "qwen3": create_source(1024, 3072, 16, 8, 128, 64, has_qk_norms=True),
    "llama_1b": create_source(2048, 8192, 32, 8, 64, 32),
    "gpt2": create_source(768, 3072, 12, 12, 64, 0, **LAYER_NORM, activation="gelu_tanh", vocab_size=50257),
}
