"""The OpenAPI examples of the OpenAI and tokenizer routes, validated against their response schemas."""

import jsonschema
import pytest
from api_helpers import CHAT_ROUTE, COMPLETIONS_ROUTE
from server_process import post_json


@pytest.mark.parametrize(
    ("route", "extra_fields"),
    [
        (COMPLETIONS_ROUTE, {"logprobs": 1, "echo": True, "attention": {"heads": ["0.0"]}}),
        (CHAT_ROUTE, {"logprobs": True, "top_logprobs": 1}),
        ("/tokenize", {}),
        ("/detokenize", {}),
    ],
)
def test_openapi_example_response_matches_its_schema(smol_client, route, extra_fields):
    openapi_spec = smol_client.get("/openapi.json").json()
    operation = openapi_spec["paths"][route]["post"]
    request_schema, response_schema = (
        definition["content"]["application/json"]["schema"]
        for definition in (operation["requestBody"], operation["responses"]["200"])
    )
    (example,) = openapi_spec["components"]["schemas"][request_schema["$ref"].rpartition("/")[2]]["examples"]
    for body in example, example | extra_fields:
        jsonschema.validate(
            post_json(smol_client, route, **body), response_schema | {"components": openapi_spec["components"]}
        )
