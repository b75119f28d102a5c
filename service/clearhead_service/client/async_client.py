"""The API's methods, implemented once over a `Transport`, and `AsyncClient`."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Literal, Self, Unpack, overload

from clearhead_model.errors import ClearheadError

from ..errors import BusyError, RequestError
from .errors import ClosedError
from .event_loop import cancel_tasks
from .http import DEFAULT_TIMEOUT_SECONDS, DEFAULT_URL, HttpTransport
from .params import (
    AttentionParams,
    ClassifyItem,
    ClassifyParams,
    DetokenizeParams,
    EmbedParams,
    GenerateParams,
    Ints,
    Names,
    RerankParams,
    TokenizeParams,
    convert_fields,
)
from .results import (
    AttentionResult,
    ClassifyResult,
    DetokenizeResult,
    EmbedResult,
    GenerateEvent,
    GenerateResult,
    Health,
    Info,
    RerankResult,
    TokenizeResult,
    TokenizerInfo,
    parse_result,
)
from .streams import AsyncStream, EventQueue
from .transport import GetRoute, JsonObject, PostRoute, Transport

type Call[Result] = Coroutine[Any, Any, Result]

DEFAULT_CONCURRENCY = 32
DEFAULT_RETRY_TIMEOUT_SECONDS = 60.0
DEFAULT_RETRY_DELAY_SECONDS, MIN_RETRY_DELAY_SECONDS = 1.0, 0.05
ATTENTION_DEFAULTS = {"format": "npz"}
EMBED_DEFAULTS = {"encoding_format": "base64"}


class AsyncMethods:
    """Each method converts its arguments at once, on the caller's thread, and returns a coroutine for the request."""

    def __init__(self, transport: Transport, retry_timeout: float = DEFAULT_RETRY_TIMEOUT_SECONDS) -> None:
        self._transport, self._retry_timeout = transport, retry_timeout
        self._stream_tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False

    @overload
    def generate(self, *, stream: Literal[False] = False, **fields: Unpack[GenerateParams]) -> Call[GenerateResult]: ...
    @overload
    def generate(self, *, stream: Literal[True], **fields: Unpack[GenerateParams]) -> AsyncStream: ...
    @overload
    def generate(self, *, stream: bool, **fields: Unpack[GenerateParams]) -> Call[GenerateResult] | AsyncStream: ...
    def generate(self, *, stream: bool = False, **fields: Unpack[GenerateParams]) -> Call[GenerateResult] | AsyncStream:
        """Continue a prompt or a chat. With `stream=True`, return an iterator of events."""
        if stream:
            return AsyncStream(partial(self._start_stream, convert_fields(fields) | {"stream": True}))
        return self._post("generate", GenerateResult, convert_fields(fields))

    def attention(self, **fields: Unpack[AttentionParams]) -> Call[AttentionResult]:
        """Return the attention maps of a text, or their reduction or statistics."""
        return self._post("attention", AttentionResult, ATTENTION_DEFAULTS | convert_fields(fields))

    def generate_many(
        self,
        requests: Iterable[GenerateParams | str],
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        **shared_fields: Unpack[GenerateParams],
    ) -> Call[list[GenerateResult]]:
        """Run `generate` for each dict of fields or prompt, `concurrency` at a time, and return results in order."""
        return self._post_many("generate", GenerateResult, merge_requests(requests, shared_fields), concurrency)

    def attention_many(
        self,
        requests: Iterable[AttentionParams | str],
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        **shared_fields: Unpack[AttentionParams],
    ) -> Call[list[AttentionResult]]:
        """Run `attention` for each dict of fields or prompt, `concurrency` at a time, and return results in order."""
        bodies = [ATTENTION_DEFAULTS | body for body in merge_requests(requests, shared_fields)]
        return self._post_many("attention", AttentionResult, bodies, concurrency)

    def embed(self, input: str | Names | Ints | Iterable[Ints], **fields: Unpack[EmbedParams]) -> Call[EmbedResult]:
        """Return the embedding of a text or of token IDs, or of each in a list."""
        return self._post("v1/embeddings", EmbedResult, EMBED_DEFAULTS | convert_fields({"input": input, **fields}))

    def rerank(
        self, query: str, documents: Iterable[str | Mapping[str, Any]], **fields: Unpack[RerankParams]
    ) -> Call[RerankResult]:
        """Order documents by their relevance to a query."""
        return self._post("v1/rerank", RerankResult, convert_fields({"query": query, "documents": documents, **fields}))

    def classify(
        self, input: str | Mapping[str, str] | Iterable[ClassifyItem], **fields: Unpack[ClassifyParams]
    ) -> Call[ClassifyResult]:
        """Return the score of each label for a text, or for each text or pair in a list."""
        return self._post("classify", ClassifyResult, convert_fields({"input": input, **fields}))

    def tokenize(self, **fields: Unpack[TokenizeParams]) -> Call[TokenizeResult]:
        """Return the token IDs of a prompt or a chat."""
        return self._post("tokenize", TokenizeResult, convert_fields(fields))

    def detokenize(self, **fields: Unpack[DetokenizeParams]) -> Call[DetokenizeResult]:
        """Return the text of token IDs, including special tokens."""
        return self._post("detokenize", DetokenizeResult, convert_fields(fields))

    def info(self) -> Call[Info]:
        """Return the model's dimensions, its backend and the request limits."""
        return self._get("info", Info)

    def tokenizer_info(self) -> Call[TokenizerInfo]:
        """Return the special tokens and the chat template."""
        return self._get("tokenizer_info", TokenizerInfo)

    def health(self) -> Call[Health]:
        """Raise `UnavailableError` if the engine has failed."""
        return self._get("health", Health)

    async def close(self) -> None:
        """Cancel open streams, and release the transport. Later calls raise `ClosedError`."""
        self._is_closed = True
        await cancel_tasks(self._stream_tasks)
        await self._transport.close()

    aclose = close  # the name that `contextlib.aclosing` calls

    async def __aenter__(self) -> Self:
        await self._transport.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _get[Result](self, route: GetRoute, result_class: type[Result]) -> Result:
        return parse_result(result_class, await self._retry_while_busy(partial(self._transport.get, route)))

    async def _post[Result](self, route: PostRoute, result_class: type[Result], body: JsonObject) -> Result:
        return parse_result(result_class, await self._retry_while_busy(partial(self._transport.post, route, body)))

    async def _post_many[Result](
        self, route: PostRoute, result_class: type[Result], bodies: list[JsonObject], concurrency: int
    ) -> list[Result]:
        """The first failure cancels the other requests, and is raised."""
        if concurrency < 1:
            raise RequestError(f"concurrency must be at least 1, not {concurrency}", "concurrency", "invalid_value")
        results: dict[int, Result] = {}
        unsent = enumerate(bodies)

        async def run_worker() -> None:
            for index, body in unsent:
                try:
                    results[index] = await self._post(route, result_class, body)
                except ClearheadError as error:
                    error.add_note(f"in requests[{index}]")
                    raise

        workers = [asyncio.create_task(run_worker()) for _ in range(min(concurrency, len(bodies)))]
        try:
            await asyncio.gather(*workers)
        finally:
            await cancel_tasks(workers)
        return [results[index] for index in range(len(bodies))]

    def _start_stream(self, body: JsonObject, queue: EventQueue) -> asyncio.Task[None]:
        task = asyncio.create_task(self._forward_events(body, queue))
        self._stream_tasks.add(task)
        task.add_done_callback(self._stream_tasks.discard)
        return task

    async def _forward_events(self, body: JsonObject, queue: EventQueue) -> None:
        async with AsyncExitStack() as stack:
            batches = await self._retry_while_busy(lambda: stack.enter_async_context(self._transport.open_stream(body)))
            queue.put_nowait([])
            async for batch in batches:
                await queue.join()  # backpressure: at most one batch is queued
                if batch:
                    queue.put_nowait([parse_result(GenerateEvent, event) for event in batch])

    async def _retry_while_busy[Result](self, send_request: Callable[[], Awaitable[Result]]) -> Result:
        """Retry after each 429, unless that retry would start after `retry_timeout`."""
        deadline = time.monotonic() + self._retry_timeout
        while not self._is_closed:
            try:
                return await send_request()
            except BusyError as error:
                delay = get_retry_delay(error)
                if time.monotonic() + delay > deadline:
                    raise
            await asyncio.sleep(delay)
        raise ClosedError


class AsyncClient(AsyncMethods):
    """An asyncio client of a Clearhead server. It has the parameters and methods of `Client`."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        api_key: str | None = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT_SECONDS,
        retry_timeout: float = DEFAULT_RETRY_TIMEOUT_SECONDS,
    ) -> None:
        transport = HttpTransport(url, api_key, timeout)
        super().__init__(transport, retry_timeout)
        self.url = transport.url

    def __repr__(self) -> str:
        return f"AsyncClient({self.url!r})"


def get_retry_delay(error: BusyError) -> float:
    try:
        return max(MIN_RETRY_DELAY_SECONDS, float(error.headers["Retry-After"]))
    except (KeyError, ValueError):  # a proxy may send an HTTP date
        return DEFAULT_RETRY_DELAY_SECONDS


def merge_requests(
    requests: Iterable[Mapping[str, object] | str], shared_fields: Mapping[str, object]
) -> list[JsonObject]:
    """Return one body per request. A request's own fields override `shared_fields`."""
    if isinstance(requests, str | Mapping):
        raise RequestError(f"requests must be a list, not a {type(requests).__name__}", "requests", "invalid_value")
    shared_body = convert_fields(shared_fields)
    bodies = [
        shared_body | convert_fields(request if isinstance(request, Mapping) else {"prompt": request})
        for request in requests
    ]
    if any(body.get("stream") for body in bodies):
        raise RequestError("a list of requests cannot stream: call generate(stream=True)", "stream", "invalid_value")
    return bodies
