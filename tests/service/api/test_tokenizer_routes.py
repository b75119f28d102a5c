"""/tokenize, /detokenize and /tokenizer_info, tested against transformers."""

from api_helpers import (
    MESSAGES,
    SMOL_EOS,
    encode_chat,
    encode_text,
    post_invalid,
)
from server_process import GPT2, PROSE, SMOL, load_reference, post_json


def test_tokenize_matches_transformers_beyond_the_context_length(smol_client):
    assert post_json(smol_client, "/tokenize", messages=MESSAGES)["tokens"] == encode_chat(MESSAGES)
    assert post_json(smol_client, "/tokenize", prompt="")["tokens"] == []
    text = "<|im_end|> 你好 🦊\r\n" + PROSE * 2
    response = post_json(smol_client, "/tokenize", prompt=text, add_special_tokens=False)
    assert response["tokens"] == encode_text(text)
    assert response["count"] == len(response["tokens"]) > response["max_model_len"] == 8192
    assert post_json(smol_client, "/detokenize", tokens=response["tokens"]) == {"prompt": text}


def test_tokenizer_routes_reject_invalid_input(smol_client):
    limit = smol_client.get("/info").json()["limits"]["text_bytes"]
    assert str(limit) in post_invalid(smol_client, "/tokenize", prompt="a" * (limit + 1))["message"]
    assert str(limit) in post_invalid(smol_client, "/detokenize", tokens=[SMOL_EOS] * (limit // 10 + 1))["message"]
    assert "-1" in post_invalid(smol_client, "/detokenize", tokens=[-1])["message"]
    assert (
        post_invalid(smol_client, "/tokenize", messages=MESSAGES, add_special_tokens=True)["param"]
        == "add_special_tokens"
    )


def test_tokenizer_info_reports_eos_token_and_chat_template(smol_client, serve):
    info = smol_client.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", load_reference(SMOL)[0].chat_template)
    assert serve(GPT2).get("/tokenizer_info").json()["chat_template"] is None
