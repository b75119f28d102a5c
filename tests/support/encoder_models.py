"""Tiny random checkpoints of the encoders and encoder-decoders, with tokenizers that are trained on first use."""

from functools import cache

import tokenizers
import torch
import transformers
from server_process import PROSE
from tiny_models import VOCAB_SIZE, randomize_weights
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

ENCODERS, ENCODER_DECODERS = ("bert", "roberta", "distilbert"), ("t5", "flan-t5", "bart", "marian")
PAD, EOS, UNK, BOS, MASK = range(5)
WORDPIECE_TOKENS = ["[PAD]", "[SEP]", "[UNK]", "[CLS]", "[MASK]"]
METASPACE_TOKENS = ["<pad>", "</s>", "<unk>", "<s>", "<mask>"]

COMMON_CONFIG = {"vocab_size": 416, "pad_token_id": PAD, "eos_token_id": EOS}
ENCODER_CONFIG = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 3, "max_position_embeddings": 256}
T5_CONFIG = {"d_model": 64, "d_ff": 80, "num_layers": 3, "num_decoder_layers": 2, "num_heads": 4, "d_kv": 16}
BART_CONFIG = {
    "d_model": 64,
    "encoder_layers": 3,
    "decoder_layers": 2,
    "max_position_embeddings": 256,
    "bos_token_id": BOS,
    **{f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 80 for stack in ("encoder", "decoder")},
    "forced_eos_token_id": None,
}
CONFIGS = {  # name -> model_type, config
    "bert": ("bert", ENCODER_CONFIG | {"intermediate_size": 80}),
    "roberta": ("roberta", ENCODER_CONFIG | {"intermediate_size": 80, "type_vocab_size": 1, "hidden_act": "relu"}),
    "distilbert": (
        "distilbert",
        {"dim": 50, "n_layers": 2, "n_heads": 5, "hidden_dim": 80, "max_position_embeddings": 256},
    ),
    "t5": ("t5", T5_CONFIG | {"decoder_start_token_id": PAD}),
    "flan-t5": (
        "t5",
        T5_CONFIG
        | {
            "decoder_start_token_id": PAD,
            "num_heads": 3,
            "feed_forward_proj": "gated-gelu",
            "tie_word_embeddings": False,
        },
    ),
    "bart": ("bart", BART_CONFIG | {"decoder_start_token_id": EOS}),
    "marian": (
        "marian",
        BART_CONFIG | {"decoder_start_token_id": PAD, "scale_embedding": True, "activation_function": "swish"},
    ),
}


def get_model_class(family):
    return transformers.AutoModelForMaskedLM if family in ENCODERS else transformers.AutoModelForSeq2SeqLM


def create_encoder_checkpoint(directory, family, *, model_class=None, dtype=torch.float32, **config):
    """Save a checkpoint of one of ENCODERS or ENCODER_DECODERS in `directory`, and return its path as a string.

    `model_class` is one of transformers' auto classes, and `config` overrides fields of transformers' config.
    """
    model_type, defaults = CONFIGS[family]
    hf_config = transformers.AutoConfig.for_model(model_type, **COMMON_CONFIG | defaults | config)
    model = (model_class or get_model_class(family)).from_config(hf_config)
    randomize_weights(model)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith((".q.weight", ".k.weight")):  # T5 does not scale its scores
                tensor *= 0.5
            elif name.endswith("relative_attention_bias.weight"):
                tensor *= 5
            elif name == "final_logits_bias":
                tensor += torch.linspace(-1, 1, tensor.shape[1])
    model.to(dtype).save_pretrained(directory)
    create_tokenizer(family in ENCODERS).save_pretrained(directory)
    return str(directory)


@cache
def create_tokenizer(is_wordpiece):
    """Return a tokenizer like BERT's, or like T5's."""
    if is_wordpiece:
        names, tokenizer = WORDPIECE_TOKENS, tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder, trainer_class = decoders.WordPiece(), trainers.WordPieceTrainer
        templates = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"
    else:
        names, tokenizer = METASPACE_TOKENS, tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer_class, templates = trainers.BpeTrainer, ("$A </s>", "$A </s> $B </s>")
    trainer = trainer_class(vocab_size=VOCAB_SIZE, special_tokens=names, show_progress=False)
    tokenizer.train_from_iterator([PROSE], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(*templates, [(names[BOS], BOS), (names[EOS], EOS)])
    roles = {"pad_token": PAD, "unk_token": UNK} | (
        {"sep_token": EOS, "cls_token": BOS, "mask_token": MASK} if is_wordpiece else {"eos_token": EOS}
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * is_wordpiece],
        **{role: names[token_id] for role, token_id in roles.items()},
    )
