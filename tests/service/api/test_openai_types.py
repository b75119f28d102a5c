"""Responses and errors, validated strictly against the `openai` package's types, which mirror OpenAI's spec."""

import json

import pytest
from api_helpers import CHAT_ROUTE, COMPLETIONS_ROUTE
from openai.types import Completion, ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from server_process import post_json, post_stream

from clearhead_service import errors

MESSAGES = [{"role": "user", "content": "A name"}]
USAGE_OPTIONS = [{}, {"include_usage": True}, {"continuous_usage_stats": True}]


def validate_strictly(model_type, value):
    return model_type.model_validate_json(json.dumps(value), strict=True, extra="forbid")


def validate_error(body):
    # The specification requires these fields even when they are null. The package's types do not.
    assert set(body["error"]) == {"message", "type", "param", "code"}
    return validate_strictly(ErrorObject, body["error"])


@pytest.mark.parametrize("fields", [{}, {"logprobs": True, "top_logprobs": 2, "n": 2}])
def test_chat_completion_matches_the_sdk_type(tiny_server, fields):
    response = post_json(tiny_server.client, CHAT_ROUTE, messages=MESSAGES, max_tokens=4, seed=0, **fields)
    for choice in validate_strictly(ChatCompletion, response).choices:
        assert {"role", "content", "refusal"} == choice.message.model_fields_set
        assert not fields or {"content", "refusal"} == choice.logprobs.model_fields_set


@pytest.mark.parametrize("stream_options", USAGE_OPTIONS)
def test_chat_completion_chunks_match_the_sdk_type(tiny_server, stream_options):
    chunks = post_stream(
        tiny_server.client, CHAT_ROUTE, messages=MESSAGES, max_tokens=4, logprobs=True, stream_options=stream_options
    )
    choices = [choice for chunk in chunks for choice in validate_strictly(ChatCompletionChunk, chunk).choices]
    assert {frozenset(choice.logprobs.model_fields_set) for choice in choices} == {frozenset({"content", "refusal"})}


@pytest.mark.parametrize("fields", [{}, {"logprobs": 2, "n": 2}])
def test_completion_matches_the_sdk_type(tiny_server, fields):
    response = post_json(tiny_server.client, COMPLETIONS_ROUTE, prompt="A name", max_tokens=4, seed=0, **fields)
    assert len(validate_strictly(Completion, response).choices) == fields.get("n", 1)


@pytest.mark.parametrize("stream_options", USAGE_OPTIONS)
def test_completion_chunks_match_the_sdk_type(tiny_server, stream_options):
    body = {"prompt": "A name", "max_tokens": 4, "ignore_eos": True, "logprobs": 1, "stream_options": stream_options}
    chunks = post_stream(tiny_server.client, COMPLETIONS_ROUTE, **body)
    for chunk in chunks[:3]:  # the specification has no chunk type, and so no null for a choice that is unfinished
        assert chunk["choices"][0]["finish_reason"] is None
        chunk["choices"][0]["finish_reason"] = "length"
    assert {validate_strictly(Completion, chunk).object for chunk in chunks} == {"text_completion"}


def test_model_card_matches_the_sdk_type(tiny_server):
    (card,) = tiny_server.client.get("/v1/models").json()["data"]
    del card["max_model_len"]  # vLLM's extension
    assert validate_strictly(Model, card).id == tiny_server.model


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"messages": [{"role": "user", "content": "a " * 3000}]}, "context_length_exceeded"),
        ({"messages": None}, "missing_required_parameter"),
        ({"top_p": 2}, "invalid_value"),
        ({"colour": 1}, "unknown_parameter"),
        ({"modalities": ["audio"]}, "unsupported_parameter"),
        ({"top_logprobs": 1}, None),
    ],
)
def test_error_response_has_the_openai_code(tiny_server, fields, code):
    response = tiny_server.client.post(CHAT_ROUTE, json={"messages": MESSAGES} | fields)
    assert validate_error(response.json()).code == code


@pytest.mark.parametrize(
    ("error_type", "status", "code"),
    [
        (errors.UnauthorizedError, 401, "invalid_api_key"),
        (errors.ModelNotFoundError, 404, "model_not_found"),
        (errors.BusyError, 429, "rate_limit_exceeded"),
        (errors.InternalError, 500, None),
    ],
)
def test_error_class_has_the_openai_status_and_code(error_type, status, code):
    error = error_type("message", "param")
    assert (error.status, validate_error(error.body).code) == (status, code)


def test_json_schema_without_schema_is_any_object(tiny_server):
    formats = {"type": "json_schema", "json_schema": {"name": "any"}}, {"type": "json_object"}
    actual, expected = (
        post_json(
            tiny_server.client, CHAT_ROUTE, messages=MESSAGES, max_tokens=8, seed=0, response_format=response_format
        )
        for response_format in formats
    )
    assert actual["choices"] == expected["choices"]
    assert actual["choices"][0]["message"]["content"].startswith("{")
