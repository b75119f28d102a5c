"""The responses of a route, for the OpenAPI schema."""

from typing import Any

from ..protocol.native_responses import ErrorResponse


def describe_responses(model: type, other_media_type: str | None = None) -> dict[int | str, dict[str, Any]]:
    other_content: dict[str, Any] = {"content": {other_media_type: {}}} if other_media_type else {}
    return {200: {"model": model, **other_content}, "4XX": {"model": ErrorResponse}, 503: {"model": ErrorResponse}}
