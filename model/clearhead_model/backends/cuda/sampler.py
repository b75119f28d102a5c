"""The launches that sample tokens and compute logprobs, and their scratch memory."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from .graph_runner import KernelLaunch
from .kernels.sampling import BLOCK_SIZE, GROUP_SIZE, METADATA_SIZE, group_maxima_kernel, logprobs_kernel, sample_kernel
from .tiles import round_up_block

ROW_WARPS = 16  # a row is one program, so it takes as many threads as reductions allow


class SamplingRecorder:
    def __init__(self, vocab_size: int, max_rows: int, device: torch.device) -> None:
        group_count = cdiv(vocab_size, GROUP_SIZE.value)
        self.max_groups = round_up_block(group_count)
        self.metadata = torch.empty(max_rows * METADATA_SIZE.value, device=device)
        self.group_maxima = torch.empty(max_rows, self.max_groups, device=device)
        self.candidate_groups = torch.empty(max_rows, self.max_groups, dtype=torch.int32, device=device)
        self.candidates = torch.empty(max_rows, group_count * GROUP_SIZE.value, device=device)

    def record_sampling(self, logits: Tensor, token_ids: Tensor) -> list[KernelLaunch]:
        return self._record_launches(sample_kernel, logits, metadata=self.metadata, token_ids=token_ids)

    def record_logprobs(self, logits: Tensor, token_ids: Tensor, ids: Tensor, logprobs: Tensor) -> list[KernelLaunch]:
        outputs = {"output_ids": ids, "output_logprobs": logprobs, "top_count": ids.shape[1] - 1}
        return self._record_launches(logprobs_kernel, logits, token_ids=token_ids, **outputs)

    def _record_launches(self, kernel: Any, logits: Tensor, **arguments: Any) -> list[KernelLaunch]:
        row_count, vocab_size = logits.shape
        shared = {
            "logits": logits,
            "group_maxima": self.group_maxima,
            "logit_stride": logits.stride(0),
            "vocab_size": vocab_size,
            "MAX_GROUPS": self.max_groups,
            "num_warps": ROW_WARPS,
        }
        scratch = {
            "candidate_groups": self.candidate_groups,
            "candidates": self.candidates,
            "CANDIDATE_STRIDE": self.candidates.stride(0),
        }
        return [
            KernelLaunch(group_maxima_kernel, (row_count, -(-vocab_size // BLOCK_SIZE.value)), shared),
            KernelLaunch(kernel, (row_count,), shared | scratch | arguments),
        ]
