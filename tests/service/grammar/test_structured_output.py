"""Structured output through the HTTP routes, validated with the jsonschema package."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import create_app_client
from schema_cases import assert_matches_schema, build_object, build_reference_chain
from server_process import GPT2, REPOSITORY_ROOT, SMOL, post_json, post_stream
from tiny_models import EOS, create_tiny_checkpoint
from transformers import AutoTokenizer

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "Describe the city of Paris in JSON."}]
SMOL_EOS = 2
CITY = build_object(
    name={"type": "string", "maxLength": 12},
    founded={"type": "integer", "minimum": -999, "maximum": 2000},
    size={"enum": ["small", "large"]},
)


@pytest.fixture(scope="module")
def smol(serve):
    return serve(SMOL)


@pytest.fixture(scope="module")
def sdk(smol):
    with openai.OpenAI(base_url=str(smol.base_url.join("/v1")), api_key="none", max_retries=0) as client:
        yield client


# Schemas whose every instance is short, so that each output ends before max_tokens.
names = st.text('abé中 "\\', min_size=1, max_size=3)
scalar_schemas = st.one_of(
    st.sampled_from(
        [
            {"type": "boolean"},
            {"type": "null"},
            {"type": "string", "format": "date"},
            {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
            {"type": "integer", "minimum": 1, "maximum": 99, "multipleOf": 7},
        ]
    ),
    st.builds(
        lambda minimum, span: {"type": "integer", "minimum": minimum, "maximum": minimum + span},
        st.integers(-999, 999),
        st.integers(0, 99),
    ),
    st.builds(
        lambda min_length: {"type": "string", "minLength": min_length, "maxLength": min_length + 3}, st.integers(0, 3)
    ),
    st.builds(lambda values: {"enum": values}, st.lists(names | st.integers(-9, 9), min_size=1, max_size=3)),
)
schemas = st.recursive(
    scalar_schemas,
    lambda inner: st.one_of(
        st.builds(
            lambda properties, optional: build_object(**properties) | {"required": list(properties)[optional:]},
            st.dictionaries(names, inner, min_size=1, max_size=3),
            st.integers(0, 1),
        ),
        st.builds(lambda item: {"type": "array", "items": item, "minItems": 1, "maxItems": 2}, inner),
        st.builds(lambda branches: {"anyOf": branches}, st.lists(inner, min_size=2, max_size=2)),
    ),
    max_leaves=4,
)


@settings(max_examples=30)
@given(schemas, st.integers(0, 1000))
def test_high_temperature_output_matches_random_schemas(smol, schema, seed):
    body = {"prompt": "JSON:", "json_schema": schema, "temperature": 2, "seed": seed, "n": 3, "max_tokens": 400}
    for choice in post_json(smol, "/v1/completions", **body)["choices"]:
        assert choice["finish_reason"] == "stop"
        assert_matches_schema(choice["text"], schema)


@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_streamed_and_unstreamed_outputs_match_the_schema(serve, model):
    body = {"prompt": "Paris, in JSON: ", "json_schema": CITY}
    unstreamed = post_json(serve(model), "/generate", **body)
    assert unstreamed["finish_reason"] == "stop"
    assert_matches_schema(unstreamed["text"], CITY)
    assert "".join(event["text"] for event in post_stream(serve(model), "/generate", **body)) == unstreamed["text"]


def test_special_tokens_are_masked_inside_json_despite_logit_bias(smol):
    bias = {str(token): 100 for token in range(17)}  # all of this model's special tokens
    response = post_json(smol, "/generate", messages=MESSAGES, json_schema=CITY, logit_bias=bias)
    assert_matches_schema(response["text"], CITY)
    assert [token for token in response["token_ids"] if token < 17] == [SMOL_EOS] == response["token_ids"][-1:]


@pytest.mark.parametrize("name", ["<|im_end|>", "<filename>"])
def test_literal_equal_to_a_special_token_is_generated_as_text(smol, name):
    for schema in {"enum": [name]}, {"type": "string", "pattern": f"^{re.escape(name)}$"}:
        response = post_json(smol, "/generate", prompt="JSON:", json_schema=schema)
        assert (response["text"], response["finish_reason"]) == (f'"{name}"', "stop")


@pytest.mark.parametrize("tokenizer", ["bytes", "sentencepiece"])
def test_forced_text_has_canonical_tokens_but_no_stop_token(tmp_path, tokenizer):
    model = create_tiny_checkpoint(tmp_path, tokenizer=tokenizer)
    encode = AutoTokenizer.from_pretrained(model).encode
    stop_token_id = encode("of the")[-1]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, stop_token_id]}))
    with create_app_client(model) as client:

        def generate(schema):
            return post_json(
                client, "/generate", prompt="a", json_schema=schema, logit_bias={stop_token_id: 100}, max_tokens=40
            )

        token_ids = generate({"const": "an object"})["token_ids"][:-1]
        assert token_ids == encode('\n"an object"')[-len(token_ids) :]
        assert generate({"const": "of the <|im_end|>"})["text"] == '"of the <|im_end|>"'
        assert stop_token_id not in generate({"type": "string", "minLength": 500})["token_ids"]


@pytest.mark.parametrize("sign", [1, -1])
def test_int64_bounds_are_clamped_to_exact_integers(smol, sign):
    minimum, maximum = sorted([sign * (2**53 - 1), 2**63 - 1 if sign > 0 else -(2**63)])
    schema = build_object(enum={"type": "integer", "minimum": minimum, "maximum": maximum, "default": 2**60})
    assert json.loads(post_json(smol, "/generate", prompt="JSON:", json_schema=schema)["text"]) == {
        "enum": sign * (2**53 - 1)
    }


def test_complete_json_ends_generation_despite_ignore_eos(smol):
    response = post_json(smol, "/generate", messages=MESSAGES, json_schema={"const": [1, "é"]}, ignore_eos=True)
    assert (response["text"], response["finish_reason"]) == ('[1, "é"]', "stop")


def test_truncated_json_has_finish_reason_length(smol):
    response = post_json(smol, "/generate", messages=MESSAGES, json_schema=CITY, max_tokens=3)
    assert response["finish_reason"] == "length"
    assert response["text"].startswith('{"name')


def test_logprobs_are_computed_before_masking(smol):
    forced = post_json(smol, "/generate", prompt="The capital of France is", json_schema={"const": 7}, logprobs=1)
    assert forced["text"] == "7"
    assert forced["top_logprobs"][0][0]["token"] in (" Paris", " the")
    assert forced["logprobs"][0] < -5


def test_constrained_and_unconstrained_requests_share_a_batch(smol):
    bodies = [{"json_schema": CITY}, {"json_schema": {"type": "boolean"}}, {"max_tokens": 8, "ignore_eos": True}]
    with ThreadPoolExecutor() as pool:
        city, boolean, unconstrained = pool.map(
            lambda body: post_json(smol, "/generate", messages=MESSAGES, **body), bodies
        )
    assert_matches_schema(city["text"], CITY)
    assert boolean["text"] in ("true", "false")
    assert len(unconstrained["token_ids"]) == 8


class Mayor(pydantic.BaseModel):
    elected: bool


class City(pydantic.BaseModel):
    country: Literal["France", "Spain"]
    mayor: Mayor | None
    districts: int = pydantic.Field(ge=1, le=99)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # from within the SDK
def test_openai_sdk_parses_output_into_a_pydantic_model(sdk):
    response = sdk.chat.completions.parse(model=SMOL, messages=MESSAGES, response_format=City, n=2, seed=1)
    assert [type(choice.message.parsed) for choice in response.choices] == [City, City]
    next_response = sdk.chat.completions.create(
        model=SMOL, messages=[*MESSAGES, response.choices[0].message, *MESSAGES], max_tokens=1
    )
    assert next_response.usage.prompt_tokens > response.usage.prompt_tokens


def test_docs_example_runs(smol, capsys):
    page = (REPOSITORY_ROOT / "docs" / "schemas.md").read_text(encoding="utf-8")
    (program,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(program.replace("http://127.0.0.1:8000", str(smol.base_url).rstrip("/")), {})
    assert re.fullmatch(r"name='.*' continent='\w+'\n", capsys.readouterr().out)


def test_json_object_format_generates_an_object(smol):
    closing_bias = {str(post_json(smol, "/tokenize", prompt=text)["tokens"][0]): 20 for text in ("}", '"}')}
    body = {"messages": MESSAGES, "temperature": 0, "max_tokens": 100, "logit_bias": closing_bias}
    response = post_json(smol, "/v1/chat/completions", response_format={"type": "json_object"}, **body)
    assert isinstance(json.loads(response["choices"][0]["message"]["content"]), dict)


INVALID_SCHEMAS = {
    "Invalid type": {"type": "strng"},
    "uniqueItems": {"type": "array", "uniqueItems": True},
    "Unknown format": {"type": "string", "format": "colour"},
    "look-around": {"type": "string", "pattern": "(?=a)b"},
    "minimum (3) is greater": {"type": "integer", "minimum": 3, "maximum": 2},
    "enum has 1234567890123456789": {"enum": [1234567890123456789]},
    "const has -9007199254740993": build_object(a={"const": {"minimum": -(2**53) - 1}}),
    "exclusiveMinimum has 9007199254740992": {"type": "integer", "exclusiveMinimum": 2**53},
    "maximum has -1e+17": {"anyOf": [{"type": "integer", "maximum": -1e17}]},
    "no JSON value": {"$ref": "#"},
    "other.json": {"$ref": "other.json"},
    "use anyOf": {"oneOf": [{"type": "integer"}, {"type": "number"}]},
    "x-guidance": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
    "4096 values": {"enum": list(range(5000))},
    "limit is 65536": {"const": "a" * 70000},
    "patterns add up": {"type": "string", "pattern": "a*b*" * 2000},
    "patternProperties": {"patternProperties": {f"^{number}$": True for number in range(100)}},
    "$ref add up": build_reference_chain(1000),  # would overflow the compiler's stack
}


@pytest.mark.parametrize("cause", INVALID_SCHEMAS)
def test_invalid_schema_returns_400_with_the_cause(smol, cause):
    schema = INVALID_SCHEMAS[cause]
    wrapped = {"type": "json_schema", "json_schema": {"name": "bad", "schema": schema}}
    for route, param, value in [
        ("/generate", "json_schema", schema),
        ("/v1/chat/completions", "response_format", wrapped),
    ]:
        response = smol.post(route, json={"messages": MESSAGES, "stream": True, param: value})
        assert response.status_code == 400
        assert response.json()["error"]["param"] == param
        assert cause in response.json()["error"]["message"]


def test_reference_chain_within_the_limit_compiles(smol):
    response = post_json(
        smol, "/generate", prompt="JSON:", json_schema=build_reference_chain(200) | {"type": "object"}, max_tokens=1
    )
    assert response["text"].startswith("{")


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "text", "json_schema": {"schema": CITY}}},
        {"response_format": {"type": "yaml"}},
        {"response_format": {"type": "json_object"}, "json_schema": CITY},
    ],
)
def test_inconsistent_response_format_is_rejected(smol, fields):
    response = smol.post("/v1/chat/completions", json={"messages": MESSAGES} | fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith("response_format")
