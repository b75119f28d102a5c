"""Decode an npz response as it arrives. `numpy.load` needs the whole archive first, which doubles the memory."""

import io
import struct
from collections.abc import AsyncIterator

import msgspec
import numpy as np

from .transport import JsonObject

# The server writes uncompressed ZIP members: a local header, an NPY file, and a data descriptor.
MEMBER_SIGNATURE, DIRECTORY_SIGNATURE = b"PK\x03\x04", b"PK\x01\x02"
LOCAL_HEADER = struct.Struct("<2xH18xHH")  # after the signature: flags, name length, extra field length
HAS_DESCRIPTOR_FLAG = 0x08
DESCRIPTOR_BYTES, ZIP64_DESCRIPTOR_BYTES = 16, 24


class ChunkReader:
    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks, self._unread = chunks, memoryview(b"")

    async def read_into(self, target: memoryview) -> None:
        while target:
            if not self._unread:
                if (chunk := await anext(self._chunks, None)) is None:
                    raise ValueError("the npz archive is truncated")
                self._unread = memoryview(chunk)
            byte_count = min(len(target), len(self._unread))
            target[:byte_count] = self._unread[:byte_count]
            target, self._unread = target[byte_count:], self._unread[byte_count:]

    async def read_bytes(self, byte_count: int) -> bytearray:
        buffer = bytearray(byte_count)
        await self.read_into(memoryview(buffer))
        return buffer


async def read_array(reader: ChunkReader) -> np.ndarray:
    length_field = (await reader.read_bytes(np.lib.format.MAGIC_LEN + 2))[-2:]
    header = length_field + await reader.read_bytes(int.from_bytes(length_field, "little"))
    shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(io.BytesIO(header))
    array = np.empty(shape[::-1] if is_fortran_order else shape, dtype)
    await reader.read_into(array.reshape(-1).view(np.uint8).data)
    return array.T if is_fortran_order else array


async def read_npz(chunks: AsyncIterator[bytes]) -> JsonObject:
    """Return the fields of `meta` and the arrays. Raises ValueError, TypeError or KeyError for an invalid archive."""
    reader, arrays = ChunkReader(chunks), {}
    while (signature := await reader.read_bytes(4)) == MEMBER_SIGNATURE:
        flags, name_length, extra_length = LOCAL_HEADER.unpack(await reader.read_bytes(LOCAL_HEADER.size))
        name = (await reader.read_bytes(name_length + extra_length))[:name_length].decode().removesuffix(".npy")
        arrays[name] = await read_array(reader)
        if flags & HAS_DESCRIPTOR_FLAG:
            await reader.read_bytes(ZIP64_DESCRIPTOR_BYTES if extra_length else DESCRIPTOR_BYTES)
    if signature != DIRECTORY_SIGNATURE:
        raise ValueError("the body is not an npz archive")
    async for _ in chunks:  # a connection is reused only if its response was read to the end
        pass
    return msgspec.json.decode(arrays.pop("meta").item(), type=dict) | arrays
