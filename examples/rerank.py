"""Rank passages by the attention from a question's tokens to theirs, without generating.

Usage: python examples/rerank.py [URL]
"""

import random
import sys

from clearhead import Client

PASSAGES = {
    "tides": "Tides rise and fall because the Moon pulls on the oceans.",
    "bread": "Yeast gives off carbon dioxide, which puffs up the dough.",
    "trains": "The first railway opened in the north of England in 1825.",
    "bees": "Bees tell each other where flowers are by dancing in the hive.",
}
QUESTIONS = ["What moves the sea?", "How do insects share directions?", "When did trains start running?"]

client = Client(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000")

# The mean of all heads depends mostly on position. Induction heads attend by content.
token_ids = random.Random(0).sample(range(1000, 30000), 50)
result = client.attention(prompt=token_ids * 2, stats=["induction"])
heads = [head for _, head in sorted(zip(result.stats["induction"], result.heads, strict=True))[-5:]]

for question in QUESTIONS:
    *weights, _other = client.attention(
        prompt="\n".join(["Passages:", *PASSAGES.values(), f"Question: {question}"]),
        heads=heads,
        spans={name: {"text": text} for name, text in (PASSAGES | {"question": question}).items()},
        group_rows=["question"],
        group_cols=list(PASSAGES),
        combine_heads="mean",
    ).weights[0, 0]
    ranking = sorted(zip(weights, PASSAGES, strict=True), reverse=True)
    print(question, ", ".join(f"{name} {weight / sum(weights):.0%}" for weight, name in ranking))
