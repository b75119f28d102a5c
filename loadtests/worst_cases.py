"""The most expensive known valid requests, sized from a server's limits."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from clearhead_service.protocol.native import MAX_HEADS, MAX_KEYS

from .workloads import JsonObject

NO_EOS_SAMPLING: JsonObject = {"ignore_eos": True, "temperature": 1}


@dataclass(frozen=True)
class WorstCase:
    client_count: int
    route: str
    create_body: Callable[[], JsonObject]
    read_bytes_per_second: int | None = None


def list_worst_cases(info: JsonObject) -> dict[str, WorstCase]:
    """`info` is the response of /info."""
    limits, head_count = info["limits"], info["layers"] * info["heads"]
    max_model_len, response_bytes = limits["context"], limits["answer_bytes"]
    repeated_heads = ["*.*"] * (MAX_HEADS // head_count)
    output_length = min(1000, max_model_len - 100)
    choice_count = min(1024, response_bytes // 100_000) // 8 * 8
    map_length = min(max_model_len, int((limits["npz_values"] / head_count) ** 0.5) - 20)
    json_length = min(max_model_len, int((limits["json_values"] / head_count) ** 0.5) - 1)
    row_count = min(limits["row_positions"], limits["body_bytes"] // 4, response_bytes // 1500)
    copy_count = max(1, min(128, response_bytes // (12_000 * max_model_len + (1 << 20))))
    nested_repeats = {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}
    long_constant = {"const": "ab " * min(20_000, limits["body_bytes"] // 4)}

    def create_token_ids(count: int) -> list[int]:
        return random.choices(range(100, info["vocabulary"] // 2), k=count)

    def create_text(byte_count: int) -> str:
        return "".join(random.choices("ab1 .\n", k=byte_count))

    def create_choices(count: int, **fields: Any) -> JsonObject:
        return {"prompt": [create_token_ids(4) for _ in range(8)], "n": max(1, count // 8), **NO_EOS_SAMPLING, **fields}

    completions, generate, attention = "/v1/completions", "/generate", "/attention"
    return {
        "repeated rows": WorstCase(
            2,
            attention,
            lambda: (
                {"prompt": create_token_ids(64), "rows": [63] * row_count, "heads": repeated_heads}
                | {"combine_heads": "mean", "format": "npz"}
            ),
        ),
        "statistics": WorstCase(
            3, attention, lambda: {"prompt": create_token_ids(max_model_len), "heads": repeated_heads, "stats": True}
        ),
        "top columns": WorstCase(
            3,
            attention,
            lambda: {"prompt": create_token_ids(max_model_len), "top_cols": 1000, "group_rows": 8, "format": "npz"},
        ),
        "many choices": WorstCase(2, completions, lambda: create_choices(choice_count, max_tokens=output_length)),
        "many requests": WorstCase(
            1000,
            generate,
            lambda: {"prompt": create_token_ids(4), "max_tokens": output_length, "stream": True, **NO_EOS_SAMPLING},
        ),
        "long prompts": WorstCase(
            16, generate, lambda: {"prompt": create_token_ids(max_model_len - 1), "max_tokens": 1}
        ),
        "scored prompts": WorstCase(
            4,
            completions,
            lambda: {
                "prompt": create_token_ids(max_model_len // 8),
                "max_tokens": 1,
                "echo": True,
                "logprobs": 20,
                "stream": True,
            },
        ),
        "streamed attention": WorstCase(
            2,
            completions,
            lambda: (
                {
                    "prompt": create_token_ids(max_model_len // 8),
                    "n": copy_count,
                    "max_tokens": 64,
                    "stream": True,
                    **NO_EOS_SAMPLING,
                }
                | {"attention": {"heads": repeated_heads, "combine_heads": "layer_mean", "top_cols": 8}}
            ),
        ),
        "many prompts with attention": WorstCase(
            2,
            completions,
            lambda: (
                {"prompt": ["a"] * choice_count, "max_tokens": 2}
                | {"attention": {"heads": repeated_heads, "combine_heads": "mean"}}
            ),
        ),
        "penalties and stops": WorstCase(
            2,
            completions,
            lambda: (
                create_choices(choice_count // 8, max_tokens=200, top_p=0.9, temperature=5, frequency_penalty=1)
                | {"logit_bias": dict.fromkeys(map(str, range(MAX_KEYS)), 0.5), "stop": ["e" * 256] * 64}
            ),
        ),
        "nested repeats": WorstCase(4, generate, lambda: {"prompt": "a", "json_schema": nested_repeats}),
        "long constant": WorstCase(
            4, completions, lambda: {"prompt": "a", "n": 4, "max_tokens": 100, "json_schema": long_constant}
        ),
        "largest bodies": WorstCase(16, "/detokenize", lambda: {"tokens": [1] * (limits["body_bytes"] // 2 - 16)}),
        "largest texts": WorstCase(16, "/tokenize", lambda: {"prompt": create_text(limits["text_bytes"])}),
        "largest JSON": WorstCase(8, attention, lambda: {"prompt": [7] * json_length}),
        "largest npz": WorstCase(3, attention, lambda: {"prompt": [7] * map_length, "format": "npz"}),
        "slow readers": WorstCase(
            3, attention, lambda: {"prompt": [7] * (map_length * 3 // 4), "format": "npz"}, 1 << 20
        ),
    }
