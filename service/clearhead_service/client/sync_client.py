"""The blocking form of the API's methods, and `Client`."""

import weakref
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, Literal, Self, Unpack, overload

from .async_client import DEFAULT_RETRY_TIMEOUT_SECONDS, AsyncClient, AsyncMethods, Call
from .event_loop import EventLoopThread
from .http import DEFAULT_TIMEOUT_SECONDS, DEFAULT_URL
from .params import GenerateParams
from .results import GenerateResult
from .streams import AsyncStream, Stream


def make_blocking[**Params, Result](
    method: Callable[Concatenate[AsyncMethods, Params], Call[Result]],
) -> Callable[Concatenate["SyncMethods", Params], Result]:
    @wraps(method)
    def call_method(self: "SyncMethods", /, *args: Params.args, **kwargs: Params.kwargs) -> Result:
        return self._run_coroutine(method(self._methods, *args, **kwargs))

    return call_method


class SyncMethods:
    """Runs `methods` on an event loop of its own. Thread-safe. Closed when garbage collected, and at exit."""

    def __init__(self, methods: AsyncMethods) -> None:
        self._methods = methods
        self._loop_thread = EventLoopThread(methods)
        weakref.finalize(self, self._loop_thread.request_stop)

    @overload
    def generate(self, *, stream: Literal[False] = False, **fields: Unpack[GenerateParams]) -> GenerateResult: ...
    @overload
    def generate(self, *, stream: Literal[True], **fields: Unpack[GenerateParams]) -> Stream: ...
    @overload
    def generate(self, *, stream: bool, **fields: Unpack[GenerateParams]) -> GenerateResult | Stream: ...
    def generate(self, *, stream: bool = False, **fields: Unpack[GenerateParams]) -> GenerateResult | Stream:
        """Continue a prompt or a chat. With `stream=True`, return an iterator of events."""
        call = self._methods.generate(stream=stream, **fields)
        return Stream(call, self._run_coroutine) if isinstance(call, AsyncStream) else self._run_coroutine(call)

    attention = make_blocking(AsyncMethods.attention)
    generate_many = make_blocking(AsyncMethods.generate_many)
    attention_many = make_blocking(AsyncMethods.attention_many)
    embed = make_blocking(AsyncMethods.embed)
    rerank = make_blocking(AsyncMethods.rerank)
    classify = make_blocking(AsyncMethods.classify)
    tokenize = make_blocking(AsyncMethods.tokenize)
    detokenize = make_blocking(AsyncMethods.detokenize)
    info = make_blocking(AsyncMethods.info)
    tokenizer_info = make_blocking(AsyncMethods.tokenizer_info)
    health = make_blocking(AsyncMethods.health)

    def close(self) -> None:
        """Cancel running requests, and release the connections or the model. Later calls raise `ClosedError`."""
        self._loop_thread.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_coroutine[Result](self, coroutine: Call[Result]) -> Result:
        return self._loop_thread.run_coroutine(coroutine)


class Client(SyncMethods):
    """A client of a Clearhead server.

    `timeout` is the longest wait for data from the server, and `retry_timeout` is how long a request that gets 429 is
    retried, both in seconds.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        api_key: str | None = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT_SECONDS,
        retry_timeout: float = DEFAULT_RETRY_TIMEOUT_SECONDS,
    ) -> None:
        async_client = AsyncClient(url, api_key, timeout=timeout, retry_timeout=retry_timeout)
        super().__init__(async_client)
        self.url = async_client.url

    def __repr__(self) -> str:
        return f"Client({self.url!r})"
