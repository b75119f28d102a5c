"""The scheduler's state of a request, and of the group of requests that one call submits."""

import hashlib
from array import array
from collections.abc import Sequence

from clearhead_model.capture.blocks import Block
from clearhead_model.capture.plan import PromptCapture
from clearhead_model.config import PAGE_SIZE, ModelConfig, count_pages
from clearhead_model.params import FinishReason
from clearhead_model.runner.input_batch import Chunk, EncodedSource
from clearhead_model.runner.io import ModelRunnerOutput, NewRequest, ScheduledRequest, TokenLogprobs

from .request import EngineOutput, EngineRequest
from .source_state import SourceState

MAX_ESTIMATED_TOKENS = 256  # `max_tokens` is only an upper bound, and often a loose one


class RequestGroup:
    """Its requests have consecutive IDs from `group_id`, share one fair share, and prefill in order."""

    def __init__(self, group_id: int, tenant: int, arrival_time: float) -> None:
        self.group_id, self.tenant, self.arrival_time = group_id, tenant, arrival_time
        self.waiting: list[RequestState] = []  # by request ID
        self.running: dict[RequestState, None] = {}
        self.prefilling: dict[RequestState, None] = {}  # running, with a source or a prompt still to be scheduled
        self.last_admitted: RequestState | None = None  # while it is running
        self.is_paused = False


class RequestState:
    """Scheduling advances the counters, so they include the step that is in flight.

    Tokens, positions, blocks and `page_table` are the decoder's. `source` has those of the encoder, which runs first.
    """

    def __init__(self, request_id: int, request: EngineRequest, group: RequestGroup, config: ModelConfig) -> None:
        self.request_id, self.request, self.group, self.tenant = request_id, request, group, request.tenant
        self.request_index = request_id - group.group_id
        self.interventions, self.stop_token_ids = request.interventions, request.sampling_params.stop_token_ids
        capture, cache_key = request.capture, b"%d %b" % (request.tenant, request.interventions.cache_key)
        blocks = capture.blocks if isinstance(capture, PromptCapture) else ()
        captures_source = capture is not None and capture.head_table.kind == "encoder"
        stack_layer_count = config.count_layers("decoder" if request.prompt else "encoder")
        self.layer_count = (
            capture.head_table.layer_count if capture and request.task == "capture" else stack_layer_count
        )
        self.cache_layer_count = min(self.layer_count, stack_layer_count)  # that it writes to `page_table`
        self.source = SourceState(request, blocks if captures_source else (), cache_key) if request.source else None
        self.encoded_source: EncodedSource | None = None
        self.blocks: Sequence[Block] = () if captures_source else blocks
        self.token_ids = list(request.prompt)  # ends with a placeholder while a step samples the next token
        self.page_table: tuple[int, ...] = ()  # empty unless the request is running
        self.num_computed_tokens = self.num_output_tokens = self.num_read_blocks = self.preemption_count = 0
        self.num_scored_tokens = 0 if request.scores_prompt else len(request.prompt) - 1
        self.max_computed_tokens = len(request.prompt) + max(request.max_tokens - 1, 0)
        self.num_cached_tokens: int | None = None  # set when it first runs
        self.is_decoding = False  # whether a decode row can be scheduled now
        self.awaits_output = False  # of a step that may generate several tokens, or that leaves nothing to schedule
        self.prefill_steps = self.decode_cost = self.decode_key_cost = 0.0  # set by `CostModel`
        self.last_token_time = group.arrival_time
        self._page_hashes = [self.source.page_hashes[0] if self.source and request.prompt else cache_key]

    @property
    def is_prefilled(self) -> bool:
        return self in self.group.running and self not in self.group.prefilling

    @property
    def pending_source(self) -> SourceState | None:
        """The source, if the request's next chunk is the encoder's."""
        return self.source if self.source and not self.source.is_encoded else None

    @property
    def page_ids(self) -> tuple[int, ...]:
        return self.source.page_table + self.page_table if self.source else self.page_table

    @property
    def required_page_count(self) -> int:
        return count_pages(len(self.token_ids)) + (self.source.page_count if self.source else 0)

    @property
    def first_required_position(self) -> int:
        """Rows from here on must be computed even if their pages are cached."""
        position = len(self.token_ids) - 1
        if self.num_read_blocks < len(self.blocks):
            position = min(position, self.blocks[self.num_read_blocks].start)
        return (
            min(position, self.num_scored_tokens) if self.num_scored_tokens < len(self.request.prompt) - 1 else position
        )

    @property
    def remaining_steps(self) -> float:
        """An estimate."""
        return self.prefill_steps + max(1, min(self.request.max_tokens - self.num_output_tokens, MAX_ESTIMATED_TOKENS))

    def get_page_hash(self, page_index: int) -> bytes:
        """Return a hash of everything that the contents of the page at `page_index` depend on."""
        for index in range(len(self._page_hashes) - 1, page_index + 1):
            token_ids = array("i", self.token_ids[index * PAGE_SIZE : (index + 1) * PAGE_SIZE])
            self._page_hashes.append(hashlib.sha256(self._page_hashes[-1] + token_ids.tobytes()).digest())
        return self._page_hashes[page_index + 1]

    def create_new_request(self) -> NewRequest:
        request = self.request
        return NewRequest(
            request_id=self.request_id,
            prompt=request.prompt,
            interventions=request.interventions,
            layer_count=self.layer_count,
            sampling_params=request.sampling_params if request.task == "generate" else None,
            grammar=request.grammar,
            logprobs=request.logprobs,
            capture=request.capture,
            source=request.source,
            pooling=request.pooling,
        )

    def schedule_decode(self, placeholder: int, max_token_count: int) -> ScheduledRequest:
        """Advance by one row. `placeholder` stands for the first token that the step generates."""
        token_ids, start = self.token_ids, self.num_computed_tokens
        self.num_computed_tokens = stop = start + 1
        self.is_decoding = stop < self.max_computed_tokens
        if max_token_count > 1 and (max_token_count := min(max_token_count, self.max_computed_tokens - start)) > 1:
            # The next position is unknown until the output arrives.
            self.is_decoding, self.awaits_output = False, True
        chunk = Chunk((token_ids[start],), start, self.page_table, self.interventions, self.encoded_source)
        token_ids.append(placeholder)
        return ScheduledRequest(self.request_id, chunk, max_token_count, stop, self.preemption_count)

    def schedule_prefill(self, row_count: int, block_count: int, placeholder: int) -> ScheduledRequest:
        """Advance by `row_count` rows. If they are the last and a token is sampled, `placeholder` stands for it."""
        request, start = self.request, self.num_computed_tokens
        if source := self.pending_source:
            scheduled = source.schedule_chunk(self.request_id, block_count, self.preemption_count)
            if source.is_encoded and not request.prompt:
                del self.group.prefilling[self]
                self.awaits_output = True
            return scheduled
        self.num_computed_tokens = stop = start + row_count
        chunk = Chunk(self.token_ids[start:stop], start, self.page_table, self.interventions, self.encoded_source)
        block_indices = range(self.num_read_blocks, self.num_read_blocks + block_count)
        scored_positions = range(self.num_scored_tokens, min(stop, len(request.prompt) - 1))
        self.num_read_blocks += block_count
        self.num_scored_tokens += len(scored_positions)
        if self.num_read_blocks < len(self.blocks):  # queries last for one step, so unread rows are computed again
            self.num_computed_tokens = min(stop, self.blocks[self.num_read_blocks].start)
        if is_last := self.num_computed_tokens == len(self.token_ids):
            del self.group.prefilling[self]
        self.is_decoding = is_last and stop < self.max_computed_tokens
        if samples_token := is_last and request.task == "generate":
            self.token_ids.append(placeholder)
        return ScheduledRequest(
            request_id=self.request_id,
            chunk=chunk,
            max_token_count=int(samples_token),
            num_computed_tokens=self.num_computed_tokens,
            preemption_count=self.preemption_count,
            scored_positions=scored_positions,
            block_indices=block_indices,
        )

    def append_inner_token(self, scheduled: ScheduledRequest, output: ModelRunnerOutput) -> EngineOutput | None:
        """The fast path of `update_from_output`, for a decode row that neither fills a page nor ends the request.

        Return None, and change nothing, for any other chunk.
        """
        request_id, stop = self.request_id, scheduled.num_computed_tokens
        is_decode = scheduled.max_token_count == 1 and scheduled.chunk.start == stop - 1 and self.num_output_tokens
        if not (is_decode and stop % PAGE_SIZE and stop < self.max_computed_tokens):
            return None
        (token_id,) = token_ids = output.token_ids[request_id]
        if token_id in self.stop_token_ids:
            return None
        self.token_ids[stop] = token_id
        self.num_output_tokens += 1
        logprobs, attention = output.logprobs.get(request_id, ()), output.attention.get(request_id, ())
        return EngineOutput(self.request_index, token_ids, logprobs, attention, self.num_cached_tokens or 0)

    def update_from_output(self, scheduled: ScheduledRequest, output: ModelRunnerOutput) -> EngineOutput | None:
        """Return None if the step produced nothing for the caller."""
        request_id, request, stop = self.request_id, self.request, scheduled.num_computed_tokens
        token_ids, attention = output.token_ids.get(request_id, ()), output.attention.get(request_id, ())
        logprobs: Sequence[TokenLogprobs] = output.logprobs.get(request_id, ())
        prompt_logprobs = output.prompt_logprobs.get(request_id, ())
        statistics = output.statistics.get(request_id)
        finish_reason: FinishReason | None = None
        count = 0
        for token_id in token_ids:
            count += 1
            if token_id in self.stop_token_ids:
                finish_reason = "length" if self._is_eos_forced(self.num_output_tokens + count - 1) else "stop"
            elif self.num_output_tokens + count == request.max_tokens:
                finish_reason = "length"
            else:
                continue
            token_ids, logprobs, attention = token_ids[:count], logprobs[:count], attention[:count]
            break
        if count:
            self.token_ids[stop : stop + 1] = token_ids
            self.num_output_tokens += count
            if scheduled.max_token_count > 1:
                self._resume_decoding(scheduled, count)
        elif stop == self.max_computed_tokens:
            finish_reason = "length"
        elif not (prompt_logprobs or attention or statistics):
            return None
        request_index, num_cached_tokens = self.request_index, self.num_cached_tokens or 0
        return EngineOutput(
            request_index, token_ids, logprobs, attention, num_cached_tokens, finish_reason, prompt_logprobs, statistics
        )

    def build_source_output(self, output: ModelRunnerOutput) -> EngineOutput | None:
        """Return what the source's last chunk produced for the caller, if anything."""
        request_id = self.request_id
        attention, statistics = output.attention.get(request_id, ()), output.statistics.get(request_id)
        if self.request.prompt and not (attention or statistics):
            return None
        return EngineOutput(
            request_index=self.request_index,
            attention=attention,
            finish_reason=None if self.request.prompt else "length",
            prompt_logprobs=output.prompt_logprobs.get(request_id, ()),
            statistics=statistics,
            pooled=output.pooled.get(request_id),
        )

    def _is_eos_forced(self, output_index: int) -> bool:
        params = self.request.sampling_params
        return params.forced_eos_token_id is not None and output_index == params.forced_eos_index

    def _resume_decoding(self, scheduled: ScheduledRequest, token_count: int) -> None:
        self.awaits_output = False
        if scheduled.preemption_count == self.preemption_count:
            self.num_computed_tokens += token_count - 1
            self.is_decoding = True
