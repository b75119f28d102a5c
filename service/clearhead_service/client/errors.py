"""Client-side failures, and the conversion of an error response back to the server's exception class."""

from collections.abc import Iterator, Mapping
from typing import Any

from clearhead_model.errors import ClearheadError

from ..errors import RequestError


class ServerConnectionError(ClearheadError):
    """The connection failed, timed out, or ended before the response did."""


class InvalidResponseError(ClearheadError):
    """The response is not in the format of a Clearhead server."""


class ClosedError(ClearheadError):
    """The client or `LLM` was closed before or during the call."""

    def __init__(self, message: str = "this client or LLM is closed") -> None:
        super().__init__(message)


def iterate_error_classes(root: type[RequestError] = RequestError) -> Iterator[type[RequestError]]:
    """Yield each class before its subclasses."""
    yield root
    for subclass in root.__subclasses__():
        yield from iterate_error_classes(subclass)


def create_request_error(
    details: Mapping[str, Any], status: int | None = None, retry_after: str | None = None
) -> RequestError:
    """Rebuild an exception from the `error` object of a response. An error event has a `type` but no `status`."""
    error_type, code = details.get("type"), details.get("code")
    candidates = [
        cls for cls in iterate_error_classes() if (cls.status == status if status else cls.type == error_type)
    ]
    error_class = max(candidates, key=lambda cls: cls.code == code, default=RequestError)
    error = error_class.__new__(error_class)  # a subclass's __init__ may compose the message from other arguments
    RequestError.__init__(error, str(details["message"]), details.get("param"), code)
    error.status, error.type = status or error.status, error_type or error.type
    if retry_after:
        vars(error)["headers"] = {"Retry-After": retry_after}  # shadows the class variable
    return error
