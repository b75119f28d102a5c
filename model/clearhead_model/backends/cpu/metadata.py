"""The records that all ops read: the step's rows, the KV cache and the attention layers."""

from typing import NamedTuple

from .compiler import Bytes, Floats, Ints, as_ints, kernel, to_pointer, unpack_record


class StepMetadata(NamedTuple):
    """The batch and the KV cache. The arrays are refilled at each step, so a recorded program runs any batch."""

    row_count: Ints  # [1]
    token_ids: Ints  # these five have one entry per row
    position_ids: Ints
    positions: Ints
    slot_mapping: Ints
    ablation_masks: Ints  # the address of the sequence's [attention layers, heads] flags, or 0
    query_blocks: Ints  # their count, then each block's first row and row count; a block is within one sequence
    layers: Bytes  # [attention layers] of `AttentionLayer`
    head_count: int
    kv_head_count: int
    head_size: int  # padded to 32, or to a multiple of 64
    key_panel_width: int  # tokens
    key_microkernel: int
    value_microkernel: int
    query_dtype: int
    cache_dtype: int
    group_size: int  # of the cache's layout
    cache: Bytes  # [pages, layers, KV heads, 2]: keys as panels of tokens, then values as panels of dimensions
    page_bytes: int
    head_bytes: int  # of one head's keys, or of its values, in one page


class AttentionLayer(NamedTuple):
    """Self-attention and cross-attention differ only in these fields."""

    cache_layer: int
    queries: Bytes  # [rows, head_count, head_size], kept for `compute_attention_weights`
    page_tables: Ints  # [rows]: the address of the page table of the row's keys
    visible_ranges: Ints  # [rows, 4]
    page_masks: Ints  # [rows]: the address of the row's [pages] masks, or 0
    position_bias: Floats  # [head_count, bias_width], or null
    bias_width: int


LAYER_BYTES = 8 * len(AttentionLayer._fields)


@kernel
def get_layer(step: StepMetadata, index: int) -> AttentionLayer:
    return unpack_record(AttentionLayer, step.layers + index * LAYER_BYTES)


@kernel
def get_page_table(layer: AttentionLayer, row: int) -> Ints:
    return as_ints(to_pointer(layer.page_tables[row]))


@kernel
def get_key_pointer(step: StepMetadata, page: int, layer: AttentionLayer, kv_head: int) -> Bytes:
    head_index = layer.cache_layer * step.kv_head_count + kv_head
    return step.cache + page * step.page_bytes + head_index * 2 * step.head_bytes


@kernel
def is_ablated(step: StepMetadata, row: int, layer: int, head: int) -> bool:
    mask_address = step.ablation_masks[row]
    return mask_address != 0 and to_pointer(mask_address)[layer * step.head_count + head] != 0  # type: ignore[no-any-return]
