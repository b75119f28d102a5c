"""Cache what transformers' model-specific classes derive from a checkpoint's files.

Importing those classes takes up to 2 s and 100 MB: `transformers.models` scans the source of every model, and
`LlamaConfig` imports `torch.distributed` and sympy.
"""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from ..disk_cache import get_cache_path, read_cache_file, write_cache_file

INPUT_PATTERNS = "config*.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json"


def read_cached_metadata(read_metadata: Callable[[Path], dict[str, Any]], directory: Path) -> dict[str, Any]:
    """Return `read_metadata(directory)` after a round trip through JSON, on a cache hit and a miss alike.

    The key covers the files of INPUT_PATTERNS, the function's source file and the version of transformers.
    """
    paths = sorted(path for pattern in INPUT_PATTERNS for path in directory.glob(pattern) if path.is_file())
    paths.append(Path(inspect.getfile(read_metadata)))
    parts = transformers.__version__, read_metadata.__qualname__
    key = b"\0".join([*map(str.encode, parts), *(path.name.encode() + path.read_bytes() for path in paths)])
    cache_path = get_cache_path("metadata", key)
    if (payload := read_cache_file(cache_path)) is None:
        payload = json.dumps(read_metadata(directory)).encode()
        with suppress(OSError):  # a read-only cache only makes starts slower
            write_cache_file(cache_path, payload)
    metadata: dict[str, Any] = json.loads(payload)
    return metadata
