"""Triton kernels. Arguments in capitals are compile-time constants, and an optional pointer may be None.

A row's bits depend on neither the batch nor the tile sizes. Three rules ensure that:
- A matrix product never splits its inner dimension.
- `tl.sum` is used only in kernels that have one tile size per model, since its order depends on the tile.
- Kernels are compiled without floating-point contraction, which the compiler would apply differently per tile.
"""
