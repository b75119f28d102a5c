"""The on-disk cache of what transformers derives from a checkpoint's files."""

import pytest
import transformers

from clearhead_model import disk_cache
from clearhead_model.loader.checkpoint import read_config
from clearhead_model.loader.metadata_cache import read_cached_metadata
from clearhead_model.models.registry import ARCHITECTURES


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "user_cache_path", lambda _: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def count_misses(tmp_path):
    """`count_misses()` reads the metadata of `tmp_path` twice, and returns how often it was computed."""
    calls = []

    def read_metadata(directory):
        calls.append(directory)
        return {"values": (1, 2)}

    def read_twice():
        calls.clear()
        assert [read_cached_metadata(read_metadata, tmp_path) for _ in range(2)] == [{"values": [1, 2]}] * 2
        return len(calls)

    return read_twice


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"])
def test_changed_input_file_invalidates_cache(tmp_path, count_misses, name):
    assert [count_misses(), count_misses()] == [1, 0]
    for content in "1", "2":
        (tmp_path / name).write_text(content)
        assert count_misses() == 1


def test_transformers_upgrade_invalidates_cache(count_misses, monkeypatch):
    count_misses()
    monkeypatch.setattr("clearhead_model.loader.metadata_cache.transformers.__version__", "99.0")
    assert count_misses() == 1


def test_damaged_file_is_replaced(cache_directory, count_misses):
    count_misses()
    (path,) = cache_directory.iterdir()
    path.write_bytes(path.read_bytes().replace(b"[1, 2]", b"[1, 3]"))
    assert count_misses() == 1


def test_unwritable_cache_computes_every_time(cache_directory, count_misses):
    cache_directory.touch()
    assert count_misses() == 2


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_cached_config_parses_like_the_config_class_of_the_model(tmp_path, model_type):
    expected = transformers.AutoConfig.for_model(model_type, id2label={0: "a", 1: "b", 2: "c"})
    expected.save_pretrained(tmp_path)
    for _ in "miss", "hit":
        architecture, hf_config, config = read_config(tmp_path)
        assert config == architecture.parse_config(expected)
        assert architecture.get_bias_flags(hf_config) == architecture.get_bias_flags(expected)
        assert (hf_config.model_type, hf_config.id2label, hf_config.num_labels) == (model_type, expected.id2label, 3)
