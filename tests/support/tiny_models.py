"""Tiny random checkpoints of every architecture, with tokenizers that are trained on first use."""

import json
from functools import cache

import tokenizers
import torch
from server_process import PROSE
from tokenizers import decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

ARCHITECTURES = "llama", "mistral", "qwen2", "qwen3", "gpt2", "gpt_neox"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1, 2
BOS, EOS = 0, 2
VOCAB_SIZE = 400  # in the tokenizer; the embedding has padding rows beyond them
BASE_CONFIG = {
    "vocab_size": 416,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
GQA_CONFIG = {"intermediate_size": 96, "num_key_value_heads": 2}
ARCHITECTURE_CONFIGS = {"gpt2": {}, "gpt_neox": {"intermediate_size": 96}, "qwen3": GQA_CONFIG | {"head_dim": 16}}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def create_tiny_checkpoint(
    directory, architecture="llama", *, tokenizer="bytes", dtype=torch.float32, shard_size="1GB", **config
):
    """Save a checkpoint in `directory`, and return its path as a string.

    `config` overrides fields of transformers' config. `tokenizer` is "bytes" (byte-level, adds nothing) or
    "sentencepiece" (byte fallback, adds BOS, and its chat template trims each message).
    """
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(architecture, **BASE_CONFIG | ARCHITECTURE_CONFIGS.get(architecture, GQA_CONFIG) | config)
    )
    randomize_weights(model)
    model.to(dtype).save_pretrained(directory, max_shard_size=shard_size)
    create_tokenizer = {"bytes": create_byte_tokenizer, "sentencepiece": create_sentencepiece_tokenizer}[tokenizer]
    create_tokenizer().save_pretrained(directory)
    return str(directory)


def randomize_weights(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:  # a sinusoidal table
            continue
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            parameter.data = 0.2 * noise
        elif parameter.ndim == 1:  # a norm's weight
            parameter.data = 1 + 0.2 * noise
        else:  # large enough that attention and logits are far from uniform
            parameter.data = 1.3 * noise * model.config.hidden_size**-0.5


@cache
def create_byte_tokenizer():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    train_tokenizer(tokenizer, VOCAB_SIZE, pre_tokenizers.ByteLevel.alphabet())
    return wrap_tokenizer(tokenizer, CHATML)


@cache
def create_sentencepiece_tokenizer():
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    train_tokenizer(trained, VOCAB_SIZE - 256, [])
    model = json.loads(trained.to_str())["model"]
    pieces = sorted(model["vocab"], key=model["vocab"].get)
    pieces[len(SPECIAL_TOKENS) : len(SPECIAL_TOKENS)] = [f"<0x{byte:02X}>" for byte in range(256)]
    vocab = {piece: token_id for token_id, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocab, list(map(tuple, model["merges"])), byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{SPECIAL_TOKENS[BOS]} $A", special_tokens=[(SPECIAL_TOKENS[BOS], BOS)]
    )
    return wrap_tokenizer(tokenizer, "{{ bos_token }}" + CHATML.replace("m.content", "m.content | trim"))


def train_tokenizer(tokenizer, vocab_size, alphabet):
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([PROSE], trainer)


def wrap_tokenizer(tokenizer, template):
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=SPECIAL_TOKENS[BOS], eos_token=SPECIAL_TOKENS[EOS], chat_template=template
    )
