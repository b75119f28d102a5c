"""Stop conditions, length limits and streaming on /generate."""

import pytest
from api_helpers import TINY_PROMPT
from eager_reference import build_pattern_mask
from server_process import load_reference, post_json, post_stream
from tiny_models import BOS, EOS, SPECIAL_TOKENS


@pytest.fixture
def tokenizer(tiny_server):
    return load_reference(tiny_server.model)[0]


def join_chunks(chunks):
    joined = dict(chunks[-1])
    for name in "token_ids", "logprobs", "top_logprobs":
        joined[name] = [item for chunk in chunks for item in chunk[name]]
    return joined | {"text": "".join(chunk["text"] for chunk in chunks)}


def test_eos_stops_generation_and_is_counted_but_not_decoded(generate):
    response = generate(logit_bias={EOS: 100}, ignore_eos=False, logprobs=0)
    assert (response["token_ids"], response["text"], response["finish_reason"], len(response["logprobs"])) == (
        [EOS],
        "",
        "stop",
        1,
    )
    assert generate(logit_bias={EOS: 100})["finish_reason"] == "length"


@pytest.mark.parametrize("token", [1, EOS])
def test_stop_string_matches_a_special_token(generate, token):
    response = generate(logit_bias={token: 100}, stop=SPECIAL_TOKENS[token])
    assert (response["token_ids"], response["text"], response["finish_reason"]) == ([token], "", "stop")
    assert generate(logit_bias={token: 100}, stop=SPECIAL_TOKENS[BOS])["finish_reason"] == "length"


def test_eos_is_masked_until_the_json_is_complete(generate):
    response = generate(logit_bias={EOS: 100}, json_schema={"const": {"a": [1, "b"]}})
    assert (response["text"], response["finish_reason"]) == ('{"a": [1, "b"]}', "stop")


def test_empty_prompt_starts_from_bos(generate):
    assert generate(prompt="") == generate(prompt=[]) == generate(prompt=[BOS])


def test_request_may_fill_but_not_exceed_the_context(tiny_server, generate):
    assert len(generate(prompt=[5] * 2040, max_tokens=8)["token_ids"]) == 8
    assert len(generate(prompt=[5] * 2040, max_tokens=None)["token_ids"]) == 8
    response = tiny_server.client.post("/generate", json={"prompt": [5] * 2040, "max_tokens": 9})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert all(number in response.json()["error"]["message"] for number in ("2040", "9", "2048"))


@pytest.mark.parametrize("length", [1, 64, 65, 513, 2048])
def test_zero_max_tokens_returns_an_empty_completion(tiny_server, generate, length):
    body = {"prompt": [length % 300] * length, "max_tokens": 0, "logprobs": 1, "attention": {"heads": ["0.0"]}}
    for response in generate(**body), *post_stream(tiny_server.client, "/generate", **body):
        assert (response["token_ids"], response["logprobs"], response["attention"]["rows"]) == ([], [], [])
        assert (response["finish_reason"], response["usage"]["prompt_tokens"]) == ("length", length)


@pytest.mark.parametrize("seed", range(12))
def test_stop_strings_truncate_streamed_and_unstreamed_text_equally(tiny_server, generate, tokenizer, seed):
    """Random tokens give split and invalid UTF-8 characters. A stop string may span tokens or lie inside one."""
    body = {"prompt": TINY_PROMPT, "max_tokens": 60, "ignore_eos": True, "temperature": 2, "seed": seed, "logprobs": 2}
    unstopped = generate(**body)
    text = unstopped["text"]
    assert text == tokenizer.decode(unstopped["token_ids"], skip_special_tokens=True)
    stop, partial_match = text[20 + seed : 21 + seed + seed % 5], text[-3:] + "never"
    for stops, expected in ([stop, "", partial_match], text[: text.index(stop)]), (partial_match, text):
        response = generate(**body, stop=stops)
        assert (response["text"], response["finish_reason"]) == (expected, "length" if expected == text else "stop")
        token_count = response["usage"]["completion_tokens"]
        assert (response["token_ids"], response["logprobs"]) == (
            unstopped["token_ids"][:token_count],
            unstopped["logprobs"][:token_count],
        )
        assert stop in tokenizer.decode(response["token_ids"], skip_special_tokens=True)
        chunks = post_stream(tiny_server.client, "/generate", **body, stop=stops)
        assert join_chunks(chunks) == response
        assert not any("finish_reason" in chunk or "usage" in chunk for chunk in chunks[:-1])


def test_multibyte_character_is_streamed_whole_or_replaced_if_truncated(tiny_server, generate):
    body = {"prompt": TINY_PROMPT, "json_schema": {"const": "好🙂"}}
    texts = [chunk["text"] for chunk in post_stream(tiny_server.client, "/generate", **body)]
    assert [text for text in texts if text] == ['"', "好", "🙂", '"']
    assert generate(**body, max_tokens=6)["text"] == '"好\ufffd'


def test_incomplete_utf8_sequences_do_not_stall_the_stream(tiny_server, generate, tokenizer):
    lead_byte = tokenizer.encode("好")[0]
    body = {"prompt": TINY_PROMPT, "max_tokens": 30, "logit_bias": {lead_byte: 100}, "attention": {"heads": ["0.0"]}}
    chunks, unstreamed = post_stream(tiny_server.client, "/generate", **body), generate(**body)["attention"]
    assert max(len(chunk["token_ids"]) for chunk in chunks) == 4
    for name in "text", "tokens", "offsets", "rows":
        assert [item for chunk in chunks for item in chunk["attention"][name]] == list(unstreamed[name])


@pytest.mark.parametrize("temperature", [0, 1e-5, 1])
def test_min_tokens_delays_the_end_token(generate, temperature):
    response = generate(logit_bias={EOS: 1e9}, ignore_eos=False, min_tokens=5, temperature=temperature, top_p=0.9)
    assert (response["token_ids"].index(EOS), response["finish_reason"]) == (5, "stop")


def test_min_tokens_delays_stop_strings(generate, tokenizer):
    (token_id,) = tokenizer.encode("a")
    response = generate(logit_bias={token_id: 100}, stop="aa", min_tokens=3)
    assert (response["text"], len(response["token_ids"]), response["finish_reason"]) == ("aaa", 5, "stop")


def test_min_tokens_raises_the_default_max_tokens(tiny_server):
    response = tiny_server.client.post("/v1/completions", json={"prompt": TINY_PROMPT, "min_tokens": 20})
    assert response.json()["usage"]["completion_tokens"] == 20


def test_min_tokens_yields_to_a_schema_that_allows_only_the_end(generate):
    response = generate(json_schema={"const": 1}, min_tokens=9, temperature=1, top_p=0.5, top_k=3)
    assert (response["text"], response["finish_reason"]) == ("1", "stop")


def test_pattern_applies_to_maps_and_to_generation(tiny_server, generate):
    fields = {
        "prompt": TINY_PROMPT,
        "pattern": {"type": "axial", "width": 3, "block_size": 2},
        "sinks": 1,
        "logprobs": 0,
    }
    generated = generate(**fields)
    response = post_json(tiny_server.client, "/attention", **fields, output=generated["token_ids"], heads=["1.0"])
    is_visible = build_pattern_mask(len(response["tokens"]), True, sinks=1, pattern=("axial", 3, 2))
    assert [[weight > 0 for weight in row] for row in response["weights"][0]] == is_visible.tolist()
    assert generated["logprobs"] == pytest.approx(response["logprobs"][len(TINY_PROMPT) :], abs=1e-4)
