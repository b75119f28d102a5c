"""`clearhead heads` and `serve --prune`, against transformers with hooks."""

import json
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from server_process import CLEARHEAD_COMMAND
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from clearhead import ClearheadError, Client
from clearhead_model.models.registry import get_architecture
from clearhead_service.heads.command import heads
from clearhead_service.heads.pruning_file import read_pruned_heads
from clearhead_service.heads.samples import sample_chunks

pytestmark = pytest.mark.slow

MODEL, KEY, BUDGET = "distilbert/distilgpt2", "test-key", 0.02
DECODER_CONFIG = get_architecture("gpt2").parse_config(GPT2Config(n_layer=6))
TEXT = "Mara Quillfeather keeps bees.\nEvery spring, Mara Quillfeather sells honey at the café."


@pytest.fixture(scope="module")
def server(serve):
    return serve(MODEL, "--api-key", KEY)


@pytest.fixture(scope="module")
def command_result(server, tmp_path_factory):
    """The command's output and pruning file, for a text with a BOM and CRLF line endings."""
    directory = tmp_path_factory.mktemp("heads")
    (directory / "text.txt").write_text(TEXT + "\n", encoding="utf-8-sig", newline="\r\n")
    command = [*CLEARHEAD_COMMAND, "heads", "text.txt", "--url", str(server.base_url)]
    flags = ["--api-key", KEY, "--budget", str(BUDGET), "--out", "out.json"]
    process = subprocess.run([*command, *flags], cwd=directory, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    return SimpleNamespace(stdout=process.stdout, path=directory / "out.json")


@pytest.fixture(scope="module")
def compute_reference_loss():
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager")
    token_ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids

    @torch.no_grad()
    def compute_loss(ablated_heads):
        head_masks = torch.ones(6, 12, 64)
        for name in ablated_heads:
            head_masks[tuple(map(int, name.split(".")))] = 0
        hooks = [
            block.attn.c_proj.register_forward_pre_hook(lambda _, inputs, mask=mask: inputs[0] * mask.flatten())
            for block, mask in zip(model.transformer.h, head_masks, strict=True)
        ]
        loss = model(token_ids, labels=token_ids).loss.item()
        for hook in hooks:
            hook.remove()
        return loss

    return compute_loss


def test_ranking_matches_reference(command_result, compute_reference_loss):
    evidence = json.loads(command_result.path.read_text())["evidence"]
    increases = evidence["rises"]
    assert len(increases) == 72
    assert list(increases.values()) == sorted(increases.values(), reverse=True)
    assert evidence["loss"] == pytest.approx(compute_reference_loss([]), abs=1e-4)
    for name in list(increases)[::7]:
        assert evidence["loss"] + increases[name] == pytest.approx(compute_reference_loss([name]), abs=1e-4)


def test_pruned_set_stays_within_budget(command_result, compute_reference_loss):
    file = json.loads(command_result.path.read_text())
    assert len(file["heads"]) > 5
    assert compute_reference_loss(file["heads"]) - compute_reference_loss([]) <= BUDGET
    assert file["evidence"]["pruned_loss"] == pytest.approx(compute_reference_loss(file["heads"]), abs=1e-4)


def test_table_lists_every_head_and_marks_the_pruned_set(command_result):
    file = json.loads(command_result.path.read_text())
    rows = [line.split() for line in command_result.stdout.splitlines()[2:8]]
    cells = {f"{layer}.{head}": cell for layer, *row in rows for head, cell in enumerate(row)}
    assert [name for name, cell in cells.items() if cell.endswith("*")] == file["heads"]
    assert {name: int(cell.rstrip("*")) for name, cell in cells.items()} == {
        name: round(1000 * increase) for name, increase in file["evidence"]["rises"].items()
    }


def test_pruned_server_ablates_the_selected_heads(serve, command_result, compute_reference_loss):
    pruned_heads = json.loads(command_result.path.read_text())["heads"]
    pruned_server = serve(MODEL, "--prune", str(command_result.path))
    assert pruned_server.get("/info").json()["pruned"] == pruned_heads
    logprobs = pruned_server.post("/attention", json={"prompt": TEXT, "heads": [], "logprobs": 0}).json()["logprobs"][
        1:
    ]
    assert -sum(logprobs) / len(logprobs) == pytest.approx(compute_reference_loss(pruned_heads), abs=1e-4)
    with pytest.raises(ClearheadError, match="without --prune"):
        heads(command_result.path, url=str(pruned_server.base_url), out=command_result.path.with_name("again.json"))


def test_chunks_are_evenly_spaced_in_text_above_the_size_limit(server):
    text = " ".join(f" {word}" * 600_000 for word in ("red", "sun", "cat", "oak"))
    with Client(str(server.base_url), KEY) as client:
        text_bytes = client.info().limits.text_bytes
        assert len(text) > text_bytes
        chunks = sample_chunks(client, text, 1000, 1024, text_bytes)
        short_chunks = sample_chunks(client, " north" * 300, 2048, 1024, text_bytes)
    decode = AutoTokenizer.from_pretrained(MODEL).decode
    assert [len(chunk) for chunk in chunks] == [250] * 4
    assert [decode(chunk[-1]) for chunk in chunks] == [" red", " sun", " cat", " oak"]
    assert [len(chunk) for chunk in short_chunks] == [150, 150]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, {}, "No such file"),
        (b" \r\n", {}, "contains no text"),
        (b"a", {}, "too short"),
        (TEXT.encode("cp1252"), {}, "not UTF-8"),
        ("plain words".encode("utf-16-le"), {}, "UTF-16"),
        (b"some words", {"api_key": "wrong"}, "--api-key"),
        (b"some words", {"budget": float("nan")}, "--budget"),
        (b"some words", {"out": Path("absent/out.json")}, "No such file.*--out"),
        (b"some words", {"out": Path("x" * 300)}, "too long.*--out"),  # not even root can write it
        (b"some words", {"out": Path()}, "directory.*--out"),
        (b"some words", {"out": Path("text.txt")}, "differ from the input file"),
    ],
)
def test_invalid_input_is_reported(server, tmp_path, monkeypatch, content, options, message):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        Path("text.txt").write_bytes(content)
    with pytest.raises(ClearheadError, match=message):
        heads(Path("text.txt"), **{"url": str(server.base_url), "api_key": KEY} | options)
    assert not Path("heads.json").exists()


def test_first_of_several_api_keys_is_sent(server, tmp_path):
    (tmp_path / "text.txt").write_text("a")
    with pytest.raises(ClearheadError, match="too short"):  # raised only after authenticated requests
        heads(tmp_path / "text.txt", url=str(server.base_url), api_key=f"{KEY}, second", out=tmp_path / "out.json")


def test_url_with_unknown_path_is_reported(server, tmp_path):
    (tmp_path / "text.txt").write_text("some words")
    with pytest.raises(ClearheadError, match="Check --url"):
        heads(tmp_path / "text.txt", url=str(server.base_url.join("other")), api_key=KEY, out=tmp_path / "out.json")


def test_failed_run_preserves_existing_output_file(server, tmp_path):
    (tmp_path / "text.txt").write_text("some words")
    (tmp_path / "out.json").write_text("earlier")
    with pytest.raises(ClearheadError, match="--api-key"):
        heads(tmp_path / "text.txt", url=str(server.base_url), out=tmp_path / "out.json")
    assert (tmp_path / "out.json").read_text() == "earlier"


def test_connection_failure_is_reported(tmp_path):
    (tmp_path / "text.txt").write_text("some words")
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
        with pytest.raises(ClearheadError, match="Is `clearhead serve` running"):
            heads(tmp_path / "text.txt", url=url, out=tmp_path / "out.json")


def test_command_module_imports_neither_torch_nor_numpy():
    code = "import sys, clearhead_service.heads.command; sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_minimal_version_1_file_is_read(tmp_path):
    file = tmp_path / "heads.json"
    file.write_text('{"version": 1, "model": "m",\n"heads": ["5.1", "5.10", "5.1"]}', "utf-8-sig", newline="\r\n")
    assert read_pruned_heads(file, "m", DECODER_CONFIG) == {(5, 1), (5, 10)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 2, "layers": {}}', "has version 2"),
        ('{"version": 1, "model": "other", "heads": []}', "for the model 'other', not 'm'"),
        (
            '{"version": 1, "model": "m", "heads": ["6.0"]}',
            "no head 6.0: the model has layers 0 to 5 and heads 0 to 11",
        ),
        ('{"version": 1, "model": "m", "heads": ["0.12"]}', "head 0.12"),
        ('{"version": 1, "model": "m", "heads": ["cross.0.1"]}', "only decoder heads"),
        ('{"version": 1, "model": "m", "heads": ["0.1", 1.10]}', r"the head 1\.10\. A head is a string"),
        ('{"version": 1, "model": "m", "heads": [1e1]}', r"the head 1e1\. A head is a string"),
        ('{"version": 1, "model": "m", "heads": ["0.1"], "heads": ["0.2"]}', "key 'heads' 2 times"),
        ('{"version": 1, "model": "other", "model": "m", "heads": []}', "key 'model' 2 times"),
        ('{"version": 1, "model": "m"}', "required at 'heads'"),
        ('{"version": 1, "model": "m", "hea', "Invalid JSON"),
        ("[]", "not a file of `clearhead heads`"),
    ],
)
def test_invalid_pruning_file_is_reported(tmp_path, content, message):
    (tmp_path / "heads.json").write_text(content)
    with pytest.raises(ClearheadError, match=message):
        read_pruned_heads(tmp_path / "heads.json", "m", DECODER_CONFIG)
