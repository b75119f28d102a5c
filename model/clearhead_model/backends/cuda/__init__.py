"""The ops as Triton kernels, replayed as CUDA graphs.

`kernels/` holds the device code. `recorder` turns the layer loop into a list of kernel launches, `graph_runner` replays
such lists, `metadata` and `work_list` pack a step's inputs for them, `tiles` selects their tile sizes, and `backend`
joins the parts.
"""
