"""Random weights in the shapes of real models, which need no network and no checkpoint."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from clearhead_model.models.registry import ARCHITECTURES

FIELDS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
SHAPES = {
    "SmolLM2-135M": ("llama", 30, 576, 1536, 9, 3, 64, 49152),
    "Qwen3-0.6B": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151936),
    "Llama-3.2-1B": ("llama", 16, 2048, 8192, 32, 8, 64, 128256),
}


class RandomModel:
    """A `WeightSource` with the weights of `hf_model`, a randomly initialized transformers model."""

    dtype = torch.bfloat16

    def __init__(self, shape: str, max_model_len: int, device: torch.device) -> None:
        model_type, *sizes = SHAPES[shape]
        fields = dict(zip(FIELDS.split(), sizes, strict=True))
        self.hf_config: Any = AutoConfig.for_model(
            model_type, **fields, max_position_embeddings=max_model_len, tie_word_embeddings=True, eos_token_id=None
        )
        self.architecture = ARCHITECTURES[model_type]
        self.config = self.architecture.parse_config(self.hf_config)
        torch.manual_seed(0)
        with device:
            self.hf_model = AutoModelForCausalLM.from_config(self.hf_config, dtype=self.dtype).eval()  # type: ignore[no-untyped-call]
        tensors = self.hf_model.state_dict().items()
        self.tensors: dict[str, Tensor] = {
            name.removeprefix(self.architecture.prefix): tensor for name, tensor in tensors
        }

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def read(self, name: str, *shape: int) -> Tensor:
        return self.tensors[name].view(shape)
