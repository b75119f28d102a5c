"""Generate text from passages, then cite the passage that each sentence attends to most.

Requires a chat model. Usage: python examples/cite_sources.py [URL]
"""

import random
import re
import sys

from clearhead import Client

PASSAGES = {
    "bridge": "The Kessel bridge was built from red granite in 1884.",
    "library": "The Orlen library holds nine thousand old maps.",
    "market": "The Vantry market sells smoked eel every Friday.",
}
INSTRUCTION = "Rewrite the text in simple words."
MIN_WEIGHT = 0.1  # fraction of a sentence's attention; calibrate it for another model

client = Client(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000")
messages = [{"role": "user", "content": "\n".join([*PASSAGES.values(), "", INSTRUCTION])}]
generated_text = client.generate(messages=messages, max_tokens=64).text

# The mean of all heads is biased towards the first passage. Induction heads attend to the text that is being copied.
token_ids = random.Random(0).sample(range(1000, 30000), 50)
result = client.attention(prompt=token_ids * 2, stats=["induction"])
heads = [head for _, head in sorted(zip(result.stats["induction"], result.heads, strict=True))[-5:]]


def print_citations(output):
    # The spans omit the final punctuation: its row predicts the next sentence, and attends to the next passage.
    matches = re.finditer(r"(\S[^.!?\n]*)[.!?]*", output)
    sentences = {f"sentence {index}": match for index, match in enumerate(matches)}
    spans = {name: {"message": 0, "text": text} for name, text in PASSAGES.items()}
    spans |= {name: {"message": "output", "chars": match.span(1)} for name, match in sentences.items()}
    (weights,) = client.attention(
        messages=messages,
        output=output,
        heads=heads,
        spans=spans,
        group_rows=list(sentences),
        group_cols=list(PASSAGES),
        combine_heads="mean",
    ).weights
    for match, (*passage_weights, _other) in zip(sentences.values(), weights, strict=True):
        # Not renormalised over the passages: that would turn noise into a confident citation.
        weight, source = max(zip(passage_weights, PASSAGES, strict=True))
        print(f"{match[0]} [{source}, {weight:.0%}]" if weight >= MIN_WEIGHT else f"{match[0]} [no source]")


print_citations(generated_text)
