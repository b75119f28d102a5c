"""Loading of every checkpoint format, and rejection of unsupported or corrupt checkpoints."""

import json
import shutil
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from encoder_models import create_encoder_checkpoint
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from in_process import create_app_client
from mock_hub import COMMIT, REPOSITORY, MockHub
from pooling_models import create_embedder, write_json
from safetensors.torch import load_file, save_file
from server_process import CLEARHEAD_COMMAND, post_json
from tiny_models import ARCHITECTURES, CHATML, create_tiny_checkpoint
from typer.testing import CliRunner

from clearhead_model.errors import CheckpointError
from clearhead_model.loader.checkpoint import Checkpoint
from clearhead_model.loader.hub import OPTIONAL_FILES, fetch_checkpoint, find_cached_checkpoint
from clearhead_model.models.transformer import Transformer
from clearhead_service.cli import app

WEIGHTS_FILE, UP_PROJECTION = "model.safetensors", "model.layers.1.mlp.up_proj.weight"
INDEX_FILE = "model.safetensors.index.json"
LORA = "model.layers.1.mlp.up_proj.lora_A.weight"
CHAT = [{"role": "user", "content": "A name"}]


def edit_json(path, drop=(), **fields):
    kept = {name: value for name, value in json.loads(path.read_text()).items() if name not in drop}
    path.write_text(json.dumps(kept | fields))


def edit_tensors(directory, transform):
    tensors = {name: tensor.clone() for name, tensor in load_file(directory / WEIGHTS_FILE).items()}
    save_file(transform(tensors), directory / WEIGHTS_FILE)


def get_prompt_logprobs(model):
    with create_app_client(model) as client:
        return post_json(client, "/attention", messages=CHAT, heads=[], logprobs=0)["logprobs"]


def rename_tensors(old, new):
    return lambda directory: edit_tensors(
        directory, lambda tensors: {name.replace(old, new): tensors[name] for name in tensors}
    )


def add_prefix(prefix):
    return lambda directory: edit_tensors(directory, lambda tensors: {prefix + name: tensors[name] for name in tensors})


def add_tensors(*names, value=1.0):
    return lambda directory: edit_tensors(
        directory, lambda tensors: tensors | {name: torch.full([64], value) for name in names}
    )


def set_last_value(directory, name, value):
    tensors = {key: tensor.clone() for key, tensor in load_file(directory / WEIGHTS_FILE).items()}
    tensors[name].view(-1)[-1] = value
    save_file(tensors, directory / WEIGHTS_FILE)


def add_adapter(directory):
    (directory / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "target_modules": ["up_proj"]}')
    save_file({f"base_model.model.{LORA}": torch.ones(2, 64)}, directory / "adapter_model.safetensors")


def replace_with_adapter(directory):
    remove_files(WEIGHTS_FILE, "config.json")(directory)
    add_adapter(directory)


def replace_with_gguf(directory):
    remove_files(WEIGHTS_FILE, "config.json")(directory)
    (directory / "tiny-Q4_K_M.gguf").write_bytes(b"GGUF")


def set_config(drop=(), **fields):
    return lambda directory: edit_json(directory / "config.json", drop, **fields)


def remove_files(*names):
    return lambda directory: [(directory / name).unlink() for name in names]


def truncate_file(name):
    return lambda directory: (directory / name).write_bytes((directory / name).read_bytes()[:-100])


def move_template_to_config(directory):
    (directory / "chat_template.jinja").unlink()
    edit_json(directory / "tokenizer_config.json", chat_template=CHATML)


def remove_shard(directory):
    (directory / WEIGHTS_FILE).unlink()
    create_tiny_checkpoint(directory, shard_size="100KB")
    next(directory.glob("model-00002-*")).unlink()


def convert_to_pickle(directory):
    torch.save(load_file(directory / WEIGHTS_FILE), directory / "pytorch_model.bin")
    (directory / WEIGHTS_FILE).unlink()


def add_remote_code(directory):
    (directory / "custom.py").write_text("raise SystemExit('code from the checkpoint ran')")
    edit_json(directory / "config.json", auto_map={"AutoConfig": "custom.Config"})
    edit_json(directory / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Tokenizer"]})


SCALING = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
EQUIVALENT_FORMATS = {
    "no transformer. prefix": ("gpt2", {}, rename_tensors("transformer.", "")),
    "no model. prefix": ("llama", {}, rename_tensors("model.", "")),
    "torch.compile": ("llama", {}, add_prefix("_orig_mod.")),
    "torch.compile under DDP": ("gpt_neox", {}, add_prefix("module._orig_mod.")),
    "torch.compile per layer": ("gpt2", {}, rename_tensors("h.1.", "h.1._orig_mod.")),
    "buffers": ("gpt2", {}, add_tensors("transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias")),
    "rotary buffer": ("llama", {}, add_tensors("model.rotary_emb.inv_freq", value=torch.nan)),
    "heads for other tasks": ("llama", {}, add_tensors("v_head.summary.weight", "score.weight")),
    "zero bias": ("llama", {}, add_tensors("model.layers.0.self_attn.o_proj.bias", value=0.0)),
    "identical duplicate": (
        "llama",
        {},
        lambda directory: edit_tensors(
            directory, lambda tensors: tensors | {f"_orig_mod.{UP_PROJECTION}": tensors[UP_PROJECTION].clone()}
        ),
    ),
    "tied, stored as the head": (
        "llama",
        {"tie_word_embeddings": True},
        rename_tensors("model.embed_tokens", "lm_head"),
    ),
    "template in tokenizer_config.json": ("llama", {}, move_template_to_config),
    "remote code present": ("llama", {}, add_remote_code),
    "rope_scaling": (
        "llama",
        {"rope_parameters": SCALING | {"rope_type": "llama3", "rope_theta": 500.0}},
        set_config(["rope_parameters"], rope_theta=500.0, rope_scaling=SCALING | {"rope_type": "llama3"}),
    ),
    "rope_scaling with type": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
        set_config(["rope_parameters"], rope_theta=500, rope_scaling={"type": "linear", "factor": 2.0}),
    ),
    "rotary_pct": (
        "gpt_neox",
        {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "rope_theta": 500.0}},
        set_config(["rope_parameters"], rotary_emb_base=500, rotary_pct=0.5),
    ),
}


@pytest.mark.parametrize(("architecture", "config", "rewrite"), EQUIVALENT_FORMATS.values(), ids=EQUIVALENT_FORMATS)
def test_equivalent_format_gives_identical_logprobs(tmp_path, architecture, config, rewrite):
    expected = get_prompt_logprobs(create_tiny_checkpoint(tmp_path / "original", architecture, **config))
    rewrite(other := shutil.copytree(tmp_path / "original", tmp_path / "other"))
    assert get_prompt_logprobs(other) == expected


def test_eos_token_from_generation_config_stops_generation(tmp_path):
    edit_json(Path(create_tiny_checkpoint(tmp_path)) / "generation_config.json", eos_token_id=[2, 77])
    with create_app_client(tmp_path) as client:
        response = post_json(client, "/generate", prompt="A name", logit_bias={"77": 100})
    assert (response["token_ids"], response["text"], response["finish_reason"]) == ([77], "", "stop")


LOAD_ERRORS = {  # a pattern of the error message -> the edit that causes it
    "model-00002.* is missing": remove_shard,
    "lacks the tensor layers.1.mlp.up_proj": rename_tensors(UP_PROJECTION, "stray"),
    "lacks the tensor lm_head": rename_tensors("lm_head", "stray"),
    "lacks the tensor .*q_proj.bias": set_config(attention_bias=True),
    "has shape": set_config(intermediate_size=100),
    "truncated": truncate_file(WEIGHTS_FILE),
    "cannot read the configuration": truncate_file("config.json"),
    "config.json": remove_files("config.json"),
    "cannot read the tokenizer": truncate_file("tokenizer.json"),
    "tokenizer": remove_files("tokenizer.json", "tokenizer_config.json"),
    "pickles are never loaded": convert_to_pickle,
    "'gemma' is not supported": set_config(model_type="gemma"),
    "quantized checkpoints": set_config(quantization_config={"quant_method": "gptq"}),
    "int8: quantized": lambda directory: edit_tensors(
        directory, lambda tensors: tensors | {UP_PROJECTION: tensors[UP_PROJECTION].to(torch.int8)}
    ),
    "'yarn' is not implemented": set_config(rope_parameters={"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}),
    "'dynamic' is not implemented": set_config(
        rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    ),
    "'relu2' is not implemented": set_config(hidden_act="relu2"),
    "partial_rotary_factor": set_config(partial_rotary_factor=0.5),
    "is_causal": set_config(is_causal=False),
    "'chunked_attention'": set_config(model_type="qwen2", layer_types=["chunked_attention"] * 2),
    "layers.1.* has num_hidden_layers=1": set_config(num_hidden_layers=1),
    "stores the tensor layers.0.self_attn.o_proj.bias": add_tensors("model.layers.0.self_attn.o_proj.bias"),
    "stores the tensor layers.0.self_attn.q_norm": add_tensors("model.layers.0.self_attn.q_norm.weight"),
    "stores the tensor lm_head.bias": add_tensors("lm_head.bias"),
    "stores the tensor norm.bias": add_tensors("norm.bias"),
    "stores the tensor embed_positions": add_tensors("model.embed_positions.weight"),
    "norm.weight is stored twice": add_tensors("norm.weight"),
    "contains an adapter": add_adapter,
    r"adapter \(adapter_config.json\)": replace_with_adapter,
    "belongs to an adapter": add_tensors(f"base_model.model.{LORA}"),
    "GGUF format is not supported": replace_with_gguf,
    "transformers_weights": set_config(transformers_weights="tuned.safetensors"),
    "norm epsilon": set_config(rms_norm_eps=-1.0),
    "infinite frequencies": set_config(rope_parameters={"rope_type": "default", "rope_theta": 0.0}),
    "not a multiple of num_key_value_heads=3": set_config(num_key_value_heads=3),
}


@pytest.mark.parametrize("message", LOAD_ERRORS)
def test_unsupported_checkpoint_is_rejected_with_its_cause(tmp_path, message):
    LOAD_ERRORS[message](Path(create_tiny_checkpoint(tmp_path)))
    with pytest.raises(CheckpointError, match=message):
        create_app_client(tmp_path)


def read_all_weights(directory, dtype="auto"):
    return Transformer(Checkpoint(directory, dtype), MagicMock(pack_linear=lambda linear, _: linear))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nan_in_any_stored_tensor_is_rejected(tmp_path, architecture_directories, architecture):
    """This also shows that no tensor that transformers saves is left unread."""
    for name in load_file(architecture_directories[architecture] / WEIGHTS_FILE):
        shutil.copytree(architecture_directories[architecture], tmp_path, dirs_exist_ok=True)
        set_last_value(tmp_path, name, torch.nan)
        with pytest.raises(CheckpointError, match="contains NaN"):
            read_all_weights(tmp_path)


@pytest.mark.parametrize("family", ["bert", "flan-t5", "bart"])
def test_every_stored_tensor_of_an_encoder_is_read(tmp_path, family, monkeypatch):
    read_names, read = set(), Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda self, name, *shape: read_names.add(name) or read(self, name, *shape))
    read_all_weights(Path(create_encoder_checkpoint(tmp_path, family)))
    assert read_names == set(map(Checkpoint(tmp_path).architecture.normalize_name, load_file(tmp_path / WEIGHTS_FILE)))


@pytest.mark.parametrize(
    ("family", "edit", "message"),
    [
        ("bert", set_config(is_decoder=True), "is_decoder=True is not implemented"),
        ("bert", set_config(position_embedding_type="relative_key"), "'relative_key' is not implemented"),
        ("t5", set_config(num_layers=2), "encoder.block.2.* the encoder in config.json has num_hidden_layers=2"),
        ("bart", set_config(decoder_ffn_dim=40), "decoder_ffn_dim=40 is not implemented"),
        ("bart", add_tensors("model.encoder.layer_norm.weight"), "stores the tensor encoder.layer_norm.weight"),
        ("marian", set_config(share_encoder_decoder_embeddings=False), "share_encoder_decoder_embeddings=False"),
    ],
)
def test_unsupported_encoder_is_rejected_with_its_cause(tmp_path, family, edit, message):
    edit(Path(create_encoder_checkpoint(tmp_path, family)))
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("stored_dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_weight_prevents_startup(tmp_path, stored_dtype, value):
    set_last_value(Path(create_tiny_checkpoint(tmp_path, dtype=stored_dtype)), UP_PROJECTION, value)
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.up_proj\.weight contains NaN or infinite"):
        create_app_client(tmp_path)


@pytest.mark.parametrize(("dtype", "value"), [("float16", 65536.0), ("float16", -65536.0), ("bfloat16", 3.4e38)])
def test_weight_that_overflows_dtype_is_rejected(tmp_path, dtype, value):
    set_last_value(Path(create_tiny_checkpoint(tmp_path)), UP_PROJECTION, value)
    with pytest.raises(CheckpointError, match=f"overflows torch.{dtype}: use --dtype float32"):
        read_all_weights(tmp_path, dtype)
    assert read_all_weights(tmp_path, "float32").stacks["decoder"].layers[1].up.weight[-1, -1] == value


def test_server_checks_weights_against_its_dtype(tmp_path):
    set_last_value(Path(create_tiny_checkpoint(tmp_path)), UP_PROJECTION, 3.4e38)
    with pytest.raises(CheckpointError, match="overflows"):
        create_app_client(tmp_path, dtype="bfloat16")


def test_download_command_rejects_unloadable_checkpoint(tmp_path):
    add_adapter(Path(create_tiny_checkpoint(tmp_path)))
    result = CliRunner().invoke(app, ["download", str(tmp_path)])
    assert "contains an adapter" in str(result.exception)


def get_serve_error(*arguments):
    """Return the only line that a failing `clearhead serve` prints."""
    result = subprocess.run(
        [*CLEARHEAD_COMMAND, "serve", *map(str, arguments)], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 1
    (line,) = (result.stdout + result.stderr).splitlines()
    return line


@pytest.mark.slow
def test_load_error_is_one_line_despite_transformers_warnings(tmp_path):
    create_tiny_checkpoint(tmp_path)
    edit_json(tmp_path / "config.json", rope_parameters={"rope_type": "novel", "rope_theta": 1e4}, pad_token_id=999)
    assert get_serve_error(tmp_path, "--port", 0) == "error: the rope scaling 'novel' is not implemented"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty cache, and a mock hub that serves a tiny checkpoint."""
    server = MockHub(Path(create_tiny_checkpoint(tmp_path / "repository")))
    for variable, constant, value in (
        ("HF_ENDPOINT", "ENDPOINT", server.url),
        ("HF_HUB_CACHE", "HF_HUB_CACHE", str(tmp_path / "cache")),
        ("HF_HUB_OFFLINE", "HF_HUB_OFFLINE", ""),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_ETAG_TIMEOUT", 10),
    ):
        monkeypatch.setenv(variable, str(value))
        monkeypatch.setattr(constants, constant, value)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.stop()


def download_files(*names):
    """Fill the cache file by file, as other programs do, which leaves no listing of the repository."""
    for name in names:
        with suppress(EntryNotFoundError):
            hf_hub_download(REPOSITORY, name)


@pytest.mark.slow
def test_gated_or_unknown_repository_gives_one_line_error(hub):
    line = get_serve_error("someone/gated", "--port", 0)
    assert line.startswith("error: cannot get the model someone/gated: check the name")
    assert "HF_TOKEN" in line
    assert hub.requests


@pytest.mark.slow
def test_unwritable_cache_gives_one_line_error(hub, tmp_path):
    (tmp_path / "cache").touch()
    assert "is not writable" in get_serve_error("someone/tiny", "--port", 0)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./absent", "is not a directory"),
        ("tiny.gguf", "GGUF format is not supported"),
        ("someone/tiny/tiny-Q4_K_M.GGUF", "GGUF format is not supported"),
        (f"repository/{WEIGHTS_FILE}", "is a file: pass the directory"),
    ],
)
def test_local_path_sends_no_hub_request(hub, tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    Path("tiny.gguf").write_bytes(b"GGUF")
    with pytest.raises(CheckpointError, match=message):
        create_app_client(name)
    assert not hub.requests


HUB_ERRORS = {
    "'gemma' is not supported": set_config(model_type="gemma"),
    "quantized checkpoints": set_config(quantization_config={"quant_method": "gptq"}),
    "'relu2' is not implemented": set_config(hidden_act="relu2"),
    "pickles are never loaded": convert_to_pickle,
    "contains an adapter": add_adapter,
    "adapter_config.json": replace_with_adapter,
    "GGUF format is not supported": replace_with_gguf,
    "has no config.json": remove_files("config.json"),
    "has no tokenizer": remove_files("tokenizer.json"),
    "lacks the shard model-00002": remove_shard,
}


@pytest.mark.parametrize("message", HUB_ERRORS)
def test_repository_is_rejected_before_weights_are_downloaded(hub, message):
    HUB_ERRORS[message](hub.directory)
    for _ in range(2):  # the first attempt must not leave a cache that counts as complete
        with pytest.raises(CheckpointError, match=message):
            fetch_checkpoint(REPOSITORY)
    assert not [name for name in hub.downloads if not name.endswith((".json", ".jinja"))]


def test_exactly_the_indexed_shards_are_downloaded(hub):
    expected = get_prompt_logprobs(hub.directory)
    tensors = load_file(hub.directory / WEIGHTS_FILE)
    weight_map = {
        name: "shards/up[0].safetensors" if name == UP_PROJECTION else "pytorch_model-1.safetensors" for name in tensors
    }
    (hub.directory / "shards").mkdir()
    for shard in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == shard}, hub.directory / shard)
    (hub.directory / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))
    (hub.directory / WEIGHTS_FILE).rename(hub.directory / "model.fp32.safetensors")
    assert get_prompt_logprobs(REPOSITORY) == expected
    assert {name for name in hub.downloads if name.endswith(".safetensors")} == set(weight_map.values())


@pytest.mark.parametrize("missing", [(), ("chat_template.jinja", "generation_config.json")])
@pytest.mark.parametrize(
    "fill_cache",
    [lambda: fetch_checkpoint(REPOSITORY), lambda: download_files(WEIGHTS_FILE, "config.json", *OPTIONAL_FILES)],
    ids=["clearhead", "another program"],
)
def test_cached_model_starts_without_hub_requests(hub, fill_cache, missing):
    remove_files(*missing)(hub.directory)
    fill_cache()
    hub.requests.clear()
    with create_app_client(REPOSITORY) as client:
        assert client.get("/info").json()["revision"] == COMMIT
        assert len(post_json(client, "/generate", prompt="A name", max_tokens=2, ignore_eos=True)["token_ids"]) == 2
    assert not hub.requests


@pytest.mark.parametrize("missing", [WEIGHTS_FILE, "config.json", "tokenizer.json", "chat_template.jinja"])
def test_partial_download_is_a_cache_miss(hub, missing):
    snapshot = fetch_checkpoint(REPOSITORY)
    assert find_cached_checkpoint(REPOSITORY, None) == snapshot
    (snapshot / missing).unlink()
    assert find_cached_checkpoint(REPOSITORY, None) is None
    assert (fetch_checkpoint(REPOSITORY) / missing).exists()


def test_cache_of_another_program_is_completed_once_at_its_commit(hub):
    download_files(WEIGHTS_FILE, "config.json", "tokenizer.json", "tokenizer_config.json")
    hub.main_commit = "b" * 40
    assert get_prompt_logprobs(REPOSITORY) == get_prompt_logprobs(hub.directory)
    hub.requests.clear()
    assert fetch_checkpoint(REPOSITORY).name == COMMIT
    assert not hub.requests


def test_unverified_cache_starts_when_hub_is_unreachable(hub, caplog):
    download_files(WEIGHTS_FILE, "config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
    hub.stop()
    assert get_prompt_logprobs(REPOSITORY) == get_prompt_logprobs(hub.directory)
    assert "lacks generation_config.json" in caplog.text


@pytest.mark.parametrize("cached_files", [(), (WEIGHTS_FILE, "config.json", *OPTIONAL_FILES), ("modules.json",)])
def test_module_directories_are_downloaded_without_other_runtimes(hub, cached_files):
    create_embedder(hub.directory, {}, ["Dense", "Normalize"])
    expected = {path.relative_to(hub.directory) for path in hub.directory.rglob("*.*")}
    write_json(hub.directory / "onnx" / "config.json", {})
    download_files(*cached_files)
    snapshot = fetch_checkpoint(REPOSITORY)
    assert {path.relative_to(snapshot) for path in snapshot.rglob("*.*")} == expected
    hub.requests.clear()
    assert fetch_checkpoint(REPOSITORY) == snapshot
    assert not hub.requests
