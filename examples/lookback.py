"""Stream a response with each token's lookback ratio: its attention on the context, as in Lookback Lens.

Requires a chat model. Usage: python examples/lookback.py [URL]
"""

import sys

from clearhead import Client

CONTEXT = "The lighthouse on Skerrow was kept by Ingrid Halvorsen from 1921 until the great storm of 1953."
QUESTION = "Who kept the lighthouse?"

client = Client(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000")
messages = [{"role": "user", "content": f"{CONTEXT}\n\n{QUESTION}"}]
query = {
    "spans": {"context": {"message": 0, "text": CONTEXT}},
    "group_cols": ["context", "output"],
    "combine_heads": "mean",
}
for event in client.generate(messages=messages, max_tokens=24, attention=query, stream=True):
    if event.token_ids:
        for row, (context, output, _other) in zip(event.attention.rows, event.attention.weights[0], strict=True):
            ratio = context / (context + output)  # `output` is the attention on the tokens generated so far
            print(f"{ratio:.3f} {'#' * round(20 * ratio):20} {row.label!r}")
