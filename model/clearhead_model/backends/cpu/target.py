"""The processor's features. NUMBA_CPU_FEATURES overrides the detected ones."""

import platform

from llvmlite import binding
from numba import config

IS_ARM = platform.machine().lower() in ("arm64", "aarch64")
FEATURES = frozenset(() if IS_ARM else (config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(","))

# The instruction set, the float32 lanes per register, and the microkernel's accumulator registers.
if IS_ARM:
    NAME, LANES, ACCUMULATOR_COUNT = "neon", 4, 24
elif {"+avx512f", "+avx512bw"} <= FEATURES:
    NAME, LANES, ACCUMULATOR_COUNT = "avx512", 16, 24
else:
    NAME, LANES, ACCUMULATOR_COUNT = "avx2", 8, 12

SUPPORTED = IS_ARM or {"+avx2", "+fma", "+f16c"} <= FEATURES
HAS_BFLOAT16_DOT = NAME == "avx512" and "+avx512bf16" in FEATURES
HAS_INT8_DOT = ("+avx512vnni" if NAME == "avx512" else "+avxvnni") in FEATURES
