"""The supported architectures, by the `model_type` of config.json."""

from ..errors import CheckpointError
from .architecture import Architecture
from .bart import BART, MARIAN
from .bert import BERT, DISTILBERT, ROBERTA
from .gpt2 import GPT2
from .gpt_neox import GPT_NEOX
from .llama import LLAMA, MISTRAL, QWEN2, QWEN3
from .t5 import T5

ARCHITECTURES = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "gpt2": GPT2,
    "gpt_neox": GPT_NEOX,
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "distilbert": DISTILBERT,
    "t5": T5,
    "bart": BART,
    "marian": MARIAN,
}


def get_architecture(model_type: str) -> Architecture:
    if model_type not in ARCHITECTURES:
        raise CheckpointError(f"model_type {model_type!r} is not supported: use one of {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[model_type]
