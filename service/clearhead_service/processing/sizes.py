"""Estimate the memory and the work that a request takes, before any of it is spent."""

from pydantic import BaseModel

from clearhead_model.capture.blocks import MAX_BLOCK_VALUES, count_position_values
from clearhead_model.capture.query import AttentionQuery
from clearhead_model.config import ModelConfig

from ..errors import RequestError
from ..limits import BODY_EXPANSION_FACTOR, Limits

# Bytes of Python objects and encoded JSON for each of these.
TOKEN_BYTES, PROMPT_TOKEN_BYTES, LABEL_BYTES, LOGPROB_BYTES = 64, 160, 700, 500
SEQUENCE_BYTES, LOGIT_BIAS_BYTES, MATCHER_TOKEN_BYTES = 16384, 128, 1024  # what the engine keeps for each sequence
NGRAM_TOKEN_BYTES = 400  # and for each token, with `no_repeat_ngram_size`
CHARACTER_BYTES, ITEM_BYTES, LIST_BYTES, OBJECT_BYTES = 6, 48, 128, 768  # of a parsed body
# Encoding takes as long as for this many bytes: a streamed token without logprobs or attention, and a prompt token.
EVENT_BYTES, ECHOED_TOKEN_BYTES = 128, 256


def estimate_parsed_bytes(body: bytes) -> int:
    """Return the size of a JSON body once it is parsed."""
    structure_bytes = ITEM_BYTES * body.count(b",") + LIST_BYTES * body.count(b"[") + OBJECT_BYTES * body.count(b"{")
    return min(CHARACTER_BYTES * len(body) + structure_bytes, BODY_EXPANSION_FACTOR * len(body))


def estimate_object_bytes(value: object, max_depth: int = 6) -> int:
    """Return about what `estimate_parsed_bytes` would for the JSON of `value`. `max_depth` reaches a message's text."""
    if isinstance(value, str):
        return ITEM_BYTES + CHARACTER_BYTES * len(value)
    if isinstance(value, BaseModel):
        value = {name: getattr(value, name) for name in value.model_fields_set}
    if not (max_depth and value and isinstance(value, dict | list)):
        return ITEM_BYTES
    if isinstance(value, dict):
        return OBJECT_BYTES + sum(estimate_object_bytes(item, max_depth - 1) for item in value.values())
    if isinstance(value[0], int):
        return LIST_BYTES + (ITEM_BYTES + 4 * CHARACTER_BYTES) * len(value)
    return LIST_BYTES + sum(estimate_object_bytes(item, max_depth - 1) for item in value)


def estimate_encoding_bytes(value_count: int) -> int:
    """Return the size of the chunks in flight while attention values are sent."""
    return min(24 * value_count, 1 << 20)


def estimate_logprob_bytes(token_count: int, logprobs: int | None) -> int:
    return 0 if logprobs is None else token_count * (logprobs + 1) * LOGPROB_BYTES


def check_value_count(
    limits: Limits, query: AttentionQuery, row_count: int, key_count: int, response_format: str, param: str
) -> int:
    """Return the number of values in `row_count` rows of the response."""
    width = query.get_output_width(key_count)
    value_count = query.map_count * row_count * width * (2 if query.top_cols else 1)
    if value_count > (limit := limits.npz_values if response_format == "npz" else limits.json_values):
        raise RequestError(
            f"the response would have {value_count} values ({query.map_count} maps x {row_count} rows x {width} "
            f"columns), and the limit as {response_format} is {limit}: narrow it with heads, rows, group_rows, "
            "group_cols, combine_heads, top_cols or stats; /attention also takes format npz, and /generate stream",
            param,
        )
    return value_count


def check_response_bytes(limits: Limits, byte_count: int, param: str) -> None:
    if byte_count > limits.answer_bytes:
        raise RequestError(
            f"the response would take {byte_count} bytes of memory, and the limit is {limits.answer_bytes}: "
            "request fewer prompts, tokens, logprobs, heads or rows",
            param,
        )


def check_position_cost(config: ModelConfig, query: AttentionQuery, key_count: int, param: str) -> None:
    """No step divides the work for one position, so repeated heads may not make it arbitrarily large."""
    if (
        len(query.heads) > config.attention_layer_count * config.num_attention_heads
        and count_position_values(query, key_count) > 3 * MAX_BLOCK_VALUES
    ):
        raise RequestError(
            f"{param} lists {len(query.heads)} heads, which is too costly for {key_count} tokens with this top_cols "
            "or group_cols: list each head once",
            param,
        )
