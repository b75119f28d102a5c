"""The sampling state of one request. Selecting a token is a backend op."""

import os
import random
from array import array
from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ..params import SamplingMetadata, SamplingParams
from .constraints import TokenConstraints

MIN_TEMPERATURE = 1e-6  # below it, sampling is greedy
UNIFORM_BLOCK_SIZE = 64  # positions per seeding, which costs as much as 150 random numbers
SEED_SOURCE = random.Random()  # seeding each request from the OS would release the GIL
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=SEED_SOURCE.seed)


class Grammar(Protocol):
    mask_seconds: float  # the duration of the latest `compute_bitmask`

    def copy(self) -> Self:
        """Return an independent matcher in the initial state."""

    def compute_bitmask(self) -> NDArray[np.uint8]:
        """Return one bit per token ID, least significant first: 1 if the token may come next."""

    def list_forced_tokens(self) -> Sequence[int]:
        """Return the next tokens, as far as the grammar leaves no choice of text."""

    def accept_token(self, token_id: int, /) -> None: ...


class Sampler:
    def __init__(self, params: SamplingParams, prompt: Sequence[int], vocab_size: int, grammar: Grammar | None) -> None:
        self.params, self._grammar = params, grammar and grammar.copy()
        self.grammar = self._grammar if params.forced_bos_token_id is None else None  # that masks the next token
        self.constraints = TokenConstraints(params, prompt) if params.has_constraints else None
        self._seed = SEED_SOURCE.getrandbits(64) if params.seed is None else params.seed % 2**64
        self._block_index = -1
        self._uniforms: list[float] = []
        self._temperature = params.temperature if params.temperature >= MIN_TEMPERATURE else 0.0
        self._top_k = params.top_k if 0 < params.top_k < vocab_size else vocab_size
        # Typed arrays, so that a step concatenates those of all requests without visiting their elements.
        self.repeated_ids = array("q", set(prompt) if params.repetition_penalty != 1 else ())
        self.offset_ids, self.offsets = array("q", params.logit_bias), array("d", params.logit_bias.values())
        self._offset_indices = {token_id: index for index, token_id in enumerate(self.offset_ids)}
        self._generated_ids: set[int] = set()
        self.adjusts_logits = params.has_penalties or bool(params.logit_bias or self.constraints) or grammar is not None

    def get_metadata(self, position: int) -> SamplingMetadata:
        """The random number depends only on the seed and `position`, so a position can be sampled again."""
        if (block_index := position // UNIFORM_BLOCK_SIZE) != self._block_index:
            draw_uniform = random.Random(block_index << 64 | self._seed).random
            self._block_index, self._uniforms = block_index, [draw_uniform() for _ in range(UNIFORM_BLOCK_SIZE)]
        uniform = self._uniforms[position % UNIFORM_BLOCK_SIZE]
        return SamplingMetadata(self._temperature, self._top_k, self.params.top_p, self.params.min_p, uniform)

    def accept_token(self, token_id: int) -> None:
        """Update the penalties, the constraints and the grammar."""
        params = self.params
        if self.repeated_ids and token_id not in np.asarray(self.repeated_ids):
            self.repeated_ids.append(token_id)
        if params.presence_penalty or params.frequency_penalty:
            if (index := self._offset_indices.setdefault(token_id, len(self.offsets))) == len(self.offsets):
                self.offset_ids.append(token_id)
                self.offsets.append(0.0)
            presence_penalty = 0.0 if token_id in self._generated_ids else params.presence_penalty
            self.offsets[index] -= params.frequency_penalty + presence_penalty
            self._generated_ids.add(token_id)
        if self.grammar is not None and token_id not in params.stop_token_ids:  # an overlapped step needs one more mask
            self.grammar.accept_token(token_id)
        if self.constraints:
            self.constraints.accept_token(token_id)
            self.grammar = self._grammar
