"""Execute the scheduler's steps on a model."""

from collections.abc import Sequence
from typing import Any

from ..backends.base import AsyncBackend, Capacity
from ..models.transformer import Transformer
from .capture_step import CaptureStep
from .forward_pass import ForwardPass
from .input_batch import SourceChunk
from .io import PendingOutput, ScheduledRequest, SchedulerOutput
from .out_of_memory import is_out_of_memory, run_in_blocks
from .request_state import RunnerRequest
from .sampling_step import SamplingStep
from .spec_decode import MAX_DRAFT_LENGTH, Speculator, append_draft


class ModelRunner:
    """A step is `update_requests`, `start_step`, `finish_step`, and `wait_for_output` on the result.

    Only the last two use the samplers. So with an asynchronous backend, a step can be started while the previous one
    runs, and finished once that step's tokens have reached the penalties and grammars.
    """

    def __init__(
        self, model: Transformer[Any], capacity: Capacity, vocab_size: int | None = None, speculates: bool = False
    ) -> None:
        """`vocab_size` is the tokenizer's, if the embedding has padding rows beyond it.

        `speculates` needs a backend that is synchronous and batch-invariant.
        """
        self._speculator = Speculator(model.config, capacity) if speculates else None
        self.max_tokens_per_step = 1 + MAX_DRAFT_LENGTH * speculates  # that a request generates
        self._drafts: dict[int, list[int]] = {}
        self.model, self.capacity, self.vocab_size = model, capacity, vocab_size or model.config.vocab_size
        self._async_backend = model.backend if isinstance(model.backend, AsyncBackend) else None
        self.is_asynchronous = self._async_backend is not None
        self._has_encoder = "encoder" in model.config.stacks
        self._states: dict[int, RunnerRequest] = {}
        self._requests: Sequence[ScheduledRequest] = ()
        self._forward_pass: ForwardPass | None = None
        self._pending = PendingOutput()

    def update_requests(self, step: SchedulerOutput) -> None:
        """Create the state of new requests, and free that of finished ones. A step without rows needs this too."""
        for request in step.new_requests:
            self._states[request.request_id] = RunnerRequest(request, self.vocab_size)
        for request_id in step.finished_request_ids:
            del self._states[request_id]

    def start_step(self, requests: Sequence[ScheduledRequest]) -> None:
        """Launch the forward pass. Sources have their own pass before it, whose outputs need no sampler."""
        if self._has_encoder:
            self._run_in_parts([request for request in requests if isinstance(request.chunk, SourceChunk)])
            requests = [request for request in requests if not isinstance(request.chunk, SourceChunk)]
        if self._speculator:
            self._drafts = drafts = self._speculator.select_drafts(requests, self._states)
            requests = [append_draft(request, drafts.get(request.request_id)) for request in requests]
        self._requests = requests
        try:
            self._forward_pass = self._launch_forward(requests) if requests else None
        except RuntimeError as error:  # `finish_step` retries in parts, which would renumber placeholders
            if self.is_asynchronous or not is_out_of_memory(error):
                raise

    def finish_step(self) -> PendingOutput:
        """Launch scoring, sampling and attention capture, and the downloads of their results."""
        pending = self._pending
        if self._forward_pass:
            self._compute_outputs(self._forward_pass)
        else:
            self._run_in_parts(self._requests)
        if self._speculator:
            self._speculator.record_output(pending.wait_for_output(), self._states)
            pending.output.draft_counts.update((request_id, len(draft)) for request_id, draft in self._drafts.items())
        self._requests, self._forward_pass, self._pending = (), None, PendingOutput()
        if self._async_backend:
            pending.synchronize = self._async_backend.record_event()
        return pending

    def _run_in_parts(self, requests: Sequence[ScheduledRequest]) -> None:
        """Run `requests` as one batch, or as several if the device is out of memory."""
        run_in_blocks(
            lambda block: self._compute_outputs(self._launch_forward(requests[block])),
            [request.request_id for request in requests],
            len(requests),
            self._pending.output.errors,
        )

    def _launch_forward(self, requests: Sequence[ScheduledRequest]) -> ForwardPass:
        return ForwardPass(self.model, self._async_backend, requests, self._states, self._pending)

    def _compute_outputs(self, forward_pass: ForwardPass) -> None:
        forward_pass.score_prompts(self.capacity.max_logit_rows)
        if forward_pass.batch.stack == "encoder":
            forward_pass.pool_sources()
        else:
            SamplingStep(forward_pass, self._drafts, self.vocab_size).sample_tokens(self.capacity.max_logit_rows)
        CaptureStep(forward_pass, self._drafts).capture_attention()
