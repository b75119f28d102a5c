"""What the model runner keeps for a request between steps."""

from collections.abc import Sequence
from functools import cached_property

from ..capture.attention import GenerationCollector
from ..capture.blocks import Block
from ..capture.plan import GenerationCapture, PromptCapture
from ..capture.prompt_attention import PromptCollector
from ..capture.stats import StatisticsCollector
from .drafter import NgramDrafter
from .io import NewRequest
from .sampler import Sampler


class RunnerRequest:
    def __init__(self, request: NewRequest, vocab_size: int) -> None:
        params, capture, interventions = request.sampling_params, request.capture, request.interventions
        self.request = request
        self.sampler = Sampler(params, request.prompt, vocab_size, request.grammar) if params else None
        self.collector: GenerationCollector | PromptCollector | StatisticsCollector | None = None
        self.blocks: Sequence[Block] = ()
        if isinstance(capture, GenerationCapture):
            self.collector = GenerationCollector(capture, interventions)
        elif isinstance(capture, PromptCapture):
            self.blocks = capture.blocks
            if capture.query.stats:
                self.collector = StatisticsCollector(capture, interventions, request.source, request.prompt)
            else:
                self.collector = PromptCollector(
                    capture, interventions, capture.query.source_length or len(request.prompt)
                )

    @cached_property
    def drafter(self) -> NgramDrafter:
        return NgramDrafter([*self.request.source, *self.request.prompt])
