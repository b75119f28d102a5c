"""/v1/completions, through the openai SDK and as raw HTTP, tested against transformers."""

import pytest
import torch
from api_helpers import (
    COMPLETIONS_ROUTE,
    GREEDY,
    PROMPT,
    SMOL_EOS,
    compute_reference_logprobs,
    encode_text,
    generate_reference_text,
    post_invalid,
)
from in_process import create_app_client
from server_process import GPT2, PROSE, SMOL, load_reference, post_json, post_stream
from tiny_models import create_tiny_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK warns on calls to /v1/completions


@pytest.mark.slow
def test_completion_matches_transformers(openai_client):
    response = openai_client.completions.create(model=SMOL, prompt=PROMPT, **GREEDY)
    (choice,) = response.choices
    assert (choice.text, choice.finish_reason) == (generate_reference_text(encode_text(PROMPT)), "length")
    assert (response.usage.prompt_tokens, response.usage.completion_tokens, response.usage.total_tokens) == (5, 6, 11)


def test_defaults_match_openai(smol_client):
    response = post_json(smol_client, COMPLETIONS_ROUTE, prompt="Once", ignore_eos=True, seed=3)
    native = post_json(smol_client, "/generate", prompt="Once", ignore_eos=True, seed=3, temperature=1, max_tokens=16)
    assert response["choices"][0]["text"] == native["text"]


@pytest.mark.parametrize("convert_prompt", [str, encode_text])
@pytest.mark.slow
def test_choices_are_ordered_by_prompt_then_sample(openai_client, convert_prompt):
    prompts = [PROMPT, "One, two,"]
    response = openai_client.completions.create(
        model=SMOL, prompt=[convert_prompt(prompt) for prompt in prompts], n=2, **GREEDY
    )
    first, second = (generate_reference_text(encode_text(prompt)) for prompt in prompts)
    assert [(choice.index, choice.text) for choice in response.choices] == [*enumerate([first, first, second, second])]
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (9, 24)


def test_seeded_choices_are_distinct_and_reproducible(openai_client):
    def sample_texts():
        response = openai_client.completions.create(
            model=SMOL, prompt="Once", n=3, seed=7, max_tokens=32, extra_body={"ignore_eos": True}
        )
        return [choice.text for choice in response.choices]

    texts = sample_texts()
    assert len(set(texts)) == 3
    assert sample_texts() == texts


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_logprobs_match_transformers(openai_client, max_tokens):
    prompts = [encode_text(PROMPT), encode_text(PROSE[:400]), encode_text("One")]
    response = openai_client.completions.create(
        model=SMOL, prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    )
    for token_ids, choice in zip(prompts, response.choices, strict=True):
        expected, logprobs = compute_reference_logprobs(token_ids), choice.logprobs
        targets = token_ids[1:] + [int(expected[-1].argmax())] * max_tokens
        assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
        assert logprobs.token_logprobs[1:] == pytest.approx(
            [expected[position, token_id].item() for position, token_id in enumerate(targets)], abs=1e-3
        )
        # lm-evaluation-harness uses this equality to detect a greedy token.
        pairs = zip(logprobs.token_logprobs[1:], logprobs.top_logprobs[1:], strict=True)
        assert [logprob == max(top.values()) for logprob, top in pairs] == [
            int(expected[position].argmax()) == target for position, target in enumerate(targets)
        ]
        assert "".join(logprobs.tokens) == choice.text


def test_logprobs_include_the_eos_token(openai_client):
    (choice,) = openai_client.completions.create(
        model=SMOL, prompt=PROMPT, echo=True, logprobs=1, max_tokens=1, logit_bias={str(SMOL_EOS): 100}
    ).choices
    assert (choice.text, choice.finish_reason, choice.logprobs.tokens[5:]) == (PROMPT, "stop", ["<|im_end|>"])
    assert choice.logprobs.token_logprobs[5] == pytest.approx(
        compute_reference_logprobs(encode_text(PROMPT))[-1, SMOL_EOS].item(), abs=1e-3
    )


def test_scoring_may_fill_but_not_exceed_the_context(serve):
    body = {"echo": True, "logprobs": 1, "max_tokens": 1}
    response = post_json(serve(GPT2), COMPLETIONS_ROUTE, prompt=[[262] * 1023], **body)
    assert len(response["choices"][0]["logprobs"]["token_logprobs"]) == 1024
    assert "1025" in post_invalid(serve(GPT2), COMPLETIONS_ROUTE, prompt=[[262] * 1024], **body)["message"]


@pytest.mark.parametrize("echo", [False, True])
def test_text_offsets_index_the_text(openai_client, echo):
    (choice,) = openai_client.completions.create(
        model=SMOL, prompt="🦊 café: one, two,", echo=echo, logprobs=0, **GREEDY
    ).choices
    token_offsets = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    complete_tokens = [(token, offset) for token, offset in token_offsets if "\\x" not in token]
    assert len(complete_tokens) >= 6
    for token, offset in complete_tokens:
        assert choice.text[offset : offset + len(token)] == token


def test_top_logprobs_keep_distinct_tokens_with_equal_text(tmp_path):
    """In SentencePiece, "A" and "<0x41>" decode to the same text. The prompt's token gets that key."""
    model = create_tiny_checkpoint(tmp_path, tokenizer="sentencepiece")
    tokenizer, reference_model = load_reference(model)
    token_ids = tokenizer.encode(PROSE[:1000])
    with create_app_client(model) as client:
        response = post_json(client, COMPLETIONS_ROUTE, prompt=token_ids, echo=True, logprobs=20, max_tokens=0)
    logprobs = response["choices"][0]["logprobs"]
    expected = reference_model(torch.tensor([token_ids])).logits[0, :-1].log_softmax(-1)
    collision_count = 0
    for position, row in enumerate(expected, start=1):
        token, top_logprobs = logprobs["tokens"][position], logprobs["top_logprobs"][position]
        assert top_logprobs[token] == pytest.approx(row[token_ids[position]].item(), abs=1e-3)
        assert sorted(top_logprobs.values(), reverse=True)[:20] == pytest.approx(row.topk(20).values.tolist(), abs=1e-3)
        byte_token_id = tokenizer.convert_tokens_to_ids(f"<0x{token.encode().hex().upper()}>")
        if f"token_id:{byte_token_id}" in top_logprobs:
            assert top_logprobs[f"token_id:{byte_token_id}"] == pytest.approx(row[byte_token_id].item(), abs=1e-3)
            collision_count += 1
    assert collision_count > 0


def test_more_than_four_stop_strings_are_accepted(openai_client):
    stops = ["v", "w", "x", "y", "z", ", 6"]
    (choice,) = openai_client.completions.create(model=SMOL, prompt="1, 2, 3, 4,", stop=stops, temperature=0).choices
    assert (choice.text, choice.finish_reason) == (" 5", "stop")


def test_streamed_completion_equals_the_unstreamed_response(smol_client):
    body = {"prompt": [PROMPT, "你好，"], "n": 2, "seed": 1, "echo": True, "logprobs": 2, "max_tokens": 6}
    streamed = [choice for chunk in post_stream(smol_client, COMPLETIONS_ROUTE, **body) for choice in chunk["choices"]]
    for unstreamed in post_json(smol_client, COMPLETIONS_ROUTE, **body)["choices"]:
        chunks = [chunk for chunk in streamed if chunk["index"] == unstreamed["index"]]
        assert "".join(chunk["text"] for chunk in chunks) == unstreamed["text"]
        finish_reasons = [chunk["finish_reason"] for chunk in chunks]
        assert finish_reasons == [None] * (len(chunks) - 1) + [unstreamed["finish_reason"]]
        for field in "tokens", "text_offset":
            assert [item for chunk in chunks for item in chunk["logprobs"][field]] == unstreamed["logprobs"][field]
