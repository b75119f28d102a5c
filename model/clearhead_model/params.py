"""Request parameters that the model and the service share. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

MAX_LOGPROBS = 20  # top tokens per position

HeadId = tuple[int, int]  # attention layer, query head
StatName = Literal["entropy", "distance", "max", "self", "previous", "first", "duplicate", "induction"]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0
    top_k: int = 0  # no limit if below 1
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on tokens of the prompt and the output
    presence_penalty: float = 0.0  # these two on tokens of the output
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop_token_ids: frozenset[int] = frozenset()
    min_tokens: int = 0  # that are generated before one of `eos_token_ids` may be
    eos_token_ids: frozenset[int] = frozenset()  # unlike `stop_token_ids`, these remain with `ignore_eos`
    forced_bos_token_id: int | None = None  # the first token of the output; a grammar begins after it
    forced_eos_token_id: int | None = None  # the token at `forced_eos_index` of the output; never with a grammar
    forced_eos_index: int = 0
    no_repeat_ngram_size: int = 0
    bad_words_ids: tuple[tuple[int, ...], ...] = ()  # sequences that are never completed

    @property
    def has_constraints(self) -> bool:
        has_forced_token = self.forced_bos_token_id is not None or self.forced_eos_token_id is not None
        return has_forced_token or bool(self.min_tokens or self.no_repeat_ngram_size or self.bad_words_ids)

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)


PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class PoolingParams(NamedTuple):
    """Reduce the encoder's output to one vector: the concatenation of the results of `modes`."""

    modes: tuple[PoolingMode, ...]
    start: int = 0  # earlier positions, such as those of an instruction, are left out


class SamplingMetadata(NamedTuple):
    """The input of a backend's sampler for one row. Filters apply after the temperature, in order, and keep ties."""

    temperature: float  # 0 is greedy
    top_k: int  # from 1 to the vocabulary size
    top_p: float
    min_p: float
    uniform: float  # in [0, 1): the quantile to select, of the remaining tokens in order of ID
