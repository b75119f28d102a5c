"""`clearhead heads` and pruning files on encoder-decoders and encoders."""

import json

import pytest
import torch
from encoder_models import create_encoder_checkpoint
from server_process import load_reference_tokenizer
from stack_cases import load_network
from tiny_models import VOCAB_SIZE

from clearhead import LLM, ClearheadError
from clearhead_service.heads.command import heads

SOURCE, TARGET = "A name is bound.", "The object has a type."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return create_encoder_checkpoint(
        tmp_path_factory.mktemp("t5"), "t5", num_layers=1, num_heads=2, vocab_size=VOCAB_SIZE
    )


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """The command gets an `LLM`, which has the methods of a `Client`, instead of a server."""

    def run_command(model, sources, targets=None):
        monkeypatch.setattr("clearhead_service.client.sync_client.Client", lambda *_: create_llm(model))
        (tmp_path / "sources.txt").write_text(sources, "utf-8-sig", newline="\r\n")
        (tmp_path / "targets.txt").write_text(targets or "")
        heads(
            tmp_path / "sources.txt",
            budget=0.1,
            out=tmp_path / "heads.json",
            targets=targets and tmp_path / "targets.txt",
        )
        return json.loads((tmp_path / "heads.json").read_text())

    return run_command


def create_llm(model, **settings):
    return LLM(model, device="cpu", dtype="float32", threads=1, **settings)


def compute_reference_loss(model, labels, ablated_heads=()):
    network = load_network.__wrapped__(model, "encoder-decoder").requires_grad_(False)
    for name in ablated_heads:
        kind, layer, head = name.split(".")
        sublayers = (network.encoder if kind == "encoder" else network.decoder).block[int(layer)].layer
        attention = sublayers[1].EncDecAttention if kind == "cross" else sublayers[0].SelfAttention
        attention.o.weight.view(64, 2, -1)[:, int(head)] = 0
    source = load_reference_tokenizer(model).encode(SOURCE)
    return network(torch.tensor([source]), labels=torch.tensor([labels])).loss.item()


def test_every_kind_is_ranked_and_pruned(run_command, model, tmp_path, capsys):
    file = run_command(model, f"{SOURCE}\n\n{'a ' * 600}\n{SOURCE}\n", f"{TARGET}\n\nskipped\n{'a ' * 600}")
    labels, evidence = load_reference_tokenizer(model).encode(TARGET), file["evidence"]
    layers = "encoder.0", "decoder.0", "decoder.1", "cross.0", "cross.1"
    assert set(evidence["rises"]) == {f"{layer}.{head}" for layer in layers for head in range(2)}
    assert tuple(line.split()[0] for line in capsys.readouterr().out.splitlines()[2:7]) == layers
    for name in "encoder.0.1", "decoder.1.0", "cross.0.1":
        expected = compute_reference_loss(model, labels, [name])
        assert evidence["loss"] + evidence["rises"][name] == pytest.approx(expected, abs=1e-4)
    with create_llm(model, prune=tmp_path / "heads.json") as llm:
        assert set(llm.info().pruned) == set(file["heads"]) != set()
        logprobs = llm.attention(prompt=SOURCE, output=TARGET, heads=[], logprobs=0).logprobs[-len(labels) :]
    assert -sum(logprobs) / len(labels) == pytest.approx(compute_reference_loss(model, labels, file["heads"]), abs=1e-4)


def test_default_target_is_the_greedy_output(run_command, model, monkeypatch):
    monkeypatch.setattr("clearhead_service.heads.samples.MAX_CHUNK_TOKENS", 6)
    source = load_reference_tokenizer(model)(SOURCE, return_tensors="pt").input_ids
    labels = load_network(model, "encoder-decoder").generate(source, max_new_tokens=6, use_cache=False)[0, 1:].tolist()
    assert run_command(model, SOURCE)["evidence"]["loss"] == pytest.approx(
        compute_reference_loss(model, labels), abs=1e-4
    )


@pytest.mark.parametrize(
    ("sources", "targets", "message"), [("a\nb", "a", "2 lines, but"), ("a " * 600, None, "one source per line")]
)
def test_unusable_lines_are_reported(run_command, model, sources, targets, message):
    with pytest.raises(ClearheadError, match=message):
        run_command(model, sources, targets)


def test_encoder_is_refused(run_command, tmp_path):
    with pytest.raises(ClearheadError, match="is an encoder"):
        run_command(create_encoder_checkpoint(tmp_path / "bert", "bert"), SOURCE)


def test_pruning_file_takes_wildcards_and_plain_names(model, tmp_path):
    (tmp_path / "heads.json").write_text(json.dumps({"version": 1, "model": model, "heads": ["cross.*.1", "1.0"]}))
    with create_llm(model, prune=tmp_path / "heads.json") as llm:
        assert llm.info().pruned == ["decoder.1.0", "cross.0.1", "cross.1.1"]
