"""BERT and its variants: RoBERTa, XLM-R and DistilBERT."""

from dataclasses import replace

from ..config import ModelConfig
from .architecture import (
    Architecture,
    AttentionNames,
    ClassifierNames,
    HfConfig,
    StackNames,
    TransformNames,
    check_settings,
    parse_activation,
    read_common_fields,
)

DISTILBERT_NORM_EPS = 1e-12  # not in its config


def create_encoder_config(hf_config: HfConfig, intermediate_size: int, activation: str, norm_eps: float) -> ModelConfig:
    check_settings(hf_config, is_decoder=False, position_embedding_type="absolute")
    return ModelConfig(
        **read_common_fields(hf_config),
        intermediate_size=intermediate_size,
        norm_eps=norm_eps,
        activation=parse_activation(activation),
        is_gated=False,
        uses_layer_norm=True,
        architecture="encoder",
        is_post_norm=True,
        has_token_types=getattr(hf_config, "type_vocab_size", 1) > 1,
    )


def parse_bert_config(hf_config: HfConfig) -> ModelConfig:
    return create_encoder_config(hf_config, hf_config.intermediate_size, hf_config.hidden_act, hf_config.layer_norm_eps)


def parse_roberta_config(hf_config: HfConfig) -> ModelConfig:
    config, offset = parse_bert_config(hf_config), hf_config.pad_token_id + 1
    return replace(config, max_model_len=config.max_model_len - offset, position_offset=offset)


def parse_distilbert_config(hf_config: HfConfig) -> ModelConfig:
    return create_encoder_config(hf_config, hf_config.hidden_dim, hf_config.activation, DISTILBERT_NORM_EPS)


BERT_STACK = StackNames(
    layer="encoder.layer.{}.",
    attention=AttentionNames(
        norm="attention.output.LayerNorm",
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        out="attention.output.dense",
    ),
    mlp_norm="output.LayerNorm",
    up=("intermediate.dense",),
    down="output.dense",
    positions="embeddings.position_embeddings",
    token_types="embeddings.token_type_embeddings",
    embedding_norm="embeddings.LayerNorm",
)

BERT = Architecture(
    parse_config=parse_bert_config,
    prefix="bert.",
    embedding="embeddings.word_embeddings",
    stacks={"encoder": BERT_STACK},
    get_bias_flags=lambda _: (True, True, True),
    head="cls.predictions.decoder",
    head_biases=("cls.predictions.decoder.bias", "cls.predictions.bias"),
    head_transform=TransformNames("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"),
    classifier=ClassifierNames("pooler.dense", "tanh", "classifier"),
    aliases={"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"},
    optional_prefixes=("pooler.", "cls."),
)

ROBERTA = replace(
    BERT,
    parse_config=parse_roberta_config,
    prefix="roberta.",
    head="lm_head.decoder",
    head_biases=("lm_head.decoder.bias", "lm_head.bias"),
    head_transform=TransformNames("lm_head.dense", "lm_head.layer_norm", "gelu"),
    classifier=ClassifierNames("classifier.dense", "tanh", "classifier.out_proj"),
    optional_prefixes=("pooler.", "lm_head."),
)

DISTILBERT = replace(
    BERT,
    parse_config=parse_distilbert_config,
    prefix="distilbert.",
    stacks={
        "encoder": replace(
            BERT_STACK,
            layer="transformer.layer.{}.",
            attention=AttentionNames(
                norm="sa_layer_norm",
                qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
                out="attention.out_lin",
            ),
            mlp_norm="output_layer_norm",
            up=("ffn.lin1",),
            down="ffn.lin2",
            token_types=None,
        )
    },
    head="vocab_projector",
    head_biases=("vocab_projector.bias",),
    head_transform=TransformNames("vocab_transform", "vocab_layer_norm"),
    classifier=ClassifierNames("pre_classifier", "relu", "classifier"),
    optional_prefixes=(),
)
