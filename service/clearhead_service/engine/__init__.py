"""Continuous batching. Imports neither FastAPI nor pydantic.

`AsyncEngine` runs `EngineCore` on a thread. For each step, `StepPlanner` selects rows within the budget of `CostModel`
and in the order of `FairShare`, and `Allocator` provides their pages from `KVCacheManager`. `Scheduler` turns the plan
into messages for the model runner, and applies its output. A request's `SourceState` is one chunk for the encoder, and
precedes its chunks for the decoder.
"""
