"""BART, and Marian, which has sinusoidal positions and no norm of the embedding."""

from dataclasses import replace

from ..config import ModelConfig, Stack
from .architecture import (
    Architecture,
    AttentionNames,
    HfConfig,
    StackNames,
    check_settings,
    parse_activation,
    read_common_fields,
)

NORM_EPS, BART_POSITION_OFFSET = 1e-5, 2  # not in their configs


def parse_bart_config(hf_config: HfConfig) -> ModelConfig:
    check_settings(
        hf_config,
        decoder_attention_heads=hf_config.encoder_attention_heads,
        decoder_ffn_dim=hf_config.encoder_ffn_dim,
        share_encoder_decoder_embeddings=True,
        is_encoder_decoder=True,
    )
    return ModelConfig(
        **read_common_fields(hf_config, hf_config.decoder_layers),
        intermediate_size=hf_config.encoder_ffn_dim,
        norm_eps=NORM_EPS,
        activation=parse_activation(hf_config.activation_function),
        is_gated=False,
        uses_layer_norm=True,
        is_post_norm=True,
        position_offset=BART_POSITION_OFFSET if hf_config.model_type == "bart" else 0,
        embedding_scale=hf_config.d_model**0.5 if hf_config.scale_embedding else 1.0,
    )


def create_attention_names(module: str) -> AttentionNames:
    query, key, value, out = (f"{module}.{name}_proj" for name in ("q", "k", "v", "out"))
    return AttentionNames(f"{module}_layer_norm", (query, key, value), out)


def create_stack_names(stack: Stack) -> StackNames:
    return StackNames(
        layer=f"{stack}.layers.{{}}.",
        attention=create_attention_names("self_attn"),
        cross_attention=create_attention_names("encoder_attn") if stack == "decoder" else None,
        mlp_norm="final_layer_norm",
        up=("fc1",),
        down="fc2",
        positions=f"{stack}.embed_positions",
        embedding_norm=f"{stack}.layernorm_embedding",
    )


BART = Architecture(
    parse_config=parse_bart_config,
    prefix="model.",
    embedding="shared",
    stacks={"encoder": create_stack_names("encoder"), "decoder": create_stack_names("decoder")},
    get_bias_flags=lambda _: (True, True, True),
    head_biases=("final_logits_bias",),
    aliases={"encoder.embed_tokens": "shared", "decoder.embed_tokens": "shared"},
)

MARIAN = replace(
    BART,
    stacks={stack: replace(names, embedding_norm=None) for stack, names in BART.stacks.items()},
    has_sinusoidal_positions=True,
)
