"""A checkpoint directory: its architecture, its config, and its tensors by name."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedConfig

from ..config import Dtype, ModelConfig
from ..errors import CheckpointError
from ..models.architecture import BUFFER_SUFFIXES, Architecture, HfConfig
from ..models.registry import get_architecture
from .metadata_cache import read_cached_metadata

FLOAT_DTYPES = torch.float32, torch.bfloat16, torch.float16
WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
ADAPTER_ERROR = "adapters are not supported: merge it with PEFT's merge_and_unload() and save it to a new directory"
GGUF_ERROR = "the GGUF format is not supported: serve the original safetensors checkpoint"


class WeightSource(Protocol):
    """A provider of a model's config and tensors."""

    hf_config: HfConfig
    architecture: Architecture
    config: ModelConfig
    dtype: torch.dtype

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor: ...


class Checkpoint:
    def __init__(self, directory: Path, dtype: Dtype = "auto") -> None:
        """`dtype` is the requested precision, in which every weight must be finite."""
        self.directory = directory
        with report_config_errors(directory):
            validate_file_names(directory, [path.name for path in directory.iterdir()])
            self.architecture, self.hf_config, self.config = read_config(directory)
        self._range_dtype = {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(dtype, torch.float32)
        self._locations: dict[str, tuple[Path, str]] = {}
        self._live_tensors: WeakValueDictionary[str, Tensor] = WeakValueDictionary()  # a tied table is mapped once
        for path in (directory / name for name in read_shard_names(directory)):
            for stored_name in list_stored_names(path):
                self._add_tensor(path, stored_name)
        self._validate_unused_tensors()
        names = self.architecture.stacks[self.config.stacks[0]]
        self.dtype = self._load_float_tensor(f"{names.layer.format(0)}{names.attention.out}.weight").dtype
        if (transform := self.architecture.head_transform) and f"{transform.dense}.weight" not in self:
            self.config = replace(self.config, has_lm_head=False)

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self._load_float_tensor(name)
        if tensor.shape == (1, *shape):  # as BART stores the bias of its head
            tensor = tensor[0]
        if tensor.shape != shape:
            raise CheckpointError(f"the tensor {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        extremes = torch.stack(tensor.aminmax())  # one pass with no temporary tensor; NaN propagates
        if not extremes.isfinite().all():
            raise CheckpointError(f"the tensor {name} contains NaN or infinite values")
        if not extremes.to(self._range_dtype).isfinite().all():
            raise CheckpointError(
                f"the tensor {name} has a value of magnitude {extremes.abs().max().item():g}, "
                f"which overflows {self._range_dtype}: use --dtype float32"
            )
        return tensor

    def _add_tensor(self, path: Path, stored_name: str) -> None:
        name = self.architecture.normalize_name(stored_name)
        first_path, first_name = location = self._locations.setdefault(name, (path, stored_name))
        if location != (path, stored_name) and not load_tensor(*location).equal(load_tensor(path, stored_name)):
            raise CheckpointError(
                f"the tensor {name} is stored twice with different values: "
                f"as {first_name} in {first_path.name} and as {stored_name} in {path.name}"
            )

    def _validate_unused_tensors(self) -> None:
        """Reject a tensor that the forward pass would ignore. Heads for other tasks are allowed."""
        architecture = self.architecture
        used_names = set(architecture.list_tensor_names(self.hf_config, self.config))
        used_modules = {name.partition(".")[0] for name in used_names}
        for name in sorted(self._locations.keys() - used_names):
            path, stored_name = self._locations[name]
            if "lora_" in name:
                raise CheckpointError(f"the tensor {stored_name} belongs to an adapter, and {ADAPTER_ERROR}")
            for stack in self.config.stacks:
                layer = re.match(re.escape(architecture.stacks[stack].layer).replace(r"\{\}", r"(\d+)"), name)
                if layer and int(layer[1]) >= (layer_count := self.config.count_layers(stack)):
                    raise CheckpointError(
                        f"the checkpoint stores the tensor {name}, "
                        f"but the {stack} in config.json has num_hidden_layers={layer_count}"
                    )
            is_in_model = name.partition(".")[0] in used_modules or stored_name.endswith(architecture.prefix + name)
            if not is_in_model or name.endswith(BUFFER_SUFFIXES) or name.startswith(architecture.optional_prefixes):
                continue
            if not name.endswith(".bias") or load_tensor(path, stored_name).any():  # a zero bias changes nothing
                raise CheckpointError(
                    f"the checkpoint stores the tensor {name}, "
                    f"which the {self.hf_config.model_type} model in config.json does not have"
                )

    def _load_float_tensor(self, name: str) -> Tensor:
        if name not in self._locations:
            raise CheckpointError(f"the checkpoint lacks the tensor {name}")
        if (tensor := self._live_tensors.get(name)) is None:
            tensor = self._live_tensors[name] = load_tensor(*self._locations[name])
        if tensor.dtype not in FLOAT_DTYPES:
            raise CheckpointError(f"the tensor {name} is {tensor.dtype}: quantized checkpoints are not supported")
        return tensor


def validate_file_names(model: Path | str, file_names: Collection[str]) -> None:
    """Raise CheckpointError if the file names of a directory or a hub repository imply an unsupported format."""
    for name in ADAPTER_FILES:
        if name in file_names:
            raise CheckpointError(f"{model} contains an adapter ({name}), and {ADAPTER_ERROR}")
    if WEIGHTS_FILE not in file_names and INDEX_FILE not in file_names:
        if any(name.lower().endswith(".gguf") for name in file_names):
            raise CheckpointError(f"{model}: {GGUF_ERROR}")
        raise CheckpointError(
            f"{model} has neither {WEIGHTS_FILE} nor {INDEX_FILE} (pickles are never loaded: save it as safetensors)"
        )
    if "config.json" not in file_names:
        raise CheckpointError(f"{model} has no config.json")


@contextmanager
def report_config_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # transformers raises many exception types
        raise CheckpointError(f"cannot read the configuration in {path}: {error}") from error


def read_config(directory: Path) -> tuple[Architecture, HfConfig, ModelConfig]:
    with report_config_errors(directory):
        raw_config = json.loads((directory / "config.json").read_bytes())
        architecture = get_architecture(str(raw_config.get("model_type")))
        validate_raw_config(raw_config)
        hf_config = PreTrainedConfig(**read_cached_metadata(read_config_attributes, directory))
        return architecture, hf_config, architecture.parse_config(hf_config)


def read_config_attributes(directory: Path) -> dict[str, Any]:
    """Return the attributes of the model's own config class, which validates them and adds defaults and aliases."""
    from transformers import AutoConfig  # slow, and needed only on a cache miss

    hf_config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    attributes = hf_config.to_dict() | {alias: getattr(hf_config, alias) for alias in hf_config.attribute_map}
    return {name: value for name, value in attributes.items() if not name.startswith("_")}


def read_shard_names(directory: Path) -> list[str]:
    index_path = directory / INDEX_FILE
    if (directory / WEIGHTS_FILE).exists() or not index_path.exists():
        return [WEIGHTS_FILE]
    with report_config_errors(index_path):
        return sorted({str(name) for name in json.loads(index_path.read_bytes())["weight_map"].values()})


def validate_raw_config(raw_config: dict[str, object]) -> None:
    if raw_config.get("quantization_config"):
        raise CheckpointError("quantized checkpoints are not supported: serve the original with --dtype int8")
    if raw_config.get("add_cross_attention"):
        raise CheckpointError("the setting add_cross_attention is not implemented")
    if raw_config.get("is_causal") is False:
        raise CheckpointError("the setting is_causal=false is not implemented")
    if raw_config.get("transformers_weights") not in (None, WEIGHTS_FILE, INDEX_FILE):
        raise CheckpointError(f"the setting transformers_weights is not implemented: name the file {WEIGHTS_FILE}")


def load_tensor(path: Path, stored_name: str) -> Tensor:
    with safe_open(path, "pt") as file:  # one mmap per tensor, so that copied data does not stay resident
        tensor: Tensor = file.get_tensor(stored_name)
    return tensor


def list_stored_names(path: Path) -> list[str]:
    if not path.exists():
        raise CheckpointError(f"{path} is missing")
    try:
        with safe_open(path, "pt") as file:
            return list(file.keys())
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated, damaged or unreadable: {error}") from error
