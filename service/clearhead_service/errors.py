"""The errors that are reported to clients."""

from typing import ClassVar

from clearhead_model.errors import ClearheadError


class RequestError(ClearheadError):
    """The request cannot be served. The message says what to change, and `param` names the field."""

    status = 400
    type = "invalid_request_error"
    code: str | None = None  # OpenAI's name for the cause, if it has one
    headers: ClassVar[dict[str, str]] = {}

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code or self.code

    @property
    def body(self) -> dict[str, dict[str, str | None]]:
        message, param = (text and text.encode(errors="replace").decode() for text in (str(self), self.param))
        return {"error": {"message": message, "type": self.type, "param": param, "code": self.code}}


class ContextLengthError(RequestError):
    """Clients search the message: LiteLLM for its first words, and LangChain for the code."""

    code = "context_length_exceeded"

    def __init__(self, max_model_len: int, cause: str, param: str) -> None:
        super().__init__(f"This model's maximum context length is {max_model_len} tokens ({self.code}): {cause}", param)


class UnauthorizedError(RequestError):
    status = 401
    type = "authentication_error"
    code = "invalid_api_key"
    headers: ClassVar[dict[str, str]] = {"WWW-Authenticate": "Bearer"}


class ForbiddenError(RequestError):
    status = 403
    type = "permission_error"


class NotFoundError(RequestError):
    status = 404
    type = "not_found_error"


class ModelNotFoundError(NotFoundError):
    code = "model_not_found"


class TooSlowError(RequestError):
    status = 408
    type = "timeout_error"


class TooLargeError(RequestError):
    status = 413
    type = "request_too_large"


class BusyError(RequestError):
    status = 429
    type = "rate_limit_error"
    code = "rate_limit_exceeded"
    headers: ClassVar[dict[str, str]] = {"Retry-After": "1"}


class HeadersTooLargeError(TooLargeError):
    status = 431


class InternalError(RequestError):
    status = 500
    type = "server_error"


class UnavailableError(RequestError):
    status = 503
    type = "unavailable_error"
