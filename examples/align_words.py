"""Translate a sentence, align its words by cross-attention, and draw the result as alignment.png.

Requires `clearhead serve google-t5/t5-small` and matplotlib. Usage: python examples/align_words.py [URL [PAIRS.jsonl]]

Given a file, it also prints the alignment error rate. Each line is {"source", "target", "links"}: English, French, and
links such as "1-1 2p3" between words that count from 1, where "-" is a sure link and "p" a possible one.
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from clearhead import Client

SENTENCE = "My Italian neighbour sold his red car last week."
PREFIX = "translate English to French: "
# Selected greedily on the first TUNING_PAIR_COUNT pairs of the Hansards test data: see README.md.
HEADS = ["cross.0.1", "cross.2.6", "cross.0.3", "cross.1.4"]
TUNING_PAIR_COUNT = 56

client = Client(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000")


def compute_word_weights(source, target):
    """Return [target words, source words]. Without `predicting`, a row is the one that has its token as the input."""
    (weights,) = client.attention(
        prompt=PREFIX + source,
        output=target,
        heads=HEADS,
        rows="output",
        group_rows="word",
        group_cols="word",
        combine_heads="mean",
    ).weights
    return weights[: len(target.split()), len(PREFIX.split()) :][:, : len(source.split())]  # no prefix and no EOS


def find_links(weights):
    """Return the (source index, target index) of the words that are each other's argmax."""
    best_rows = weights.argmax(axis=0)
    return {(col, row) for row, col in enumerate(weights.argmax(axis=1).tolist()) if best_rows[col] == row}


def draw_alignment(source, target, weights, links):
    figure = Figure(figsize=(7, 6), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(weights, cmap="Blues", vmin=0), label="mean cross-attention", shrink=0.6)
    axes.scatter(*zip(*links, strict=True), color="darkorange", edgecolors="white", label="link")
    axes.set_xticks(range(weights.shape[1]), source.split(), rotation=45, ha="left", rotation_mode="anchor")
    axes.set_yticks(range(weights.shape[0]), target.split())
    axes.xaxis.tick_top()
    figure.legend(loc="outside lower right")
    figure.savefig("alignment.png")


def parse_links(text, separator):
    pairs = (link.split(separator) for link in text.split() if separator in link)
    return {(int(source_number) - 1, int(target_number) - 1) for source_number, target_number in pairs}


def count_matches(pair):
    """Return the numerator and the denominator of one pair, in AER = 1 - (|A & S| + |A & P|) / (|A| + |S|)."""
    links = find_links(compute_word_weights(pair["source"], pair["target"]))
    sure_links = parse_links(pair["links"], "-")
    possible_links = sure_links | parse_links(pair["links"], "p")
    return len(links & sure_links) + len(links & possible_links), len(links) + len(sure_links)


def print_error_rates(path):
    counts = [count_matches(json.loads(line)) for line in path.read_bytes().splitlines() if line.strip()]
    parts = {"all": counts, "first": counts[:TUNING_PAIR_COUNT], "last": counts[TUNING_PAIR_COUNT:]}
    for label, part in parts.items() if parts["last"] else [("all", counts)]:
        match_count, link_count = map(sum, zip(*part, strict=True))
        print(f"alignment error rate, {label} {len(part)} pairs: {1 - match_count / link_count:.3f}")


translation = client.generate(prompt=PREFIX + SENTENCE, max_tokens=64).text
word_weights = compute_word_weights(SENTENCE, translation)
word_links = find_links(word_weights)
for source_index, target_index in sorted(word_links):
    print(SENTENCE.split()[source_index], "->", translation.split()[target_index])
draw_alignment(SENTENCE, translation, word_weights, word_links)
print("Wrote alignment.png.")
if sys.argv[2:]:
    print_error_rates(Path(sys.argv[2]))
