"""POST /v1/completions and /v1/chat/completions"""

import secrets
import time
from collections.abc import Sequence

from fastapi import APIRouter
from starlette.responses import Response

from ....processing.generation import Generation
from ....processing.outputs import CompletionOutput, LargeItems
from ....protocol.native_responses import Usage
from ....protocol.openai import ChatRequest, CompletionRequest, StreamOptions
from ....protocol.openai_responses import ChatResponse, CompletionResponse
from ...dependencies import InjectedContext, InjectedLLM
from ...openapi import describe_responses
from ...sender import EventStreamResponse
from ...serialization import EncodedJson, create_json_response, encode_events
from ...validation import JsonRoute
from .choices import ChatChoiceFormatter, Json, TextChoiceFormatter

router = APIRouter(prefix="/v1", route_class=JsonRoute, tags=["OpenAI"])

Formatters = Sequence[TextChoiceFormatter | ChatChoiceFormatter]  # one for each choice

DONE_EVENT = b"data: [DONE]\n\n"


def create_envelope(id_prefix: str, object_type: str, model_name: str) -> Json:
    response_id = f"{id_prefix}-{secrets.token_hex(12)}"
    return {"id": response_id, "object": object_type, "created": int(time.time()), "model": model_name}


def format_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


async def collect_response(generation: Generation, formatters: Formatters, envelope: Json) -> Response:
    request = generation.request
    encodes_early = request.logprobs is not None and request.options.attention is None  # arrays are smaller than JSON

    def format_choice(output: CompletionOutput) -> object:
        choice = formatters[output.index].format_choice(output)
        return EncodedJson(choice) if encodes_early else choice

    choices = LargeItems(await generation.collect_outputs(format_choice))
    return create_json_response(envelope | {"choices": choices, "usage": format_usage(generation.usage)})


def stream_response(generation: Generation, formatters: Formatters, envelope: Json, options: StreamOptions) -> Response:
    def format_chunk(output: CompletionOutput) -> Json:
        chunk = {**envelope, "choices": LargeItems([formatters[output.index].format_choice(output)])}
        if options.continuous_usage_stats:
            chunk["usage"] = format_usage(generation.usage)
        return chunk

    def encode_ending() -> bytes:
        if not (options.include_usage or options.continuous_usage_stats):
            return DONE_EVENT
        return encode_events([envelope | {"choices": [], "usage": format_usage(generation.usage)}]) + DONE_EVENT

    if options.include_usage:
        envelope["usage"] = None  # until the last chunk
    return EventStreamResponse(generation.stream_outputs(format_chunk), encode_ending)


@router.post("/completions", responses=describe_responses(CompletionResponse, "text/event-stream"))
async def create_completion(body: CompletionRequest, llm: InjectedLLM, context: InjectedContext) -> Response:
    """Continue or score one prompt or a list of them. Streamed chunks have the shape of the whole response."""
    llm.check_model_name(body.model)
    generation = await llm.start_generation(body, context, body.stream)
    formatters = [TextChoiceFormatter(llm.tokenizer, body, processor.prompt) for processor in generation.processors]
    envelope = create_envelope("cmpl", "text_completion", llm.model_name)
    if body.stream:
        return stream_response(generation, formatters, envelope, body.stream_options)
    return await collect_response(generation, formatters, envelope)


@router.post("/chat/completions", responses=describe_responses(ChatResponse, "text/event-stream"))
async def create_chat_completion(body: ChatRequest, llm: InjectedLLM, context: InjectedContext) -> Response:
    """Continue a chat. Streamed chunks have `delta` instead of `message`."""
    llm.check_model_name(body.model)
    generation = await llm.start_generation(body, context, body.stream)
    formatters = [ChatChoiceFormatter(llm.tokenizer, body) for _ in generation.processors]
    envelope = create_envelope(
        "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", llm.model_name
    )
    if body.stream:
        return stream_response(generation, formatters, envelope, body.stream_options)
    return await collect_response(generation, formatters, envelope)
