"""Logprobs in the format of the native routes."""

from collections.abc import Sequence

from clearhead_model.runner.io import TokenLogprobs

from ..text.tokenizer import Tokenizer

MIN_LOGPROB = -9999.0  # JSON has no infinity


def clamp_logprob(logprob: float) -> float:
    return max(MIN_LOGPROB, logprob)


def format_logprobs(tokenizer: Tokenizer, logprobs: Sequence[TokenLogprobs | None]) -> dict[str, object]:
    return {
        "logprobs": [entry and clamp_logprob(entry.logprob) for entry in logprobs],
        "top_logprobs": [
            entry
            and [
                {"token": tokenizer.get_token_name(token_id), "token_id": token_id, "logprob": clamp_logprob(logprob)}
                for token_id, logprob in entry.top_logprobs
            ]
            for entry in logprobs
        ],
    }
