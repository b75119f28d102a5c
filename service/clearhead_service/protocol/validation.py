"""Validate a request, and describe the first invalid field."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from ..errors import RequestError

MAX_ERRORS = 20  # that are examined


def parse_request[Body: BaseModel](request_class: type[Body], fields: dict[str, Any]) -> Body:
    """Raise the RequestError that the HTTP API returns for the same fields."""
    try:
        return request_class.model_validate(fields)
    except ValidationError as error:
        raise convert_validation_errors(error.errors(), fields) from None


def get_field_path(body: object, location: Sequence[str | int], is_missing: bool) -> list[str | int]:
    """Return the steps of pydantic's `location` that are in `body`. The others name branches of unions."""
    path: list[str | int] = []
    for step in location[:-1] if is_missing else location:  # a missing field may be in the body, as null
        if (isinstance(body, dict) and step in body) or (isinstance(body, list) and isinstance(step, int)):
            body = body[step]  # type: ignore[index]
            path.append(step)
    return [*path, location[-1]] if is_missing else path


def get_error_message(error: Mapping[str, Any]) -> str:
    """Return pydantic's message, with JSON's names for Python's types."""
    if error["type"] in ("model_type", "model_attributes_type", "dict_type"):
        return "Input should be an object"
    return str(error["msg"]).removeprefix("Value error, ")


def convert_validation_errors(errors: Sequence[Mapping[str, Any]], body: object) -> RequestError:
    """Describe the first invalid field. Of a union's branches, those with the longest path are reported."""
    located_errors = [
        (get_field_path(body, error["loc"], error["type"] == "missing"), error) for error in errors[:MAX_ERRORS]
    ]
    path = max((path for path, _ in located_errors if path[:1] == located_errors[0][0][:1]), key=len)
    causes = [error for error_path, error in located_errors if error_path == path]
    param = ".".join(str(step)[:128] for step in path)
    if causes[0]["type"] == "extra_forbidden":
        return RequestError(f"{param} is not a known field here", param, "unknown_parameter")
    # A branch of the value's own type has the most specific error. Without one, every accepted type is listed.
    causes = [error for error in causes if not error["type"].endswith(("_type", "literal_error"))] or causes
    messages = dict.fromkeys(get_error_message(error) for error in causes)
    message = ", or ".join(messages).replace(", or Input should be ", ", or ")
    if {"heads", "ablate"} & set(path[-2:]) and isinstance(causes[0].get("input"), int | float):
        message = 'a head is a string, such as "7.10": as a number it would read as 7.1'
    code = "missing_required_parameter" if causes[0]["type"] == "missing" else "invalid_value"
    return RequestError(f"{param or 'body'}: {message[:1].lower()}{message[1:]}", param or None, code)
