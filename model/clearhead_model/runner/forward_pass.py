"""One forward pass, with its prompt logprobs and pooled vectors."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backends.base import AsyncBackend
from ..errors import ClearheadError
from ..models.encoder_outputs import pool_states
from ..models.transformer import Transformer
from ..upload import upload_integers
from .input_batch import InputBatch
from .io import PendingOutput, ScheduledRequest, TokenLogprobs
from .out_of_memory import run_in_blocks
from .request_state import RunnerRequest


class ForwardPass:
    """Creating it launches the forward pass. The other methods launch work on its result, and fill `pending`."""

    def __init__(
        self,
        model: Transformer[Any],
        async_backend: AsyncBackend | None,
        requests: Sequence[ScheduledRequest],
        states: dict[int, RunnerRequest],
        pending: PendingOutput,
    ) -> None:
        self.model, self.async_backend, self.requests, self.states = model, async_backend, requests, states
        self.pending, self.output = pending, pending.output
        self.chunk_states = [states[request.request_id] for request in requests]
        sliding_windows = list(dict.fromkeys(model.config.sliding_windows))
        self.batch = InputBatch([request.chunk for request in requests], sliding_windows, model.config.pair_offset)
        if any(map(self._needs_final_states, requests)):
            layer_count = model.config.count_layers(self.batch.stack) + 1  # one more completes the last layer
        else:
            layer_count = max(state.request.layer_count for state in self.chunk_states)
        self.hidden_states = model(self.batch, layer_count)

    def _needs_final_states(self, scheduled: ScheduledRequest) -> bool:
        if scheduled.max_token_count or scheduled.scored_positions:
            return True
        request = self.states[scheduled.request_id].request
        return self.batch.stack == "encoder" and bool(request.prompt or request.pooling)

    def score_prompts(self, max_logit_rows: int) -> None:
        request_ids: list[int] = []
        rows: list[int] = []
        targets: list[int] = []
        for request, first_row in zip(self.requests, self.batch.first_rows, strict=False):
            if positions := request.scored_positions:
                offset, inputs = first_row - request.chunk.start, self.states[request.request_id].request
                token_ids, shift = (inputs.source, 0) if self.batch.stack == "encoder" else (inputs.prompt, 1)
                request_ids += [request.request_id] * len(positions)
                rows += [position + offset for position in positions]
                targets += [token_ids[position + shift] for position in positions]
        if not rows:
            return
        if self.model.mask_transform:
            self.model.mask_transform.transform_rows(self.hidden_states, rows)

        def score_block(block: slice) -> None:
            logits = self.model.compute_logits(self.hidden_states, rows[block])
            (target_ids,) = upload_integers(logits.device, targets[block])
            self.compute_logprobs(request_ids[block], logits, target_ids, self.output.prompt_logprobs)

        run_in_blocks(score_block, request_ids, max_logit_rows, self.output.errors)

    @np.errstate(all="ignore")  # `_store_vector` reports values that are not finite
    def pool_sources(self) -> None:
        """On a CPU, NumPy pools: after a forward pass has evicted their code, torch's ops take twice as long."""
        vectors, first_rows, width = {}, self.batch.first_rows, self.model.config.hidden_size
        states = self.hidden_states.numpy() if (is_cpu := self.hidden_states.is_cpu) else self.hidden_states
        for state, start, stop in zip(self.chunk_states, first_rows, first_rows[1:], strict=False):
            if pooling := state.request.pooling:
                vectors[state.request.request_id] = pool_states(states[start:stop, :width], pooling)
        if is_cpu:
            for request_id, vector in vectors.items():
                self._store_vector(request_id, vector)
        elif vectors:
            downloaded = self.download_tensor(torch.cat(list(vectors.values())))
            sizes = {request_id: len(vector) for request_id, vector in vectors.items()}
            self.pending.callbacks.append(partial(self._store_vectors, sizes, downloaded))

    def download_tensor(self, tensor: Tensor) -> Tensor:
        """Return a host tensor that is valid in the callbacks of `pending`."""
        return tensor.to("cpu", non_blocking=self.async_backend is not None)

    def _store_vectors(self, sizes: dict[int, int], downloaded: Tensor) -> None:
        values, start = downloaded.numpy(), 0
        for request_id, size in sizes.items():
            self._store_vector(request_id, values[start : (start := start + size)])

    def _store_vector(self, request_id: int, vector: NDArray[np.float32]) -> None:
        self.output.pooled[request_id] = vector.copy()
        if not np.isfinite(vector).all():
            self.output.errors[request_id] = ClearheadError("the model produced a hidden state that is not finite")

    def compute_logprobs(
        self, request_ids: Sequence[int], logits: Tensor, token_ids: Tensor, destination: dict[int, list[TokenLogprobs]]
    ) -> None:
        top_counts = [self.states[request_id].request.logprobs for request_id in request_ids]
        results = self.model.backend.compute_logprobs(logits, token_ids, max(count or 0 for count in top_counts))
        all_ids, all_logprobs = map(self.download_tensor, results)

        def store_logprobs() -> None:
            for request_id, top_count, (_, *top_ids), (logprob, *top_logprobs) in zip(
                request_ids, top_counts, all_ids.tolist(), all_logprobs.tolist(), strict=True
            ):
                if top_count is None:
                    continue
                if math.isnan(logprob):
                    error = ClearheadError("the model produced a logit that is not a number")
                    self.output.errors.setdefault(request_id, error)
                top = [pair for pair in zip(top_ids[:top_count], top_logprobs, strict=False) if pair[0] >= 0]
                destination.setdefault(request_id, []).append(TokenLogprobs(logprob, top))

        self.pending.callbacks.append(store_logprobs)
