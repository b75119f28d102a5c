"""The backend ops as CPU kernels, written in Python and compiled by numba.

From the bottom up: `target`, `compiler` and `vector` provide pointers and SIMD; `microkernel` is the matrix product, on
the weight `layouts` that `panels` packs; `embedding`, `norm`, `linear`, `kv_cache`, `attention`, `attention_weights`
and `sampling` are the ops; `thread_pool` runs them; `step_inputs` and `backend` own the buffers. The kernels take raw
pointers and check no bounds.
"""
