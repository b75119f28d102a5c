"""Clearhead's Python API: `Client` and `AsyncClient` call a server, and `LLM` runs a model in this process."""

from typing import TYPE_CHECKING

from clearhead_model.errors import ClearheadError
from clearhead_service.client.async_client import AsyncClient
from clearhead_service.client.errors import ClosedError, InvalidResponseError, ServerConnectionError
from clearhead_service.client.params import (
    AttentionOptions,
    AttentionParams,
    ClassifyParams,
    DetokenizeParams,
    EmbedParams,
    GenerateParams,
    Message,
    Pattern,
    RerankParams,
    Span,
    TokenizeParams,
)
from clearhead_service.client.results import (
    AttentionMaps,
    AttentionResult,
    ClassifyResult,
    DetokenizeResult,
    Document,
    EmbedResult,
    Extent,
    GenerateEvent,
    GenerateResult,
    Health,
    Info,
    LabelScore,
    Limits,
    PoolingUsage,
    RankedDocument,
    RerankResult,
    TokenizeResult,
    TokenizerInfo,
    TopLogprob,
    Usage,
)
from clearhead_service.client.streams import AsyncStream, Stream
from clearhead_service.client.sync_client import Client
from clearhead_service.errors import BusyError, ContextLengthError, RequestError, UnauthorizedError, UnavailableError

if TYPE_CHECKING:
    from clearhead_service.client.local import LLM
else:

    def __getattr__(name: str) -> type:
        """Import `LLM` on first use, since it imports torch."""
        if name != "LLM":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from clearhead_service.client.local import LLM

        return LLM


__all__ = [
    "LLM",
    "AsyncClient",
    "AsyncStream",
    "AttentionMaps",
    "AttentionOptions",
    "AttentionParams",
    "AttentionResult",
    "BusyError",
    "ClassifyParams",
    "ClassifyResult",
    "ClearheadError",
    "Client",
    "ClosedError",
    "ContextLengthError",
    "DetokenizeParams",
    "DetokenizeResult",
    "Document",
    "EmbedParams",
    "EmbedResult",
    "Extent",
    "GenerateEvent",
    "GenerateParams",
    "GenerateResult",
    "Health",
    "Info",
    "InvalidResponseError",
    "LabelScore",
    "Limits",
    "Message",
    "Pattern",
    "PoolingUsage",
    "RankedDocument",
    "RequestError",
    "RerankParams",
    "RerankResult",
    "ServerConnectionError",
    "Span",
    "Stream",
    "TokenizeParams",
    "TokenizeResult",
    "TokenizerInfo",
    "TopLogprob",
    "UnauthorizedError",
    "UnavailableError",
    "Usage",
]  # fmt: skip
