"""Tokenize each prompt of a generation request, and estimate the memory that its completions need."""

from dataclasses import dataclass, replace
from functools import cached_property

from clearhead_model.capture.plan import GenerationCapture, build_head_table
from clearhead_model.capture.query import AttentionQuery
from clearhead_model.config import PAGE_SIZE

from ..errors import RequestError
from ..grammar.cost import estimate_matcher_bytes
from ..protocol.native import AttentionOptions
from ..text.offsets import TokenizedText
from .attention_output import GenerationAttentionPlan
from .generation_request import GenerationRequest
from .inputs import InputProcessor
from .outputs import MAX_PENDING_ROWS
from .queries import create_span_columns, get_map_names, select_heads
from .sizes import (
    ECHOED_TOKEN_BYTES,
    EVENT_BYTES,
    LABEL_BYTES,
    LOGIT_BIAS_BYTES,
    MATCHER_TOKEN_BYTES,
    NGRAM_TOKEN_BYTES,
    PROMPT_TOKEN_BYTES,
    SEQUENCE_BYTES,
    TOKEN_BYTES,
    check_position_cost,
    check_value_count,
    estimate_encoding_bytes,
    estimate_logprob_bytes,
)
from .spans import SpanTable

MAX_BACKLOG, MAX_BACKLOG_VALUES = 256, 1 << 18  # a stream pauses with this many unread outputs, or attention values
STREAMED_VALUE_BYTES = 32  # as an array, as JSON, and in the socket's buffer
JSON_VALUE_BYTES = 10
VALUES_PER_SPAN = 16  # every event repeats the spans, and each is as large as this many values


@dataclass(frozen=True)
class ProcessedPrompt:
    prompt: TokenizedText
    max_tokens: int
    attention: GenerationAttentionPlan | None
    max_backlog: int  # of unread outputs, for each completion
    event_bytes: int  # of each streamed event
    prompt_event_bytes: int  # that the first event adds
    response_bytes: int  # of all its completions


class GenerationPlanner:
    """What the prompts of a request have in common is computed once."""

    def __init__(self, inputs: InputProcessor, request: GenerationRequest) -> None:
        self.inputs, self.request = inputs, request
        self._matcher_bytes: dict[int, int] = {}  # by max_tokens, rounded up to a power of two
        self._token_bytes = TOKEN_BYTES + (NGRAM_TOKEN_BYTES if inputs.generation_config.no_repeat_ngram_size else 0)
        if request.echo and inputs.decoder_prompt:
            raise RequestError(
                "echo is not supported: the model is an encoder-decoder, whose output does not continue its prompt; "
                "to score a target, send prompt, output and logprobs to /attention",
                "echo",
            )

    def plan_prompt(self, index: int) -> ProcessedPrompt:
        request, options, inputs, limits = self.request, self.request.options, self.inputs, self.inputs.limits
        param, sequence_count = request.get_prompt_param(index), request.sequence_count
        prompt = inputs.tokenize_prompt(request.prompts[index], param)
        length = len(prompt.ids)
        min_tokens = options.min_tokens or 0
        if (max_tokens := options.max_tokens) is None:
            inputs.check_context_length(length, param, min_tokens, "min_tokens")
            max_tokens = max(min_tokens, self._select_max_tokens(inputs.count_decoder_tokens(length)))
        inputs.check_context_length(length, param, max_tokens, options.max_tokens_param)
        attention, max_backlog, event_values = None, MAX_BACKLOG, 0
        sequence_bytes, shared_bytes = 0, length * PROMPT_TOKEN_BYTES
        if options.attention is not None:
            attention = self._plan_attention(options.attention, prompt, max_tokens)
            query, span_count = attention.capture.query, len(attention.spans.ranges)
            decoder_length = inputs.count_decoder_tokens(length)
            key_count = query.count_keys(decoder_length + max_tokens - 1)
            check_position_cost(inputs.config, query, key_count, "attention.heads")
            row_values = check_value_count(limits, query, 1, key_count, "JSON", "attention")
            if request.is_streamed:
                event_values = row_values + query.map_count + VALUES_PER_SPAN * span_count
                max_backlog = max(1, min(MAX_BACKLOG, MAX_BACKLOG_VALUES // event_values))
                buffered_count = min(max(2 * max_backlog, MAX_PENDING_ROWS), max_tokens)
                sequence_bytes += buffered_count * event_values * STREAMED_VALUE_BYTES
            else:
                if options.max_tokens is None:
                    max_tokens = max(
                        1, min_tokens, min(max_tokens, limits.json_values // (row_values * sequence_count))
                    )
                    key_count = query.count_keys(decoder_length + max_tokens - 1)
                check_value_count(limits, query, max_tokens * sequence_count, key_count, "JSON", "attention")
                sequence_bytes += 8 * row_values * max_tokens
                shared_bytes += estimate_encoding_bytes(row_values * max_tokens) if index == 0 else 0
            sequence_bytes += 2 * (length + max_tokens + span_count) * LABEL_BYTES
            shared_bytes += query.estimate_column_bytes(key_count + PAGE_SIZE)
        prompt_logprob_bytes = estimate_logprob_bytes(length, request.logprobs) if request.scores_prompt else 0
        sequence_bytes += SEQUENCE_BYTES + len(options.logit_bias) * LOGIT_BIAS_BYTES
        sequence_bytes += (
            length * TOKEN_BYTES + max_tokens * self._token_bytes + self._estimate_matcher_bytes(max_tokens)
        )
        sequence_bytes += estimate_logprob_bytes(max_tokens, request.logprobs) + prompt_logprob_bytes
        has_prompt_event = attention is not None or request.echo
        return ProcessedPrompt(
            prompt,
            max_tokens,
            attention,
            max_backlog,
            event_bytes=EVENT_BYTES
            + estimate_logprob_bytes(1, request.logprobs) // 4
            + event_values * JSON_VALUE_BYTES,
            prompt_event_bytes=length * ECHOED_TOKEN_BYTES + prompt_logprob_bytes // 4 if has_prompt_event else 0,
            response_bytes=shared_bytes + sequence_bytes * request.n,
        )

    @cached_property
    def _shared_capture(self) -> tuple[GenerationCapture, list[str]]:
        """The capture without its columns, and the names of its maps: both depend on the heads alone."""
        options, config = self.request.options.attention, self.inputs.config
        assert options is not None
        heads = select_heads(config, options, "attention.")
        if config.get_attention_kind(heads[0][0]) == "encoder":
            raise RequestError(
                "encoder heads have no row for a generated token: choose cross or decoder heads, or use /attention",
                "attention.heads",
            )
        query = AttentionQuery(heads, (), None, options.combine_heads, options.top_cols)
        return GenerationCapture(query, build_head_table(query, config)), get_map_names(config, query)

    def _plan_attention(
        self, options: AttentionOptions, prompt: TokenizedText, max_tokens: int
    ) -> GenerationAttentionPlan:
        capture, map_names = self._shared_capture
        sequence = self.inputs.create_sequence(prompt)
        spans = SpanTable(options.spans, sequence, sequence.output_start + max_tokens, "attention.spans")
        axes = sequence.get_axes(capture.head_table.kind, spans.token_count)
        column_names = options.group_cols if isinstance(options.group_cols, list) else []
        if column_names or axes.source_length:
            columns = create_span_columns(spans, column_names, axes, "attention.group_cols") if column_names else None
            capture = replace(capture, query=replace(capture.query, columns=columns, source_length=axes.source_length))
        return GenerationAttentionPlan(capture, map_names, spans, column_names)

    def _select_max_tokens(self, decoder_length: int) -> int:
        """Return the default, reduced to what fits in the context and in half of the memory for a response."""
        request, limits = self.request, self.inputs.limits
        token_bytes = self._token_bytes + estimate_logprob_bytes(1, request.logprobs)
        token_bytes += 0 if request.options.json_schema is None else MATCHER_TOKEN_BYTES
        memory_bound = limits.answer_bytes // (2 * request.sequence_count) // token_bytes
        default = request.default_max_tokens or limits.context
        if request.uses_checkpoint_length:
            default = self.inputs.generation_config.max_tokens or default
        return max(1, min(default, limits.context - decoder_length, memory_bound))

    def _estimate_matcher_bytes(self, max_tokens: int) -> int:
        if (schema := self.request.options.json_schema) is None:
            return 0
        if (rounded := 1 << (max_tokens - 1).bit_length()) not in self._matcher_bytes:
            self._matcher_bytes[rounded] = estimate_matcher_bytes(schema, rounded)
        return self._matcher_bytes[rounded]
