"""Schemathesis: valid and invalid requests generated from the OpenAPI spec get no 500, and responses that match it.

For a long run: SPEC_EXAMPLES=1000 pytest tests/service/api/test_openapi.py
"""

import os

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

pytestmark = pytest.mark.slow

MAX_EXAMPLES = int(os.environ.get("SPEC_EXAMPLES", 12))
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
ENCODER_PATHS = "/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank", "/classify"  # see test_encoder_routes.py
VALID_BODIES = {
    "/generate": {"prompt": "The cat sat", "max_tokens": 4},
    "/attention": {"prompt": "The cat sat"},
    "/v1/completions": {"prompt": "The cat sat", "max_tokens": 4},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4},
    "/tokenize": {"prompt": "The cat sat"},
    "/detokenize": {"tokens": [5, 6]},
}


@pytest.fixture(scope="module")
def openapi_schema(tiny_server):
    return schemathesis.openapi.from_url(f"{tiny_server.url}/openapi.json")


@pytest.mark.slow
@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize("path", VALID_BODIES)
def test_post_responses_match_the_spec(openapi_schema, path, mode):
    @settings(max_examples=MAX_EXAMPLES)
    @given(openapi_schema[path]["POST"].as_strategy(generation_mode=mode), st.randoms(use_true_random=False))
    def check_case(case, random):
        case.call_and_validate(checks=CHECKS)
        # A fully random body rarely passes validation, so also merge pairs of its fields into a valid body.
        fields = list(case.body.items()) if isinstance(case.body, dict) else []
        for _ in range(min(len(fields), 4)):
            case.body = VALID_BODIES[path] | dict(random.sample(fields, min(len(fields), 2)))
            case.call_and_validate(checks=CHECKS)

    check_case()


def test_other_responses_match_the_spec(openapi_schema):
    operations = [result.ok() for result in openapi_schema.get_all_operations()]
    assert {operation.path for operation in operations if operation.method == "post"} == {*VALID_BODIES, *ENCODER_PATHS}
    for operation in operations:

        @settings(max_examples=MAX_EXAMPLES)
        @given(operation.as_strategy())
        def check_case(case):
            case.call_and_validate(checks=CHECKS)

        if operation.method != "post":
            check_case()
