"""The immutable messages between the engine and its callers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Final, Literal

import numpy as np
from numpy.typing import NDArray

from clearhead_model.capture.output import AttentionOutput
from clearhead_model.capture.plan import GenerationCapture, PromptCapture
from clearhead_model.capture.stats import HeadStatistics
from clearhead_model.interventions import NO_INTERVENTIONS, Interventions
from clearhead_model.params import FinishReason, PoolingParams, SamplingParams
from clearhead_model.runner.io import TokenLogprobs
from clearhead_model.runner.sampler import Grammar

# "generate" samples tokens, "score" runs the input through every layer, "capture" only up to its deepest head, and
# "pool" reduces the encoder's output to a vector.
Task = Literal["generate", "score", "capture", "pool"]


@dataclass(frozen=True)
class EngineRequest:
    task: Task
    prompt: Sequence[int]  # the decoder's input; empty if only the encoder runs
    max_tokens: int = 0
    sampling_params: SamplingParams = field(default_factory=SamplingParams)
    interventions: Interventions = NO_INTERVENTIONS
    grammar: Grammar | None = None  # never advanced: the model runner uses a copy
    logprobs: int | None = None  # top tokens per position; None computes no logprobs
    scores_prompt: bool = False
    capture: GenerationCapture | PromptCapture | None = None
    tenant: int = 0  # tenants share no cached pages
    source: Sequence[int] = ()  # the encoder's input
    pair_start: int | None = None  # the first position of token type 1 in `source`
    mask_positions: Sequence[int] = ()  # in `source`: each gives one of the output's `prompt_logprobs`
    pooling: PoolingParams | None = None

    def __post_init__(self) -> None:
        is_valid = {
            "generate": self.max_tokens > 0 and not isinstance(self.capture, PromptCapture),
            "score": self.max_tokens == 0 and not isinstance(self.capture, GenerationCapture),
            "capture": self.max_tokens == 0 and isinstance(self.capture, PromptCapture) and not self.scores_prompt,
            "pool": self.pooling is not None and not self.prompt and self.capture is None,
        }[self.task]
        if not is_valid:
            raise ValueError(f"task={self.task!r} contradicts max_tokens={self.max_tokens}, capture or scores_prompt")
        if not (self.prompt or (self.source and not self.max_tokens)):
            raise ValueError(f"task={self.task!r} needs a prompt, or a source and max_tokens=0")
        if self.prompt and self.task == "capture" and self.capture and self.capture.head_table.kind == "encoder":
            raise ValueError("task='capture' on encoder heads takes no prompt, since the decoder does not run")


@dataclass(slots=True)  # `Final`, not frozen: one is built per token, and a frozen one is slower to build
class EngineOutput:
    """What one step produced for one request."""

    request_index: Final[int]  # among the requests that were submitted together
    token_ids: Final[Sequence[int]] = ()
    logprobs: Final[Sequence[TokenLogprobs]] = ()  # one per token ID, if requested
    attention: Final[Sequence[AttentionOutput]] = ()  # one per token ID, or one for a whole `PromptCapture`
    num_cached_tokens: Final[int] = 0
    finish_reason: Final[FinishReason | None] = None
    prompt_logprobs: Final[Sequence[TokenLogprobs]] = ()  # of the next prompt tokens, beginning with the second
    statistics: Final[HeadStatistics | None] = None
    error: Final[Exception | None] = None
    pooled: Final[NDArray[np.float32] | None] = None

    def split_tokens(self) -> list["EngineOutput"]:
        """Return one output for each token of a decode step."""
        return [
            replace(
                self,
                token_ids=(token_id,),
                logprobs=self.logprobs[index : index + 1],
                attention=self.attention[index : index + 1],
                finish_reason=self.finish_reason if index == len(self.token_ids) - 1 else None,
            )
            for index, token_id in enumerate(self.token_ids)
        ]
