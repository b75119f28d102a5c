"""Attention capture: recompute the selected weights from the KV cache, and reduce them a block at a time.

`query` says what to capture, `blocks` and `plan` divide the work before it runs, and the collectors in `attention`,
`prompt_attention` and `stats` do it. Memory follows the response, never heads x tokens².
"""
