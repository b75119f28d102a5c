"""The interface between the API's methods and whatever executes their requests."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, Protocol

type JsonObject = dict[str, Any]  # a response may also hold NumPy arrays, and tuples instead of lists
type GetRoute = Literal["info", "tokenizer_info", "health"]
type PostRoute = Literal["generate", "attention", "v1/embeddings", "v1/rerank", "classify", "tokenize", "detokenize"]


class Transport(Protocol):
    """Every failure is a `ClearheadError`. Cancelling a call, or leaving a stream's context, aborts the request."""

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    async def get(self, route: GetRoute) -> JsonObject: ...

    async def post(self, route: PostRoute, fields: JsonObject) -> JsonObject: ...

    def open_stream(self, fields: JsonObject) -> AbstractAsyncContextManager[AsyncIterator[list[JsonObject]]]:
        """Stream `/generate` in batches of events. Entering the context raises if the request is rejected."""
