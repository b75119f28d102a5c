"""Encode responses. A large one is encoded in chunks, so that it neither doubles in memory nor blocks the loop."""

import io
import zipfile
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from starlette.responses import Response, StreamingResponse

from ..errors import RequestError
from ..processing.outputs import LargeItems

CHUNK_BYTES = 1 << 18
MAX_ENCODED_VALUES = 1 << 14  # values of an array, or a sixteenth as many items of a list, that are encoded at once
# Indexed by a float32's biased exponent: the smallest power of ten whose reciprocal is at most half an ULP.
DECIMAL_SCALES = 10.0 ** np.ceil((151 - np.arange(256)) * np.log10(2)).clip(min=0)
# JSON leaves these raw, but `str.splitlines`, and so httpx's `iter_lines`, splits an event at them.
LINE_BREAK_ESCAPES = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]


class EncodedJson:
    """A value that is encoded at once. Millions of live dicts would make each garbage collection block the loop."""

    def __init__(self, value: object) -> None:
        self.chunks = list(join_pieces(encode_json_pieces(value)))


def round_float32(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Return float64 values that convert back to `array` exactly, and print with about 9 digits instead of 17."""
    scales = DECIMAL_SCALES.take((array.view(np.uint32) >> 23) & 0xFF)
    return np.asarray(np.rint(array * scales) / scales)


def convert_numpy(value: object) -> object:
    """Convert a NumPy array or scalar to a type that msgspec encodes, MAX_ENCODED_VALUES numbers at a time."""
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"cannot encode {type(value).__name__} as JSON")
    array = np.asarray(value)
    if array.size > MAX_ENCODED_VALUES:
        return msgspec.Raw(b"".join(encode_json_pieces(array)))
    return (round_float32(array) if array.dtype == np.float32 else array).tolist()


def encode_with_msgspec(value: object) -> bytes:
    return msgspec.json.encode(value, enc_hook=convert_numpy)


# orjson writes arrays three times as fast, but is optional: its wheels for Python 3.15 need glibc 2.39.
dumps: Callable[[object], bytes] = encode_with_msgspec
with suppress(ModuleNotFoundError):
    import orjson

    dumps = partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)


def create_error_response(error: RequestError) -> Response:
    return Response(dumps(error.body), error.status, error.headers, "application/json")


def encode_json_pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, EncodedJson):
        yield from value.chunks
    elif isinstance(value, dict) and value:
        for separator, (name, item) in zip(chain("{", "," * len(value)), value.items(), strict=False):
            yield separator.encode() + dumps(name) + b":"
            yield from encode_json_pieces(item)
        yield b"}"
    elif isinstance(value, list | np.ndarray) and (step := get_slice_length(value)) < len(value):
        for start in range(0, len(value), step or 1):
            yield b"," if start else b"["
            yield from [dumps(value[start : start + step])[1:-1]] if step else encode_json_pieces(value[start])
        yield b"]"
    else:
        yield dumps(value)


def get_slice_length(items: list[Any] | np.ndarray[Any, Any]) -> int:
    """Return how many of `items` may be encoded at once: 0 if even one may be large."""
    if isinstance(items, np.ndarray):
        return MAX_ENCODED_VALUES * len(items) // max(items.size, 1)
    return 0 if isinstance(items, LargeItems) else MAX_ENCODED_VALUES // 16


def join_pieces(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Join small pieces into chunks. Only the last chunk is shorter than CHUNK_BYTES."""
    parts, size = [], 0
    for piece in pieces:
        parts.append(piece)
        if (size := size + len(piece)) >= CHUNK_BYTES:
            yield b"".join(parts)
            parts, size = [], 0
    yield b"".join(parts)


async def iterate_on_loop(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Starlette would fetch each chunk on a thread. `ResponseSender` makes long responses take turns."""
    for chunk in chunks:
        yield chunk


def create_json_response(response: Mapping[str, object]) -> Response:
    chunks = join_pieces(encode_json_pieces(response))
    if len(first_chunk := next(chunks)) < CHUNK_BYTES:
        return Response(first_chunk, media_type="application/json")
    return StreamingResponse(iterate_on_loop(chain([first_chunk], chunks)), media_type="application/json")


class WriteBuffer(io.RawIOBase):
    """An unseekable file that buffers what is written until it is drained."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []

    def write(self, data: Any) -> int:
        self.parts.append(data)
        return len(data)

    def drain_parts(self) -> list[bytes]:
        parts, self.parts = self.parts, []
        return parts


def encode_npz_chunks(response: Mapping[str, object]) -> Iterator[bytes]:
    """`numpy.savez` would build the whole archive first."""
    arrays = {name: value for name, value in response.items() if isinstance(value, np.ndarray)}
    arrays["meta"] = np.array(dumps({name: value for name, value in response.items() if name not in arrays}).decode())
    buffer = WriteBuffer()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(member, np.lib.format.header_data_from_array_1_0(array))
                data = array.reshape(-1).view(np.uint8).data
                for start in range(0, len(data), 4 * CHUNK_BYTES):
                    member.write(data[start : start + 4 * CHUNK_BYTES])
                    yield from buffer.drain_parts()
    yield from buffer.drain_parts()


def create_npz_response(response: Mapping[str, object]) -> Response:
    headers = {"Content-Disposition": 'attachment; filename="attention.npz"'}
    return StreamingResponse(
        iterate_on_loop(encode_npz_chunks(response)), headers=headers, media_type="application/octet-stream"
    )


def escape_line_breaks(payload: bytes) -> bytes:
    if not payload.isascii():
        for line_break, escape in LINE_BREAK_ESCAPES:
            payload = payload.replace(line_break, escape)
    return payload


def encode_events(events: Iterable[object]) -> bytes:
    """Frame one or more small server-sent events."""
    return escape_line_breaks(b"data: %b\n\n" % b"\n\ndata: ".join(map(dumps, events)))


def encode_large_events(events: Iterable[object]) -> Iterator[bytes]:
    pieces = chain.from_iterable(chain([b"data: "], encode_json_pieces(data), [b"\n\n"]) for data in events)
    return map(escape_line_breaks, filter(None, join_pieces(pieces)))
