"""Apply penalties, logit biases, constraints and grammars to a batch of logits, on the device that holds them.

Every op is elementwise and no index repeats, so a row's result does not depend on the other rows.
"""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..upload import upload, upload_integers
from .constraints import TokenConstraints
from .sampler import Sampler

# Far below any biased logit, but finite: a row whose grammar or bans leave no other token still has one to sample.
BANNED_LOGIT = -1e20


def apply_penalties(logits: Tensor, samplers: Mapping[int, Sampler]) -> None:
    """Modify the rows of `logits` that are keys of `samplers`, in place."""
    if repeated_ids := {row: sampler.repeated_ids for row, sampler in samplers.items() if sampler.repeated_ids}:
        indices = upload_indices(repeated_ids, logits.device)
        per_row = np.array([samplers[row].params.repetition_penalty for row in repeated_ids], np.float32)
        penalties = upload(per_row.repeat([len(token_ids) for token_ids in repeated_ids.values()]), logits.device)
        values = logits[indices]
        logits[indices] = torch.where(values > 0, values / penalties, values * penalties)
    if offset_ids := {row: sampler.offset_ids for row, sampler in samplers.items() if sampler.offset_ids}:
        offsets = np.concatenate([samplers[row].offsets for row in offset_ids], dtype=np.float32)
        logits[upload_indices(offset_ids, logits.device)] += upload(offsets, logits.device)
    if constraints := {row: sampler.constraints for row, sampler in samplers.items() if sampler.constraints}:
        apply_constraints(logits, constraints)


def apply_constraints(logits: Tensor, constraints: Mapping[int, TokenConstraints]) -> None:
    banned_ids, forced_ids = {}, {}
    for row, row_constraints in constraints.items():
        if (token_id := row_constraints.forced_token_id) is not None:
            forced_ids[row] = [token_id]
        elif token_ids := row_constraints.list_banned_ids():
            banned_ids[row] = token_ids
    if banned_ids:
        indices = upload_indices(banned_ids, logits.device)
        logits[indices] = logits[indices].clamp_(max=BANNED_LOGIT)
    if forced_ids:
        rows, columns = upload_indices(forced_ids, logits.device)
        logits.index_fill_(0, rows, -torch.inf)
        logits[rows, columns] = logits.new_zeros(len(forced_ids))


def upload_indices(token_ids: Mapping[int, Sequence[int]], device: torch.device) -> tuple[Tensor, ...]:
    """Return the row and column indices of each row's `token_ids`."""
    rows = np.repeat(list(token_ids), [len(columns) for columns in token_ids.values()])
    return tuple(upload_integers(device, rows, np.concatenate(list(token_ids.values()))))


def apply_bitmasks(logits: Tensor, bitmasks: Mapping[int, NDArray[np.uint8]]) -> None:
    """In the rows that are keys of `bitmasks`, set the logit of each token whose bit is 0 to minus infinity."""
    (rows,) = upload_integers(logits.device, list(bitmasks))
    packed = upload(np.concatenate(list(bitmasks.values())), logits.device)
    unpacked = get_unpacking_table(logits.device).index_select(0, packed.int())
    is_forbidden = unpacked.view(torch.bool).view(len(bitmasks), -1)[:, : logits.shape[1]]
    logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(is_forbidden, -torch.inf))


@cache
def get_unpacking_table(device: torch.device) -> Tensor:
    """Return [256] int64. The 8 bytes of entry n are the inverted bits of n, least significant first."""
    return upload(np.unpackbits(~np.arange(256, dtype=np.uint8), bitorder="little").view(np.int64), device)
