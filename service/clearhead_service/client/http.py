"""The transport of `Client` and `AsyncClient`."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx
import msgspec

from clearhead_model.errors import ClearheadError

from ..errors import RequestError
from ..hosts import is_loopback, parse_address
from .errors import InvalidResponseError, ServerConnectionError, create_request_error
from .npz import read_npz
from .transport import GetRoute, JsonObject, PostRoute

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_TIMEOUT_SECONDS, CONNECT_TIMEOUT_SECONDS = 600.0, 10.0
POOL_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=64)  # the server limits its own queue
MAX_EXCERPT_LENGTH = 200
DECODING_ERRORS = ValueError, TypeError, KeyError, msgspec.DecodeError

decode_object = msgspec.json.Decoder(dict).decode


def parse_base_url(url: str) -> httpx.URL:
    """Default the scheme to http, and remove a trailing slash and the `/v1` of an OpenAI base URL."""
    text = url.strip()
    try:
        parsed = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL as error:
        raise ClearheadError(f"url is invalid: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host or not 0 <= (parsed.port or 0) <= 65535:
        raise ClearheadError(f"url is invalid: expected http[s]://HOST[:PORT], such as {DEFAULT_URL}")
    return parsed.copy_with(path=parsed.path.rstrip("/").removesuffix("/v1"), query=None, fragment=None)


def is_loopback_or_unspecified(host: str) -> bool:
    """A connection to 0.0.0.0 or :: also reaches this machine."""
    address = parse_address(host)
    return is_loopback(host) or (address is not None and address.is_unspecified)


class HttpTransport:
    def __init__(self, url: str, api_key: str | None, timeout: float | None) -> None:
        self._base_url = parse_base_url(str(url))
        self.url = str(self._base_url.copy_with(userinfo=b"")).rstrip("/")  # for messages: it has no password
        api_key = (api_key or "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise ClearheadError("the API key must be printable ASCII")
        self._headers = httpx.Headers({"Authorization": f"Bearer {api_key}"} if api_key else {})
        self._timeout = httpx.Timeout(timeout, connect=min(timeout or CONNECT_TIMEOUT_SECONDS, CONNECT_TIMEOUT_SECONDS))
        self._sessions: dict[asyncio.AbstractEventLoop, httpx.AsyncClient] = {}

    async def open(self) -> None:
        self._get_session()

    async def close(self) -> None:
        if session := self._sessions.pop(asyncio.get_running_loop(), None):
            await session.aclose()

    async def get(self, route: GetRoute) -> JsonObject:
        async with self._send_request(route) as response:
            return decode_object(await response.aread())

    async def post(self, route: PostRoute, fields: JsonObject) -> JsonObject:
        async with self._send_request(route, fields) as response:
            if fields.get("format") == "npz":
                return await read_npz(response.aiter_bytes())
            return decode_object(await response.aread())

    @asynccontextmanager
    async def open_stream(self, fields: JsonObject) -> AsyncIterator[AsyncIterator[list[JsonObject]]]:
        async with self._send_request("generate", fields) as response:
            yield self._read_events(response)

    def _get_session(self) -> httpx.AsyncClient:
        """Connections belong to one event loop, and a client can outlive it, as across calls of `asyncio.run`."""
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            # With an explicit transport, httpx ignores the environment's proxy, which would see the key and the text.
            transport = (
                httpx.AsyncHTTPTransport(limits=POOL_LIMITS)
                if is_loopback_or_unspecified(self._base_url.host)
                else None
            )
            self._sessions = {other: session for other, session in self._sessions.items() if not other.is_closed()}
            self._sessions[loop] = httpx.AsyncClient(
                base_url=self._base_url,
                headers=self._headers,
                timeout=self._timeout,
                limits=POOL_LIMITS,
                transport=transport,
            )
        return self._sessions[loop]

    @asynccontextmanager
    async def _send_request(self, route: str, fields: JsonObject | None = None) -> AsyncIterator[httpx.Response]:
        """Yield a successful response with its body unread. Also converts the errors of reading and decoding it."""
        method, content, headers = "GET", None, {}
        if fields is not None:  # msgspec would write NaN as null, which the server reads as an absent field
            method, content = "POST", json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
            headers = {"Content-Type": "application/json"}
        session, url = self._get_session(), f"{self.url}/{route}"
        try:
            async with session.stream(method, route, content=content, headers=headers) as response:
                if not response.is_success:
                    raise await read_error(response, url)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            message = f"cannot connect to {self.url} ({describe_error(error)}). Is `clearhead serve` running?"
            raise ServerConnectionError(message) from error
        except httpx.TimeoutException as error:
            raise ServerConnectionError(f"no response from {url} within timeout={self._timeout.read} s") from error
        except httpx.RequestError as error:
            raise ServerConnectionError(f"the connection to {url} failed ({describe_error(error)})") from error
        except DECODING_ERRORS as error:
            raise InvalidResponseError(f"{url} did not return a Clearhead response ({error})") from error

    async def _read_events(self, response: httpx.Response) -> AsyncIterator[list[JsonObject]]:
        """Yield the server-sent events that each chunk completes."""
        partial_line, is_finished = bytearray(), False
        async for chunk in response.aiter_bytes():
            partial_line += chunk
            if b"\n" not in chunk:
                continue
            *lines, partial_line = partial_line.split(b"\n")
            events = [decode_object(line[5:]) for line in lines if line.startswith(b"data:")]
            if outputs := [event for event in events if "error" not in event]:
                is_finished = bool(outputs[-1].get("finish_reason"))
                yield outputs
            if len(outputs) < len(events):
                raise create_request_error(events[-1]["error"])
        if not is_finished:
            raise ServerConnectionError(f"the stream from {self.url} ended before its last event")


async def read_error(response: httpx.Response, url: str) -> RequestError:
    status, retry_after = response.status_code, response.headers.get("Retry-After")
    body = await response.aread()
    try:
        return create_request_error(dict(decode_object(body)["error"]), status, retry_after)
    except DECODING_ERRORS:  # the response of a proxy, or of another service
        message = f"{url} returned status {status}: {response.text[:MAX_EXCERPT_LENGTH].strip()!r}"
        return create_request_error({"message": message}, status, retry_after)


def describe_error(error: Exception) -> str:
    return str(error) or type(error).__name__
