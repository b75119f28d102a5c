"""Sampling and logprobs on the logits' device, without synchronization."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...params import SamplingMetadata
from ...upload import upload


def sample_tokens(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> Tensor:
    row_max, token_ids = logits.max(-1, keepdim=True)
    if sampled_rows := [row for row in metadata if row.temperature]:
        temperature, top_k, top_p, min_p, uniform = upload(np.array(metadata, np.float32), logits.device).T[..., None]
        divisor = torch.where(temperature > 0, temperature, 1)
        weights = (logits - row_max).div_(divisor).exp_()  # [rows, vocab_size]; the maximum is 1
        if any(row.min_p for row in sampled_rows):
            weights.masked_fill_(weights < min_p, 0)
        if ranks := [row.top_k for row in sampled_rows if row.top_k < logits.shape[1] or row.top_p < 1]:
            weights.masked_fill_(logits < find_min_logit(logits, max(ranks), divisor, top_k.long(), top_p), 0)
        token_ids = torch.where(temperature > 0, select_token(weights, uniform), token_ids)
    return torch.where(row_max.isfinite(), token_ids, -1).flatten()


def find_min_logit(logits: Tensor, max_rank: int, divisor: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Return [rows, 1]: the minimum logit that passes top_k, then top_p. A filtered row keeps at most `max_rank`."""
    top_logits = logits.topk(max_rank).values
    weights = ((top_logits - top_logits[:, :1]) / divisor).exp()
    is_kept = top_logits >= top_logits.gather(1, top_k.clamp(max=max_rank) - 1)
    cumulative = (weights * is_kept).cumsum(-1)
    is_kept &= (cumulative - weights < top_p * cumulative[:, -1:]) | (top_p >= 1)
    min_logit = torch.where(is_kept, top_logits, top_logits[:, :1]).amin(-1, keepdim=True)
    return min_logit.masked_fill_((top_k > max_rank) & (top_p >= 1), -torch.inf)


def select_token(weights: Tensor, uniform: Tensor) -> Tensor:
    """Return [rows, 1]: the token at the quantile `uniform` of each row's weights."""
    # A GPU sums in no fixed order, so the cumulative sum may grow by a rounding error where the weight is 0.
    cumulative = weights.cumsum(-1).mul_(weights.sign())
    total = cumulative.amax(-1, keepdim=True)
    threshold = torch.minimum(uniform * total, torch.nextafter(total, torch.zeros_like(total)))
    return cumulative.gt_(threshold).argmax(-1, keepdim=True)


def compute_logprobs(logits: Tensor, token_ids: Tensor, top_count: int) -> tuple[Tensor, Tensor]:
    logprobs = logits.log_softmax(-1)
    top_logprobs, top_ids = logprobs.topk(top_count)
    ids = torch.cat([token_ids[:, None], top_ids.masked_fill_(top_logprobs == -torch.inf, -1)], 1)
    return ids, torch.cat([logprobs.gather(1, token_ids[:, None]), top_logprobs], 1)
