"""T5 and Flan-T5."""

from ..config import ModelConfig, Stack
from .architecture import Architecture, AttentionNames, HfConfig, StackNames, parse_activation, read_common_fields

TRAINED_MODEL_LEN, MAX_MODEL_LEN = 512, 8192  # relative positions set no limit of their own


def parse_t5_config(hf_config: HfConfig) -> ModelConfig:
    if "T5EncoderModel" in (hf_config.architectures or ()):
        fields = read_common_fields(hf_config)
        fields.update(architecture="encoder", has_lm_head=False)
    else:
        fields = read_common_fields(hf_config, hf_config.num_decoder_layers)
    fields.update(max_model_len=MAX_MODEL_LEN, attention_scales=(1.0,) * len(fields["attention_scales"]))
    return ModelConfig(
        **fields,
        intermediate_size=hf_config.d_ff,
        norm_eps=hf_config.layer_norm_epsilon,
        activation=parse_activation(hf_config.dense_act_fn),
        is_gated=hf_config.is_gated_act,
        uses_layer_norm=False,
        overflows_float16=True,
        default_model_len=getattr(hf_config, "n_positions", TRAINED_MODEL_LEN),
        logit_scale=hf_config.d_model**-0.5 if hf_config.scale_decoder_outputs else 1.0,
    )


def create_attention_names(sublayer: str, module: str) -> AttentionNames:
    query, key, value, out = (f"{sublayer}.{module}.{name}" for name in "qkvo")
    return AttentionNames(f"{sublayer}.layer_norm", (query, key, value), out)


def create_stack_names(stack: Stack) -> StackNames:
    mlp = "layer.2" if stack == "decoder" else "layer.1"
    return StackNames(
        layer=f"{stack}.block.{{}}.",
        attention=create_attention_names("layer.0", "SelfAttention"),
        cross_attention=create_attention_names("layer.1", "EncDecAttention") if stack == "decoder" else None,
        mlp_norm=f"{mlp}.layer_norm",
        up=(f"{mlp}.DenseReluDense.wi_0", f"{mlp}.DenseReluDense.wi_1"),
        ungated_up=(f"{mlp}.DenseReluDense.wi",),
        down=f"{mlp}.DenseReluDense.wo",
        relative_bias=f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
        final_norm=f"{stack}.final_layer_norm",
    )


T5 = Architecture(
    parse_config=parse_t5_config,
    prefix="transformer.",
    embedding="shared",
    stacks={"encoder": create_stack_names("encoder"), "decoder": create_stack_names("decoder")},
    get_bias_flags=lambda _: (False, False, False),
    aliases={"encoder.embed_tokens": "shared", "decoder.embed_tokens": "shared"},
    optional_prefixes=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.",),  # stored, but never used
)
