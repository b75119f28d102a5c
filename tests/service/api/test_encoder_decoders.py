"""Generation and teacher forcing on encoder-decoders, against transformers."""

import json
from pathlib import Path

import pytest
import torch
from api_helpers import CHAT_ROUTE, COMPLETIONS_ROUTE, assert_mentions, post_invalid
from eager_reference import assert_close
from encoder_models import BOS, EOS, create_encoder_checkpoint
from in_process import create_app_client, post_npz
from server_process import PROSE, load_reference_tokenizer, post_json, post_stream
from stack_cases import load_network
from tiny_models import VOCAB_SIZE
from transformers import AutoTokenizer

SOURCES = "A name is bound to an object.", PROSE[100:380]
SETTINGS = {
    "forced_bos_token_id": BOS,
    "forced_eos_token_id": EOS,
    "min_length": 7,
    "max_length": 25,
    "no_repeat_ngram_size": 2,
    "num_beams": 4,
}
TO_END = {"logit_bias": {EOS: 100}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = create_encoder_checkpoint(tmp_path_factory.mktemp("bart"), "bart", vocab_size=VOCAB_SIZE)
    path = Path(directory, "generation_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | SETTINGS | {"_from_model_config": False}))
    return directory


@pytest.fixture(scope="module")
def client(model):
    with create_app_client(model) as client:
        yield client


@pytest.fixture
def generate(client):
    return lambda **body: post_json(client, "/generate", **{"prompt": SOURCES[0]} | body)


def assert_greedy(response, network, tokenizer, source, **options):
    input_ids = tokenizer(source, return_tensors="pt").input_ids
    expected = network.generate(input_ids, num_beams=1, do_sample=False, **options)[0, 1:].tolist()
    assert response["token_ids"] == expected
    assert response["text"] == tokenizer.decode(expected, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert response["usage"]["prompt_tokens"] == input_ids.shape[1]


def assert_teacher_forcing(client, network, tokenizer, source, target):
    input_ids, labels = tokenizer(source, return_tensors="pt").input_ids, torch.tensor([tokenizer.encode(target)])
    with torch.inference_mode():
        expected = network(input_ids, labels=labels, output_attentions=True)
    source_length, body = input_ids.shape[1], {"prompt": source, "output": target, "logprobs": 0}
    cross = post_npz(client, **body, rows="output", predicting=True)
    assert_close(cross["weights"], torch.cat(expected.cross_attentions).flatten(0, 1), 1e-4)
    assert cross["token_ids"] == [*input_ids[0], network.config.decoder_start_token_id, *labels[0]]
    encoder = post_npz(client, **body, heads=["encoder.*.*"])
    assert_close(encoder["weights"], torch.cat(expected.encoder_attentions).flatten(0, 1), 1e-4)
    decoder = post_npz(client, **body, heads=["*.*"])
    assert_close(decoder["weights"][:, :-1, :-1], torch.cat(expected.decoder_attentions).flatten(0, 1), 1e-4)
    assert [response["heads"][0] for response in (cross, encoder, decoder)] == [
        "cross.0.0",
        "encoder.0.0",
        "decoder.0.0",
    ]
    for response in cross, encoder, decoder:
        assert response["logprobs"][: source_length + 1] == [None] * (source_length + 1)
        logprobs = expected.logits[0].log_softmax(-1).gather(1, labels.T)[:, 0]
        assert_close(response["logprobs"][source_length + 1 :], logprobs, 1e-3)


def test_info_lists_the_layers_of_each_kind(client):
    info = client.get("/info").json()
    assert (info["architecture"], info["layers"], info["heads"]) == ("encoder-decoder", 2, 4)
    assert info["attention_layers"] == {"encoder": 3, "decoder": 2, "cross": 2}


@pytest.mark.parametrize("source", SOURCES, ids=len)
@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        ({"max_tokens": 1}, {"max_new_tokens": 1, "min_length": 0}),
        (TO_END, {"sequence_bias": [[[EOS], 100.0]]}),
        (TO_END | {"min_tokens": 2}, {"sequence_bias": [[[EOS], 100.0]], "min_new_tokens": 2}),
    ],
)
def test_greedy_tokens_follow_the_generation_settings(generate, model, source, fields, options):
    response = generate(prompt=source, **fields)
    assert_greedy(response, load_network(model, "encoder-decoder"), load_reference_tokenizer(model), source, **options)
    assert response["finish_reason"] == ("stop" if "logit_bias" in fields else "length")


def test_maps_and_logprobs_equal_those_for_labels(client, model):
    assert_teacher_forcing(client, load_network(model, "encoder-decoder"), load_reference_tokenizer(model), *SOURCES)


def test_without_output_the_start_token_is_the_only_row(client):
    response = post_json(client, "/attention", prompt=[7, 8, 9], logprobs=1)
    assert (response["rows"], response["spans"]) == ([{"label": "</s>", "start": 3, "stop": 4}], {"prompt": [0, 3]})
    assert response["logprobs"] == [None] * 4


def test_text_spans_are_found_in_the_source_and_the_output(client):
    spans = {"source": {"text": "bound"}, "target": {"message": "output", "text": "name"}}
    body = {"prompt": SOURCES[0], "output": "the name", "spans": spans}
    response = post_json(client, "/attention", **body, rows="target", group_rows="word", group_cols=["source"])
    labels = {name: "".join(response["tokens"][slice(*response["spans"][name])]).strip() for name in spans}
    assert labels == {"source": "bound", "target": "name"}
    assert response["spans"]["target"][0] > response["spans"]["output"][0]


def test_ignore_eos_continues_the_same_tokens(generate):
    stopped, continued = generate(**TO_END)["token_ids"], generate(**TO_END, ignore_eos=True)["token_ids"]
    assert (continued[: len(stopped)], len(continued)) == (stopped, 24)


@pytest.mark.parametrize("min_tokens", [None, 30])
def test_schema_overrides_the_settings_that_contradict_it(generate, min_tokens):
    response = generate(json_schema={"const": [1, 1, 1, 1]}, min_tokens=min_tokens, max_tokens=40, temperature=1)
    assert (json.loads(response["text"]), response["finish_reason"]) == ([1, 1, 1, 1], "stop")
    assert response["token_ids"][0] == BOS


def test_completions_equal_generate(client, generate):
    body = {"prompt": SOURCES, "n": 2, "temperature": 0, "logprobs": 1}
    response, expected = post_json(client, COMPLETIONS_ROUTE, **body), []
    for source in SOURCES:
        expected += [generate(prompt=source, max_tokens=16, logprobs=1)] * 2
    chunks = [event["choices"][0] for event in post_stream(client, COMPLETIONS_ROUTE, **body)]
    for index, (choice, native) in enumerate(zip(response["choices"], expected, strict=True)):
        assert choice["text"] == native["text"] == "".join(chunk["text"] for chunk in chunks if chunk["index"] == index)
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(native["logprobs"], abs=1e-4)
    assert response["usage"]["prompt_tokens"] == sum(native["usage"]["prompt_tokens"] for native in expected[::2])


def test_chat_template_renders_the_source(client, generate, monkeypatch):
    monkeypatch.setattr(client.app.state.llm.tokenizer.pretrained, "chat_template", "{{ messages[0].content }}</s>")
    response = post_json(client, CHAT_ROUTE, messages=[{"role": "user", "content": SOURCES[0]}], temperature=0)
    assert response["choices"][0]["message"]["content"] == generate()["text"]


def test_stop_string_ends_the_text_before_the_checkpoint_minimum(generate):
    text = generate(max_tokens=4)["text"]
    response = generate(stop=text[-1])
    assert (response["text"], response["finish_reason"]) == (text[: text.index(text[-1])], "stop")


def test_each_stack_has_its_own_context(generate):
    assert generate(prompt=[5] * 256, max_tokens=255, **TO_END)["finish_reason"] == "stop"
    assert generate(max_tokens=0)["token_ids"] == []


@pytest.mark.parametrize(
    ("route", "fields", "param", "keywords"),
    [
        ("/generate", {"prompt": [5] * 257}, "prompt", [256, 257]),
        ("/generate", {"max_tokens": 256}, "max_tokens", ["start token", 257]),
        ("/generate", {"min_tokens": 256}, "min_tokens", [257]),
        ("/generate", {"attention": {"heads": ["encoder.0.0"]}}, "attention.heads", ["/attention"]),
        ("/generate", {"ablate": ["cross.2.0"]}, "ablate", ["cross layers 0 to 1"]),
        (COMPLETIONS_ROUTE, {"echo": True}, "echo", ["encoder-decoder", "/attention"]),
        (CHAT_ROUTE, {"prompt": None}, "messages", ["chat template"]),
        ("/attention", {"output": [5] * 256}, "output", [257]),
        ("/attention", {"heads": ["0.0", "cross.0.0"]}, "heads", ["cross and decoder"]),
        ("/attention", {"heads": ["self.0.0"]}, "heads", ["KIND.LAYER.HEAD"]),
        ("/attention", {"rows": "prompt"}, "rows", ["cross heads have the rows 3 to 3"]),
        ("/attention", {"rows": [-1], "heads": ["encoder.0.0"]}, "rows", ["encoder heads have the rows 0 to 2"]),
        ("/attention", {"predicting": True, "heads": ["encoder.0.0"]}, "predicting", ["decoder or cross"]),
        ("/attention", {"text_pair": "a"}, "text_pair", ["encoder-decoder"]),
        ("/attention", {"prompt": [5] * 256, "output": [5] * 255, "heads": ["cross.*.*"] * 99}, "heads", ["256 col"]),
    ],
)
def test_invalid_field_is_named(client, route, fields, param, keywords):
    body = {name: value for name, value in ({"prompt": [5, 6, 7]} | fields).items() if value is not None}
    error = post_invalid(client, route, **body)
    assert error["param"] == param
    assert_mentions(error, *keywords)


@pytest.mark.exhaustive
def test_schema_that_the_vocabulary_cannot_spell_is_rejected():
    with create_app_client("google-t5/t5-small") as client:
        for schema, stream in ({"type": "object"}, True), ({"const": {"a": 1}}, True), ({"const": "a~"}, False):
            error = post_invalid(client, "/generate", prompt="a", json_schema=schema, stream=stream)
            assert_mentions(error, "vocabulary")
        assert post_json(client, "/generate", prompt="a", json_schema={"const": [1, "b"]})["text"] == '[1, "b"]'


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"])
def test_real_checkpoint_matches_transformers(name):
    tokenizer, network = AutoTokenizer.from_pretrained(name), load_network.__wrapped__(name, "encoder-decoder")
    sources = "translate English to German: The house is wonderful.", f"summarize: {PROSE[:1500]}"
    with create_app_client(name) as client:
        for source, max_tokens in zip(sources, (30, 100), strict=True):
            response = post_json(client, "/generate", prompt=source, max_tokens=max_tokens)
            assert_greedy(response, network, tokenizer, source, max_new_tokens=max_tokens)
        assert_teacher_forcing(client, network, tokenizer, sources[0], "Das Haus ist wunderbar.")
