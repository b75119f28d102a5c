"""Texts for the workloads that send strings: from a data file, or from the built-in prose."""

import json
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, count
from pathlib import Path

from .errors import LoadTestError
from .prose import TEXT

MAX_PARAGRAPH_WORDS = 120
SENTENCE_WORDS = range(5, 25)  # of the sentences that are taken from plain text


@dataclass(frozen=True)
class Corpus:
    text: str
    sentences: list[str]  # or questions
    paragraphs: list[str]


def split_text(text: str) -> Corpus:
    sentences = [sentence for sentence in re.split(r"(?<=[.?!]) ", text) if len(sentence.split()) in SENTENCE_WORDS]
    return Corpus(text, sentences, [" ".join(words) for words in batched(text.split(), MAX_PARAGRAPH_WORDS)])


def parse_squad(content: str) -> Corpus:
    entries = [entry for article in json.loads(content)["data"] for entry in article["paragraphs"]]
    return Corpus(
        "\n\n".join(entry["context"] for entry in entries),
        [question["question"] for entry in entries for question in entry["qas"]],
        [" ".join(entry["context"].split()[:MAX_PARAGRAPH_WORDS]) for entry in entries],
    )


def parse_sources(content: str) -> Corpus:
    sentences = [json.loads(line)["source"] for line in content.split("\n") if line.strip()]
    text = " ".join(sentences)
    return Corpus(text, sentences, split_text(text).paragraphs)


def load_corpus(path: Path | None) -> Corpus:
    if path is None:
        return split_text(TEXT)
    try:
        content = path.read_text(encoding="utf-8")
        if path.suffix == ".json":
            return parse_squad(content)
        return parse_sources(content) if path.suffix == ".jsonl" else split_text(" ".join(content.split()))
    except (ValueError, KeyError, TypeError) as error:
        raise LoadTestError(
            f"cannot parse {path} as SQuAD's .json, .jsonl with `source`, or text: {error!r}"
        ) from error


def generate_unique_texts(texts: Sequence[str]) -> Iterator[str]:
    """Yield `texts` in a fixed random order, endlessly. Later passes prepend their number, so no cache can hit."""
    order = list(dict.fromkeys(texts))
    if not order:
        raise LoadTestError("the data has no text of the length that the workload needs")
    random.Random(0).shuffle(order)
    for pass_index in count():
        yield from (f"{pass_index} {text}" if pass_index else text for text in order)
