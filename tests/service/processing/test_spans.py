"""Resolution of spans to token ranges, and validation of attention queries."""

import pytest
from api_helpers import assert_mentions, read_error
from in_process import create_app_client
from server_process import post_json
from tiny_models import create_tiny_checkpoint

MESSAGES = [
    {"role": "system", "content": "user"},
    {"role": "user", "content": "  the 猫 and the dog\n"},
    {"role": "assistant", "content": "the dog"},
    {"role": "user", "content": "<|im_end|> why?"},
]


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def client(request, tmp_path_factory):
    """The SentencePiece tokenizer adds BOS, and its chat template trims each message."""
    with create_app_client(create_tiny_checkpoint(tmp_path_factory.mktemp("spans"), tokenizer=request.param)) as client:
        yield client


@pytest.mark.parametrize(
    ("span", "text", "preceding_text"),
    [
        ({"text": "猫"}, "猫", "the"),
        ({"message": 0}, "user", "system"),
        ({"message": 1}, "the 猫 and the dog", "user"),
        ({"message": 1, "text": "dog"}, "dog", "and the"),
        ({"message": 1, "chars": [6, 11]}, "猫 and", "the"),
        ({"message": 2, "text": "dog"}, "dog", "assistant\nthe"),
        ({"message": 3}, "<|im_end|> why?", "user"),
        ({"message": "output"}, "a dog", "assistant"),
        ({"message": "output", "text": "dog"}, "dog", "assistant\na"),
        ({"message": "output", "chars": [0, 1]}, "a", "assistant"),
        ({"text": "assistant\na dog"}, "assistant\na dog", "<|im_start|>"),
    ],
)
def test_span_resolves_through_the_chat_template(client, span, text, preceding_text):
    response = post_json(
        client, "/attention", messages=MESSAGES, output="a dog", spans={"target": span}, heads=["0.0"], rows="last"
    )
    start, stop = response["spans"]["target"]
    char_start, char_stop = response["offsets"][start][0], response["offsets"][stop - 1][1]
    assert response["text"][char_start:char_stop].strip() == text
    assert response["text"][:char_start].rstrip().endswith(preceding_text)


def test_adjacent_spans_may_share_a_token(client):
    spans = {"left": {"chars": [0, 4]}, "right": {"chars": [4, 6]}}
    response = post_json(client, "/attention", prompt="of the", spans=spans, group_cols=["left", "right"], rows="last")
    assert response["spans"]["left"][1] == response["spans"]["right"][0] + 1
    assert all(sum(row) > 1 for (row,) in response["weights"])


def test_chinese_rows_and_columns_are_labelled_with_whole_characters(client):
    text = "猫追老鼠，它跑得很快。"
    response = post_json(client, "/attention", prompt=text, group_rows="word", group_cols="word")
    assert [row["label"] for row in response["rows"]][-len(text) :] == list(text)
    assert response["cols"] == response["rows"]


def build_span_query(**fields):
    return {"spans": {"doc": fields}}


@pytest.mark.parametrize(
    ("query", "param", "keywords"),
    [
        (build_span_query(text="bird"), "spans.doc", ["absent"]),
        (build_span_query(text="the"), "spans.doc", ["ambiguous"]),
        (build_span_query(text="aa"), "spans.doc", ["ambiguous"]),
        (build_span_query(text=""), "spans.doc", ["empty"]),
        (build_span_query(chars=[3, 3]), "spans.doc", ["empty"]),
        (build_span_query(tokens=[3, 1]), "spans.doc", ["empty"]),
        (build_span_query(chars=[0, 99]), "spans.doc", [19, "characters"]),
        (build_span_query(tokens=[0, 99]), "spans.doc", [99, "tokens"]),
        (build_span_query(), "spans.doc", ["text", "chars", "tokens"]),
        (build_span_query(text="cat", chars=[0, 1]), "spans.doc", ["text", "chars", "tokens"]),
        (build_span_query(message=0), "spans.doc", ["messages"]),
        (build_span_query(message="output"), "spans.doc", ["'output'", "prompt"]),
        (build_span_query(message="output", text="cat"), "spans.doc", ["output", "text"]),
        (build_span_query(message=4) | {"prompt": None, "messages": MESSAGES}, "spans.doc", ["message", 4]),
        ({"spans": {"prompt": {"text": "cat"}}}, "spans.prompt", ["'prompt'", "built"]),
        ({"rows": "doc"}, "rows", ["'doc'"]),
        ({"group_rows": ["doc"]}, "group_rows", ["'doc'"]),
        ({"group_cols": ["doc"]}, "group_cols", ["'doc'"]),
        ({"rows": []}, "rows", ["empty"]),
        ({"rows": [99]}, "rows", [99]),
        ({"rows": [-99]}, "rows", [-99]),
        ({"rows": [0], "predicting": True}, "rows", ["predict", 0]),
        ({"heads": []}, "heads", ["empty"]),
        ({"heads": [], "logprobs": 0, "stats": True}, "stats", ["heads", "empty"]),
        ({"heads": [], "logprobs": 0, "rows": "nope"}, "rows", ["heads", "empty"]),
        ({"heads": ["2.0"]}, "heads", ["2.0"]),
        ({"heads": ["*.4"]}, "heads", ["*.4"]),
        ({"heads": ["1"]}, "heads", ["LAYER.HEAD"]),
        ({"heads": [1.1]}, "heads", ["string"]),
        ({"ablate": ["0.9"]}, "ablate", ["0.9"]),
        ({"sinks": 2}, "sinks", ["window"]),
        ({"combine_heads": [1, 2]}, "combine_heads", [2, 8]),
        ({"stats": True, "top_cols": 1}, "stats", ["top_cols"]),
        ({"prompt": [5] * 2000}, "heads", [32000000]),
        ({"prompt": [5] * 2000, "top_cols": 100000, "format": "npz"}, "heads", ["npz", "group_rows", "group_cols"]),
        ({"prompt": [5] * 2000, "output": [5] * 49}, "output", [2049]),
        ({"output": [400]}, "output", [400, "vocabulary"]),
    ],
)
def test_invalid_query_is_rejected_before_it_reaches_the_engine(client, monkeypatch, query, param, keywords):
    monkeypatch.setattr(client.app.state.llm.engine, "submit_requests", None)
    response = client.post("/attention", json={"prompt": "the cat and the aaa"} | query)
    error = read_error(response)
    assert error["param"].startswith(param)
    assert_mentions(error, *keywords)
