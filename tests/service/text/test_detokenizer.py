"""Output text at its boundaries (the prompt, stop tokens and stop strings), tested against transformers."""

import copy
import json
import random

import pytest
from in_process import create_app_client
from server_process import load_reference_tokenizer, post_json, post_stream
from tiny_models import EOS, SPECIAL_TOKENS, VOCAB_SIZE, create_sentencepiece_tokenizer, create_tiny_checkpoint

from clearhead_service.text.offsets import detokenize_ids
from clearhead_service.text.tokenizer import Tokenizer

COMPLETIONS_ROUTE, CHAT_ROUTE = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "A name"}]


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def model(request, tmp_path_factory):
    return create_tiny_checkpoint(tmp_path_factory.mktemp("detokenizing"), tokenizer=request.param)


@pytest.fixture(scope="module")
def client(model):
    with create_app_client(model) as client:
        yield client


@pytest.fixture(scope="module")
def reference(model):
    return load_reference_tokenizer(model)


def force_tokens(token_ids):
    """Return the fields that make a model generate the distinct `token_ids` in order."""
    biases = {token_id: 1e4 - 50 * index for index, token_id in enumerate(token_ids)}
    penalties = {"presence_penalty": 100, "frequency_penalty": 100}
    assert len(token_ids) <= 4
    return {"logit_bias": biases, "max_tokens": len(token_ids), "temperature": 0, **penalties}


def get_choices(client, route, **body):
    """Return the unstreamed choice in a list, and the streamed ones."""
    return post_json(client, route, **body)["choices"], [
        chunk["choices"][0] for chunk in post_stream(client, route, **body)
    ]


def get_content(choices):
    return "".join((choice.get("message") or choice["delta"])["content"] for choice in choices)


def get_logprob_bytes(choices):
    return b"".join(bytes(entry["bytes"]) for choice in choices for entry in choice["logprobs"]["content"])


@pytest.mark.parametrize("split", [1, 2, 3])
def test_character_split_between_prompt_and_output_is_whole(client, reference, split):
    ids = reference.encode("a😀")
    prompt, output = ids[:-split], ids[-split:]
    body = {"prompt": prompt, "logprobs": 0, "attention": {"heads": ["0.0"]}, **force_tokens(output)}
    expected = post_json(client, "/attention", prompt=ids, heads=["0.0"])
    assert expected["text"].strip() == reference.decode(ids)
    for choices in get_choices(client, COMPLETIONS_ROUTE, echo=True, **body):
        assert "".join(choice["text"] for choice in choices) == expected["text"]
        offsets = [offset for choice in choices for offset in choice["logprobs"]["text_offset"]]
        assert offsets == [start for start, _ in expected["offsets"]]
    generated = post_json(client, "/generate", **body)
    assert generated["text"] == "😀"
    for response in (
        generated["attention"],
        post_json(client, "/attention", prompt=prompt, output=output, heads=["0.0"]),
    ):
        for name in "text", "tokens", "offsets":
            assert response[name] == expected[name]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_incomplete_last_character_belongs_to_the_prompt(client, reference, max_tokens):
    prompt, output = reference.encode("a😀")[:-1], reference.convert_tokens_to_ids(["x"])
    body = {"prompt": prompt, "logprobs": 0} | force_tokens(output) | {"max_tokens": max_tokens}
    (unechoed,), (echoed,) = (
        post_json(client, COMPLETIONS_ROUTE, echo=echo, **body)["choices"] for echo in (False, True)
    )
    assert (unechoed["text"], unechoed["logprobs"]["text_offset"]) == ("x" * max_tokens, [0] * max_tokens)
    assert echoed["text"].endswith("a\ufffd" + unechoed["text"])
    assert echoed["logprobs"]["text_offset"][len(prompt) :] == [len(echoed["text"]) - 1] * max_tokens


def test_chat_response_is_decoded_as_a_new_text(client, reference):
    output = [reference.encode(f"x {word}")[-1] for word in ("the", "a")]
    for messages in MESSAGES, [*MESSAGES, {"role": "assistant", "content": ""}]:
        for choices in get_choices(client, CHAT_ROUTE, messages=messages, logprobs=True, **force_tokens(output)):
            assert get_content(choices) == get_logprob_bytes(choices).decode() == reference.decode(output)
    assert post_json(client, "/generate", messages=MESSAGES, **force_tokens(output))["text"] == reference.decode(output)
    continued = [*MESSAGES, {"role": "assistant", "content": "of"}]
    assert post_json(client, "/generate", messages=continued, **force_tokens(output))["text"] == " the a"


def test_added_sentencepiece_token_decodes_to_spaces(tmp_path):
    reference = copy.deepcopy(create_sentencepiece_tokenizer())
    reference.add_tokens(["▁▁▁▁", "x▁y"])
    reference.save_pretrained(tmp_path)
    ids = reference.convert_tokens_to_ids(["a", "▁▁▁▁", "x▁y"])
    assert detokenize_ids(Tokenizer(tmp_path, VOCAB_SIZE + 2), ids).text == reference.decode(ids) == "a    x y"


@pytest.mark.parametrize(("skip", "expected"), [(True, "xy"), (False, f"x{SPECIAL_TOKENS[1]}y")])
def test_skip_special_tokens_controls_text_and_logprobs(client, reference, skip, expected):
    output = [*reference.convert_tokens_to_ids(["x", SPECIAL_TOKENS[1], "y"]), EOS]
    body = {"skip_special_tokens": skip, **force_tokens(output)}
    assert post_json(client, "/generate", prompt="a", **body)["text"] == expected
    assert post_json(client, COMPLETIONS_ROUTE, prompt="a", **body)["choices"][0]["text"] == expected
    for choices in get_choices(client, CHAT_ROUTE, messages=MESSAGES, logprobs=True, **body):
        assert (get_content(choices), get_logprob_bytes(choices).decode()) == (expected, expected)
        assert choices[-1]["finish_reason"] == "stop"


@pytest.mark.parametrize("seed", range(12))
def test_chat_logprob_bytes_join_to_the_content(client, seed):
    """Random tokens split and truncate characters, and the stop string may begin inside a token."""
    body = {
        "messages": MESSAGES,
        "max_tokens": 40,
        "temperature": 2,
        "seed": seed,
        "logprobs": True,
        "ignore_eos": True,
    }
    text = get_content(post_json(client, CHAT_ROUTE, **body)["choices"])
    start = random.Random(seed).randrange(len(text))
    for stop in text[start : start + 3], text[-2:] + "never":
        for choices in get_choices(client, CHAT_ROUTE, stop=stop, **body):
            assert get_content(choices) == text.partition(stop)[0]
            assert get_logprob_bytes(choices).decode(errors="replace") == get_content(choices)


def test_httpx_iter_lines_reads_events_with_unicode_line_breaks(client):
    prompt = "a\u2028b\u2029c\x85d\x0b\x0c\x1c\r"
    with client.stream(
        "POST", COMPLETIONS_ROUTE, json={"prompt": prompt, "echo": True, "max_tokens": 0, "stream": True}
    ) as response:
        first_line = next(response.iter_lines())
    assert json.loads(first_line.removeprefix("data: "))["choices"][0]["text"] == prompt
