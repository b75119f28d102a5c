"""Head names: "LAYER.HEAD", which an encoder-decoder prefixes with the kind of attention, as in "cross.5.1"."""

import re
from collections.abc import Iterable

from clearhead_model.config import AttentionKind, ModelConfig
from clearhead_model.params import HeadId

from ..errors import RequestError
from ..protocol.native import MAX_HEADS

HEAD_SELECTOR = re.compile(r"(?:(encoder|decoder|cross)\.)?(\*|[0-9]{1,128})\.(\*|[0-9]{1,128})")
ATTENTION_KINDS: tuple[AttentionKind, ...] = "encoder", "decoder", "cross"  # in the order of the computation


def count_attention_layers(config: ModelConfig) -> dict[str, int]:
    return {kind: len(config.attention_layers[kind]) for kind in ATTENTION_KINDS if kind in config.attention_layers}


def list_layer_names(layer_counts: dict[str, int]) -> list[str]:
    """Return the part of a head's name before ".HEAD", for each layer of `count_attention_layers`."""
    return [
        f"{kind}.{index}" if len(layer_counts) > 1 else str(index)
        for kind, layer_count in layer_counts.items()
        for index in range(layer_count)
    ]


def format_layer_name(config: ModelConfig, layer: int) -> str:
    if config.architecture != "encoder-decoder":
        return str(layer)
    kind = config.get_attention_kind(layer)
    return f"{kind}.{config.attention_layers[kind].index(layer)}"


def format_head_names(config: ModelConfig, heads: Iterable[HeadId]) -> list[str]:
    return [f"{format_layer_name(config, layer)}.{head}" for layer, head in heads]


def parse_heads(config: ModelConfig, selectors: Iterable[str], param: str) -> list[HeadId]:
    """Expand names with wildcards. Without a kind, a name refers to the only stack, or to the decoder."""
    heads: list[HeadId] = []
    for selector in selectors:
        heads += expand_selector(config, selector, param)
        if len(heads) > max(MAX_HEADS, config.attention_layer_count * config.num_attention_heads):
            raise RequestError(f"{param} expands to more than {MAX_HEADS} heads", param)
    return heads


def expand_selector(config: ModelConfig, selector: str, param: str) -> list[HeadId]:
    has_kinds = config.architecture == "encoder-decoder"
    if not (match := HEAD_SELECTOR.fullmatch(selector.strip())):
        syntax = '"LAYER.HEAD", as in "5.1", "5.*" or "*.0"'
        if has_kinds:
            syntax = '"KIND.LAYER.HEAD", as in "encoder.5.1", "decoder.5.*" or "cross.*.0"'
        raise RequestError(f"{selector!r} is not a head: write {syntax}", param)
    kind = match[1] or ("decoder" if has_kinds else config.architecture)
    layers = next((layers for name, layers in config.attention_layers.items() if name == kind), None)
    if layers is None:
        raise RequestError(
            f'there is no head {selector}: the model has only {config.architecture} heads, named "LAYER.HEAD"', param
        )
    layer_indices, head_indices = (
        range(count) if group == "*" else [int(group)]
        for group, count in ((match[2], len(layers)), (match[3], config.num_attention_heads))
    )
    if layer_indices[-1] >= len(layers) or head_indices[-1] >= config.num_attention_heads:
        noun = f"{kind} layers" if has_kinds else "layers"
        raise RequestError(
            f"there is no head {selector}: the model has {noun} 0 to {len(layers) - 1} "
            f"and heads 0 to {config.num_attention_heads - 1}",
            param,
        )
    return [(layers[index], head) for index in layer_indices for head in head_indices]
