"""A small Marian tokenizer, trained on the standard library's documentation."""

import io
import json
from pydoc_data.topics import topics

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

TRAINING_TEXTS = {"source.spm": topics["assignment"], "target.spm": topics["calls"].replace("ti", "té")}


def create_marian_tokenizer(directory):
    """Return the vocabulary size. As in real checkpoints, vocab.json omits some pieces of the models."""
    pieces = set()
    for name, text in TRAINING_TEXTS.items():
        model = io.BytesIO()
        SentencePieceTrainer.train(
            sentence_iterator=iter(text.splitlines()), model_writer=model, vocab_size=200, num_threads=1, minloglevel=2
        )
        (directory / name).write_bytes(model.getvalue())
        pieces.update(SentencePieceProcessor(model_proto=model.getvalue()).id_to_piece(list(range(3, 200))))
    names = ["</s>", "<unk>", *sorted(pieces - {"▁object", "x"}), ">>fr<<", "<pad>"]
    (directory / "vocab.json").write_text(json.dumps({name: token_id for token_id, name in enumerate(names)}))
    (directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "MarianTokenizer"}))
    return len(names)
