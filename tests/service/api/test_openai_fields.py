"""Fields of both OpenAI routes: usage options, extensions, ignored and unsupported fields, and limits."""

import pytest
import torch
from api_helpers import (
    CHAT_ROUTE,
    COMPLETIONS_ROUTE,
    GREEDY,
    MESSAGES,
    MINIMAL_BODIES,
    PROMPT,
    assert_mentions,
    encode_chat,
    generate_reference_text,
    post_invalid,
)
from server_process import SMOL, post_json, post_stream


@pytest.mark.parametrize("route", MINIMAL_BODIES)
@pytest.mark.parametrize("continuous", [False, True])
def test_stream_reports_usage(smol_client, route, continuous):
    options = {"include_usage": True, "continuous_usage_stats": continuous}
    *chunks, last = post_stream(
        smol_client, route, **MINIMAL_BODIES[route], stream_options=options, ignore_eos=True, max_tokens=4
    )
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4)
    counts = [chunk["usage"] and chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == ([1, 2, 3, 4] if continuous else [None] * 4)


@pytest.mark.slow
def test_extension_fields_match_generate(openai_client, smol_client):
    extension_fields = {"attention": {"heads": ["4.3"]}, "ablate": ["0.*"], "window": 4, "sinks": 1}
    native = post_json(smol_client, "/generate", messages=MESSAGES, **GREEDY, **extension_fields)
    assert native["text"] != generate_reference_text(encode_chat(MESSAGES))
    for choice in openai_client.chat.completions.create(
        model=SMOL, messages=MESSAGES, n=2, **GREEDY, extra_body=extension_fields
    ).choices:
        assert (choice.message.content, choice.attention["rows"]) == (native["text"], native["attention"]["rows"])
        weights = [torch.tensor(maps["weights"]) for maps in (choice.attention, native["attention"])]
        torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    chunks = post_stream(smol_client, COMPLETIONS_ROUTE, prompt=PROMPT, **GREEDY, attention={"heads": ["4.3"]})
    assert [len(chunk["choices"][0]["attention"]["weights"][0][0]) for chunk in chunks] == list(range(6, 12))


@pytest.mark.parametrize("route", MINIMAL_BODIES)
def test_fields_without_effect_are_accepted(smol_client, route):
    ignored_fields = {
        "user": "u",
        "metadata": {"a": "b"},
        "store": False,
        "tools": [],
        "tool_choice": "none",
        "best_of": 1,
        "suffix": None,
        "stop": None,
        "response_format": {"type": "text"},
        "model": SMOL,
    }
    baseline, with_ignored_fields = (
        post_json(smol_client, route, **MINIMAL_BODIES[route], **GREEDY, **extra_fields)["choices"]
        for extra_fields in ({}, ignored_fields)
    )
    assert baseline == with_ignored_fields


@pytest.mark.parametrize(
    ("route", "field", "value", "param"),
    [
        (COMPLETIONS_ROUTE, "suffix", "end", "suffix"),
        (COMPLETIONS_ROUTE, "best_of", 3, "best_of"),
        (COMPLETIONS_ROUTE, "length_penalty", 2, "length_penalty"),
        (COMPLETIONS_ROUTE, "mirostat", 2, "mirostat"),
        (COMPLETIONS_ROUTE, "n", 0, "n"),
        (COMPLETIONS_ROUTE, "n", 129, "n"),
        (COMPLETIONS_ROUTE, "logprobs", 21, "logprobs"),
        (COMPLETIONS_ROUTE, "prompt", None, "prompt"),
        (COMPLETIONS_ROUTE, "prompt", [], "prompt"),
        (COMPLETIONS_ROUTE, "prompt", ["a", [1]], "prompt"),
        (COMPLETIONS_ROUTE, "prompt", ["a"] * 1025, "prompt"),
        (COMPLETIONS_ROUTE, "prompt", [[1], [10**6]], "prompt"),
        (CHAT_ROUTE, "tools", [{"type": "function", "function": {"name": "f"}}], "tools"),
        (CHAT_ROUTE, "tool_choice", "required", "tool_choice"),
        (CHAT_ROUTE, "modalities", ["audio"], "modalities"),
        (CHAT_ROUTE, "top_logprobs", 2, "top_logprobs"),
        (CHAT_ROUTE, "messages", [], "messages"),
        (CHAT_ROUTE, "messages", [{"role": "tool", "content": "4"}], "messages.0.role"),
        (CHAT_ROUTE, "messages", [{"role": "assistant", "content": "", "tool_calls": [{}]}], "tool_calls"),
        (CHAT_ROUTE, "messages", [{"role": "user", "content": [{"type": "image_url"}]}], "messages.0.content.0"),
    ],
)
def test_invalid_or_unsupported_field_is_named_in_param(smol_client, route, field, value, param):
    assert post_invalid(smol_client, route, stream=True, **{field: value})["param"].startswith(param)


def test_choice_count_and_response_size_are_limited(smol_client):
    error = post_invalid(smol_client, COMPLETIONS_ROUTE, prompt=["a"] * 9, n=128)
    assert_mentions(error, 1152, 1024)
    error = post_invalid(smol_client, COMPLETIONS_ROUTE, prompt=["a"] * 8, n=128, logprobs=20, max_tokens=8000)
    assert_mentions(error, "bytes", "memory")
