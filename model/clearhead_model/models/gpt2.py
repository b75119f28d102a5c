"""GPT-2."""

from ..config import ModelConfig
from .architecture import Architecture, AttentionNames, HfConfig, StackNames, parse_activation, read_common_fields


def parse_gpt2_config(hf_config: HfConfig) -> ModelConfig:
    fields = read_common_fields(hf_config)
    scale = fields["head_dim"] ** -0.5 if hf_config.scale_attn_weights else 1.0
    scales_by_layer = hf_config.scale_attn_by_inverse_layer_idx
    fields["attention_scales"] = tuple(
        scale / (layer + 1) if scales_by_layer else scale for layer in range(hf_config.n_layer)
    )
    return ModelConfig(
        **fields,
        intermediate_size=hf_config.n_inner or 4 * hf_config.n_embd,
        norm_eps=hf_config.layer_norm_epsilon,
        activation=parse_activation(hf_config.activation_function),
        is_gated=False,
        uses_layer_norm=True,
    )


GPT2_STACK = StackNames(
    layer="h.{}.",
    attention=AttentionNames(norm="ln_1", qkv=("attn.c_attn",), out="attn.c_proj"),
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
    positions="wpe",
    final_norm="ln_f",
)

GPT2 = Architecture(
    parse_config=parse_gpt2_config,
    prefix="transformer.",
    embedding="wte",
    stacks={"decoder": GPT2_STACK},
    get_bias_flags=lambda _: (True, True, True),
    is_transposed=True,
)
