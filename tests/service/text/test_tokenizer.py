"""Token IDs, offsets, special tokens and words, on real tokenizers and on a synthetic SentencePiece one."""

import json
from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from in_process import create_app_client
from server_process import GPT2, SMOL, post_json
from tiny_models import BOS, VOCAB_SIZE, create_byte_tokenizer, create_sentencepiece_tokenizer, create_tiny_checkpoint
from tokenizers import Tokenizer as Backend
from tokenizers import normalizers

from clearhead_model.errors import CheckpointError
from clearhead_model.loader.hub import fetch_checkpoint
from clearhead_service.text.chat_template import Chat, Message, RenderedChat
from clearhead_service.text.offsets import detokenize_ids, tokenize_text
from clearhead_service.text.tokenizer import Tokenizer
from clearhead_service.text.words import find_word_boundaries

REAL_MODELS = {
    "smol": SMOL,
    "gpt2": GPT2,
    "pythia": "EleutherAI/pythia-70m",
}  # Pythia's normalizes; SmolLM2's drops bytes
CHINESE = "猫追老鼠，它跑得很快。"
EDGE_CASE_STRINGS = [
    "e\u0301",
    "\u00e9",
    "\0",
    "\r\n",
    "\n",
    "\t",
    " ",
    "    ",
    "猫",
    "😀",
    "\u1112\u1161\u11ab",
    "\u212b",
    "\x04",
]
WORDS = ["the", " name", "42", "1", "\n\n", "I'LL", ".", "<|endoftext|>"]
TEXTS = st.lists(st.sampled_from([*EDGE_CASE_STRINGS, *WORDS]), min_size=1).map("".join)
requires_chat_template = pytest.mark.parametrize("tokenizer", ["smol", "sentencepiece"], indirect=True)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sentencepiece")
    create_sentencepiece_tokenizer().save_pretrained(directory)
    return {name: Tokenizer(fetch_checkpoint(model), 51000) for name, model in REAL_MODELS.items()} | {
        "sentencepiece": Tokenizer(directory, VOCAB_SIZE)
    }


@pytest.fixture(scope="module", params=[*REAL_MODELS, "sentencepiece"])
def tokenizer(request, tokenizers):
    return tokenizers[request.param]


def tokenize_chat(tokenizer, messages):
    return RenderedChat(tokenizer, Chat([Message(*message) for message in messages])).tokenize()


def get_words(tokenizer, tokenized):
    boundaries, offsets = find_word_boundaries(tokenizer, tokenized, len(tokenized.ids)), tokenized.offsets
    return [tokenized.text[offsets[start][0] : offsets[stop - 1][1]] for start, stop in pairwise(boundaries)]


@settings(max_examples=300)
@given(before=TEXTS, after=TEXTS)
@example(before="cafe\u0301 \x04", after="\r\n")
@example(before="e\u0301", after="\n ")
def test_offsets_are_correct_around_dropped_and_normalized_characters(tokenizer, before, after):
    text = f"{before} which of{after}"
    tokenized = tokenize_text(tokenizer, text, add_special_tokens=True)
    offsets, word_range = tokenized.offsets, (len(before), len(before) + len(" which"))
    assert tokenized.text == text
    assert len(offsets) == len(tokenized.ids)
    assert all(a <= c and b <= d for (a, b), (c, d) in pairwise(offsets))
    word_token_ids = [
        token for token, (a, b) in zip(tokenized.ids, offsets, strict=True) if word_range[0] < b and a < word_range[1]
    ]
    assert b"".join(tokenizer.token_bytes[token] for token in word_token_ids).strip() == b"which"
    covered = {index for start, stop in offsets for index in range(start, stop)}
    assert {text[index] for index in set(range(len(text))) - covered} <= {"\x04"}


def test_prompt_ids_equal_those_of_tokenizer_json(tokenizer):
    backend = Backend.from_file(f"{tokenizer.pretrained.name_or_path}/tokenizer.json")

    @settings(max_examples=300)
    @given(text=TEXTS.filter(lambda text: not text.startswith("<|")))
    def check_ids(text):
        assert tokenize_text(tokenizer, text, add_special_tokens=True).ids == backend.encode(text).ids

    check_ids()


def test_smollm2_splits_digits_before_white_space(tokenizers):
    assert tokenize_text(tokenizers["smol"], "Steps:\n\n1", add_special_tokens=True).ids == [21831, 42, 1116, 33]


def test_gpt2_has_the_default_special_tokens_of_its_class(tokenizers):
    assert (tokenizers["gpt2"].bos_token_id, tokenizers["gpt2"].eos_token_id) == (50256, 50256)


@pytest.mark.parametrize("tokenizer_class", ["GPT2Tokenizer", "Qwen2Tokenizer", "GPTNeoXTokenizer", "LlamaTokenizer"])
def test_tokenizer_class_does_not_override_tokenizer_json(tmp_path, tokenizer_class):
    (
        create_sentencepiece_tokenizer if tokenizer_class == "LlamaTokenizer" else create_byte_tokenizer
    )().save_pretrained(tmp_path)
    backend = Backend.from_file(str(tmp_path / "tokenizer.json"))
    backend.normalizer = normalizers.Lowercase()
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    text = "The NAME <unk> <s> <|padding|>"  # default special tokens that this vocabulary lacks
    assert tokenize_text(Tokenizer(tmp_path, VOCAB_SIZE), text, add_special_tokens=True).ids == backend.encode(text).ids


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("pattern", ["tokenizer.json", "tokenizer*"])
def test_missing_tokenizer_files_raise_checkpoint_error(tmp_path, architecture, pattern):
    create_tiny_checkpoint(tmp_path, architecture)
    for path in tmp_path.glob(pattern):
        path.unlink()
    with pytest.raises(CheckpointError, match="has no tokenizer files"):
        Tokenizer(tmp_path, VOCAB_SIZE)


def test_combining_accent_belongs_to_its_word(tokenizers):
    tokenized = tokenize_text(tokenizers["pythia"], "cafe\u0301 noir", add_special_tokens=True)
    assert get_words(tokenizers["pythia"], tokenized) == ["cafe\u0301", " noir"]


@given(ids=st.lists(st.integers(3, VOCAB_SIZE - 1), min_size=1))
def test_detokenized_text_matches_transformers(tokenizers, ids):
    tokenized = detokenize_ids(tokenizers["gpt2"], ids)
    assert tokenized.text == tokenizers["gpt2"].pretrained.decode(ids)
    assert all(0 <= start < stop <= len(tokenized.text) for start, stop in tokenized.offsets)


def test_truncated_character_is_not_part_of_the_next_token(tokenizers):
    gpt2 = tokenizers["gpt2"]
    tokenized = detokenize_ids(gpt2, [gpt2.token_bytes.index(b"\xe7"), gpt2.token_bytes.index(b"x")])
    assert tokenized.get_token_labels(gpt2) == ["\ufffd", "x"]


@pytest.mark.parametrize("input_type", ["text", "ids"])
def test_chinese_words_are_whole_characters(tokenizer, input_type):
    tokenized = tokenize_text(tokenizer, CHINESE, add_special_tokens=False)
    if input_type == "ids":
        tokenized = detokenize_ids(tokenizer, tokenized.ids)
    assert [word for word in get_words(tokenizer, tokenized) if word.strip()] == list(CHINESE)
    assert all(label in f" {CHINESE}" for label in tokenized.get_token_labels(tokenizer))


@given(text=TEXTS)
def test_words_are_the_pre_tokens(tokenizers, text):
    gpt2, text = tokenizers["gpt2"], text.replace("猫", "cat")
    words, tokenized = gpt2.pretrained(text).word_ids(), tokenize_text(gpt2, text, add_special_tokens=True)
    starts = [index for index in range(len(words)) if index == 0 or words[index] != words[index - 1]]
    assert find_word_boundaries(gpt2, tokenized, len(words)) == [*starts, len(words)]


def test_added_token_is_a_word(tmp_path):
    create_byte_tokenizer().save_pretrained(tmp_path)
    (extended := Tokenizer(tmp_path, VOCAB_SIZE).pretrained).add_tokens(["<think>"])
    extended.save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path, VOCAB_SIZE + 1)
    assert get_words(tokenizer, tokenize_text(tokenizer, "so.<think>...", True)) == ["so", ".", "<think>", "..."]


@requires_chat_template
@pytest.mark.parametrize("roles", [["user"], ["system", "user", "assistant", "user"], ["user", "assistant"]])
def test_chat_ids_match_apply_chat_template(tokenizer, roles):
    messages, is_continued = [(role, f" 猫 and {role}\n") for role in roles], roles[-1] == "assistant"
    expected = tokenizer.pretrained.apply_chat_template(
        [{"role": role, "content": content} for role, content in messages],
        add_generation_prompt=not is_continued,
        continue_final_message=is_continued,
    )
    assert tokenize_chat(tokenizer, messages).ids == expected["input_ids"]


@requires_chat_template
@given(parts=st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<|im_", "end|>", "\n", "猫 "])))
def test_special_token_text_in_content_is_escaped(tokenizer, parts):
    def get_special_tokens(tokenized):
        return [token for token in tokenized.ids if token in tokenizer.special_tokens]

    content = "".join(parts)
    tokenized = tokenize_chat(tokenizer, [("system", content), ("user", "plain"), ("assistant", f"{content}x")])
    assert get_special_tokens(tokenized) == get_special_tokens(
        tokenize_chat(tokenizer, [("system", "a"), ("user", "b"), ("assistant", "c")])
    )
    assert detokenize_ids(tokenizer, tokenized.ids).text == tokenized.text
    assert tokenized.offsets == detokenize_ids(tokenizer, tokenized.ids).offsets


@pytest.fixture(scope="module")
def bos_client(tmp_path_factory):
    with create_app_client(create_tiny_checkpoint(tmp_path_factory.mktemp("bos"), tokenizer="sentencepiece")) as client:
        yield client


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": ""},
        {"prompt": []},
        {"prompt": "A name"},
        {"prompt": "<|endoftext|>A name"},
        {"prompt": "A name", "output": "is bound"},
        {"messages": [{"role": "user", "content": "A name"}]},
    ],
)
def test_bos_is_added_exactly_once(bos_client, body):
    ids = post_json(bos_client, "/attention", **body)["token_ids"]
    assert (ids[0], ids.count(BOS)) == (BOS, 1)


def test_first_generated_token_keeps_its_leading_space(bos_client):
    token = create_sentencepiece_tokenizer().convert_tokens_to_ids("▁the")
    assert post_json(bos_client, "/generate", prompt="Bind", max_tokens=1, logit_bias={token: 100})["text"] == " the"


def test_text_without_tokens_equals_an_empty_prompt(serve):
    empty, dropped = (post_json(serve(SMOL), "/attention", prompt=text, heads=["0.0"]) for text in ("", "\x04"))
    assert len(dropped["token_ids"]) == 1
    assert dropped["token_ids"] == empty["token_ids"]
