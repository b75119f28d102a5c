"""/v1/embeddings on tiny checkpoints, against transformers' hidden states. tests/optional has sentence-transformers."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from eager_reference import assert_close
from encoder_models import BOS, EOS, create_encoder_checkpoint
from in_process import create_app_client
from pooling_models import (
    DENSE_SIZE,
    HIDDEN_SIZE,
    TEXTS,
    create_dense_weights,
    create_embedder,
    post_embeddings,
    post_error,
    run_reference,
)
from server_process import PROSE, post_json
from transformers import AutoModel

ROUTE, MAX_SEQ_LENGTH, TOLERANCE = "/v1/embeddings", 150, 1e-4
PROMPTS = {"query": "name: ", "document": "an object: "}


def normalize(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return create_embedder(
        tmp_path_factory.mktemp("embedder"),
        {"pooling_mode_mean_tokens": True},
        ["Dense", "Normalize"],
        transformer={"max_seq_length": MAX_SEQ_LENGTH},
        model={"prompts": PROMPTS},
    )


@pytest.fixture(scope="module")
def client(directory):
    with create_app_client(directory, max_queue=200) as client:
        yield client


def compute_expected(directory, texts):
    weight, bias = (tensor.numpy() for tensor in create_dense_weights(HIDDEN_SIZE).values())
    all_states = run_reference(directory, AutoModel, texts, truncation=True, max_length=MAX_SEQ_LENGTH)
    return normalize(np.tanh(np.array([states.mean(0) for states in all_states]) @ weight.T + bias))


def test_embeddings_match_transformers(client, directory):
    assert_close(post_embeddings(client, TEXTS), compute_expected(directory, TEXTS), TOLERANCE)
    expected = compute_expected(directory, [PROMPTS["query"] + text for text in TEXTS])
    assert_close(post_embeddings(client, TEXTS, prompt_name="query"), expected, TOLERANCE)


def test_token_ids_and_base64_give_the_same_bits(client):
    all_ids = [post_json(client, "/tokenize", prompt=text)["tokens"] for text in TEXTS]
    response = post_json(client, ROUTE, input=all_ids, encoding_format="base64", user="someone")
    decoded = [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in response["data"]]
    assert np.array_equal(decoded, post_embeddings(client, TEXTS))
    assert np.array_equal(post_embeddings(client, all_ids[0]), post_embeddings(client, TEXTS[0]))
    assert response["usage"] == dict.fromkeys(["prompt_tokens", "total_tokens"], sum(map(len, all_ids)))


def test_dimensions_keep_a_unit_vector(client):
    full = post_embeddings(client, TEXTS)
    assert_close(post_embeddings(client, TEXTS, dimensions=5), normalize(full[:, :5]), 1e-6)
    assert np.array_equal(post_embeddings(client, TEXTS, dimensions=DENSE_SIZE), full)


@pytest.mark.bit_exact
def test_lists_longer_than_the_queue_have_the_bits_of_single_requests(client):
    texts = [PROSE[index : index + index % 23] for index in range(2048)]
    embeddings = post_embeddings(client, texts)
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda text: post_embeddings(client, text)[0], texts[::97]))
    assert np.array_equal(embeddings[::97], alone)
    admission = client.app.state.llm.admission
    assert (admission.queue_length, admission.budget.reserved_bytes) == (0, 0)


def test_long_input_is_refused_by_name_unless_truncate_is_set(client, directory):
    text_bytes = client.get("/info").json()["limits"]["text_bytes"]
    texts = ["A name", PROSE[:2000], PROSE * (text_bytes // len(PROSE) + 1)]
    error = post_error(client, ROUTE, input=texts[:2])
    assert (error["param"], error["code"]) == ("input.1", "context_length_exceeded")
    assert f"is {MAX_SEQ_LENGTH} tokens" in error["message"]
    assert post_error(client, ROUTE, input=texts[::2])["param"] == "input.1"
    data = post_json(client, ROUTE, input=texts, truncate=True)["data"]
    assert [item.get("truncated") for item in data] == [None, True, True]
    assert_close([item["embedding"] for item in data], compute_expected(directory, [*texts[:2], texts[1]]), TOLERANCE)
    token_ids = post_json(client, "/tokenize", prompt=texts[1])["tokens"]
    assert_close(post_embeddings(client, token_ids, truncate=True)[0], data[1]["embedding"], 1e-6)


def test_words_after_long_white_space_are_not_dropped(client):
    spaces = " " * (client.get("/info").json()["limits"]["text_bytes"] // 2)
    assert np.array_equal(post_embeddings(client, f"a{spaces}name", truncate=True), post_embeddings(client, "a name"))


def test_limit_is_exact(client):
    assert post_embeddings(client, "a " * (MAX_SEQ_LENGTH - 2)).shape == (1, DENSE_SIZE)
    assert post_error(client, ROUTE, input="a " * (MAX_SEQ_LENGTH - 1))["param"] == "input"


@pytest.mark.parametrize(
    "fields", [{"ablate": ["0.1"]}, {"window": 2, "sinks": 0}, {"pattern": {"type": "axial", "width": 4}}]
)
def test_interventions_apply_to_their_request_only(client, fields):
    before, changed = post_embeddings(client, TEXTS[1]), post_embeddings(client, TEXTS[1], **fields)
    assert np.abs(changed - before).max() > 100 * TOLERANCE
    assert np.array_equal(post_embeddings(client, TEXTS[1]), before)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": [[BOS], []]}, "input.1"),
        ({"input": [[BOS, EOS], [BOS, 100000]]}, "input.1"),
        ({"input": ["a", None]}, "input.1"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": "a", "dimensions": DENSE_SIZE + 1}, "dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "prompt_name": "passage"}, "prompt_name"),
        ({"input": [BOS], "prompt_name": "query"}, "prompt_name"),
        ({"input": "a", "ablate": ["9.0"]}, "ablate"),
    ],
)
def test_invalid_request_names_its_field(client, body, param):
    assert post_error(client, ROUTE, **body)["param"] == param


def test_direct_dispatch_keeps_the_common_errors(client):
    assert client.get(ROUTE).status_code == 405
    assert client.post(ROUTE, content="{input: 1}").json()["error"]["code"] == "invalid_json"
    assert post_error(client, ROUTE, input="a", inputs="b")["code"] == "unknown_parameter"


def test_default_prompt_is_left_out_of_several_pooling_modes(tmp_path):
    model = {"prompts": PROMPTS, "default_prompt_name": "document", "truncate_dim": HIDDEN_SIZE + 7}
    create_embedder(tmp_path, {"pooling_mode": ["max", "mean"], "include_prompt": False}, model=model)
    prompt_states, *all_states = run_reference(tmp_path, AutoModel, [PROMPTS["document"] + x for x in ["", *TEXTS]])
    text_states = [states[len(prompt_states) - 1 :] for states in all_states]
    with create_app_client(tmp_path) as client:
        expected = [[*states.max(0), *states.mean(0)[:7]] for states in text_states]
        assert_close(post_embeddings(client, TEXTS), expected, TOLERANCE)


def test_plain_encoder_uses_mean_pooling(tmp_path):
    create_encoder_checkpoint(tmp_path, "distilbert")
    expected = [states.mean(0) for states in run_reference(tmp_path, AutoModel, TEXTS)]
    with create_app_client(tmp_path) as client:
        assert_close(post_embeddings(client, TEXTS), expected, TOLERANCE)
