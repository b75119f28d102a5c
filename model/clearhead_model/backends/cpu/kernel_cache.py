"""Store compiled kernels on disk, one checksummed file each.

numba's own cache executes damaged machine code, requires a writable directory, and misses edits to other source files.
"""

import hashlib
import inspect
import logging
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from ...disk_cache import get_cache_path, read_cache_file, write_cache_file
from ...params import SamplingMetadata

log = logging.getLogger("clearhead")


@cache
def get_cache_directory() -> Path:
    """Return a directory that is named after all kernel sources, since kernels inline code across files."""
    paths = [*sorted(Path(__file__).parent.rglob("*.py")), Path(inspect.getfile(SamplingMetadata))]
    return get_cache_path("kernels", b"".join(path.read_bytes() for path in paths))


@cache
def log_once(level: int, message: str) -> None:
    log.log(level, message)


class KernelCache:
    """The two methods that numba calls on a function's cache. A closure's qualified name must identify its values."""

    def __init__(self, function: Callable[..., None], directory: Path) -> None:
        self.function, self.directory = function, directory

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the `CompileResult`, or None if its file is missing, unreadable or damaged.

        Unlike numba's cache, this skips `target_context.refresh()`, which imports the implementations of Python and
        NumPy and initializes numba's runtime. Compiled kernels call neither.
        """
        if payload := read_cache_file(self._get_path(signature, target_context.codegen())):
            return CompileResult._rebuild(target_context, *pickle.loads(payload))
        log_once(logging.INFO, f"Compiling the CPU kernels. Later starts reuse them from {self.directory}")
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        assert not result.library.has_dynamic_globals, f"{self.function.__qualname__} embeds a process's address"
        try:
            write_cache_file(self._get_path(signature, result.codegen), dumps(result._reduce()))
        except OSError as error:
            message = f"cannot write compiled kernels to {self.directory} ({error.strerror}): every start compiles them"
            log_once(logging.WARNING, message)

    def _get_path(self, signature: Any, codegen: Any) -> Path:
        versions = sys.implementation.cache_tag, getattr(sys, "abiflags", ""), numba.__version__, llvmlite.__version__
        key = self.function.__module__, self.function.__qualname__, signature, codegen.magic_tuple(), versions
        return self.directory / f"{self.function.__name__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.bin"
