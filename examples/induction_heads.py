"""Find the induction heads, which continue a repeated sequence, and measure the loss with them ablated.

Usage: python examples/induction_heads.py [URL]
"""

import random
import sys
from statistics import fmean

from clearhead import Client

client = Client(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000")
token_ids = random.Random(0).sample(range(1000, 30000), 50)
prompt = token_ids * 2  # only copying can predict the second half

result = client.attention(prompt=prompt, stats=["induction"])
top_heads = sorted(zip(result.stats["induction"], result.heads, strict=True), reverse=True)[:5]
for score, head in top_heads:
    print(f"head {head}: {score:.2f}")

for label, ablate in ("with", []), ("without", [head for _, head in top_heads]):
    logprobs = client.attention(prompt=prompt, heads=[], logprobs=0, ablate=ablate).logprobs
    print(f"loss on the second half {label} them: {-fmean(logprobs[len(token_ids) + 1 :]):.2f}")
