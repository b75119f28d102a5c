"""all-MiniLM-L6-v2 on a real server with the openai SDK, and the encoder routes against the OpenAPI spec."""

import numpy as np
import openai
import pytest
import schemathesis
from eager_reference import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import create_app_client
from jsonschema import validate
from pooling_models import create_classifier, create_embedder, run_reference
from raw_http import wait_until
from server_process import PROSE, Server
from transformers import AutoModel

from clearhead import Client

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.slow
def test_openai_sdk_gets_the_embeddings_of_transformers():
    texts = ["A cat sleeps.", PROSE[:900], PROSE[:4000]]  # the second is past the 128 tokens of tokenizer.json
    all_states = run_reference(MINILM, AutoModel, texts, truncation=True, max_length=256)
    assert [128 < len(states) < 256 for states in all_states] == [False, True, False]
    expected = np.array([states.mean(0) / np.linalg.norm(states.mean(0)) for states in all_states])
    with (
        Server(MINILM, "--dtype", "float32", "--threads", 1) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
    ):
        response = client.embeddings.create(model=MINILM, input=texts, extra_body={"truncate": True})
        assert_close([item.embedding for item in response.data], expected, 1e-5)
        assert response.usage.prompt_tokens == sum(map(len, all_states))
        (item,) = client.embeddings.create(model=MINILM, input=texts[0], dimensions=64, encoding_format="float").data
        assert_close(item.embedding, expected[0, :64] / np.linalg.norm(expected[0, :64]), 1e-5)
        with pytest.raises(openai.BadRequestError, match=r"256 tokens.*input\.2"):
            client.embeddings.create(model=MINILM, input=texts)
        with Client(server.url) as native_client:
            embeddings = native_client.embed(texts, truncate=True).embeddings
        assert embeddings.tolist() == [item.embedding for item in response.data]
        with pytest.raises(openai.NotFoundError):
            client.embeddings.create(model="text-embedding-3-small", input="a")
        wait_until(lambda: f'"prompt_tokens":{response.usage.prompt_tokens}' in server.log)
        assert (
            'clearhead_requests_total{outcome="200",route="/v1/embeddings"} 3.0' in server.client.get("/metrics").text
        )


@pytest.mark.exhaustive
@pytest.mark.parametrize("paths", [["/v1/embeddings"], ["/v1/rerank", "/classify"]], ids=["embedder", "cross-encoder"])
def test_responses_match_the_spec(tmp_path, paths):
    model = create_embedder(tmp_path, {}) if len(paths) == 1 else create_classifier(tmp_path, num_labels=1)
    with create_app_client(model) as client:
        spec = client.get("/openapi.json").json()
        for path in paths:
            check_operation(client, spec, path)


def check_operation(client, spec, path):
    """Add each field of a generated body to the spec's example, since a whole one is rarely accepted."""
    operation = spec["paths"][path]["post"]
    schema_name = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    (example,) = spec["components"]["schemas"][schema_name]["examples"]
    assert client.post(path, json=example).status_code == 200
    strategies = [
        schemathesis.openapi.from_dict(spec)[path]["POST"].as_strategy(generation_mode=mode)
        for mode in schemathesis.GenerationMode
    ]

    @settings(max_examples=6)
    @given(st.one_of(strategies))
    def check_case(case):
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            response = client.post(path, json=example | {name: value})
            assert response.status_code in (200, 400, 404), response.text
            content = operation["responses"]["200" if response.is_success else "4XX"]["content"]
            validate(response.json(), content["application/json"]["schema"] | {"components": spec["components"]})

    check_case()
