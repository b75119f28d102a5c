"""`AsyncLLM` loads a model, assembles the service around it, and has one method for each native route."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import torch

from clearhead_model.backends.registry import select_backend
from clearhead_model.config import count_pages
from clearhead_model.loader.checkpoint import Checkpoint
from clearhead_model.loader.generation_config import read_generation_config
from clearhead_model.loader.hub import fetch_checkpoint
from clearhead_model.loader.pooled_heads import load_pooled_head, read_text_settings
from clearhead_model.params import HeadId

from .engine.async_engine import AsyncEngine
from .engine.core import EngineCore
from .errors import ModelNotFoundError, UnavailableError
from .grammar.compiler import GrammarCompiler
from .heads.names import count_attention_layers, format_head_names
from .heads.pruning_file import read_pruned_heads
from .limits import compute_limits
from .metrics import Metrics
from .processing.admission import AdmissionController
from .processing.attention import run_attention_request
from .processing.capabilities import Capability, find_capabilities
from .processing.context import RequestContext
from .processing.encoder_tasks import EncoderTasks
from .processing.executors import Executors
from .processing.generation import Generation
from .processing.generation_request import GenerationBody, create_generation_request
from .processing.inputs import InputProcessor
from .processing.logprobs import format_logprobs
from .processing.outputs import CompletionOutput
from .protocol.encoders import ClassifyRequest, EmbeddingRequest, RerankRequest
from .protocol.native import AttentionRequest, DetokenizeRequest, GenerateRequest, TokenizeRequest
from .resources import count_usable_cores, trim_heap
from .settings import Settings, is_same_model
from .text.tokenizer import Tokenizer

MIN_RETAINED_TOKENS = 4096  # in the prefix cache


@contextmanager
def restore_torch_threads() -> Iterator[None]:
    thread_count = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


class AsyncLLM:
    """The constructor loads the model, and `async with` runs the engine. Changes no process-wide setting.

    async with AsyncLLM(settings) as llm, llm.open_request() as context:
        response = await llm.generate(GenerateRequest(prompt="The capital of France is"), context)
    """

    def __init__(self, settings: Settings) -> None:
        directory = fetch_checkpoint(settings.model, settings.revision)
        checkpoint = Checkpoint(directory, settings.dtype)
        self.checkpoint_name, self.config = settings.model, (config := checkpoint.config)
        self.model_name = settings.served_model_name or settings.model
        self.revision = directory.name if directory.parent.name == "snapshots" else None
        self.tokenizer = tokenizer = Tokenizer(directory, config.vocab_size)
        generation_config = read_generation_config(checkpoint, tokenizer.vocab_size, tokenizer.eos_token_id)
        pooled_head = load_pooled_head(checkpoint)
        self.capabilities = find_capabilities(config.architecture, pooled_head)
        pruned_heads: frozenset[HeadId] = frozenset()
        if settings.prune:
            pruned_heads = read_pruned_heads(settings.prune, settings.model, config, self.model_name)

        self.backend_config = backend = select_backend(checkpoint, settings.device, settings.dtype, settings.kernels)
        self.thread_count = settings.threads or count_usable_cores()
        self.limits, capacity = compute_limits(settings, backend, self.thread_count)
        with restore_torch_threads():
            runner = backend.load_model(capacity, self.thread_count, tokenizer.vocab_size, settings.speculation)
            self._engine_torch_threads = torch.get_num_threads()
        trim_heap()

        self.metrics = metrics = Metrics()
        owns_cache_memory = settings.memory or backend.device == "cuda"  # so evictable pages deprive no other process
        retained_page_count = None if owns_cache_memory else count_pages(MIN_RETAINED_TOKENS)
        self.engine = engine = AsyncEngine(EngineCore(runner, metrics, retained_page_count))
        self.inputs = InputProcessor(tokenizer, config, self.limits, generation_config, pruned_heads)
        self.admission = admission = AdmissionController(engine, self.limits)
        self._encoder_tasks = (
            EncoderTasks(pooled_head, read_text_settings(directory), self.inputs, admission) if pooled_head else None
        )
        self._grammar_compiler = GrammarCompiler(tokenizer, generation_config.eos_token_ids)
        self._executors = Executors(self.limits.small_request_bytes)
        metrics.queue_length.set_function(lambda: admission.queue_length)
        metrics.running_requests.set_function(lambda: engine.running_count)
        metrics.cache_usage.set_function(lambda: engine.cache_usage)
        metrics.response_memory_usage.set_function(lambda: admission.budget.reserved_bytes / admission.budget.size)

    async def __aenter__(self) -> Self:
        with restore_torch_threads():
            torch.set_num_threads(self._engine_torch_threads)  # a new thread inherits the latest value
            self.engine.start_thread()
        self._watchdog = asyncio.create_task(self.engine.wait_for_failure())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._watchdog.cancel()
        self.engine.stop_thread()
        self.engine.join_thread()  # blocking: this also runs at interpreter exit, when no thread can be started
        self._executors.join_threads()

    async def wait_for_failure(self) -> str | None:
        """Return the reason once the engine has died or a step has timed out. Return None if it was stopped."""
        return await asyncio.shield(self._watchdog)

    def open_request(self, tenant: int = 0) -> RequestContext:
        """Leaving the context's `async with` aborts the request's work and releases its memory."""
        return RequestContext(self._executors, tenant)

    async def generate(self, body: GenerateRequest, context: RequestContext) -> dict[str, Any]:
        generation = await self.start_generation(body, context, is_streamed=False)
        (response,) = await generation.collect_outputs(partial(self._format_generate_response, generation))
        return response

    async def stream_generate(
        self, body: GenerateRequest, context: RequestContext
    ) -> AsyncIterator[list[dict[str, Any]]]:
        """Return an iterator over batches of events, one event per token. An invalid request raises before that."""
        generation = await self.start_generation(body, context, is_streamed=True)
        return generation.stream_outputs(partial(self._format_generate_response, generation))

    async def start_generation(self, body: GenerationBody, context: RequestContext, is_streamed: bool) -> Generation:
        """Validate, admit and submit a native or an OpenAI request. The caller formats the outputs."""
        self.capabilities.check_support("generate")
        context.estimate_size(body)
        generation = Generation(create_generation_request(body, is_streamed), context, self.inputs)
        await generation.submit_requests(self.admission, self._grammar_compiler)
        return generation

    async def attention(self, body: AttentionRequest, context: RequestContext) -> dict[str, Any]:
        context.estimate_size(body)
        return {"model": self.model_name} | await run_attention_request(body, context, self.inputs, self.admission)

    async def embed(self, body: EmbeddingRequest, context: RequestContext) -> dict[str, Any]:
        return {"model": self.model_name} | await self._get_encoder_tasks("embed", body.model).embed(body, context)

    async def rerank(self, body: RerankRequest, context: RequestContext) -> dict[str, Any]:
        return {"model": self.model_name} | await self._get_encoder_tasks("rerank", body.model).rerank(body, context)

    async def classify(self, body: ClassifyRequest, context: RequestContext) -> dict[str, Any]:
        tasks = self._get_encoder_tasks("classify", body.model)
        return {"model": self.model_name} | await tasks.classify(body, context)

    async def tokenize(self, body: TokenizeRequest, context: RequestContext) -> dict[str, Any]:
        self.check_model_name(body.model)
        context.estimate_size(body)
        with self.admission.hold_queue_slots(context):
            token_ids = await context.run_in_worker(self.inputs.tokenize_request, body)
        return {"tokens": token_ids, "count": len(token_ids), "max_model_len": self.limits.context}

    async def detokenize(self, body: DetokenizeRequest, context: RequestContext) -> dict[str, Any]:
        self.check_model_name(body.model)
        context.estimate_size(body)
        with self.admission.hold_queue_slots(context):
            return {"prompt": await context.run_in_worker(self.inputs.decode_token_ids, body.tokens)}

    def get_info(self) -> dict[str, Any]:
        return {
            "model": self.model_name,
            "checkpoint": self.checkpoint_name,
            "revision": self.revision,
            "architecture": self.config.architecture,
            "device": self.backend_config.device,
            "dtype": self.backend_config.precision,
            "kernels": self.backend_config.kernels,
            "threads": self.thread_count,
            "layers": self.config.num_hidden_layers,
            "attention_layers": count_attention_layers(self.config),
            "heads": self.config.num_attention_heads,
            "kv_heads": self.config.num_key_value_heads,
            "vocabulary": self.tokenizer.vocab_size,
            "context": self.limits.context,
            "chat": bool(self.tokenizer.pretrained.chat_template),
            "pruned": format_head_names(self.config, sorted(self.inputs.pruned_heads)),
            "limits": asdict(self.limits),
        }

    def get_tokenizer_info(self) -> dict[str, Any]:
        pretrained = self.tokenizer.pretrained
        return {
            "tokenizer_class": type(pretrained).__name__,
            **{name: getattr(pretrained, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")},
            "chat_template": pretrained.get_chat_template() if pretrained.chat_template else None,
            "max_model_len": self.limits.context,
        }

    def check_health(self) -> None:
        if reason := self.engine.failure_reason:
            raise UnavailableError(reason)

    def check_model_name(self, name: str | None) -> None:
        if name and not is_same_model(name, self.model_name):
            message = f"the model {name!r} is not served here: set model to {self.model_name!r}, or omit it"
            raise ModelNotFoundError(message, "model")

    def _get_encoder_tasks(self, capability: Capability, model_name: str | None) -> EncoderTasks:
        self.capabilities.check_support(capability)
        self.check_model_name(model_name)
        assert self._encoder_tasks is not None
        return self._encoder_tasks

    def _format_generate_response(self, generation: Generation, output: CompletionOutput) -> dict[str, Any]:
        response: dict[str, Any] = {"model": self.model_name, "text": output.text, "token_ids": output.token_ids}
        if generation.request.logprobs is not None:
            response |= format_logprobs(self.tokenizer, output.logprobs)
        if output.attention is not None:
            response["attention"] = output.attention
        if output.finish_reason:
            response |= {"finish_reason": output.finish_reason, "usage": asdict(generation.usage)}
        return response
