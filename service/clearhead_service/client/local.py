"""`LLM`, and its transport, which calls `AsyncLLM` in this process."""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypedDict, Unpack

from pydantic import ValidationError

from clearhead_model.config import Device, Dtype, Kernels
from clearhead_model.errors import ClearheadError

from ..llm import AsyncLLM
from ..protocol.encoders import ClassifyRequest, EmbeddingRequest, RerankRequest
from ..protocol.native import AttentionRequest, DetokenizeRequest, GenerateRequest, TokenizeRequest
from ..protocol.validation import parse_request
from ..settings import Settings
from .async_client import AsyncMethods
from .sync_client import SyncMethods
from .transport import GetRoute, JsonObject, PostRoute


class LLMSettings(TypedDict, total=False):
    """The flags of `clearhead serve` that do not concern HTTP."""

    revision: str | None
    served_model_name: str | None
    device: Device
    dtype: Dtype
    kernels: Kernels
    threads: int | None
    speculation: bool
    max_context: int | None
    memory: int | str | None
    max_queue: int
    prune: str | os.PathLike[str] | None


class LocalTransport:
    def __init__(self, llm: AsyncLLM) -> None:
        self._llm, self._exit_stack = llm, AsyncExitStack()

    async def open(self) -> None:
        await self._exit_stack.enter_async_context(self._llm)

    async def close(self) -> None:
        del self._llm  # frees the weights even while the closed `LLM` is referenced
        await self._exit_stack.aclose()

    async def get(self, route: GetRoute) -> JsonObject:
        match route:
            case "info":
                return self._llm.get_info()
            case "tokenizer_info":
                return self._llm.get_tokenizer_info()
            case "health":
                self._llm.check_health()
                return {"status": "ok"}

    async def post(self, route: PostRoute, fields: JsonObject) -> JsonObject:
        llm = self._llm
        async with llm.open_request() as context:
            match route:
                case "generate":
                    return await llm.generate(parse_request(GenerateRequest, fields), context)
                case "attention":
                    return await llm.attention(parse_request(AttentionRequest, fields), context)
                case "v1/embeddings":
                    return await llm.embed(parse_request(EmbeddingRequest, fields), context)
                case "v1/rerank":
                    return await llm.rerank(parse_request(RerankRequest, fields), context)
                case "classify":
                    return await llm.classify(parse_request(ClassifyRequest, fields), context)
                case "tokenize":
                    return await llm.tokenize(parse_request(TokenizeRequest, fields), context)
                case "detokenize":
                    return await llm.detokenize(parse_request(DetokenizeRequest, fields), context)

    @asynccontextmanager
    async def open_stream(self, fields: JsonObject) -> AsyncIterator[AsyncIterator[list[JsonObject]]]:
        async with self._llm.open_request() as context:
            yield await self._llm.stream_generate(parse_request(GenerateRequest, fields), context)


class LLM(SyncMethods):
    """A model in this process, with the methods of `Client`.

    `model` is a Hugging Face name or a directory. Omitted arguments have the defaults of `clearhead serve`, including
    its `CLEARHEAD_` variables.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Unpack[LLMSettings]) -> None:
        parsed = parse_settings({"model": None if model is None else os.fspath(model), **settings})
        self.model = parsed.model
        super().__init__(AsyncMethods(LocalTransport(AsyncLLM(parsed))))

    def __repr__(self) -> str:
        return f"LLM({self.model!r})"


def parse_settings(arguments: dict[str, Any]) -> Settings:
    known_names = ["model", *LLMSettings.__annotations__]
    for name in arguments:
        if name not in known_names:
            raise ClearheadError(f"{name} is not a setting of LLM, which takes {', '.join(known_names)}")
    try:
        return Settings(**{name: value for name, value in arguments.items() if value is not None})
    except ValidationError as error:
        details = error.errors()[0]
        raise ClearheadError(f"{details['loc'][0]}: {details['msg'].removeprefix('Value error, ')}") from None
