"""An httpx transport with low overhead per streamed event, because the client shares its cores with the server."""

import asyncio
from collections.abc import AsyncIterator

import httptools
import httpx

READ_BYTES = 1 << 20


class ResponseStream(httpx.AsyncByteStream):
    """One response, parsed as it arrives. httptools calls the `on_` methods."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.parser = httptools.HttpResponseParser(self)
        self.headers: list[tuple[bytes, bytes]] = []
        self.pending_chunks: list[bytes] = []
        self.has_headers = self.is_complete = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        self.has_headers = True

    def on_body(self, body: bytes) -> None:
        self.pending_chunks.append(body)

    def on_message_complete(self) -> None:
        self.is_complete = True

    async def receive_data(self) -> None:
        if not (data := await self.reader.read(READ_BYTES)):
            raise httpx.RemoteProtocolError("the server closed the connection before the end of the response")
        self.parser.feed_data(data)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self.pending_chunks or not self.is_complete:
            if self.pending_chunks:
                data, self.pending_chunks = b"".join(self.pending_chunks), []
                yield data
            else:
                await self.receive_data()

    async def aclose(self) -> None:
        self.writer.close()


def encode_request(request: httpx.Request, body: bytes) -> bytes:
    request_line = b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)
    return b"\r\n".join([request_line, *map(b": ".join, request.headers.raw), b"", body])


async def open_connection(url: httpx.URL) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    is_https = url.scheme == "https"
    return await asyncio.open_connection(
        url.host, url.port or (443 if is_https else 80), ssl=is_https, limit=READ_BYTES
    )


class LightweightTransport(httpx.AsyncBaseTransport):
    """One connection per request, so no pool limits or slows a burst. Callers use `asyncio.timeout`."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        response = ResponseStream(*await open_connection(request.url))
        try:
            response.writer.write(encode_request(request, await request.aread()))
            while not response.has_headers:
                await response.receive_data()
        except BaseException:
            await response.aclose()
            raise
        return httpx.Response(response.parser.get_status_code(), headers=response.headers, stream=response)


def create_http_client(url: str, api_key: str | None = None) -> httpx.AsyncClient:
    headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    return httpx.AsyncClient(base_url=url, transport=LightweightTransport(), headers=headers)
