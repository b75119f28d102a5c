"""The sentence-transformers files: their forms, and the settings that are refused."""

import pytest
from pooling_models import HIDDEN_SIZE, add_sentence_transformer_files, create_embedder

from clearhead_model.errors import CheckpointError
from clearhead_model.loader.checkpoint import Checkpoint
from clearhead_model.loader.pooled_heads import load_pooled_head, read_text_settings


@pytest.fixture
def checkpoint(tmp_path):
    create_embedder(tmp_path, {})
    return Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("pooling", "modes"),
    [
        ({"pooling_mode_cls_token": False}, ("mean",)),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, ("max", "mean")),
        ({"pooling_mode": "cls", "pooling_mode_mean_tokens": True}, ("cls",)),
        ({"pooling_mode": ["lasttoken", "cls"]}, ("lasttoken", "cls")),
    ],
)
def test_both_forms_of_the_pooling_file(checkpoint, pooling, modes):
    add_sentence_transformer_files(checkpoint.directory, pooling)
    embedder = load_pooled_head(checkpoint)
    assert (embedder.pooling_modes, embedder.dimensions) == (modes, len(modes) * HIDDEN_SIZE)


INVALID_FILES = {
    "sentence_transformers.models.LSTM at index 3": {"modules": ["Normalize", "LSTM"]},
    "pooling mode 'median'": {"pooling": {"pooling_mode": "median"}},
    "custom.Tanh of 2_Dense": {"modules": ["Dense"], "dense": {"activation_function": "custom.Tanh"}},
    "use_residual=True": {"modules": ["Dense"], "dense": {"use_residual": True}},
    f"its input has size {HIDDEN_SIZE}": {"modules": ["Dense"], "dense": {"in_features": 7}},
    "default_prompt_name is 'absent'": {"model": {"default_prompt_name": "absent"}},
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_unsupported_setting_is_refused_by_name(checkpoint, message):
    add_sentence_transformer_files(checkpoint.directory, **{"pooling": {}} | INVALID_FILES[message])
    with pytest.raises(CheckpointError, match=message):
        load_pooled_head(checkpoint) and read_text_settings(checkpoint.directory)
