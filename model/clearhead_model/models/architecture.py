"""An architecture is data: a function that parses its config, and the names of its weights."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..config import Activation, ModelConfig, Stack
from ..errors import CheckpointError

HfConfig = Any  # a transformers config, whose attributes depend on the architecture

# Name components that torch.compile, DistributedDataParallel, FSDP and activation checkpointing insert.
WRAPPER_MODULES = "_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
# Stored tensors that are not weights: causal masks, rotary tables and index ranges follow from the config.
BUFFER_SUFFIXES = (
    ".attn.bias",
    ".attention.bias",
    ".masked_bias",
    ".inv_freq",
    ".cos_cached",
    ".sin_cached",
    "._extra_state",
    ".position_ids",
    ".token_type_ids",
)


class AttentionNames(NamedTuple):
    norm: str  # before the attention, or after its residual addition in a post-norm model
    qkv: tuple[str, ...]  # three matrices, or one fused matrix
    out: str
    qk_norms: tuple[str, str] | None = None


@dataclass(frozen=True)
class StackNames:
    """The names from `attention` to `down` follow `layer`."""

    layer: str
    attention: AttentionNames
    mlp_norm: str
    up: tuple[str, ...]  # the gate comes first, if there is one
    down: str
    cross_attention: AttentionNames | None = None
    ungated_up: tuple[str, ...] = ()  # replaces `up` if the config has no gate
    positions: str | None = None
    token_types: str | None = None
    relative_bias: str | None = None
    embedding_norm: str | None = None
    final_norm: str | None = None

    def get_up_names(self, config: ModelConfig) -> tuple[str, ...]:
        return self.up if config.is_gated else self.ungated_up or self.up


class TransformNames(NamedTuple):
    """A masked language model applies norm(activation(dense(x))) before its head."""

    dense: str
    norm: str
    activation: Activation | None = None  # by default, that of the layers


class ClassifierNames(NamedTuple):
    """logits = output(activation(dense(the first token's state))), both with a bias."""

    dense: str
    activation: Literal["tanh", "relu"]
    output: str


@dataclass(frozen=True)
class Architecture:
    """A config parser and weight names. Names of modules omit `.weight` and `.bias`."""

    parse_config: Callable[[HfConfig], ModelConfig]
    prefix: str  # optional in a checkpoint
    embedding: str
    stacks: Mapping[Stack, StackNames]
    get_bias_flags: Callable[[HfConfig], tuple[bool, bool, bool]]  # whether `qkv`, `out` and the MLP have biases
    head: str = "lm_head"
    head_biases: tuple[str, ...] = ()  # tensors, of which the first that is stored applies
    head_transform: TransformNames | None = None
    classifier: ClassifierNames | None = None  # of an encoder's ...ForSequenceClassification checkpoints
    aliases: Mapping[str, str] = field(default_factory=dict)  # stored name components, and their canonical form
    optional_prefixes: tuple[str, ...] = ()  # of tensors that the layers do not read
    has_sinusoidal_positions: bool = False  # so a checkpoint need not store them
    is_transposed: bool = False  # matrices are stored [in, out]
    is_qkv_interleaved: bool = False  # the fused matrix has the layout [head, (q, k, v)]

    def normalize_name(self, stored_name: str) -> str:
        """Return the canonical name of a stored tensor."""
        name = "".join(f".{part}" for part in stored_name.split(".") if part not in WRAPPER_MODULES) + "."
        for alias, canonical in self.aliases.items():
            name = name.replace(f".{alias}.", f".{canonical}.")
        return name[1:-1].removeprefix(self.prefix)

    def list_tensor_names(self, hf_config: HfConfig, config: ModelConfig) -> Iterator[str]:
        """Yield the name of every tensor of the stacks and the head, including both names of a tied table."""
        has_qkv_bias, has_out_bias, has_mlp_bias = self.get_bias_flags(hf_config)
        modules: dict[str | None, bool] = {self.embedding: False, self.head: False}  # name -> whether it has a bias
        for stack in config.stacks:
            names = self.stacks[stack]
            modules |= dict.fromkeys((names.positions, names.token_types, names.relative_bias), False)
            modules |= dict.fromkeys((names.embedding_norm, names.final_norm), config.uses_layer_norm)
            layer_modules = dict.fromkeys((*names.get_up_names(config), names.down), has_mlp_bias)
            layer_modules[names.mlp_norm] = config.uses_layer_norm
            for attention in filter(None, (names.attention, names.cross_attention)):
                layer_modules |= {attention.norm: config.uses_layer_norm, attention.out: has_out_bias}
                layer_modules |= dict.fromkeys(attention.qkv, has_qkv_bias)
                layer_modules |= dict.fromkeys(attention.qk_norms or (), False)
            for index in range(config.count_layers(stack)):
                modules |= {names.layer.format(index) + name: has_bias for name, has_bias in layer_modules.items()}
        yield from self.head_biases
        for name in filter(None, modules):
            yield f"{name}.weight"
            if modules[name]:
                yield f"{name}.bias"


ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def parse_activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise CheckpointError(f"the activation {name!r} is not implemented")
    return ACTIVATIONS[name]


def check_settings(hf_config: HfConfig, **implemented_values: object) -> None:
    """Raise CheckpointError if the config has one of these settings with another value."""
    for name, implemented in implemented_values.items():
        if (value := getattr(hf_config, name, implemented)) != implemented:
            raise CheckpointError(f"the setting {name}={value!r} is not implemented, only {name}={implemented!r}")


def read_common_fields(hf_config: HfConfig, decoder_layer_count: int | None = None) -> dict[str, Any]:
    """With `decoder_layer_count`, the model is an encoder-decoder, whose `num_hidden_layers` is the encoder's."""
    layer_count, head_count = hf_config.num_hidden_layers, hf_config.num_attention_heads
    head_dim = getattr(hf_config, "head_dim", None) or hf_config.hidden_size // head_count
    attention_layer_count = layer_count + 2 * (decoder_layer_count or 0)
    fields = {
        "num_hidden_layers": decoder_layer_count or layer_count,
        "hidden_size": hf_config.hidden_size,
        "num_attention_heads": head_count,
        "num_key_value_heads": head_count,
        "head_dim": head_dim,
        "vocab_size": hf_config.vocab_size,
        "max_model_len": getattr(hf_config, "max_position_embeddings", None),
        "tie_word_embeddings": hf_config.tie_word_embeddings,
        "attention_scales": (head_dim**-0.5,) * attention_layer_count,
        "sliding_windows": (None,) * attention_layer_count,
    }
    if decoder_layer_count:
        fields.update(architecture="encoder-decoder", num_encoder_layers=layer_count)
    return fields
