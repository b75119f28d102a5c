"""Read an encoder's sentence-transformers files, or the head of its sequence classifier."""

import json
from pathlib import Path
from typing import Any, Literal, get_args

from ..errors import CheckpointError
from ..params import PoolingMode
from ..pooled_heads import ACTIVATIONS, Classifier, Dense, Embedder, TextSettings, VectorFunction, normalize_vector
from .checkpoint import WEIGHTS_FILE, Checkpoint, load_tensor, report_config_errors
from .hub import MODULES_FILE, read_modules

# The older form of the pooling file has a flag for each mode. This is the order of concatenation.
POOLING_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Settings of the modules that are implemented only with these values, or null.
FIXED_SETTINGS = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
    "use_residual": False,
}


def read_optional_json(path: Path) -> dict[str, Any]:
    with report_config_errors(path):
        return dict(json.loads(path.read_bytes())) if path.exists() else {}


def read_text_settings(directory: Path) -> TextSettings:
    if not (directory / MODULES_FILE).exists():  # sentence-transformers then ignores its other files
        return TextSettings()
    transformer_config = read_optional_json(min(directory.glob("sentence_*_config.json"), default=directory / "none"))
    model_config = read_optional_json(path := directory / "config_sentence_transformers.json")
    with report_config_errors(path):
        prompts = {name: prompt or "" for name, prompt in (model_config.get("prompts") or {}).items()}
        prompts = {"query": "", "document": ""} | prompts
        if (default_name := model_config.get("default_prompt_name")) and default_name not in prompts:
            raise CheckpointError(f"default_prompt_name is {default_name!r} in {path}, which has no such prompt")
        return TextSettings(
            int(transformer_config.get("max_seq_length") or 0) or None,
            bool(transformer_config.get("do_lower_case")),
            prompts,
            prompts.get(default_name or "", ""),
        )


def load_pooled_head(checkpoint: Checkpoint) -> Embedder | Classifier | None:
    """Return None unless the model is an encoder. A plain one gets mean pooling, as in sentence-transformers."""
    if checkpoint.config.architecture != "encoder":
        return None
    modules = read_modules(checkpoint.directory)
    if len(modules) > 1:
        with report_config_errors(checkpoint.directory):
            return load_embedder(checkpoint, modules)
    if any(name.endswith("ForSequenceClassification") for name in checkpoint.hf_config.architectures or ()):
        return load_classifier(checkpoint)
    return Embedder(("mean",), checkpoint.config.hidden_size)


def load_embedder(checkpoint: Checkpoint, modules: list[tuple[str, str]]) -> Embedder:
    for index, (class_name, _) in enumerate(modules):
        expected_names = [["Transformer"], ["Pooling"], ["Dense", "Normalize"]][min(index, 2)]
        if not class_name.startswith("sentence_transformers.") or class_name.rpartition(".")[2] not in expected_names:
            raise CheckpointError(
                f"the module {class_name} at index {index} of {MODULES_FILE} is not implemented: "
                "the modules must be Transformer, Pooling, and then any of Dense and Normalize"
            )
    pooling_config = json.loads((checkpoint.directory / modules[1][1] / "config.json").read_bytes())
    modes = parse_pooling_modes(pooling_config)
    dimensions = len(modes) * checkpoint.config.hidden_size
    functions: list[VectorFunction] = []
    for class_name, subdirectory in modules[2:]:
        config = read_optional_json(checkpoint.directory / subdirectory / "config.json")
        for name, value in FIXED_SETTINGS.items():
            if config.get(name) not in (None, value):
                raise CheckpointError(f"the setting {name}={config[name]!r} of {subdirectory} is not implemented")
        if class_name.endswith("Normalize"):
            functions.append(normalize_vector)
        else:
            functions.append(dense := load_dense_module(checkpoint.directory / subdirectory, config, dimensions))
            dimensions = len(dense.weight)
    truncate_dim = read_optional_json(checkpoint.directory / "config_sentence_transformers.json").get("truncate_dim")
    return Embedder(modes, dimensions, pooling_config.get("include_prompt", True), tuple(functions), truncate_dim)


def parse_pooling_modes(config: dict[str, Any]) -> tuple[PoolingMode, ...]:
    modes = config.get("pooling_mode") or [mode for flag, mode in POOLING_FLAGS.items() if config.get(flag)] or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if unknown_modes := set(modes).difference(get_args(PoolingMode)):
        raise CheckpointError(f"the pooling mode {min(unknown_modes)!r} is not implemented")
    return tuple(modes)


def load_dense_module(directory: Path, config: dict[str, Any], input_size: int) -> Dense:
    class_name = config.get("activation_function", "torch.nn.Tanh")
    activation = class_name.rpartition(".")[2].lower()
    if not class_name.startswith("torch.") or activation not in ACTIVATIONS:
        raise CheckpointError(f"the activation function {class_name} of {directory.name} is not implemented")
    if not (path := directory / WEIGHTS_FILE).exists():
        raise CheckpointError(f"{directory} has no {WEIGHTS_FILE} (pickles are never loaded: save it as safetensors)")
    weight = load_tensor(path, "linear.weight").float().numpy().copy()
    if weight.shape[1:] != (input_size,):
        raise CheckpointError(f"the weight in {path} has shape {weight.shape}, but its input has size {input_size}")
    bias = load_tensor(path, "linear.bias").float().numpy().copy() if config.get("bias", True) else None
    return Dense(weight, bias, activation)


def load_classifier(checkpoint: Checkpoint) -> Classifier:
    names, hf_config, hidden_size = (
        checkpoint.architecture.classifier,
        checkpoint.hf_config,
        checkpoint.config.hidden_size,
    )
    assert names is not None

    def read_dense(name: str, output_size: int, activation: str) -> Dense:
        weight = checkpoint.read(f"{name}.weight", output_size, hidden_size)
        bias = checkpoint.read(f"{name}.bias", output_size)
        return Dense(weight.float().numpy().copy(), bias.float().numpy().copy(), activation)

    with report_config_errors(checkpoint.directory):
        labels = tuple(str(hf_config.id2label[index]) for index in range(hf_config.num_labels))
    return Classifier(
        read_dense(names.dense, hidden_size, names.activation),
        read_dense(names.output, len(labels), "identity"),
        labels,
        select_score_activation(hf_config.problem_type, len(labels)),
    )


def select_score_activation(problem_type: str | None, label_count: int) -> Literal["identity", "sigmoid", "softmax"]:
    """Follow transformers' text-classification pipeline."""
    if problem_type == "regression":
        return "identity"
    return "sigmoid" if problem_type == "multi_label_classification" or label_count == 1 else "softmax"
