"""Three implementations of the backend ops: CPU kernels in numba, torch with SDPA, and Triton kernels."""
