"""The on-disk cache of CPU kernels, on two small functions."""

import ctypes
import logging

import pytest

from clearhead_model.backends.cpu import compiler, kernel_cache
from clearhead_model.backends.cpu.compiler import as_ints, to_pointer


def double_value(address: int) -> None:
    as_ints(to_pointer(address))[0] *= 2


def triple_value(address: int) -> None:
    as_ints(to_pointer(address))[0] *= 3


def run_kernels():
    """Load both kernels as a new process does, check their results, and return the number of cache hits."""
    hit_count = 0
    for function, expected in (double_value, 14), (triple_value, 21):
        callback, value = compiler.compile_function.__wrapped__(function), ctypes.c_int64(7)
        callback.ctypes(ctypes.addressof(value))
        assert value.value == expected
        hit_count += callback.cache_hits
    return hit_count


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "get_cache_directory", lambda: tmp_path / "kernels")
    return tmp_path / "kernels"


CORRUPTIONS = {
    "empty": lambda content, _: b"",
    "truncated": lambda content, _: content[: len(content) // 2],
    "checksum zeroed": lambda content, _: bytes(32) + content[32:],
    "machine code zeroed": lambda content, _: content[:300] + bytes(256) + content[556:],
    "another kernel": lambda _, other_content: other_content,
}


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_damaged_file_is_recompiled_and_replaced(directory, corrupt):
    assert run_kernels() == 0
    path, other_path = directory.iterdir()
    path.write_bytes(corrupt(path.read_bytes(), other_path.read_bytes()))
    assert run_kernels() == 1
    assert run_kernels() == 2


def test_complete_cache_is_never_written(directory):
    def get_modification_times():  # root ignores permissions
        return {path: path.stat().st_mtime_ns for path in (directory, *directory.iterdir())}

    run_kernels()
    expected = get_modification_times()
    for path in expected:
        path.chmod(0o555)
    assert run_kernels() == 2
    assert get_modification_times() == expected


def test_unwritable_cache_compiles_and_warns_once(directory, caplog):
    directory.touch()
    assert run_kernels() == 0
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert warning.startswith(f"cannot write compiled kernels to {directory}")


@pytest.mark.parametrize("library", [kernel_cache.numba, kernel_cache.llvmlite])
def test_compiler_upgrade_invalidates_cache(directory, monkeypatch, library):
    run_kernels()
    monkeypatch.setattr(library, "__version__", "99.0")
    assert run_kernels() == 0


def test_cache_key_covers_sources_in_subpackages(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, "__file__", str(tmp_path / "kernel_cache.py"))
    (tmp_path / "ops").mkdir()
    directories = []
    for source in "WIDTH = 64", "WIDTH = 32", "WIDTH = 64":
        (tmp_path / "ops" / "gemm.py").write_text(source)
        directories.append(kernel_cache.get_cache_directory.__wrapped__())
    assert directories[0] == directories[2] != directories[1]
