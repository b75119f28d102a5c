"""Pass every head's attention map to BertViz, and save its page as bertviz.html.

Requires `pip install bertviz`. Usage: python examples/bertviz_view.py [URL]
"""

import sys
from pathlib import Path

import torch
from bertviz import head_view

from clearhead import Client

PROMPT = "The animal didn't cross the street because it was too tired"

client = Client(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000")
info = client.info()
result = client.attention(prompt=PROMPT)

# BertViz expects what transformers returns: for each layer, [batch, heads, rows, cols].
layers = torch.from_numpy(result.weights).unflatten(0, (info.layers, 1, info.heads))
page = head_view(tuple(layers), result.tokens, html_action="return")  # in a notebook, omit html_action
Path("bertviz.html").write_text(page.data, encoding="utf-8")
print(f"Wrote bertviz.html: {info.layers} layers of {info.heads} heads over {len(result.tokens)} tokens.")
