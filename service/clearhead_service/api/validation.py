"""Parse every body as JSON, whatever its content type, and give FastAPI's errors the common format."""

import codecs
import json
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ..errors import NotFoundError, RequestError
from ..protocol.validation import MAX_ERRORS, convert_validation_errors
from .dependencies import CONTEXT_KEY
from .serialization import create_error_response

REQUEST_BYTES = 8192  # validating and starting any request takes as long as parsing this many
GZIP_MAGIC = b"\x1f\x8b"
EXCERPT_CHARACTERS = 40
QUOTING_HINT = "keys and strings need double quotes (if a shell removes them, send the body from a file)"
SYNTAX_HINTS = {  # by a phrase in the parser's message
    "key must be a string": QUOTING_HINT,
    "hex escape": "a \\uD800 to \\uDFFF escape is a lone surrogate, half of a character: send both halves or neither",
    "control character": "write a line break or a tab in a string as \\n or \\t",
}


def explain_invalid_json(body: bytes, content_encoding: str, parser_message: str) -> str:
    """Return the reason that `body` did not parse."""
    if content_encoding.lower() != "identity" or body.startswith(GZIP_MAGIC):
        compression = "gzip" if body.startswith(GZIP_MAGIC) else content_encoding[:EXCERPT_CHARACTERS]
        return f"it is compressed with {compression}; send it uncompressed"
    if not (encoding := json.detect_encoding(body).upper()).startswith("UTF-8"):
        return f"it is encoded as {encoding}; send UTF-8"
    try:
        text = body.decode()
    except UnicodeDecodeError as error:
        return f"byte 0x{body[error.start]:02X} at offset {error.start} is not UTF-8; encode the body as UTF-8"
    if not text:
        return "it is empty"
    hints = [hint for phrase, hint in SYNTAX_HINTS.items() if phrase in parser_message]
    if '"' not in text and not hints:
        hints = [QUOTING_HINT]
    return "; ".join([parser_message, *hints, f"the body starts with: {text[:EXCERPT_CHARACTERS]}"])


async def parse_json_body(request: Request) -> dict[str, Any]:
    body, context = await request.body(), request.scope[CONTEXT_KEY]
    await context.wait_for_turn(context.size)
    try:
        parsed = from_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        cause = explain_invalid_json(body, request.headers.get("content-encoding", "identity"), str(error))
        raise RequestError(f"the body is not valid JSON: {cause}", code="invalid_json") from None
    if not isinstance(parsed, dict):
        raise RequestError("the body must be a JSON object")
    await context.wait_for_turn(REQUEST_BYTES + context.size)
    return parsed


class ParsedRequest(Request):
    parsed: object

    async def json(self) -> Any:
        return self.parsed


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle_request = super().get_route_handler()

        async def parse_and_handle_request(raw_request: Request) -> Response:
            headers = [pair for pair in raw_request.scope["headers"] if pair[0] != b"content-type"]
            raw_request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
            request = ParsedRequest(raw_request.scope, raw_request.receive)
            request.parsed = await parse_json_body(request)
            return await handle_request(request)

        return parse_and_handle_request if self.body_field else handle_request


def install_error_handlers(app: FastAPI) -> None:
    """Handle FastAPI's own errors. `RequestMiddleware` handles `RequestError`."""

    @app.exception_handler(RequestValidationError)
    async def handle_invalid_body(_: Request, error: RequestValidationError) -> Response:
        errors = [details | {"loc": details["loc"][1:]} for details in error.errors()[:MAX_ERRORS]]  # without "body"
        return create_error_response(convert_validation_errors(errors, error.body))

    @app.exception_handler(HTTPException)
    async def handle_routing_error(request: Request, error: HTTPException) -> Response:
        error_class = NotFoundError if error.status_code == 404 else RequestError
        response = create_error_response(
            error_class(f"{error.detail}: {request.method} {request.scope['path'][:200]}; see /docs")
        )
        response.status_code = error.status_code
        response.headers.update(error.headers or {})
        return response
