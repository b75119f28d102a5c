"""Predict a request's next tokens from its own earlier ones, never from another's: the timing would reveal those."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

# By the length of the matched suffix, from 1: the probability that the token after the match comes next.
PRIOR_HIT_RATES = 0.2, 0.4, 0.55, 0.65, 0.75, 0.85
SMOOTHING = 0.08  # the weight of the latest prediction in a rate
MAX_MATCH_LENGTH = len(PRIOR_HIT_RATES)


class Draft(NamedTuple):
    token_ids: Sequence[int]
    probabilities: Sequence[float]  # that a token and all before it are accepted


class NgramDrafter:
    """Continues the latest occurrence of the longest suffix that occurred before.

    The tokens are a string of one character each, which `str.rfind` searches in microseconds without an index.
    """

    def __init__(self, token_ids: Sequence[int]) -> None:
        self._text = "".join(map(chr, token_ids))
        self._hit_rates = list(PRIOR_HIT_RATES)
        self._prediction, self._match_length = "", 0

    def propose_draft(self, max_length: int) -> Draft:
        text, self._match_length, start = self._text, 0, len(self._text) - 1
        while self._match_length < MAX_MATCH_LENGTH:  # a longer match cannot end after the latest shorter one
            if (index := text.rfind(text[-self._match_length - 1 :], 0, start)) < 0:
                break
            self._match_length += 1
            start = index + self._match_length
        # A match near the end is a loop, which the prediction repeats.
        self._prediction = (text[start : start + max_length] * max_length)[:max_length] if self._match_length else ""
        rates = (self._hit_rates[self._get_rate_index(offset)] for offset in range(len(self._prediction)))
        return Draft(list(map(ord, self._prediction)), list(accumulate(rates, mul)))

    def append_tokens(self, token_ids: Sequence[int]) -> None:
        """They test the latest prediction whether or not it was verified, so the rates are known without drafting."""
        text = "".join(map(chr, token_ids))
        for offset, (predicted, actual) in enumerate(zip(self._prediction, text, strict=False)):
            index = self._get_rate_index(offset)
            self._hit_rates[index] += SMOOTHING * ((predicted == actual) - self._hit_rates[index])
            if predicted != actual:
                break
        self._text, self._prediction = self._text + text, ""

    def _get_rate_index(self, offset: int) -> int:
        """Each accepted token lengthens the match."""
        return min(self._match_length + offset, MAX_MATCH_LENGTH) - 1
