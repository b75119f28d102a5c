"""Embeddings and reranking against sentence-transformers and the cohere SDK, which are in CLIENTS_VENV."""

import json
from pathlib import Path

import pytest
import transformers
from eager_reference import assert_close
from in_process import create_app_client
from pooling_models import DENSE_SIZE, HIDDEN_SIZE, create_embedder, post_embeddings
from server_process import PROSE, post_json
from test_clients import run_program

from clearhead_model.loader.hub import fetch_checkpoint

TEXTS = ["A cat sleeps.", "", " Héllo,  WÖRLD! 猫 😀\n", "ΟΔΟΣ ﬁne\u00a0x ", PROSE[:900], PROSE[:4000]]
RERANKER, CLASSIFIER = (
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)
POOLING_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@pytest.fixture
def call_library(tmp_path):
    def call_function(name, *arguments):
        program = Path(__file__).with_name("encoder_libraries.py")
        output = run_program("python", program, name, json.dumps(arguments), directory=tmp_path, cwd=tmp_path)
        return json.loads(output.splitlines()[-1])

    return call_function


@pytest.mark.parametrize(
    "model",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
        "FacebookAI/roberta-base",  # has no sentence-transformers files, and its tokenizer keeps white space
    ],
)
def test_real_embeddings_match(call_library, model):
    with create_app_client(model) as client:
        embeddings = post_embeddings(client, TEXTS, truncate=True)
    assert_close(embeddings, call_library("encode_texts", str(fetch_checkpoint(model)), TEXTS, {}), 1e-4)


def test_every_setting_matches_in_the_older_and_the_newer_files(call_library, tmp_path):
    older, newer = tmp_path / "older", tmp_path / "newer"
    create_embedder(
        older,
        {"pooling_mode": POOLING_MODES, "include_prompt": False},
        ["Dense", "Normalize"],
        transformer={"max_seq_length": 40, "do_lower_case": True},
        model={"prompts": {"task": "A Name: "}, "default_prompt_name": "task", "truncate_dim": DENSE_SIZE - 4},
        dense={"in_features": len(POOLING_MODES) * HIDDEN_SIZE},
    )
    tokenizer = json.loads((older / "tokenizer.json").read_text())
    tokenizer["normalizer"]["lowercase"] = False
    (older / "tokenizer.json").write_text(json.dumps(tokenizer))
    call_library("save_model", str(older), str(newer))
    for directory in older, newer:
        with create_app_client(directory) as client:
            embeddings = post_embeddings(client, TEXTS, truncate=True)
        assert_close(embeddings, call_library("encode_texts", str(directory), TEXTS, {}), 1e-4)


def test_rerank_matches_cross_encoder_and_works_with_the_cohere_sdk(call_library, serve):
    client, body = serve(RERANKER, "--dtype", "float32"), {"query": "What does a cat do?", "documents": TEXTS}
    logits = call_library("score_pairs", str(fetch_checkpoint(RERANKER)), [[body["query"], text] for text in TEXTS])
    results = post_json(client, "/v1/rerank", raw_scores=True, **body)["results"]
    assert_close([item["relevance_score"] for item in results], sorted(logits, reverse=True), 1e-4)
    assert call_library("rerank_with_cohere", str(client.base_url), RERANKER, *body.values()) == [
        post_json(client, "/v1/rerank", return_documents=True, **body)["results"],
        post_json(client, "/v2/rerank", **body)["results"],
    ]


def test_real_classifier_matches_the_pipeline():
    expected = transformers.pipeline("text-classification", CLASSIFIER, top_k=None, device="cpu")(
        TEXTS, truncation=True
    )
    with create_app_client(CLASSIFIER) as client:
        results = post_json(client, "/classify", input=TEXTS, truncate=True)["results"]
    for labels, expected_labels in zip(results, expected, strict=True):
        assert labels == [item | {"score": pytest.approx(item["score"], abs=1e-5)} for item in expected_labels]
