"""Sample the next tokens from a forward pass, and verify its drafts."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate

from torch import Tensor

from ..errors import ClearheadError
from .forward_pass import ForwardPass
from .out_of_memory import run_in_blocks
from .penalties import apply_bitmasks, apply_penalties
from .sampler import Sampler

MAX_MASK_SECONDS = 0.01  # of one request in one step, after which its remaining drafts are dropped


class SamplingStep:
    """A request's index is its rank among those that sample, which is also the index of its placeholder."""

    def __init__(self, forward: ForwardPass, drafts: Mapping[int, Sequence[int]], vocab_size: int) -> None:
        """`drafts` has the last tokens of some chunks, by request ID. IDs from `vocab_size` on are padding."""
        self.forward, self.output, self.drafts, self.vocab_size = forward, forward.output, drafts, vocab_size
        self.request_ids: list[int] = []
        self.rows: list[int] = []  # that predict each request's first token
        self.samplers: list[Sampler] = []
        self.needs_logprobs = False
        request_ids, rows, samplers = self.request_ids, self.rows, self.samplers
        for request, state, stop_row in zip(
            forward.requests, forward.chunk_states, forward.batch.first_rows[1:], strict=True
        ):
            if request.max_token_count and state.sampler is not None:
                request_ids.append(request.request_id)
                rows.append(stop_row - 1)
                samplers.append(state.sampler)
                if state.request.logprobs is not None:
                    self.needs_logprobs = True
        for index, request_id in enumerate(request_ids) if drafts else ():
            rows[index] -= len(drafts.get(request_id, ()))

    def sample_tokens(self, max_logit_rows: int) -> None:
        """With drafts, `max_logit_rows` must hold the rows of all requests and of all draft tokens."""
        run_in_blocks(self._sample_block, self.request_ids, max_logit_rows, self.output.errors)

    def _sample_block(self, block: slice) -> None:
        forward, request_ids, rows = self.forward, self.request_ids[block], self.rows[block]
        drafts = {
            index: self.drafts[request_id]
            for index, request_id in (enumerate(request_ids, block.start) if self.drafts else ())
            if request_id in self.drafts
        }
        draft_rows = [self.rows[index] + 1 + offset for index, draft in drafts.items() for offset in range(len(draft))]
        logits = forward.model.compute_logits(forward.hidden_states, rows + draft_rows)
        token_ids = self._sample_rows(
            logits[: len(rows)] if drafts else logits, request_ids, self.samplers[block], rows
        )
        if forward.async_backend:
            forward.async_backend.previous_token_ids[block] = token_ids
        if drafts:
            self._verify_drafts(logits[len(rows) :], drafts)

    def _verify_drafts(self, logits: Tensor, drafts: dict[int, Sequence[int]]) -> None:
        """Sample after each draft token that the previous row selected. `drafts` is by index, in the order of `logits`.

        One round samples one token of each request, so penalties and grammars advance as without drafts.
        """
        first_rows = dict(zip(drafts, accumulate(map(len, drafts.values()), initial=0), strict=False))
        request_ids, output = self.request_ids, self.forward.pending.wait_for_output()
        indices, offset = list(drafts), 0
        while indices := [
            index
            for index in indices
            if offset < len(drafts[index])
            and request_ids[index] not in output.errors
            and output.mask_seconds.get(request_ids[index], 0) < MAX_MASK_SECONDS
            and output.token_ids[request_ids[index]][offset:] == (drafts[index][offset],)
        ]:
            earlier_ids = {request_ids[index]: output.token_ids[request_ids[index]] for index in indices}
            self._sample_rows(
                logits[[first_rows[index] + offset for index in indices]],
                list(earlier_ids),
                [self.samplers[index] for index in indices],
                [self.rows[index] + 1 + offset for index in indices],
            )
            self.forward.pending.wait_for_output()
            for request_id, token_ids in earlier_ids.items():
                if output.errors.pop(request_id, None):  # it would void `token_ids`, and the next step repeats it
                    output.token_ids[request_id] = token_ids
                    del output.logprobs.get(request_id, [])[len(token_ids) :]
                else:
                    output.token_ids[request_id] = (*token_ids, *output.token_ids[request_id])
            offset += 1

    def _sample_rows(self, logits: Tensor, request_ids: list[int], samplers: list[Sampler], rows: list[int]) -> Tensor:
        """Return the token IDs, on the device."""
        forward, positions = self.forward, self.forward.batch.positions
        metadata = [sampler.get_metadata(positions[row]) for sampler, row in zip(samplers, rows, strict=True)]
        adjusted = logits[:, : self.vocab_size] if self.vocab_size < logits.shape[1] else logits
        if adjusting := {index: sampler for index, sampler in enumerate(samplers) if sampler.adjusts_logits}:
            adjusted = adjusted.clone() if self.needs_logprobs else adjusted
            self._adjust_logits(adjusted, request_ids, adjusting)
        token_ids = forward.model.backend.sample_tokens(adjusted, metadata)
        downloaded = forward.download_tensor(token_ids)
        forward.pending.callbacks.append(partial(self._store_token_ids, request_ids, downloaded, adjusting))
        if self.needs_logprobs:  # of the unmodified distribution
            forward.compute_logprobs(request_ids, logits, token_ids.clamp(min=0), self.output.logprobs)
        return token_ids

    def _adjust_logits(self, logits: Tensor, request_ids: Sequence[int], samplers: dict[int, Sampler]) -> None:
        """Apply the penalties, biases and grammars of `samplers`, whose keys are rows, in place."""
        apply_penalties(logits, samplers)
        bitmasks, mask_seconds = {}, self.output.mask_seconds
        for row, sampler in samplers.items():
            try:
                if sampler.grammar is not None:
                    bitmasks[row] = sampler.grammar.compute_bitmask()
                    mask_seconds[request_ids[row]] = (
                        mask_seconds.get(request_ids[row], 0) + sampler.grammar.mask_seconds
                    )
            except Exception as error:
                self.output.errors[request_ids[row]] = error
        if bitmasks:
            apply_bitmasks(logits, bitmasks)

    def _store_token_ids(self, request_ids: Sequence[int], downloaded: Tensor, samplers: dict[int, Sampler]) -> None:
        token_ids, errors = downloaded.tolist(), self.output.errors
        self.output.token_ids.update(zip(request_ids, zip(token_ids), strict=True))
        if min(token_ids) < 0:
            for request_id, token_id in zip(request_ids, token_ids, strict=True):
                if token_id < 0:
                    errors.setdefault(request_id, ClearheadError("the model produced no finite logit to sample from"))
        for row, sampler in samplers.items():
            try:
                if request_ids[row] not in errors:
                    sampler.accept_token(token_ids[row])
            except Exception as error:  # from the grammar
                errors[request_ids[row]] = error
