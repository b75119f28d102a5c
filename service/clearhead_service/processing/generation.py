"""Run a generation request: submit its sequences to the engine, and process their outputs."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from functools import partial

from ..engine.async_engine import OutputCollector
from ..engine.request import EngineOutput, EngineRequest
from ..grammar.compiler import GrammarCompiler
from ..grammar.matcher import SchemaGrammar
from ..protocol.native_responses import Usage
from ..text.detokenizer import OutputDetokenizer
from .admission import AdmissionController, convert_engine_error
from .attention_output import AttentionOutputBuilder
from .context import MIN_TURN_BYTES, RequestContext
from .generation_plan import GenerationPlanner, ProcessedPrompt
from .generation_request import GenerationRequest
from .inputs import InputProcessor
from .outputs import CompletionOutput, LargeItems, OutputProcessor
from .sampling import create_sampling_params
from .sizes import EVENT_BYTES

MAX_INLINE_SEQUENCES = 4  # more are created and formatted off the event loop
MAX_INLINE_BYTES = 1 << 19  # and so are more bytes of events


class Generation:
    """Sequences are ordered by prompt, and then by their index among its `n` completions."""

    # Set by `submit_requests`.
    _collector: OutputCollector
    _max_read_count: int
    _event_bytes: int
    _prompt_event_bytes: int

    def __init__(self, request: GenerationRequest, context: RequestContext, inputs: InputProcessor) -> None:
        self.request, self.context, self.inputs = request, context, inputs
        self.sampling_params = create_sampling_params(inputs, request.options)
        self.interventions = inputs.create_interventions(request.options)
        self.processors: list[OutputProcessor] = []
        self.usage = Usage(0, 0, 0)  # so far; a prompt counts once, whatever `n` is
        special_ids = inputs.tokenizer.special_tokens if request.options.skip_special_tokens else ()
        self._skipped_ids = self.sampling_params.stop_token_ids.union(special_ids)
        self._running_count = request.sequence_count
        self._error: Exception | None = None

    async def submit_requests(self, admission: AdmissionController, grammar_compiler: GrammarCompiler) -> None:
        """Every check of the request happens here, before a stream's status is sent."""
        context, request, options = self.context, self.request, self.request.options
        with admission.hold_queue_slots(context, request.sequence_count):
            plan_prompt = GenerationPlanner(self.inputs, request).plan_prompt
            plans = await admission.admit_request(
                context, plan_prompt, range(len(request.prompts)), options.max_tokens_param
            )
            grammar = None
            if options.json_schema is not None:
                compile_schema = partial(grammar_compiler.compile_schema, options.json_schema, options.schema_param)
                worker = context.executors.grammar_worker
                grammar = await worker.run_function(context.tenant, context.size, compile_schema)
            create_sequence, indices = partial(self._create_sequence, plans, grammar), range(request.sequence_count)
            if request.sequence_count <= MAX_INLINE_SEQUENCES:
                engine_requests = list(map(create_sequence, indices))
            else:
                engine_requests = await context.map_in_worker(create_sequence, indices)
        self.usage.prompt_tokens = sum(len(plan.prompt.ids) for plan in plans)
        context.usage = self.usage  # for the log line
        self._max_read_count = min(plan.max_backlog for plan in plans)
        self._event_bytes = max(plan.event_bytes for plan in plans)
        self._prompt_event_bytes = max(plan.prompt_event_bytes for plan in plans)
        is_incremental = request.is_streamed or any(options.stop_strings)  # which are matched as the text arrives
        max_backlog = request.sequence_count * self._max_read_count if is_incremental else None
        self._collector = admission.submit_requests(context, engine_requests, max_backlog)

    async def stream_outputs[Event](
        self, format_output: Callable[[CompletionOutput], Event]
    ) -> AsyncIterator[list[Event]]:
        """Yield a batch of events, one per token, whenever the engine has output.

        The caller may encode a batch at once, in the same turn on the event loop, unless it is a `LargeItems`.
        """
        while self._running_count and not self._error:
            outputs = await self._collector.read_outputs(self._max_read_count)
            byte_count = count_events(outputs) * self._event_bytes
            if self._prompt_event_bytes:
                indices = {output.request_index for output in outputs}
                byte_count += self._prompt_event_bytes * sum(self.processors[index].is_first for index in indices)
            events: list[Event] = []
            if byte_count > MAX_INLINE_BYTES:
                events = LargeItems()
                process_batch = partial(self._process_outputs, format_output=format_output, events=events)
                await self.context.map_in_worker(process_batch, [[output] for output in outputs])
                del process_batch  # it would keep this batch alive
            else:
                if byte_count >= MIN_TURN_BYTES:
                    await self.context.wait_for_turn(byte_count)
                self._process_outputs(outputs, format_output, events)
            if events:
                yield events
        if self._error:  # now that the events before it have been sent
            raise convert_engine_error(self._error)

    async def collect_outputs[Result](self, format_output: Callable[[CompletionOutput], Result]) -> list[Result]:
        """Wait until all sequences have finished, and format each as one output."""
        while self._running_count:
            outputs = await self._collector.read_outputs()
            await self.context.wait_for_turn(count_events(outputs) * EVENT_BYTES)
            self._process_outputs(outputs, None, [])
            if self._error:
                raise convert_engine_error(self._error)
        request, processors = self.request, self.processors
        if len(processors) <= MAX_INLINE_SEQUENCES and request.logprobs is None and not self._prompt_event_bytes:
            return [format_output(processor.pop_output()) for processor in processors]
        return await self.context.map_in_worker(lambda processor: format_output(processor.pop_output()), processors)

    def _create_sequence(
        self, plans: list[ProcessedPrompt], grammar: SchemaGrammar | None, index: int
    ) -> EngineRequest:
        """Also append its `OutputProcessor`."""
        request, tokenizer, sampling_params = self.request, self.inputs.tokenizer, self.sampling_params
        plan = plans[index // request.n]
        decoder_prompt = self.inputs.decoder_prompt
        source, prompt = (plan.prompt.ids, decoder_prompt) if decoder_prompt else ((), plan.prompt)
        detokenizer = OutputDetokenizer(tokenizer, prompt, self._skipped_ids, request.echo)
        builder = AttentionOutputBuilder(tokenizer, plan.attention) if plan.attention else None
        options = request.options
        self.processors.append(
            OutputProcessor(
                index,
                plan.prompt,
                detokenizer,
                options.stop_strings,
                options.min_tokens or 0,
                builder,
                request.records_token_texts,
            )
        )
        if sampling_params.seed is not None:
            sampling_params = replace(sampling_params, seed=sampling_params.seed + index % request.n)
        if sampling_params.forced_eos_token_id is not None:
            sampling_params = replace(sampling_params, forced_eos_index=plan.max_tokens - 1)
        return EngineRequest(
            task="generate" if plan.max_tokens else "score",
            prompt=prompt.ids,
            max_tokens=plan.max_tokens,
            sampling_params=sampling_params,
            interventions=self.interventions,
            grammar=grammar,
            logprobs=request.logprobs,
            scores_prompt=request.scores_prompt,
            capture=plan.attention.capture if plan.attention and plan.max_tokens else None,
            tenant=self.context.tenant,
            source=source,
        )

    def _process_outputs[Event](
        self,
        outputs: Sequence[EngineOutput],
        format_output: Callable[[CompletionOutput], Event] | None,
        events: list[Event],
    ) -> None:
        """With `format_output`, append an event to `events` for each token. This is the hot loop of streaming."""
        usage = self.usage
        for output in outputs:
            processor = self.processors[output.request_index]
            if processor.is_finished:  # by a stop string: the abort reaches the engine a step late
                continue
            if self._error or output.error:
                self._error = self._error or output.error
                return
            if output.num_cached_tokens != processor.num_cached_tokens and output.request_index % self.request.n == 0:
                usage.cached_tokens += output.num_cached_tokens - processor.num_cached_tokens
                processor.num_cached_tokens = output.num_cached_tokens
            if output.prompt_logprobs:
                processor.pending_output.prompt_logprobs += output.prompt_logprobs
            final_index = len(output.token_ids) - 1 if output.finish_reason else -1
            for index in range(len(output.token_ids)):
                usage.completion_tokens += 1
                is_ready = processor.add_token(output, index)
                if processor.is_finished or index == final_index:
                    break
                if format_output and is_ready:
                    events.append(format_output(processor.pop_output()))
            if output.finish_reason:
                processor.finish_output(output.finish_reason)
            elif processor.is_finished:
                self._collector.abort_request(output.request_index)
            else:
                continue
            self._running_count -= 1
            if format_output:
                events.append(format_output(processor.pop_output()))


def count_events(outputs: Sequence[EngineOutput]) -> int:
    return sum([len(output.token_ids) or 1 for output in outputs])
