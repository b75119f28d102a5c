"""WordPiece, Unigram and Marian tokenizers and text pairs, against transformers."""

from functools import cache
from itertools import pairwise

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from marian_tokenizer import create_marian_tokenizer
from transformers import AutoTokenizer, MarianTokenizer

from clearhead_model.loader.hub import fetch_metadata
from clearhead_service.text.detokenizer import OutputDetokenizer
from clearhead_service.text.offsets import TokenizedText, detokenize_ids, tokenize_pair, tokenize_text
from clearhead_service.text.tokenizer import Tokenizer
from clearhead_service.text.words import find_word_boundaries

MINILM, T5, ROBERTA = "sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small", "FacebookAI/roberta-base"
LARGE_MODELS = [
    "google-bert/bert-base-cased",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",  # has only vocab.txt
    ROBERTA,
    "FacebookAI/xlm-roberta-base",
    "google/flan-t5-small",
    "facebook/bart-large-cnn",
]
MODELS = [MINILM, T5, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in LARGE_MODELS)]
PARTS = [
    "The",
    " name",
    " unaffable",
    " object",
    "x",
    "I'LL",
    "42",
    ", ",
    ".",
    " ",
    "  ",
    "\n",
    "é",
    "e\u0301",
    "😀",
    "ﬁ",
]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=8).map("".join)


@cache
def load_tokenizer(name):
    directory = fetch_metadata(name, None)
    return Tokenizer(directory, len(AutoTokenizer.from_pretrained(directory)))


@pytest.fixture(scope="module", autouse=True)
def release_tokenizers():
    yield
    load_tokenizer.cache_clear()


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    directory = tmp_path_factory.mktemp("marian")
    tokenizer = Tokenizer(directory, create_marian_tokenizer(directory))
    return tokenizer, MarianTokenizer.from_pretrained(directory)


def get_words(tokenizer, tokenized):
    labels = tokenized.get_token_labels(tokenizer)
    boundaries = find_word_boundaries(tokenizer, tokenized, len(labels))
    return ["".join(labels[start:stop]) for start, stop in pairwise(boundaries)]


def check_offsets(tokenized):
    """Assert that the offsets are ordered, and cover every character but white space."""
    assert len(tokenized.offsets) == len(tokenized.ids)
    assert all(a <= c and b <= d for (a, b), (c, d) in pairwise(tokenized.offsets))
    covered = {index for start, stop in tokenized.offsets for index in range(start, stop)}
    assert all(character.isspace() for index, character in enumerate(tokenized.text) if index not in covered)


@pytest.mark.parametrize("name", MODELS)
def test_pairs_match_transformers(name):
    tokenizer = load_tokenizer(name)

    @given(text=TEXTS, before=TEXTS, after=TEXTS)
    def check_pair(text, before, after):
        text_pair = f"{before} which of{after}"
        pair = tokenize_pair(tokenizer, text, text_pair)
        expected = tokenizer.pretrained([text], [text_pair], return_token_type_ids=True)
        assert (pair.ids, pair.text) == (expected.input_ids[0], text + text_pair)
        assert [pair.pair_start is not None and index >= pair.pair_start for index in range(len(pair.ids))] == [
            bool(type_id) for type_id in expected.token_type_ids[0]
        ]
        assert pair.ids[slice(*pair.pair_range)] == tokenize_text(tokenizer, text_pair, False).ids
        check_offsets(pair)
        start = len(text + before) + 1
        word_ids = [token for token, (a, b) in zip(pair.ids, pair.offsets, strict=True) if a < start + 5 and start < b]
        assert detokenize_ids(tokenizer, word_ids).text.strip() == "which"

    check_pair()


@pytest.mark.parametrize("name", MODELS)
def test_ids_equal_those_of_auto_tokenizer(name):
    tokenizer, text = load_tokenizer(name), "Héllo, unaffable World! 猫 costs $4.20. " * 20 + "End"
    reference = AutoTokenizer.from_pretrained(fetch_metadata(name, None))
    assert tokenize_text(tokenizer, text, True).ids == reference(text).input_ids  # over MiniLM's stored truncation
    assert tokenizer.mask_token_id == reference.mask_token_id


def test_word_piece_labels_keep_the_original_text():
    tokenizer = load_tokenizer(MINILM)
    tokenized = tokenize_pair(tokenizer, "Héllo, unaffable [MASK]!", "It's 猫")
    assert tokenized.get_token_labels(tokenizer)[:7] == ["[CLS]", "Héllo", ",", " una", "ffa", "ble", " [MASK]"]
    assert [tokenizer.get_token_name(token_id) for token_id in tokenized.ids[3:5]] == ["una", "##ffa"]
    words = ["[CLS]", "Héllo", ",", " unaffable", " [MASK]", "!", "[SEP]", "It", "'", "s", " 猫", "[SEP]"]
    assert get_words(tokenizer, tokenized) == words


@given(text=TEXTS)
@example(text="a\0b \u200bc\u00a0d")
def test_word_piece_words_equal_word_ids(text):
    tokenizer = load_tokenizer(MINILM)
    word_ids, tokenized = tokenizer.pretrained(text).word_ids(), tokenize_text(tokenizer, text, True)
    starts = [index for index, word in enumerate(word_ids) if word is None or word != word_ids[index - 1]]
    for sequence in (tokenized, detokenize_ids(tokenizer, tokenized.ids)):
        assert find_word_boundaries(tokenizer, sequence, len(word_ids)) == [*starts, len(word_ids)]


def test_unknown_characters_stay_in_their_word():
    tokenizer = load_tokenizer(T5)
    tokenized = tokenize_text(tokenizer, "El señor 😀 Łukasz", True)
    assert tokenized.ids.count(tokenizer.pretrained.unk_token_id) == 3
    assert [word.strip() for word in get_words(tokenizer, tokenized)] == ["El", "señor", "😀", "Łukasz", "</s>"]


def test_lone_word_prefix_covers_only_spaces_and_joins_its_word():
    tokenizer = load_tokenizer(T5)
    tokenized = tokenize_text(tokenizer, "x  wörld, a", True)
    assert tokenized.get_token_labels(tokenizer) == [" ", "x", "  ", "w", "ör", "l", "d", ",", " ", "a", "</s>"]
    assert get_words(tokenizer, tokenized) == [" x", "  wörld,", " a", "</s>"]


@pytest.mark.exhaustive
def test_roberta_mask_includes_its_space():
    tokenizer = load_tokenizer(ROBERTA)
    assert get_words(tokenizer, tokenize_text(tokenizer, "A <mask>, no", True)) == [
        "<s>",
        "A",
        " <mask>",
        ",",
        " no",
        "</s>",
    ]


def test_first_generated_piece_loses_its_leading_space():
    tokenizer = load_tokenizer(T5)
    start = TokenizedText([0], lambda: ("", [(0, 0)]), starts_response=True)
    detokenizer = OutputDetokenizer(tokenizer, start, frozenset(), echo=False)
    assert "".join(map(detokenizer.decode_token, tokenizer.encode("à la maison", False).ids)) == "à la maison"


@pytest.mark.filterwarnings("ignore:Recommended")
@given(parts=st.lists(st.sampled_from([*PARTS, "té", "</s>", ">>fr<<", ">>xx<<", "<unk>"]), max_size=8))
def test_marian_ids_match_marian_tokenizer(marian, parts):
    (tokenizer, reference), text = marian, "".join(parts)
    source, target = (tokenize_text(tokenizer, text, True, is_target) for is_target in (False, True))
    assert (source.ids, target.ids) == (reference(text).input_ids, reference(text_target=text).input_ids)
    check_offsets(source)


def test_marian_labels_words_and_decoding(marian):
    (tokenizer, reference), text = marian, "the functéon is called"
    tokenized = tokenize_text(tokenizer, text, True, is_target=True)
    assert [word.strip() for word in get_words(tokenizer, tokenized)] == [*text.split(), "</s>"]
    ids = tokenized.ids[:-1]
    assert (
        detokenize_ids(tokenizer, ids).text.lstrip() == tokenizer.backend.decode(ids) == reference.decode(ids) == text
    )
