"""The messages between the scheduler and the model runner. Neither side modifies one that it has sent or received."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..capture.output import AttentionOutput
from ..capture.plan import GenerationCapture, PromptCapture
from ..capture.stats import HeadStatistics
from ..interventions import Interventions
from ..params import PoolingParams, SamplingParams
from .input_batch import Chunk
from .sampler import Grammar


class NewRequest(NamedTuple):
    """Sent once, before the request's first chunk. The runner builds its sampler and collector from it."""

    request_id: int
    prompt: Sequence[int]  # the decoder's input
    interventions: Interventions
    layer_count: int  # that its last stack must reach: see `Transformer.forward`
    sampling_params: SamplingParams | None = None  # None generates nothing
    grammar: Grammar | None = None
    logprobs: int | None = None  # top tokens per position; None computes no logprobs
    capture: GenerationCapture | PromptCapture | None = None
    source: Sequence[int] = ()  # the encoder's input
    pooling: PoolingParams | None = None


@dataclass(slots=True)  # `Final`, not frozen: one is built per token, and a frozen one is slower to build
class ScheduledRequest:
    """A chunk, and the outputs that it must produce."""

    request_id: Final[int]
    chunk: Final[Chunk]
    max_token_count: Final[int] = 0  # to generate after the chunk; the page table has room for all but the last
    num_computed_tokens: Final[int] = 0  # after this chunk: its end, unless some rows have to be computed again
    preemption_count: Final[int] = 0  # of the request so far
    scored_positions: Final[Sequence[int]] = ()  # a decoder scores the next token there, an encoder the same one
    block_indices: Final[range] = range(0)  # of its `PromptCapture`


class SchedulerOutput(NamedTuple):
    requests: Sequence[ScheduledRequest]
    new_requests: Sequence[NewRequest] = ()
    finished_request_ids: Sequence[int] = ()


class TokenLogprobs(NamedTuple):
    logprob: float
    top_logprobs: list[tuple[int, float]]  # token ID and logprob, most likely first


@dataclass(frozen=True)
class ModelRunnerOutput:
    """Every key is a request ID. An entry in `errors` voids that request's other entries."""

    token_ids: dict[int, Sequence[int]] = field(default_factory=dict)
    logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)  # one per token ID
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)  # one per scored position
    attention: dict[int, Sequence[AttentionOutput]] = field(default_factory=dict)  # one per token ID, or the prompt's
    statistics: dict[int, HeadStatistics] = field(default_factory=dict)
    pooled: dict[int, NDArray[np.float32]] = field(default_factory=dict)
    draft_counts: dict[int, int] = field(default_factory=dict)  # each accepted one adds a token ID
    mask_seconds: dict[int, float] = field(default_factory=dict)
    errors: dict[int, Exception] = field(default_factory=dict)


class PendingOutput:
    """The output of a step that the device may still be running."""

    def __init__(self) -> None:
        self.output = ModelRunnerOutput()
        self.callbacks: list[Callable[[], None]] = []  # each moves downloaded tensors into `output`
        self.synchronize: Callable[[], None] = lambda: None

    def wait_for_output(self) -> ModelRunnerOutput:
        self.synchronize()
        while self.callbacks:  # they refer to this object, so they are removed to leave no reference cycle
            self.callbacks.pop(0)()
        return self.output
