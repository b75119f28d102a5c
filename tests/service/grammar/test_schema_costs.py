"""The memory use of schemas, tested against the server's estimates, and the rejection of expensive schemas."""

import json
import re
import subprocess
import sys
from random import Random
from string import ascii_letters, ascii_lowercase

import numpy as np
import pytest
from schema_cases import (
    INTEGER,
    STRING,
    assert_matches_schema,
    build_array,
    build_object,
    build_string,
    create_tiny_compiler,
    sample_tokens,
)
from server_process import REPOSITORY_ROOT, SMOL
from tiny_models import VOCAB_SIZE

from clearhead_service.errors import RequestError
from clearhead_service.grammar.cost import COMPILE_BYTES, estimate_matcher_bytes


@pytest.fixture(scope="module")
def grammar_compiler(tmp_path_factory):
    return create_tiny_compiler(tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_most_expensive_schemas_stay_within_their_estimates():
    command = [sys.executable, REPOSITORY_ROOT / "tests/support/schema_costs.py", SMOL, "256"]
    results = list(map(json.loads, subprocess.check_output(command).splitlines()))
    assert [result["name"] for result in results if result["compile_bytes"] > COMPILE_BYTES] == []
    assert [result for result in results if result["matcher_bytes"] > result["estimate"]] == []
    assert {result["name"]: result["estimate"] for result in results}["typical"] < 1 << 20


def build_doubling_references(depth):
    """Each level copies the next one twice, since its references have a sibling keyword."""
    references = [{"$ref": f"#/$defs/{level + 1}", "minProperties": 1} for level in range(depth)]
    levels = {str(level): build_object(a=reference, b=dict(reference)) for level, reference in enumerate(references)}
    return {"$ref": "#/$defs/0", "$defs": levels | {str(depth): True}}


def build_nested_objects(depth):
    names = {"enum": list(ascii_letters)}
    return {"propertyNames": names, "additionalProperties": build_nested_objects(depth - 1)} if depth else STRING


EXPENSIVE_SCHEMAS = {
    "expands to more than 8192": build_string(pattern="^((a{1000}){1000}){1000}$"),
    "'^.*[a-m].{30}$' takes too many states": build_object(a=build_string(pattern="^.*[a-m].{30}$")),
    "the flag x": build_string(pattern="(?x)^((a{1000}) {1000}) {1000}$"),
    "'z.*z' takes too many states": {"anyOf": [build_string(pattern=f"{c}.*{c}") for c in ascii_lowercase]},
    "multipleOf=99991 has too many digits": INTEGER | {"multipleOf": 99991},
    "multipleOf=9967, 9973 has": {"allOf": [{"multipleOf": 9973}, {"multipleOf": 9967}]},
    "KiB to compile": build_object(**{str(index): INTEGER | {"multipleOf": 9000 + index} for index in range(100)}),
    "limit is 10240": build_doubling_references(40),
    "more than 32768 subschemas": build_nested_objects(6),
    "optional properties of one value": {"properties": {str(index): True for index in range(300)}},
    "patterns, lengths and ranges": {"anyOf": [build_string(maxLength=length) for length in range(1, 100)]},
    "two recursive schemas": build_object(a={"allOf": [{"$ref": "#"}, build_array({"$ref": "#"})]}),
}


@pytest.mark.parametrize("cause", EXPENSIVE_SCHEMAS)
def test_expensive_schema_is_rejected_before_llguidance_compiles_it(grammar_compiler, cause, monkeypatch):
    monkeypatch.delattr("clearhead_service.grammar.matcher.LLMatcher")
    with pytest.raises(RequestError, match=re.escape(cause)):
        grammar_compiler.compile_schema(EXPENSIVE_SCHEMAS[cause], "json_schema")
    # The server reserves the estimate first, and an error about its budget must not hide the cause.
    assert estimate_matcher_bytes(EXPENSIVE_SCHEMAS[cause], 256) < COMPILE_BYTES


def test_sequences_continue_after_the_lexer_cache_fills(grammar_compiler):
    schema, token_bytes = build_string(minLength=600, maxLength=600), grammar_compiler.tokenizer.token_bytes
    grammar = grammar_compiler.compile_schema(schema, "json_schema")
    first_matcher = grammar.compiled.initial_matcher
    letters = np.array([[len(piece) == 1 and piece.isalpha() for piece in token_bytes]])
    token_iterators = [sample_tokens(grammar.copy(), Random(seed), letters, 602) for seed in range(3)]
    for tokens in zip(*zip(*token_iterators, strict=True), strict=True):  # in lockstep, as in a batch
        assert_matches_schema(b"".join(token_bytes[token] for token in tokens), schema)
    assert grammar.compiled.initial_matcher is not first_matcher


def test_long_const_is_not_tokenized_for_each_mask(grammar_compiler, monkeypatch):
    grammar = grammar_compiler.compile_schema({"const": "of the " * 8500}, "json_schema")
    calls = []
    monkeypatch.setattr(grammar_compiler.tokenizer, "encode", lambda text, **_: calls.append(text))
    tokens = sample_tokens(grammar, Random(0), np.ones((1, VOCAB_SIZE), bool), 50)
    assert b"".join(grammar_compiler.tokenizer.token_bytes[token] for token in tokens).startswith(b'"of the of the ')
    assert calls == []


def test_mask_seconds_is_the_cpu_time_of_the_latest_mask(grammar_compiler, monkeypatch):
    clock = iter([1.0, 1.25, 2.0, 2.5])
    monkeypatch.setattr("time.thread_time", lambda: next(clock))
    grammar = grammar_compiler.compile_schema(INTEGER, "json_schema").copy()
    assert grammar.mask_seconds == 0.25
    grammar.compute_bitmask()
    assert grammar.mask_seconds == 0.5
