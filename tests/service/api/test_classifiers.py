"""Reranking and /classify on tiny checkpoints against transformers, and the routes that a model does not support."""

import numpy as np
import pytest
import transformers
from eager_reference import assert_close
from encoder_models import create_encoder_checkpoint
from in_process import create_app_client
from pooling_models import TEXTS, create_classifier, post_error, run_reference
from server_process import PROSE, post_json
from tiny_models import create_tiny_checkpoint
from transformers import AutoModelForSequenceClassification

QUERY, MAX_LENGTH, TOLERANCE = PROSE[500:900], 256, 1e-4  # the query takes over half of MAX_LENGTH
DOCUMENTS = [*TEXTS, PROSE[:2000]]
BODIES = {
    "/generate": {"prompt": "a"},
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    "/v1/embeddings": {"input": "a"},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
    "/classify": {"input": "a"},
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return create_classifier(tmp_path_factory.mktemp("reranker"), num_labels=1)


@pytest.fixture(scope="module")
def client(directory):
    with create_app_client(directory) as client:
        yield client


def rerank(client, route="/v1/rerank", **fields):
    return post_json(client, route, **{"query": QUERY, "documents": DOCUMENTS} | fields)["results"]


def check_supported_routes(client, *supported_routes):
    for route, body in BODIES.items():
        if route in supported_routes:
            post_json(client, route, **body)
        else:
            error = post_error(client, route, **body)
            assert error["code"] == "unsupported_route"
            assert all(name in error["message"] for name in [*supported_routes[:2], "/attention"])


def test_rerank_matches_transformers_and_cuts_only_documents(client, directory):
    pairs, options = [(QUERY, text) for text in DOCUMENTS], {"truncation": "only_second", "max_length": MAX_LENGTH}
    logits = np.concatenate(run_reference(directory, AutoModelForSequenceClassification, pairs, **options))
    order, results = np.argsort(-logits, kind="stable").tolist(), rerank(client)
    assert len(post_json(client, "/tokenize", prompt=QUERY)["tokens"]) > MAX_LENGTH / 2
    assert_close([item["relevance_score"] for item in results], 1 / (1 + np.exp(-logits[order])), TOLERANCE)
    raw_scores = {item["index"]: item["relevance_score"] for item in rerank(client, raw_scores=True)}
    assert_close([raw_scores[index] for index in range(len(logits))], logits, TOLERANCE)
    assert {item["index"] for item in results if item.get("truncated")} == {1, 5}


@pytest.mark.bit_exact
def test_score_has_the_same_bits_alone_and_on_classify(client):
    for item in rerank(client, documents=TEXTS[2:]):
        text = TEXTS[2 + item["index"]]
        assert rerank(client, documents=[text])[0]["relevance_score"] == item["relevance_score"]
        [[label]] = post_json(client, "/classify", input=[[QUERY, text]])["results"]
        assert label["score"] == item["relevance_score"]


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_cohere_and_jina_fields(client, route):
    fields = {"top_n": 2, "return_documents": True, "rank_fields": ["text"], "priority": 0, "max_chunks_per_doc": None}
    results = rerank(client, route, documents=[{"text": text, "id": "x"} for text in DOCUMENTS], **fields)
    assert results == [item | {"document": {"text": DOCUMENTS[item["index"]]}} for item in rerank(client)[:2]]


def test_max_tokens_per_doc_cuts_and_marks(client):
    long, short = sorted(rerank(client, documents=["a " * 300, "a a"], max_tokens_per_doc=2), key=lambda x: x["index"])
    assert (long["truncated"], "truncated" in short) == (True, False)
    assert long["relevance_score"] == pytest.approx(short["relevance_score"])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"query": "a " * (MAX_LENGTH - 3)}, "query"),
        ({"truncate": False}, "documents.1"),
        ({"documents": []}, "documents"),
        ({"documents": ["a", {"title": "b"}]}, "documents.1.text"),
        ({"top_n": 0}, "top_n"),
        ({"rank_fields": ["title"]}, "rank_fields"),
    ],
)
def test_invalid_rerank_request_names_its_field(client, fields, param):
    assert post_error(client, "/v1/rerank", **{"query": QUERY, "documents": DOCUMENTS} | fields)["param"] == param


def test_pairs_are_truncated_like_longest_first(client, directory):
    pairs = [
        ("a " * first, "b " * second) for first, second in [(300, 5), (5, 300), (200, 201), (201, 200), (200, 200)]
    ]
    assert post_error(client, "/classify", input=["a", *pairs])["param"] == "input.1"
    results = post_json(client, "/classify", input=pairs, truncate=True, raw_scores=True)["results"]
    expected = run_reference(
        directory, AutoModelForSequenceClassification, pairs, truncation=True, max_length=MAX_LENGTH
    )
    assert_close([[label["score"] for label in labels] for labels in results], expected, TOLERANCE)


@pytest.mark.parametrize(
    ("family", "problem_type"),
    [("bert", "regression"), ("roberta", "multi_label_classification"), ("distilbert", None)],
)
def test_classify_matches_the_pipeline(tmp_path, family, problem_type):
    create_classifier(tmp_path, family, id2label=dict(enumerate("abc")), problem_type=problem_type)
    pipeline = transformers.pipeline("text-classification", str(tmp_path), top_k=None, device="cpu")
    if family != "bert":  # these have no token types
        pipeline.tokenizer.model_input_names = ["input_ids", "attention_mask"]
    inputs = [*TEXTS, {"text": TEXTS[0], "text_pair": TEXTS[3]}]
    with create_app_client(tmp_path) as client:
        results = post_json(client, "/classify", input=inputs)["results"]
        check_supported_routes(client, "/classify")
    for labels, expected in zip(results, pipeline(inputs), strict=True):
        assert [item["label"] for item in labels] == [item["label"] for item in expected]
        assert_close([item["score"] for item in labels], [item["score"] for item in expected], TOLERANCE)


def test_cross_encoder_and_decoder_refuse_other_routes(client, tmp_path):
    check_supported_routes(client, "/v1/rerank", "/classify")
    with create_app_client(create_tiny_checkpoint(tmp_path)) as decoder_client:
        check_supported_routes(decoder_client, "/generate", "/v1/completions", "/v1/chat/completions")


@pytest.mark.parametrize("task", ["TokenClassification", "QuestionAnswering"])
def test_other_heads_do_not_classify(tmp_path, task):
    create_encoder_checkpoint(tmp_path, "bert", model_class=getattr(transformers, f"AutoModelFor{task}"))
    with create_app_client(tmp_path) as client:
        check_supported_routes(client, "/v1/embeddings")
