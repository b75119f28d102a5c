"""/attention on an encoder: pairs, fill-mask, truncation, and the fields that it rejects."""

import pytest
import torch
from api_helpers import assert_mentions, post_invalid
from eager_reference import assert_close
from encoder_models import MASK, create_encoder_checkpoint
from in_process import create_app_client, post_npz
from server_process import PROSE, load_reference_tokenizer, post_json
from stack_cases import load_network
from transformers import AutoModel, AutoTokenizer

CONTEXT = 41


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return create_encoder_checkpoint(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture(scope="module")
def client(model):
    with create_app_client(model, max_context=CONTEXT) as client:
        yield client


def assert_matches_transformers(response, network, encoding):
    """Return the reference's output."""
    with torch.inference_mode():
        output = network(**encoding.convert_to_tensors("pt", prepend_batch_axis=True), output_attentions=True)
    assert response["token_ids"] == encoding.input_ids[0].tolist()
    assert_close(response["weights"], torch.cat(output.attentions).flatten(0, 1), 1e-4)
    return output


def assert_fills_masks(response, logits, mask_id):
    is_mask = [token_id == mask_id for token_id in response["token_ids"]]
    assert [top is not None for top in response["top_logprobs"]] == is_mask
    assert [logprob is not None for logprob in response["logprobs"]] == is_mask
    for top, logprobs in zip(filter(None, response["top_logprobs"]), logits[0, is_mask].log_softmax(-1), strict=True):
        assert [entry["token_id"] for entry in top] == logprobs.topk(3).indices.tolist()
        assert_close([entry["logprob"] for entry in top], logprobs.topk(3).values, 1e-3)


def test_info_describes_the_encoder(client):
    info = client.get("/info").json()
    assert (info["architecture"], info["attention_layers"], info["layers"]) == ("encoder", {"encoder": 2}, 2)


@pytest.mark.parametrize("texts", [("A [MASK] is bound", "to an [MASK]."), ("A name", "is bound")])
def test_mask_tokens_get_top_logprobs(client, model, texts):
    body = {"prompt": texts[0], "text_pair": texts[1], "logprobs": 3}
    response = post_json(client, "/attention", **body)
    encoding = load_reference_tokenizer(model)(*texts)
    output = assert_matches_transformers(response, load_network(model, "encoder"), encoding)
    assert_fills_masks(response, output.logits, MASK)
    assert post_json(client, "/attention", **body, heads=[])["top_logprobs"] == response["top_logprobs"]


@pytest.mark.parametrize("lengths", [[20], [300], [300, 20], [20, 300], [300, 400], [400, 300], [300, 300]])
def test_truncation_matches_transformers(client, model, lengths):
    texts = [PROSE[:length].strip() for length in lengths]
    tokenizer, body = load_reference_tokenizer(model), dict(zip(("prompt", "text_pair"), texts, strict=False))
    response = post_npz(client, **body, truncate=True)
    encoding = tokenizer(*texts, truncation=True, max_length=CONTEXT, return_offsets_mapping=True)
    offsets, segments = encoding.pop("offset_mapping"), encoding.sequence_ids()
    assert_matches_transformers(response, load_network(model, "encoder"), encoding)
    assert response["truncated"] == (max(lengths) > 20)
    pieces = [
        texts[segment][slice(*offset)] for segment, offset in zip(segments, offsets, strict=True) if segment is not None
    ]
    assert [label.strip() for label in response["tokens"] if label not in ("[CLS]", "[SEP]")] == pieces
    assert "".join(response["text"].split()) == "".join(pieces)
    if len(texts) == 2:
        assert response["spans"]["pair"] == [segments.index(1), CONTEXT - 1]


@pytest.mark.parametrize(
    ("fields", "param", "keywords"),
    [
        ({"output": "a"}, "output", ["encoder", "text_pair"]),
        ({"predicting": True}, "predicting", ["encoder"]),
        ({"prompt": None, "messages": [{"role": "user", "content": "a"}]}, "messages", ["encoder"]),
        ({"heads": ["cross.0.0"]}, "heads", ["only encoder heads"]),
        ({"prompt": [5, 6], "text_pair": "a"}, "text_pair", ["string"]),
        ({"prompt": [5] * 42}, "prompt", [42, CONTEXT, "truncate"]),
        ({"text_pair": "a " * 50}, "text_pair", [CONTEXT, "truncate"]),
        ({"text_pair": "a", "spans": {"pair": {"tokens": [0, 1]}}}, "spans.pair", ["built in"]),
        ({"rows": "pair"}, "rows", ["no span"]),
    ],
)
def test_invalid_field_is_named(client, fields, param, keywords):
    error = post_invalid(client, "/attention", **{"prompt": "A name"} | fields)
    assert error["param"] == param
    assert_mentions(error, *keywords)


def test_logprobs_need_a_language_model_head(tmp_path):
    with create_app_client(create_encoder_checkpoint(tmp_path, "bert", model_class=AutoModel)) as client:
        assert post_invalid(client, "/attention", prompt="A [MASK]", logprobs=1)["param"] == "logprobs"
        assert post_json(client, "/attention", prompt="A [MASK]", heads=["encoder.1.2"])["heads"] == ["1.2"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "distilbert/distilbert-base-uncased"]
)
def test_real_checkpoint_matches_transformers(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = f"The capital of France is {tokenizer.mask_token}.", "It lies on the Seine, naïvely."
    with create_app_client(name) as client:
        response = post_npz(client, prompt=texts[0], text_pair=texts[1], logprobs=3)
    output = assert_matches_transformers(response, load_network.__wrapped__(name, "encoder"), tokenizer(*texts))
    assert_fills_masks(response, output.logits, tokenizer.mask_token_id)
