"""Request bodies, reference outputs and error assertions that the tests of the HTTP routes share."""

import re

import torch
from server_process import SMOL, load_reference

COMPLETIONS_ROUTE, CHAT_ROUTE = "/v1/completions", "/v1/chat/completions"
PROMPT = "The capital of France is"
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
MINIMAL_BODIES = {COMPLETIONS_ROUTE: {"prompt": PROMPT}, CHAT_ROUTE: {"messages": MESSAGES}}
GREEDY = {"temperature": 0, "max_tokens": 6}
SMOL_EOS = 2  # <|im_end|>
TINY_PROMPT = [40, 300, 301, 77, 40, 350]
SHORT_BODY = {"prompt": "The", "max_tokens": 2}
API_KEYS = "first-secret-key", "second-secret-key"


def build_auth_header(key):
    return {"Authorization": f"Bearer {key}"}


def encode_text(text):
    return load_reference(SMOL)[0].encode(text)


def encode_chat(messages):
    return load_reference(SMOL)[0].apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def compute_reference_logprobs(token_ids):
    """Return [positions, vocab_size]."""
    return load_reference(SMOL)[1](torch.tensor([token_ids])).logits[0].log_softmax(-1)


def generate_reference_text(token_ids, max_new_tokens=6):
    tokenizer, reference_model = load_reference(SMOL)
    output = reference_model.generate(torch.tensor([token_ids]), max_new_tokens=max_new_tokens, do_sample=False)[
        0, len(token_ids) :
    ]
    return tokenizer.decode(output, skip_special_tokens=True)


def read_error(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def post_invalid(client, route, status=400, **fields):
    """Merge `fields` into the route's minimal body, and return the error of the response."""
    return read_error(client.post(route, json=MINIMAL_BODIES.get(route, {}) | fields), status)


def assert_mentions(error, *values):
    """Assert that the error's message contains each value, and not as a part of a longer number."""
    for value in values:
        assert re.search(rf"(?<!\d){re.escape(str(value))}(?!\d)", error["message"]), (value, error)
