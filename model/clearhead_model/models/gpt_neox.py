"""GPT-NeoX, which includes Pythia."""

from ..config import ModelConfig
from .architecture import Architecture, AttentionNames, HfConfig, StackNames, parse_activation, read_common_fields
from .positions import compute_inv_freq


def parse_gpt_neox_config(hf_config: HfConfig) -> ModelConfig:
    fields = read_common_fields(hf_config)
    return ModelConfig(
        **fields,
        intermediate_size=hf_config.intermediate_size,
        norm_eps=hf_config.layer_norm_eps,
        activation=parse_activation(hf_config.hidden_act),
        is_gated=False,
        uses_layer_norm=True,
        inv_freq=compute_inv_freq(hf_config, fields["head_dim"]),
        parallel_residual=hf_config.use_parallel_residual,
        needs_float32=True,
    )


GPT_NEOX_STACK = StackNames(
    layer="layers.{}.",
    attention=AttentionNames(norm="input_layernorm", qkv=("attention.query_key_value",), out="attention.dense"),
    mlp_norm="post_attention_layernorm",
    up=("mlp.dense_h_to_4h",),
    down="mlp.dense_4h_to_h",
    final_norm="final_layer_norm",
)

GPT_NEOX = Architecture(
    parse_config=parse_gpt_neox_config,
    prefix="gpt_neox.",
    embedding="embed_in",
    stacks={"decoder": GPT_NEOX_STACK},
    head="embed_out",
    aliases={"lm_head": "embed_out"},
    get_bias_flags=lambda hf_config: (hf_config.attention_bias, hf_config.attention_bias, True),
    is_qkv_interleaved=True,
)
