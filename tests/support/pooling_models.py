"""Tiny random sentence-transformers and classifier checkpoints, and transformers' results for them."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from encoder_models import create_encoder_checkpoint
from safetensors.torch import save_file
from server_process import PROSE, load_reference_tokenizer, post_json

HIDDEN_SIZE, DENSE_SIZE = 96, 24
TEXTS = ["A name", PROSE[:300], "", " Names refer to OBJECTS. ", PROSE[300:340]]


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def create_dense_weights(input_size):
    generator = torch.Generator().manual_seed(0)
    return {
        "linear.weight": torch.randn(DENSE_SIZE, input_size, generator=generator) / input_size**0.5,
        "linear.bias": torch.randn(DENSE_SIZE, generator=generator),
    }


def add_sentence_transformer_files(directory, pooling, modules=(), transformer=None, model=None, dense=None):
    """`modules` names those after Pooling. The other arguments are the contents of the configuration files."""
    directory, entries = Path(directory), []
    for index, name in enumerate(["Transformer", "Pooling", *modules]):
        path = f"{index}_{name}" if index else ""
        entries.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"})
        if name == "Dense":
            config = {"in_features": HIDDEN_SIZE, "out_features": DENSE_SIZE, "activation_function": "torch.nn.Tanh"}
            write_json(directory / path / "config.json", config := config | (dense or {}))
            save_file(create_dense_weights(config["in_features"]), directory / path / "model.safetensors")
    write_json(directory / "modules.json", entries)
    write_json(directory / "1_Pooling" / "config.json", {"word_embedding_dimension": HIDDEN_SIZE} | pooling)
    write_json(directory / "sentence_bert_config.json", transformer or {})
    write_json(directory / "config_sentence_transformers.json", model or {})


def create_embedder(directory, *arguments, **configs):
    create_encoder_checkpoint(directory, "bert", model_class=transformers.AutoModel)
    add_sentence_transformer_files(directory, *arguments, **configs)
    return str(directory)


def create_classifier(directory, family="bert", **config):
    model_class = transformers.AutoModelForSequenceClassification
    return create_encoder_checkpoint(directory, family, model_class=model_class, **config)


@torch.inference_mode()
def run_reference(directory, model_class, inputs, **tokenizer_options):
    """Return transformers' first output for each text or pair, without its batch axis."""
    tokenizer, model = load_reference_tokenizer(directory), model_class.from_pretrained(directory, dtype=torch.float32)
    has_types = getattr(model.config, "type_vocab_size", 0) > 1
    options = {"return_tensors": "pt", "return_token_type_ids": has_types} | tokenizer_options
    return [model(**tokenizer([item], **options))[0][0].numpy() for item in inputs]


def post_embeddings(client, texts, **fields):
    data = post_json(client, "/v1/embeddings", input=texts, **fields)["data"]
    assert [item["index"] for item in data] == list(range(len(data)))
    return np.array([item["embedding"] for item in data], np.float32)


def post_error(client, route, **body):
    response = client.post(route, json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]
