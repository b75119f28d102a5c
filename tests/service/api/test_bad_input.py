"""Malformed and invalid requests get an error response that names the cause."""

import gzip
import json
import re
import zlib

import pytest
from api_helpers import assert_mentions, read_error
from tiny_models import VOCAB_SIZE

VALID_BODY = b'{"prompt": "The", "max_tokens": 2}'
OVERLONG_MESSAGES = [{"role": "user", "content": "a " * 3000}]
OUT_OF_VOCABULARY_BODY = {"prompt": [[VOCAB_SIZE]]}


@pytest.mark.parametrize("route", ["/generate", "/attention", "/v1/completions", "/v1/chat/completions", "/tokenize"])
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b'{"prompt": "a"',
        b'{"prompt": "\\ud800"}',
        b'{"\\udc00": 1}',
        b'{"prompt": "\xff\xfe"}',
        VALID_BODY.decode().encode("utf-16"),
        b"[" * 100_000,
        b'{"seed": ' + b"9" * 5000 + b"}",
        b"prompt=The",
        b"[]",
        b"null",
    ],
    ids=lambda body: ascii(body[:20]),
)
def test_body_must_be_a_json_object(tiny_server, route, body):
    assert "JSON" in read_error(tiny_server.client.post(route, content=body))["message"]


@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded", "text/plain; charset=latin-1"])
@pytest.mark.parametrize("bom", [b"", b"\xef\xbb\xbf"])
def test_content_type_and_bom_are_ignored(tiny_server, content_type, bom):
    headers = {"Content-Type": content_type} if content_type else {}
    response = tiny_server.client.post("/generate", content=bom + VALID_BODY, headers=headers)
    assert response.json() == tiny_server.client.post("/generate", json=json.loads(VALID_BODY)).json()
    assert response.status_code == 200


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": float("inf")}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": "8"}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 1, "max_new_tokens": 2}, "max_new_tokens"),
        ({"logprobs": 21}, "logprobs"),
        ({"prompt": [1, VOCAB_SIZE]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [2**64]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt.1"),
        ({"prompt": "a " * 3000}, "prompt"),
        ({"prompt": "a" * 1_000_000}, "prompt"),
        ({"prompt": None}, "prompt"),
        ({"messages": [{"role": "user", "content": "a"}]}, "prompt"),
        ({"prompt": None, "messages": [{"role": "<|im_end|>", "content": "a"}]}, "messages.0.role"),
        ({"prompt": None, "messages": [{"role": "user"}]}, "messages.0.content"),
        ({"logit_bias": {str(VOCAB_SIZE): 1}}, "logit_bias"),
        ({"logit_bias": {"the": 1}}, "logit_bias"),
        ({"logit_bias": {"1": float("-inf")}}, "logit_bias.1"),
        ({"logit_bias": dict.fromkeys(range(100_000), "a")}, "logit_bias"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"stop": "a" * 257}, "stop"),
        ({"ablate": [1.1]}, "ablate.0"),
        ({"ablate": ["9.9"]}, "ablate"),
        ({"sinks": 2}, "sinks"),
        ({"pattern": {"type": "strided"}}, "pattern.stride"),
        ({"pattern": {"type": "axial", "stride": 2}}, "pattern.stride"),
        ({"pattern": {"type": "axial", "width": 0}}, "pattern.width"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
        ({"ablate": ["cross.0.0"]}, "ablate"),
        ({"json_schema": {"type": "nonsense"}}, "json_schema"),
        ({"json_schema": {"minimum": 10**400}}, "json_schema"),
        ({"max_token": 5}, "max_token"),
        (dict.fromkeys(range(100_000), 0), None),
    ],
    ids=lambda value: ascii(value)[:40],
)
@pytest.mark.parametrize("stream", [False, True])
def test_invalid_field_is_named_in_param(tiny_server, fields, param, stream):
    body = json.dumps({"prompt": "The", "stream": stream} | fields)
    error = read_error(tiny_server.client.post("/generate", content=body))
    assert error["param"] == param
    assert len(error["message"]) < 700


@pytest.mark.parametrize(
    ("route", "fields", "param", "code", "keywords"),
    [
        ("/v1/completions", {"prompt": None}, "prompt", "missing_required_parameter", ["required"]),
        (
            "/generate",
            {"prompt": None, "messages": [{"role": "user", "content": None}]},
            "messages.0.content",
            "missing_required_parameter",
            ["required"],
        ),
        ("/attention", {"group_cols": "prompt"}, "group_cols", "invalid_value", ["token", "word", "integer", "list"]),
        ("/attention", {"group_cols": 0}, "group_cols", "invalid_value", [1]),
        ("/attention", {"spans": {"a": "cat"}}, "spans.a", "invalid_value", ["object"]),
        ("/attention", {"spans": ["cat"]}, "spans", "invalid_value", ["object"]),
        ("/generate", {"attention": True}, "attention", "invalid_value", ["object"]),
        ("/generate", {"colour": 1}, "colour", "unknown_parameter", []),
    ],
)
def test_validation_error_describes_the_expected_value_in_json_terms(tiny_server, route, fields, param, code, keywords):
    error = read_error(tiny_server.client.post(route, json={"prompt": "The"} | fields))
    assert (error["param"], error["code"]) == (param, code)
    assert_mentions(error, param, *keywords)
    # The message has no Python type names, and lists a union's branches only if none has the value's type.
    type_names = set(re.findall(r"\b(?:dict\w*|instance|object|list|integer|string|word)\b", error["message"]))
    assert type_names <= set(keywords)


def test_field_and_its_alias_are_mutually_exclusive(tiny_server):
    body = {"prompt": "The", "max_tokens": 1, "max_new_tokens": 1}
    error = read_error(tiny_server.client.post("/generate", json=body))
    assert error["param"] == "max_new_tokens"
    assert_mentions(error, "max_new_tokens", "max_tokens")


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/generate", {"messages": OVERLONG_MESSAGES}, "messages"),
        ("/attention", {"messages": OVERLONG_MESSAGES}, "messages"),
        ("/v1/chat/completions", {"messages": OVERLONG_MESSAGES}, "messages"),
        ("/generate", {"prompt": "a", "max_new_tokens": 2048}, "max_new_tokens"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 1, "max_completion_tokens": 2048}, "max_completion_tokens"),
        ("/v1/completions", {"prompt": [5] * 2049}, "prompt"),
        ("/v1/completions", {"prompt": [[5], [5] * 2049]}, "prompt.1"),
        ("/v1/completions", OUT_OF_VOCABULARY_BODY, "prompt.0"),
        ("/v1/completions", {"prompt": ["a", "a", "a" * 1_000_000]}, "prompt.2"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_input_error_names_the_field_that_was_sent(tiny_server, route, body, param):
    error = read_error(tiny_server.client.post(route, json=body))
    assert error["param"] == param
    assert f"{param} " in error["message"]
    is_overlong = body != OUT_OF_VOCABULARY_BODY
    assert ("vocabulary" in error["message"]) != is_overlong
    assert (error["code"] == "context_length_exceeded") == is_overlong
    # Client libraries detect a context overflow by this phrase.
    assert ("maximum context length is 2048 tokens (context_length_exceeded)" in error["message"]) == is_overlong


@pytest.mark.parametrize(
    ("body", "content_encoding", "keywords"),
    [
        (VALID_BODY.decode().encode("utf-16"), None, "UTF-16"),
        (VALID_BODY.decode().encode("utf-16-le"), None, "UTF-16"),
        (VALID_BODY.decode().encode("utf-32"), None, "UTF-32"),
        ('{"prompt": "café"}'.encode("cp1252"), None, "0xE9 15 UTF-8"),
        (gzip.compress(VALID_BODY, mtime=0), None, "compressed gzip"),
        (gzip.compress(VALID_BODY, mtime=0), "gzip", "compressed gzip"),
        (zlib.compress(VALID_BODY), "deflate", "compressed deflate"),
        (b"{prompt: The}", None, "double quotes"),
        (b"{'prompt': 'The'}", None, "double quotes"),
        (b"'{prompt: The}'", None, "double quotes"),
        ("{“prompt”: “The”}".encode(), None, "double quotes"),
        (b'{"prompt": "\\ud83d"}', None, "lone surrogate"),
        (b'{"prompt": "\\ud83d\\u0041"}', None, "lone surrogate"),
        (b'{"prompt": "\\ude00"}', None, "lone surrogate"),
        (b'{"prompt": "a\nb"}', None, "line break"),
        (b'{"prompt": "The",}', None, "trailing comma"),
        (b"", None, "empty"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_invalid_json_error_names_its_cause(tiny_server, body, content_encoding, keywords):
    headers = {"Content-Encoding": content_encoding} if content_encoding else {}
    error = read_error(tiny_server.client.post("/generate", content=body, headers=headers))
    assert error["code"] == "invalid_json"
    assert_mentions(error, *keywords.split())
    assert ("UTF-16" in error["message"]) == ("UTF-16" in keywords)


def test_null_field_equals_an_omitted_field(tiny_server):
    fields = tiny_server.client.get("/openapi.json").json()["components"]["schemas"]["GenerateRequest"]["properties"]
    body = dict.fromkeys([*fields, "unknown"]) | json.loads(VALID_BODY)
    response = tiny_server.client.post("/generate", json=body)
    assert (response.status_code, response.text) == (200, tiny_server.client.post("/generate", content=VALID_BODY).text)


@pytest.mark.parametrize("path", ["/nowhere", "/generate/", "/%ff%00", "/explorer/%00", "/explorer/..%2fapp.py"])
def test_unknown_path_is_a_404(tiny_server, path):
    read_error(tiny_server.client.get(path), 404)


def test_unsupported_method_is_a_405(tiny_server):
    response = tiny_server.client.get("/generate")
    assert "GET /generate" in read_error(response, 405)["message"]
    assert response.headers["allow"] == "POST"
