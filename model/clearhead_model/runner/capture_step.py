"""Run the attention collectors of a forward pass's requests."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from ..backends.base import AsyncBackend
from ..capture.attention import GenerationCollector
from ..capture.output import AttentionOutput
from ..capture.prompt_attention import PromptCollector
from .forward_pass import ForwardPass
from .io import ScheduledRequest
from .out_of_memory import run_in_blocks


class CaptureStep:
    def __init__(self, forward: ForwardPass, drafts: Mapping[int, Sequence[int]]) -> None:
        """`drafts` must have been verified."""
        self.forward, self.output, self.drafts = forward, forward.output, drafts

    def capture_attention(self) -> None:
        can_fuse_spans = self.forward.async_backend and self.forward.model.config.architecture == "decoder"
        span_collectors: dict[int, GenerationCollector] = {}  # by chunk index
        for chunk_index, state in enumerate(self.forward.chunk_states):
            if (collector := state.collector) is None:
                continue
            request = self.forward.requests[chunk_index]
            if can_fuse_spans and isinstance(collector, GenerationCollector) and collector.fused_spans:
                if request.max_token_count:
                    span_collectors[chunk_index] = collector
                continue
            try:
                self._run_collector(chunk_index, request)
            except Exception as error:  # out of memory too: it fails this request only
                self.output.errors[request.request_id] = error.with_traceback(None)
        if self.forward.async_backend and span_collectors:
            self._capture_span_sums(self.forward.async_backend, span_collectors)

    def _run_collector(self, chunk_index: int, request: ScheduledRequest) -> None:
        state, block_size = self.forward.states[request.request_id], self.forward.model.backend.attention_block_size
        compute_weights = partial(self.forward.model.backend.compute_attention_weights, chunk_index)
        if isinstance(collector := state.collector, GenerationCollector):
            for position in self._list_sampled_positions(request):
                tensors = collector.collect_row(compute_weights, position, block_size)
                downloaded = [self.forward.download_tensor(tensor) for tensor in tensors]
                self.forward.pending.callbacks.append(partial(self._store_row, request.request_id, downloaded))
        elif collector and request.block_indices:
            for index in request.block_indices:
                collector.collect_block(compute_weights, state.blocks[index], block_size)
            if request.block_indices.stop < len(state.blocks):
                return
            if isinstance(collector, PromptCollector):
                self.output.attention[request.request_id] = (collector.output,)
            else:
                self.output.statistics[request.request_id] = collector.output

    def _list_sampled_positions(self, request: ScheduledRequest) -> range:
        """Return the positions that predicted the step's tokens."""
        draft = self.drafts.get(request.request_id, ())
        start = request.chunk.stop - 1 - len(draft)
        token_count = (
            len(self.output.token_ids.get(request.request_id, ())) if draft else min(request.max_token_count, 1)
        )
        return range(start, start + token_count)

    def _store_row(self, request_id: int, downloaded: Sequence[Tensor]) -> None:
        # An asynchronous download is in pinned memory, which a long response must not hold.
        tensors = [tensor.clone() for tensor in downloaded] if self.forward.async_backend else downloaded
        attention = self.output.attention
        attention[request_id] = (*attention.get(request_id, ()), AttentionOutput.from_tensors(tensors))

    def _capture_span_sums(self, backend: AsyncBackend, collectors: dict[int, GenerationCollector]) -> None:
        """Sum the last row of every chunk in `collectors` over its spans, in one kernel and one download."""
        items, batch = list(collectors.items()), self.forward.batch
        request_ids = [self.forward.requests[chunk_index].request_id for chunk_index in collectors]

        def sum_block(block: slice) -> None:
            sums = backend.sum_attention_spans({index: collector.fused_spans for index, collector in items[block]})
            self.forward.pending.callbacks.append(partial(store_rows, block, self.forward.download_tensor(sums)))

        def store_rows(block: slice, sums: Tensor) -> None:
            for request_id, (index, collector), values in zip(
                request_ids[block], items[block], sums.numpy(), strict=True
            ):
                position = batch.positions[batch.first_rows[index + 1] - 1]
                self.output.attention[request_id] = (collector.reduce_span_sums(values, position),)

        run_in_blocks(sum_block, request_ids, len(request_ids), self.output.errors)
