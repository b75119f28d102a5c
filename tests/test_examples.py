"""Each script in examples/, run against a real server."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from server_process import GPT2, SMOL, T5

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(serve, monkeypatch, capsys, tmp_path):
    """Run an example as a script, and return its output lines. `callback` receives its globals."""

    def run_example(name, model, callback=None, arguments=()):
        monkeypatch.setattr(sys, "argv", [name, str(serve(model).base_url), *arguments])
        monkeypatch.chdir(tmp_path)
        capsys.readouterr()
        namespace = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        if callback:
            callback(namespace)
        namespace["client"].close()
        return capsys.readouterr().out.splitlines()

    return run_example


def test_alignment_follows_the_word_order_and_is_scored(run_example, tmp_path):
    # The script links she-elle, bought-acheté, the-la, blue-bleue and house-maison. Against these links, 3 of its 5 are
    # sure and 1 more is possible, so the error rate is 1 - (3 + 4) / (5 + 4).
    pair = {"source": "she bought the blue house", "target": "elle a acheté la maison bleue"}
    (tmp_path / "pairs.jsonl").write_text(json.dumps(pair | {"links": "1-1 4-6 5-5 2p3 3-2"}))
    lines = run_example("align_words.py", T5, arguments=["pairs.jsonl"])
    assert {"Italian -> italien", "neighbour -> voisin", "red -> rouge", "car -> voiture"} <= set(lines)
    assert lines[-1] == "alignment error rate, all 1 pairs: 0.222"
    assert (tmp_path / "alignment.png").read_bytes().startswith(b"\x89PNG")


def test_each_sentence_cites_the_passage_with_its_fact(run_example):
    lines = run_example("cite_sources.py", SMOL)
    for fact, source in ("granite", "bridge"), ("library holds", "library"), ("eel", "market"):
        assert {re.search(r"\[(\w+), \d+%\]$", line)[1] for line in lines if fact in line} == {source}


def test_sentence_without_attention_on_passages_is_not_cited(run_example):
    sentences = {
        "Here is a simpler version.": "no source",
        "The bridge is made of red stone.": "bridge",
        "The library has many maps.": "library",
        "I hope this helps!": "no source",
        "Thanks!": "no source",
        "The weather is nice today.": "no source",
        "Paris is the capital of France.": "no source",
    }
    lines = run_example("cite_sources.py", SMOL, lambda namespace: namespace["print_citations"](" ".join(sentences)))
    assert dict(re.match(r"(.*) \[([a-z ]+)", line).groups() for line in lines[-len(sentences) :]) == sentences


def test_lookback_prints_a_ratio_per_generated_token(run_example):
    ratios = [(float(line.split()[0]), line[27:].strip("'")) for line in run_example("lookback.py", SMOL)]
    assert "Ingrid Halvorsen" in "".join(token for _, token in ratios)
    assert ratios[0][0] == 1  # no token has been generated yet
    assert all(0 < ratio < 1 for ratio, _ in ratios[1:])


def test_rerank_ranks_the_relevant_passage_first(run_example):
    assert [line.split("? ")[1].split()[0] for line in run_example("rerank.py", SMOL)] == ["tides", "bees", "trains"]


def test_induction_heads_match_the_published_heads(run_example):
    *heads, base_loss, ablated_loss = run_example("induction_heads.py", GPT2)
    assert {line.split()[1].rstrip(":") for line in heads} == {"5.1", "5.5", "6.9", "7.2", "7.10"}
    assert float(base_loss.split()[-1]) < 1
    assert float(ablated_loss.split()[-1]) > 4


def test_bertviz_receives_maps_in_layer_and_head_order(run_example, tmp_path):
    run_example("bertviz_view.py", GPT2)
    page = (tmp_path / "bertviz.html").read_text(encoding="utf-8")
    view = json.JSONDecoder().raw_decode(page, page.index('{"attention": '))[0]["attention"][0]
    maps, tokens = np.array(view["attn"]), view["left_text"]
    assert maps.shape == (12, 12, 12, 12)
    assert maps[4, 3, tokens.index(" it"), tokens.index(" animal")] == pytest.approx(0.85, abs=0.005)
