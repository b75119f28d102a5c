"""Random walks through the masks of JSON schemas, without a model, tested against jsonschema and pydantic."""

import datetime
import enum
import fractions
import json
import pathlib
import re
import uuid
from itertools import takewhile
from random import Random
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from schema_cases import (
    BOOLEAN,
    INTEGER,
    NULL,
    STRING,
    assert_matches_schema,
    build_array,
    build_object,
    build_string,
    create_tiny_compiler,
    sample_tokens,
)
from tiny_models import EOS, VOCAB_SIZE

from clearhead_service.errors import RequestError
from clearhead_service.grammar.formats import LOOKAROUND_SUBSETS


class SchemaSampler:
    def __init__(self, directory):
        self.grammar_compiler = create_tiny_compiler(directory)
        self.token_bytes = self.grammar_compiler.tokenizer.token_bytes
        # Any token, those that end a value, and a few that make names and numbers collide.
        alphabets = b'"]}', b'"]},', b"ab019"
        self.preferences = np.array(
            [[True] * VOCAB_SIZE]
            + [
                [piece in alphabet or token == EOS for token, piece in enumerate(self.token_bytes)]
                for alphabet in alphabets
            ]
        )

    def compile_schema(self, schema):
        return self.grammar_compiler.compile_schema(schema, "json_schema")

    def sample_outputs(self, schema, count=12, max_tokens=200):
        """Return those of `count` random outputs that finished, after validating them."""
        grammar, random, outputs = self.compile_schema(schema), Random(0), []
        for _ in range(count):
            token_iterator = sample_tokens(grammar.copy(), random, self.preferences, max_tokens)
            tokens = list(takewhile(lambda token: token != EOS, token_iterator))
            if len(tokens) < max_tokens:
                outputs.append(b"".join(self.token_bytes[token] for token in tokens).decode())
                assert_matches_schema(outputs[-1], schema)
        return outputs

    def accepts_text(self, schema, text):
        matcher = self.compile_schema(schema).matcher
        return matcher.consume_tokens([self.token_bytes.index(bytes([byte])) for byte in text.encode()] + [EOS])


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    return SchemaSampler(tmp_path_factory.mktemp("tokenizer"))


class Color(enum.Enum):
    RED, GREEN, BLUE = "red", "green", "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(9, ge=0, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Annotated[Cat | Dog, pydantic.Field(discriminator='kind')] | None" = None


PYDANTIC_TYPES = [
    *(pydantic.UUID1, pydantic.UUID4, uuid.UUID, pathlib.Path, pydantic.SecretStr, bytes, pydantic.Base64Bytes),
    *(datetime.date, datetime.datetime, datetime.time, fractions.Fraction, pydantic.IPvAnyAddress),
    *(set[Color], frozenset[Literal[1, "1"]], set[bool] | None, pydantic.conset(Color, min_length=2), tuple[int, str]),
    *(dict[str, int], dict[Color, bool], dict[uuid.UUID, None], dict[pydantic.constr(max_length=2), bool]),
    *(pydantic.JsonValue, pydantic.confloat(gt=0, lt=1), Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]),
]


@pytest.mark.parametrize(
    "annotation", PYDANTIC_TYPES, ids=lambda annotation: re.sub(r"0x\w+", "", str(annotation))[:60]
)
def test_pydantic_parses_the_output_for_its_types(sampler, annotation):
    adapter = pydantic.TypeAdapter(annotation)
    outputs = sampler.sample_outputs(adapter.json_schema())
    assert outputs
    for output in outputs:
        adapter.validate_json(output)


def build_tagged_object(tag, **keywords):
    return {"type": "object", "properties": {"kind": {"const": tag}}, **keywords}


# Each schema with a text that it must allow.
ENFORCEABLE_SCHEMAS = {
    "z.record": ({"type": "object", "propertyNames": STRING, "additionalProperties": BOOLEAN}, '{"x": true}'),
    "z.record of an enum": (
        {
            "type": "object",
            "propertyNames": build_string(enum=["a", "b"]),
            "additionalProperties": NULL,
            "required": ["a"],
        },
        '{"a": null, "b": null}',
    ),
    "z.record of numbers": (
        {"type": "object", "propertyNames": build_string(pattern=r"^-?\d+(?:\.\d+)?$")},
        '{"-1": 2}',
    ),
    "z.never": ({"type": "object", "properties": {"a": {"not": {}}}}, '{"b": 1}'),
    "z.e164": (build_string(format="e164", pattern=r"^\+[1-9]\d{6,14}$"), '"+123456789"'),
    "z.int": (INTEGER | {"minimum": 1 - 2**53, "maximum": 2**53 - 1}, str(2**53 - 1)),
    "names beside properties": (build_tagged_object("a", propertyNames={"maxLength": 4}), '{"kind": "a", "abcd": 1}'),
    "required name that exhausts a pattern": (
        {"type": "object", "patternProperties": {"^a$": NULL}, "required": ["a"], "additionalProperties": False},
        '{"a": null}',
    ),
    "properties that exhaust a pattern": (
        build_object(a=INTEGER, b=INTEGER) | {"patternProperties": {"^[ab]$": {"minimum": 7}}},
        '{"a": 7, "b": 8}',
    ),
    "pattern that matches all names": (
        build_tagged_object("a", patternProperties={".*": STRING}),
        '{"kind": "a", "": ""}',
    ),
    "one unlisted property": (build_tagged_object("a", required=["kind"], minProperties=2), '{"kind": "a", "b": 1}'),
    "keywords that constrain nothing": (
        build_array(
            NULL, uniqueItems=False, deprecated=True, dependentRequired={}, unevaluatedItems=True, maxItems=2**53
        )
        | {"if": STRING, "not": False},
        "[null, null]",
    ),
    "at most one unique item": (build_array(STRING, uniqueItems=True, maxItems=1), '["a"]'),
    "leap day": (build_string(format="date"), '"2000-02-29"'),
    "17 digits": ({"type": "number", "minimum": 0.1 + 0.2, "maximum": 0.9999999999999999}, "0.5"),
    "control character": (build_object(a={"const": "\x1b"}), '{"a": "\\u001b"}'),
    "anchor": ({"$id": "urn:example", "$ref": "#it", "$defs": {"a": {"$anchor": "it", **NULL}}}, "null"),
    "embedded resource": (
        {
            "$id": "https://example.com/a",
            "$ref": "b",
            "$defs": {"b": {"$id": "b", "$ref": "#/$defs/b", "$defs": {"b": NULL}}},
        },
        "null",
    ),
    "draft 4": (
        {"$schema": "http://json-schema.org/draft-04/schema#", "type": "array", "additionalItems": False}
        | {"items": [INTEGER | {"minimum": 0, "exclusiveMinimum": True, "maximum": 1}]},
        "[1]",
    ),
    "nested tagged unions": (
        {"oneOf": [{"oneOf": [build_tagged_object("a"), build_tagged_object("b")]}, build_tagged_object("c"), NULL]},
        '{"kind": "b"}',
    ),
    "large tagged union": (
        {"oneOf": [{"type": "object", "properties": {"kind": {"const": tag}, "a": {}, "b": {}}} for tag in range(150)]},
        '{"kind": 149, "b": 1}',
    ),
    "overlapping repetitions": (build_string(pattern=r"^.+a.+b.{2,6}$"), '"1a2b3b45"'),
    "reference to false": ({"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": False}}, "{}"),
    "name that needs an escape": ({"type": "object", "patternProperties": {"^\x01$": NULL}}, '{"a": 1}'),
    "words": (build_string(pattern=r"^(\w+\s?){1,20}$"), '"two words"'),
}


@pytest.mark.parametrize("name", ENFORCEABLE_SCHEMAS)
def test_enforceable_schema_is_accepted_and_enforced(sampler, name):
    schema, text = ENFORCEABLE_SCHEMAS[name]
    assert sampler.accepts_text(schema, text)
    assert sampler.sample_outputs(schema, count=30)


@pytest.mark.parametrize("pattern", LOOKAROUND_SUBSETS)
def test_replacement_of_a_lookaround_pattern_matches_a_subset(sampler, pattern):
    assert sampler.sample_outputs(build_string(pattern=pattern), count=100)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (build_tagged_object("a"), '{"kind": "a", "\\u006bind": 1}'),
        (build_tagged_object("a"), '{"kind": "a", "kind": 1}'),
        ({"type": "object", "patternProperties": {"^a": NULL}}, '{"\\u0061": 1}'),
        ({"oneOf": [build_tagged_object("a"), build_tagged_object("b")]}, "{}"),
        (build_array(BOOLEAN, uniqueItems=True), "[true, true]"),
        ({"type": "number", "exclusiveMaximum": 1}, "0.99999999999999999"),
        ({"type": "number", "maximum": 0.9999999999999999}, "1"),
        (build_string(format="date"), '"1900-02-29"'),
        (build_string(format="date"), '"0000-01-01"'),
    ],
)
def test_text_that_violates_the_schema_is_masked(sampler, schema, text):
    with pytest.raises(Exception, match="Failed validating"):
        assert_matches_schema(text, schema)
    assert not sampler.accepts_text(schema, text)


UNENFORCEABLE_SCHEMAS = {
    "minProperties=3": {"type": "object", "additionalProperties": BOOLEAN, "minProperties": 3},
    "minProperties=2": build_object(
        a={"patternProperties": {"^a": True}, "additionalProperties": False, "minProperties": 2}
    ),
    "use a list instead of a set": build_array(STRING, uniqueItems=True),
    "propertyNames": {"propertyNames": {"pattern": "^a", "maxLength": 3}},
    "keyword contains": build_array(INTEGER, contains={"const": 1}),
    "keyword not": {"not": STRING},
    "keyword if": {"if": STRING, "then": {"maxLength": 1}},
    "keyword dependentRequired": {"dependentRequired": {"a": ["b"]}},
    "use anyOf": {"oneOf": [build_tagged_object("a"), build_tagged_object("b") | {"properties": {"kind": STRING}}]},
    "must contain itself": {
        "anyOf": [NULL, {"$ref": "#/$defs/a"}],
        "$defs": {"a": build_object(a={"$ref": "#/$defs/a"})},
    },
    "'\\x1b' needs a control character": build_tagged_object("\x1b"),
    "'^\\\\x01$' needs a control character": {"properties": {"a": build_string(pattern=r"^\x01$")}},
    "0.9999999999999999 cannot be written exactly": {"const": 0.9999999999999999},
    "required must be a list of strings": {"required": [1]},
    "multipleOf has an invalid value": {"multipleOf": True},
    "minLength has an invalid value": {"minLength": "1"},
    "'#/$defs/absent' is not in this schema": {"$ref": "#/$defs/absent"},
}


@pytest.mark.parametrize("cause", UNENFORCEABLE_SCHEMAS)
def test_unenforceable_schema_is_rejected_at_compile_time(sampler, cause):
    with pytest.raises(RequestError, match=re.escape(cause)):
        sampler.compile_schema(UNENFORCEABLE_SCHEMAS[cause])


names = st.sampled_from(["a", "b", "ab", "\né"])
patterns = st.sampled_from(["^a$", "^[ab]$", "^a", "b$", ".*", "^[0-9]{2}$", "^(a|é)+$"])
counts = st.integers(0, 3)
numbers = st.integers(-20, 20) | st.sampled_from([0.5, -0.25, 0.1 + 0.2, 19.99, 1e15])
literals = names | numbers | st.sampled_from([None, True, [], [1, "a"], {"a": 1}])


def build_schemas(type_name, **keywords):
    return st.fixed_dictionaries({"type": st.just(type_name)}, optional=keywords)


bounds = dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), numbers)
scalar_schemas = st.one_of(
    st.sampled_from([True, False, NULL, BOOLEAN, {"$ref": "#/$defs/shared"}]),
    build_schemas("integer", multipleOf=st.sampled_from([2, 7, 1.5]), **bounds),
    build_schemas("number", multipleOf=st.sampled_from([3, 0.25]), **bounds),
    build_schemas("string", minLength=counts, maxLength=counts, pattern=patterns),
    st.fixed_dictionaries({"enum": st.lists(literals, min_size=1, max_size=3)}),
    st.fixed_dictionaries({"const": literals}),
)


def build_compound_schemas(inner):
    arrays = build_schemas(
        "array",
        items=inner,
        prefixItems=st.lists(inner, min_size=1, max_size=2),
        minItems=counts,
        maxItems=counts,
        uniqueItems=st.sampled_from([False, False, True]),
    )
    objects = build_schemas(
        "object",
        properties=st.dictionaries(names, inner, max_size=3),
        required=st.lists(names, unique=True, max_size=2),
        patternProperties=st.dictionaries(patterns, inner, max_size=1),
        additionalProperties=inner,
        propertyNames=st.fixed_dictionaries({"pattern": patterns}) | st.just({"enum": ["a", "b"]}),
        minProperties=st.sampled_from([0, 1, 1, 2]),
    )
    applicators = st.sampled_from(["anyOf", "oneOf", "allOf"])
    # Branches of one type, also beside other keywords, so that their intersection is seldom empty.
    combinations = [
        st.builds(
            lambda siblings, keyword, branches: siblings | {keyword: branches},
            st.just({}) | operands,
            applicators,
            st.lists(operands, min_size=2, max_size=2),
        )
        for operands in (arrays, objects)
    ]
    unions = st.dictionaries(applicators, st.lists(inner, min_size=1, max_size=3), min_size=1, max_size=2)
    return st.one_of(arrays, objects, unions, *combinations)


schemas = build_compound_schemas(st.recursive(scalar_schemas, build_compound_schemas, max_leaves=6))


@pytest.mark.slow
def test_random_schema_is_rejected_or_enforced(sampler):
    """An error during generation fails this test, as does an invalid output."""
    output_counts = []

    @settings(max_examples=400)
    @given(schemas, st.sampled_from([INTEGER, build_tagged_object("a"), build_array({"$ref": "#"}, maxItems=2)]))
    def check_schema(schema, shared):
        schema = json.loads(json.dumps(schema | {"$defs": {"shared": shared}}))
        try:
            sampler.compile_schema(schema)
        except RequestError:
            return
        output_counts.append(len(sampler.sample_outputs(schema, count=6, max_tokens=60)))

    check_schema()
    assert sum(map(bool, output_counts)) > 100
