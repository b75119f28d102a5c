"""Convert one sequence's engine outputs to text. A stream pops the result after each token, and others pop it once."""

from dataclasses import dataclass
from typing import NamedTuple

from clearhead_model.capture.output import AttentionOutput
from clearhead_model.params import FinishReason
from clearhead_model.runner.io import TokenLogprobs

from ..engine.request import EngineOutput
from ..text.detokenizer import REPLACEMENT_CHARACTER, OutputDetokenizer
from ..text.offsets import TokenizedText
from ..text.stop_strings import StopStringMatcher
from .attention_output import AttentionOutputBuilder

MAX_PENDING_ROWS = 4  # the bytes of one character; a model can also begin one after another, and never finish any


class LargeItems[Item](list[Item]):
    """A list whose items may be too large to encode at once."""


class TokenText(NamedTuple):
    """A generated token's part of the text."""

    data: bytes | None  # None for a skipped token
    pending_bytes: bytes  # from earlier tokens, of the character at `start`
    start: int  # the range of characters that decoding it affects
    stop: int
    offset: int  # of its first character: after `start` if it leaves `pending_bytes` incomplete


@dataclass(slots=True)
class CompletionOutput:
    """What a sequence has produced since its previous output."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]  # one per token ID, if requested
    token_texts: list[TokenText]  # likewise
    prompt_logprobs: list[TokenLogprobs]  # from the second token on; all in the first output
    attention: dict[str, object] | None = None
    finish_reason: FinishReason | None = None


class OutputProcessor:
    def __init__(
        self,
        index: int,
        prompt: TokenizedText,
        detokenizer: OutputDetokenizer,
        stop_strings: list[str],
        min_tokens: int,
        attention_builder: AttentionOutputBuilder | None,
        records_token_texts: bool,
    ) -> None:
        self.prompt, self.detokenizer, self.attention_builder = prompt, detokenizer, attention_builder
        self.stop_matcher = StopStringMatcher(stop_strings) if any(stop_strings) else None
        self._unmatched_count = min_tokens  # of the next tokens, whose text is not searched for stop strings
        self.records_token_texts = records_token_texts
        self.num_cached_tokens = self._decoded_length = 0
        self.is_first, self.is_finished = True, False  # whether `pending_output` is the first, and the last
        self.pending_output = CompletionOutput(index, "", [], [], [], [])
        self._attention_rows: list[AttentionOutput] = []

    def add_token(self, output: EngineOutput, index: int) -> bool:
        """Add the token at `index` of `output`. Return whether a stream should pop the pending output now."""
        pending, token_id = self.pending_output, output.token_ids[index]
        pending.token_ids.append(token_id)
        if output.logprobs:
            pending.logprobs.append(output.logprobs[index])
        text = (
            self._record_token_text(token_id) if self.records_token_texts else self.detokenizer.decode_token(token_id)
        )
        pending.text += self._match_stop_strings(self.stop_matcher, text) if self.stop_matcher else text
        if not output.attention:
            return True
        self._attention_rows.append(output.attention[index])
        # Rows are labelled with whole characters, so they wait for the rest of a split one.
        return not self.detokenizer.has_pending_bytes or len(pending.token_ids) >= MAX_PENDING_ROWS

    def finish_output(self, reason: FinishReason) -> None:
        if self.is_finished:  # by a stop string
            return
        pending, text = self.pending_output, self.detokenizer.flush()
        if stop_matcher := self.stop_matcher:
            text = self._match_stop_strings(stop_matcher, text) + stop_matcher.pending_text
        pending.text += text
        pending.finish_reason, self.is_finished = pending.finish_reason or reason, True

    def pop_output(self) -> CompletionOutput:
        output = self.pending_output
        self.pending_output, self.is_first = CompletionOutput(output.index, "", [], [], [], []), False
        if builder := self.attention_builder:
            rows, self._attention_rows = self._attention_rows, []
            output.attention = builder.build_increment(output.token_ids, rows, self.is_finished)
        return output

    def _match_stop_strings(self, stop_matcher: StopStringMatcher, text: str) -> str:
        if self._unmatched_count:
            self._unmatched_count -= 1
            return text
        text = stop_matcher.process_text(text)
        if stop_matcher.has_matched:
            self.pending_output.finish_reason, self.is_finished = "stop", True
        return text

    def _record_token_text(self, token_id: int) -> str:
        detokenizer, start = self.detokenizer, self._decoded_length
        pending_bytes, data = detokenizer.pending_bytes, None
        if token_id not in detokenizer.skipped_ids:
            prefix = b"" if pending_bytes else detokenizer.stripped_prefix.encode()
            data = detokenizer.token_bytes[token_id].removeprefix(prefix)
        text = detokenizer.decode_token(token_id)
        self._decoded_length += len(text)
        stop = self._decoded_length + detokenizer.has_pending_bytes
        offset = start + (bool(pending_bytes) and text.startswith(REPLACEMENT_CHARACTER))
        self.pending_output.token_texts.append(TokenText(data, pending_bytes, start, stop, offset))
        return text
