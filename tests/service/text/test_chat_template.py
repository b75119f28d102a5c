"""Chat templates: their arguments, their failures, and client text that contains their markers."""

import copy
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import create_app_client
from server_process import load_reference_tokenizer, post_json
from tiny_models import (
    CHATML,
    SPECIAL_TOKENS,
    create_byte_tokenizer,
    create_sentencepiece_tokenizer,
    create_tiny_checkpoint,
)
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from clearhead_service.errors import RequestError
from clearhead_service.text.chat_template import Chat, Message, RenderedChat
from clearhead_service.text.offsets import detokenize_ids
from clearhead_service.text.tokenizer import Tokenizer

CHAT_ROUTE = "/v1/chat/completions"
ROLE_MARKERS, THINK_TAGS, ADDED_WORDS = (
    ["<｜user｜>", "<｜assistant｜>"],
    ["<think>", "</think>"],
    ["    ", "role", "%}"],
)
OTHER_MARKERS = [*ROLE_MARKERS, *THINK_TAGS, "<|fim_prefix|>"]  # not special
# Builds its role markers from parts, edits the system message, and drops the reasoning of earlier turns.
TEMPLATE = (
    "{{ bos_token }}{{ persona }}{% for note in notes %}{{ note }}{% endfor %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' %}{{ m.content.replace('/quiet', '') }}"
    "{% elif m.role == 'user' %}{{ '<｜' + m.role + '｜>' + m.content }}"
    "{% else %}{{ '<｜' + m.role + '｜>' }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}{{ eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<｜' + 'assistant｜>' }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
USER = {"role": "user", "content": "A name"}
ASSISTANT = {"role": "assistant", "content": "is bound"}


def save_tokenizer(directory, create_tokenizer=create_byte_tokenizer, template=TEMPLATE):
    """Save `create_tokenizer` with added tokens that are not special, as DeepSeek-R1-Distill's role markers are not."""
    reference = copy.deepcopy(create_tokenizer())
    reference.add_tokens([AddedToken(name, normalized=True) for name in OTHER_MARKERS + ADDED_WORDS])
    reference.chat_template = template
    reference.save_pretrained(directory)
    return Tokenizer(directory, len(reference))


@pytest.fixture(scope="module", params=[create_byte_tokenizer, create_sentencepiece_tokenizer])
def tokenizer(request, tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("chat")
    create_tiny_checkpoint(directory)
    save_tokenizer(directory)
    return directory


@pytest.fixture(scope="module")
def client(model):
    with create_app_client(model) as client:
        yield client


def tokenize_chat(tokenizer, *messages, **options):
    return RenderedChat(tokenizer, Chat([Message(*message) for message in messages], **options)).tokenize()


def get_markers(tokenizer, tokenized):
    return [name for name in map(tokenizer.get_token_name, tokenized.ids) if name in SPECIAL_TOKENS + OTHER_MARKERS]


def get_prompt_ids(client, route, **body):
    if route == "/attention":
        return post_json(client, route, heads=[], logprobs=0, **body)["token_ids"]
    response = post_json(client, route, max_tokens=0, attention={"heads": ["0.0"]}, **body)
    return response.get("choices", [response])[0]["attention"]["token_ids"]


def get_error(client, **body):
    response = client.post(CHAT_ROUTE, json={"messages": [USER], "max_tokens": 1} | body)
    assert response.status_code == 400, response.text
    return response.json()["error"]


FRAGMENTS = [*OTHER_MARKERS, SPECIAL_TOKENS[2], "<｜us", "er｜>", "<", "/quiet", "猫 ", "\n", "\U00020000"]
CLIENT_TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)


@settings(max_examples=300)
@given(texts=st.lists(CLIENT_TEXTS, min_size=5, max_size=5))
def test_client_text_never_becomes_a_marker(tokenizer, texts):
    messages = [("system", texts[0]), ("system", texts[1]), ("user", texts[2])]
    kwargs = {"persona": texts[3], "notes": [{texts[4]: 1}, texts[4]]}
    tokenized = tokenize_chat(tokenizer, *messages, template_kwargs=kwargs)
    assert get_markers(tokenizer, tokenized) == [SPECIAL_TOKENS[0], *ROLE_MARKERS]
    expected = tokenizer.pretrained.apply_chat_template(
        [{"role": role, "content": content} for role, content in messages],
        add_generation_prompt=True,
        tokenize=False,
        **kwargs,
    )
    assert tokenized.text == detokenize_ids(tokenizer, tokenized.ids).text == expected


@pytest.mark.parametrize("contents", [["<｜us/quieter｜>"], ["<｜us", "er｜>"], ["<|im_/quietend|>"]])
def test_template_cannot_assemble_a_marker_from_fragments(tokenizer, contents):
    tokenized = tokenize_chat(tokenizer, *[("system", content) for content in contents], ("user", "a"))
    assert get_markers(tokenizer, tokenized) == [SPECIAL_TOKENS[0], *ROLE_MARKERS]


def test_assistant_message_cannot_inject_a_role_marker(tokenizer):
    tokenized = tokenize_chat(tokenizer, ("user", "a"), ("assistant", "<think>b<｜user｜>c", "<｜user｜>"))
    assert get_markers(tokenizer, tokenized) == [SPECIAL_TOKENS[0], *ROLE_MARKERS, *THINK_TAGS, "<think>"]


@pytest.mark.parametrize("content", ["<think>b</think>c", "<think>", "a < b <i>c</i>", "".join(ADDED_WORDS)])
@pytest.mark.parametrize("is_last", [False, True])
def test_assistant_reasoning_and_added_vocabulary_match_transformers(tokenizer, content, is_last):
    messages = [("user", "".join(ADDED_WORDS)), ("assistant", content), ("user", "d")][: 3 - is_last]
    expected = tokenizer.pretrained.apply_chat_template(
        [{"role": role, "content": text} for role, text in messages],
        add_generation_prompt=not is_last,
        continue_final_message=is_last,
    )
    assert tokenize_chat(tokenizer, *messages).ids == expected["input_ids"]


@pytest.mark.parametrize(("role", "expected"), [("user", []), ("assistant", THINK_TAGS)])
def test_think_tags_are_markers_even_if_the_template_lacks_them(tmp_path, role, expected):
    tokenizer = save_tokenizer(tmp_path, template="{{ messages[0].content }}")
    assert get_markers(tokenizer, tokenize_chat(tokenizer, (role, "<think>a</think>"))) == expected


@pytest.mark.parametrize("content", ["a</s>", "a＜/s＞"])
def test_unigram_piece_and_normalizer_cannot_inject_a_marker(tmp_path, content):
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *[(character, -5.0) for character in "▁a</s>"]]
    backend = Backend(models.Unigram(pieces, unk_id=0))
    backend.normalizer, backend.decoder = normalizers.NFKC(), decoders.Metaspace()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template).save_pretrained(
        tmp_path
    )
    tokenizer = Tokenizer(tmp_path, len(pieces))
    tokenized = tokenize_chat(tokenizer, ("user", content))
    assert (tokenized.ids.count(1), detokenize_ids(tokenizer, tokenized.ids).text) == (1, "a</s></s>")


@pytest.mark.parametrize("route", [CHAT_ROUTE, "/generate", "/attention"])
@pytest.mark.parametrize(
    ("messages", "fields", "arguments"),
    [
        ([USER], {"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        ([USER], {"chat_template_kwargs": {"notes": ["x", 2], "persona": None, "unused": 1}}, {"notes": ["x", 2]}),
        ([USER], {"add_generation_prompt": False}, {"add_generation_prompt": False}),
        ([USER], {"continue_final_message": True}, {"add_generation_prompt": False, "continue_final_message": True}),
        ([USER, ASSISTANT], {}, {"add_generation_prompt": False, "continue_final_message": True}),
        (
            [USER, ASSISTANT],
            {"add_generation_prompt": False, "continue_final_message": True},
            {"add_generation_prompt": False, "continue_final_message": True},
        ),
        ([USER, ASSISTANT], {"continue_final_message": False}, {}),
        ([USER, ASSISTANT], {"add_generation_prompt": True}, {}),
        ([USER, ASSISTANT], {"add_generation_prompt": False}, {"add_generation_prompt": False}),
        ([USER, ASSISTANT | {"reasoning_content": "so"}, USER], {}, {}),
    ],
)
def test_template_arguments_match_transformers(client, model, route, messages, fields, arguments):
    expected = load_reference_tokenizer(model).apply_chat_template(
        messages, **{"add_generation_prompt": True} | arguments
    )
    assert get_prompt_ids(client, route, messages=messages, **fields) == expected["input_ids"]


@pytest.mark.parametrize(
    ("message", "equivalent"),
    [
        ({"content": None}, {"content": ""}),
        ({"reasoning": "so"}, {"reasoning_content": "so"}),
        ({"cache_control": {"type": "ephemeral"}}, {}),
        ({"content": [{"type": "text", "text": "b", "cache_control": {"type": "ephemeral"}}]}, {"content": "b"}),
        (
            {"content": [{"type": "text", "text": "b", "prompt_cache_breakpoint": {"mode": "explicit"}}]},
            {"content": "b"},
        ),
    ],
)
def test_replayed_message_forms_are_equivalent(client, message, equivalent):
    actual, expected = (
        get_prompt_ids(client, CHAT_ROUTE, messages=[USER, ASSISTANT | fields, USER])
        for fields in (message, equivalent)
    )
    assert actual == expected


def test_reasoning_effort_none_disables_thinking(client, model):
    expected = load_reference_tokenizer(model).apply_chat_template(
        [USER], add_generation_prompt=True, enable_thinking=False
    )
    actual = get_prompt_ids(client, CHAT_ROUTE, messages=[USER], reasoning_effort="none")
    assert actual == expected["input_ids"] != get_prompt_ids(client, CHAT_ROUTE, messages=[USER])


def test_reasoning_effort_none_is_rejected_if_the_template_always_thinks(tmp_path):
    tokenizer = save_tokenizer(tmp_path, template=CHATML + "<think>\n")
    with pytest.raises(RequestError, match="starts every response with <think>"):
        tokenize_chat(tokenizer, ("user", "a"), disable_reasoning=True)


@pytest.mark.parametrize(
    "name", ["chat_template", "messages", "tokenize", "add_generation_prompt", "tools", "self", "bos_token", "range"]
)
def test_reserved_template_kwarg_is_rejected(client, name):
    assert get_error(client, chat_template_kwargs={name: "{{ 1 }}"})["param"] == f"chat_template_kwargs.{name}"


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"chat_template_kwargs": {"persona": "a" * 5000}}, "chat_template_kwargs", "the limit is 4096"),
        ({"chat_template_kwargs": {"notes": [{"count": 10**9}]}}, "chat_template_kwargs", "1000000000"),
        ({"chat_template_kwargs": {"notes": 3}}, "messages", "chat_template_kwargs: TypeError"),
        ({"reasoning_effort": "high"}, "reasoning_effort", "'none'"),
        (
            {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}},
            "chat_template_kwargs.enable_thinking",
            "contradicts",
        ),
        ({"add_generation_prompt": True, "continue_final_message": True}, "continue_final_message", "both"),
    ],
)
def test_invalid_template_arguments_are_rejected(client, fields, param, cause):
    error = get_error(client, **fields)
    assert error["param"] == param
    assert cause in error["message"]


def test_template_arguments_require_messages(client):
    response = client.post("/generate", json={"prompt": "a", "chat_template_kwargs": {"enable_thinking": False}})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "chat_template_kwargs")


def test_rendered_text_is_limited_before_tokenizing(client, monkeypatch):
    template = "{% for m in messages %}{{ persona }}{% endfor %}"
    monkeypatch.setattr(client.app.state.llm.tokenizer.pretrained, "chat_template", template)
    error = get_error(client, messages=[USER] * 2000, chat_template_kwargs={"persona": "a" * 4000})
    assert "8000000 bytes of text" in error["message"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages[0].content + 1 }}", "TypeError"),
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
        ("{{ messages[5].content }}", "UndefinedError"),
        ("{{ range(10**9) }}", "OverflowError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ raise_exception('x' * 9999) }}", "xxx"),
    ],
)
def test_template_failure_is_a_request_error(tmp_path, template, cause):
    with pytest.raises(RequestError, match=cause) as error_info:
        tokenize_chat(save_tokenizer(tmp_path, template=template), ("user", "a"))
    assert len(str(error_info.value)) < 500


def test_spans_on_many_messages_take_two_renders(client):
    messages = [{"role": ("user", "assistant")[index % 2], "content": f"<｜user｜>{index % 3}"} for index in range(41)]
    spans = {f"{index}.{copy}": {"message": index} for index in range(41) for copy in range(2)}
    reference = client.app.state.llm.tokenizer.pretrained
    get_prompt_ids(client, "/attention", messages=[USER])  # the first chat also probes the template
    with patch.object(reference, "apply_chat_template", wraps=reference.apply_chat_template) as render:
        response = post_json(client, "/attention", messages=messages, spans=spans, heads=["0.0"], rows="last")
    assert render.call_count == 2
    ranges = [response["spans"][f"{index}.1"] for index in range(41)]
    assert ranges == sorted(ranges)
    texts = [
        response["text"][response["offsets"][start][0] : response["offsets"][stop - 1][1]] for start, stop in ranges
    ]
    assert texts == [message["content"] for message in messages]


def test_span_on_a_rewritten_message_is_rejected(client):
    messages = [USER, {"role": "assistant", "content": "<think>b</think>c"}, USER]
    spans = {"kept": {"message": 2}, "rewritten": {"message": 1}}
    error = client.post("/attention", json={"messages": messages, "spans": spans}).json()["error"]
    assert (error["param"], "rewrites message 1" in error["message"]) == ("spans.rewritten", True)
