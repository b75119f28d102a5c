"""The inputs of `encoders`, the selection of the peer's configuration, and the checks that validate a comparison."""

import json
import sys
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
from loadtests.commands.encoders import check_outputs, select_peer_config
from loadtests.corpus import generate_unique_texts, load_corpus
from loadtests.encoder_targets import PeerConfig, list_peer_configs
from loadtests.encoder_tasks import ENCODER_WORKLOADS, BatchRun
from loadtests.errors import LoadTestError
from loadtests.workers import start_worker

TOKEN_IDS = list(range(32))
SQUAD = {"data": [{"paragraphs": [{"context": "word " * 130, "qas": [{"question": "Which word is it, then?"}]}]}]}


@pytest.mark.parametrize(
    ("name", "content", "word_counts"),
    [
        ("data.json", json.dumps(SQUAD), [120]),
        ("data.jsonl", '{"source": "Which word is it, then?"}\n\n', [5]),
        ("data.txt", "Which word\nis it, then? " + "word " * 130, [120, 15]),
    ],
)
def test_each_data_format_has_sentences_and_paragraphs(tmp_path, name, content, word_counts):
    (tmp_path / name).write_text(content)
    corpus = load_corpus(tmp_path / name)
    assert corpus.sentences == ["Which word is it, then?"]
    assert [len(paragraph.split()) for paragraph in corpus.paragraphs] == word_counts


def test_invalid_data_error_includes_the_path(tmp_path):
    (tmp_path / "list.json").write_text("[]")
    with pytest.raises(LoadTestError, match=r"list\.json"):
        load_corpus(tmp_path / "list.json")


def test_texts_never_repeat():
    assert len(set(islice(generate_unique_texts(["a", "b", "a"]), 9))) == 9
    with pytest.raises(LoadTestError, match="no text"):
        next(generate_unique_texts([]))


def test_peer_gets_its_fastest_config_despite_a_slow_first_run():
    workload = ENCODER_WORKLOADS["translate-16"]
    configs = list_peer_configs(workload, [8, 32], thread_count=2)
    assert configs == [PeerConfig(8, 1), PeerConfig(8, 2), PeerConfig(16, 1)]
    seconds = {(8, 1): [3, 3], (8, 2): [9, 1], (16, 1): [2, 2]}

    def time_batches(_method, batch_size, stream_count, **_):
        return {"seconds": seconds[batch_size, stream_count].pop(0), "outputs": [], "input_token_count": 0}

    assert select_peer_config(SimpleNamespace(call_method=time_batches), configs, workload, ["a"]) == PeerConfig(8, 2)


@pytest.mark.parametrize(
    ("name", "output", "equivalent_output", "different_output", "message"),
    [
        ("query", [0.6, 0.8], [3, 4], [4, 3], "cosine distance is 0.04"),
        ("rerank", [2.0], [2.0], [float("nan")], "logit difference is nan"),
        ("translate", TOKEN_IDS, [*TOKEN_IDS[:-1], 1], [1, *TOKEN_IDS[1:]], "divergence is 1"),
        ("translate", TOKEN_IDS, TOKEN_IDS, TOKEN_IDS[:-1], r"32 tokens, got \[31, 32\]"),
    ],
)
def test_different_work_fails_the_comparison(name, output, equivalent_output, different_output, message):
    def compare_with(peer_output, peer_token_count=7):
        runs = [BatchRun(1, [output], 7)], [BatchRun(1, [peer_output], peer_token_count)]
        return check_outputs(ENCODER_WORKLOADS[name], "float32", *runs)

    assert compare_with(equivalent_output) == pytest.approx(0)
    with pytest.raises(LoadTestError, match=message):
        compare_with(different_output)
    with pytest.raises(LoadTestError, match="7 input tokens, but the peer read 8"):
        compare_with(equivalent_output, peer_token_count=8)


def test_worker_exit_fails_the_run():
    with start_worker(Path(sys.executable), "errors", []) as worker:  # a module without a main loop
        worker.process.wait()
        with pytest.raises(LoadTestError, match="errors exited during get_description"):
            worker.call_method("get_description")
