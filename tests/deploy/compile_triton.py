"""Compile what Triton compiles before its first launch, without a GPU. test_image.py runs this in the CUDA image."""

from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver
from triton.runtime.build import compile_module_from_src, compile_so_from_file

STUB_SOURCE = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "stub"};
PyMODINIT_FUNC PyInit_stub(void) { return PyModule_Create(&definition); }
"""


@triton.jit
def add_one(pointer, block_size: tl.constexpr):
    pointers = pointer + tl.arange(0, block_size)
    tl.store(pointers, tl.load(pointers) + 1)


# Triton's own launcher needs the driver's libcuda to load, so it is only built. The stub is built and loaded.
compile_so_from_file(str(Path(driver.dirname, "driver.c")), "cuda_utils", include_dirs=driver.include_dirs)
assert compile_module_from_src(STUB_SOURCE, "stub").__name__ == "stub"

source = triton.compiler.ASTSource(add_one, {"pointer": "*fp32", "block_size": "constexpr"}, {"block_size": 128})
triton.compile(source, target=GPUTarget("cuda", 90, warp_size=32))
