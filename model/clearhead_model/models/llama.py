"""Llama and its variants: Mistral, Qwen2 and Qwen3."""

from dataclasses import replace

from ..config import ModelConfig
from ..errors import CheckpointError
from .architecture import Architecture, AttentionNames, HfConfig, StackNames, parse_activation, read_common_fields
from .positions import compute_inv_freq


def read_sliding_windows(hf_config: HfConfig) -> tuple[int | None, ...]:
    if hf_config.model_type == "llama":
        return (None,) * int(hf_config.num_hidden_layers)
    if hf_config.model_type == "mistral":
        return (hf_config.sliding_window,) * int(hf_config.num_hidden_layers)
    if unknown := set(hf_config.layer_types) - {"full_attention", "sliding_attention"}:
        raise CheckpointError(f"the layer type {min(unknown)!r} is not implemented")
    return tuple(
        hf_config.sliding_window if layer_type == "sliding_attention" else None for layer_type in hf_config.layer_types
    )


def parse_llama_config(hf_config: HfConfig) -> ModelConfig:
    fields = read_common_fields(hf_config)
    fields.update(num_key_value_heads=hf_config.num_key_value_heads, sliding_windows=read_sliding_windows(hf_config))
    if hf_config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        raise CheckpointError(f"the setting partial_rotary_factor is not implemented for {hf_config.model_type}")
    return ModelConfig(
        **fields,
        intermediate_size=hf_config.intermediate_size,
        norm_eps=hf_config.rms_norm_eps,
        activation=parse_activation(hf_config.hidden_act),
        is_gated=True,
        uses_layer_norm=False,
        inv_freq=compute_inv_freq(hf_config, fields["head_dim"]),
    )


LLAMA_STACK = StackNames(
    layer="layers.{}.",
    attention=AttentionNames(
        norm="input_layernorm", qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), out="self_attn.o_proj"
    ),
    mlp_norm="post_attention_layernorm",
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
    final_norm="norm",
)
QWEN3_ATTENTION = LLAMA_STACK.attention._replace(qk_norms=("self_attn.q_norm", "self_attn.k_norm"))

LLAMA = Architecture(
    parse_config=parse_llama_config,
    prefix="model.",
    embedding="embed_tokens",
    stacks={"decoder": LLAMA_STACK},
    get_bias_flags=lambda hf_config: (hf_config.attention_bias, hf_config.attention_bias, hf_config.mlp_bias),
)

MISTRAL = replace(LLAMA, get_bias_flags=lambda _: (False, False, False))
QWEN2 = replace(LLAMA, get_bias_flags=lambda _: (True, False, False))
QWEN3 = replace(
    LLAMA,
    get_bias_flags=lambda hf_config: (hf_config.attention_bias, hf_config.attention_bias, False),
    stacks={"decoder": replace(LLAMA_STACK, attention=QWEN3_ATTENTION)},
)
