"""The tokens that one request must, or may not, generate next."""

from collections import defaultdict
from collections.abc import Sequence

from ..params import SamplingParams


class TokenConstraints:
    """A banned word and a repeated n-gram are both a token that may not follow a prefix, so they share one table."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int]) -> None:
        self.params, self._output_length = params, 0
        self._banned_ids: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # by prefix
        for *prefix, token_id in params.bad_words_ids:
            self._banned_ids[tuple(prefix)].append(token_id)
        self._prefix_lengths = set(map(len, self._banned_ids))
        if params.no_repeat_ngram_size:
            self._prefix_lengths.add(params.no_repeat_ngram_size - 1)
        self._token_ids: list[int] = []
        for token_id in prompt if self._prefix_lengths else ():
            self._append_token(token_id)

    @property
    def forced_token_id(self) -> int | None:
        params = self.params
        if params.forced_eos_token_id is not None and self._output_length == params.forced_eos_index:
            return params.forced_eos_token_id
        return None if self._output_length else params.forced_bos_token_id

    def list_banned_ids(self) -> list[int]:
        banned_ids = set(self.params.eos_token_ids if self._output_length < self.params.min_tokens else ())
        for length in self._prefix_lengths:
            if length <= len(self._token_ids):
                banned_ids.update(self._banned_ids.get(self._get_suffix(length), ()))
        return list(banned_ids)

    def accept_token(self, token_id: int) -> None:
        self._output_length += 1
        self._append_token(token_id)

    def _append_token(self, token_id: int) -> None:
        if 0 <= (length := self.params.no_repeat_ngram_size - 1) <= len(self._token_ids):
            self._banned_ids[self._get_suffix(length)].append(token_id)
        self._token_ids.append(token_id)

    def _get_suffix(self, length: int) -> tuple[int, ...]:
        return tuple(self._token_ids[len(self._token_ids) - length :])
