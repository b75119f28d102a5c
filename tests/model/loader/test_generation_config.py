"""Reading a checkpoint's generation settings."""

import json
from pathlib import Path

import pytest
from encoder_models import EOS, PAD, create_encoder_checkpoint

from clearhead_model.errors import CheckpointError
from clearhead_model.loader.checkpoint import Checkpoint
from clearhead_model.loader.generation_config import GenerationConfig, read_generation_config

VOCAB_SIZE = 400


@pytest.fixture
def directory(tmp_path):
    return Path(create_encoder_checkpoint(tmp_path, "t5"))


def read_settings(directory, file_name, **settings):
    path = directory / file_name
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return read_generation_config(Checkpoint(directory), VOCAB_SIZE, None)


def test_config_json_applies_only_without_generation_config_json(directory):
    settings = {"min_length": 5, "task_specific_params": {"summarization": {"no_repeat_ngram_size": 3}}}
    assert read_settings(directory, "config.json", **settings) == GenerationConfig(frozenset({EOS}), PAD)
    (directory / "generation_config.json").unlink()
    assert read_settings(directory, "config.json") == GenerationConfig(frozenset({EOS}), PAD, min_tokens=4)


def test_new_token_counts_override_lengths(directory):
    config = read_settings(directory, "generation_config.json", min_length=9, min_new_tokens=0, max_length=30)
    assert (config.min_tokens, config.max_tokens) == (0, 29)


def test_bad_words_omit_the_end_token_and_padding_rows(directory):
    settings = {"bad_words_ids": [[EOS], [7, EOS], [VOCAB_SIZE]], "suppress_tokens": [9, VOCAB_SIZE]}
    assert read_settings(directory, "generation_config.json", **settings).bad_words_ids == ((7, EOS), (9,))


@pytest.mark.parametrize(
    ("name", "value"),
    [("forced_bos_token_id", VOCAB_SIZE), ("min_length", "5"), ("bad_words_ids", [[-1]]), ("repetition_penalty", 0)],
)
def test_invalid_setting_is_named(directory, name, value):
    with pytest.raises(CheckpointError, match=name):
        read_settings(directory, "generation_config.json", **{name: value})


def test_decoder_reads_only_its_end_tokens(architecture_directories, tmp_path):
    for path in architecture_directories["gpt2"].iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    config = read_settings(tmp_path, "generation_config.json", min_length=9, eos_token_id=[7, VOCAB_SIZE])
    assert config == GenerationConfig(frozenset({7, Checkpoint(tmp_path).hf_config.eos_token_id}))
