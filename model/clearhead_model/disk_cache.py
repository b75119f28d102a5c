"""Checksummed files in the user's cache directory, which make later starts faster."""

import hashlib
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

CHECKSUM_SIZE = hashlib.sha256().digest_size


def get_cache_path(prefix: str, key: bytes) -> Path:
    return user_cache_path("clearhead") / f"{prefix}-{hashlib.sha256(key).hexdigest()[:16]}"


def compute_checksum(path: Path, payload: bytes) -> bytes:
    """The file name is included, so that an intact file of another key is invalid too."""
    return hashlib.sha256(path.name.encode() + payload).digest()


def read_cache_file(path: Path) -> bytes | None:
    """Return the payload, or None if the file is missing, unreadable or damaged."""
    content = b""
    with suppress(OSError):
        content = path.read_bytes()
    checksum, payload = content[:CHECKSUM_SIZE], content[CHECKSUM_SIZE:]
    return payload if checksum == compute_checksum(path, payload) else None


def write_cache_file(path: Path, payload: bytes) -> None:
    """No lock is needed: a partial or interleaved write fails the checksum. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(compute_checksum(path, payload) + payload)
