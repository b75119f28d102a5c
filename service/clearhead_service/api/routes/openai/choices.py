"""Format outputs as OpenAI's choices. A formatter belongs to one sequence, and is given its outputs in order."""

from collections import Counter, deque

from clearhead_model.runner.io import TokenLogprobs

from ....processing.logprobs import clamp_logprob
from ....processing.outputs import CompletionOutput, TokenText
from ....protocol.openai import ChatRequest, CompletionRequest
from ....text.offsets import TokenizedText
from ....text.tokenizer import Tokenizer

Json = dict[str, object]


def create_choice(output: CompletionOutput, field: str, content: object, logprobs: Json | None) -> Json:
    choice = {"index": output.index, field: content, "logprobs": logprobs, "finish_reason": output.finish_reason}
    if output.attention is not None:
        choice["attention"] = output.attention
    return choice


def get_top_logprobs_by_name(tokenizer: Tokenizer, sampled_id: int, entry: TokenLogprobs) -> dict[str, float]:
    """Return the top tokens and the sampled one by name. Where names collide, all but the sampled one use their IDs."""
    logprobs = dict(entry.top_logprobs) | {sampled_id: entry.logprob}
    names = [tokenizer.get_token_name(token_id) for token_id in logprobs]
    if len(set(names)) < len(names):
        name_counts = Counter(names)
        names = [
            name if name_counts[name] == 1 or token_id == sampled_id else f"token_id:{token_id}"
            for token_id, name in zip(logprobs, names, strict=True)
        ]
    return dict(zip(names, map(clamp_logprob, logprobs.values()), strict=True))


class TextChoiceFormatter:
    def __init__(self, tokenizer: Tokenizer, body: CompletionRequest, prompt: TokenizedText) -> None:
        self.tokenizer, self.prompt, self.has_logprobs = tokenizer, prompt, body.logprobs is not None
        self.is_echo_pending, self.echo_length = body.echo, 0

    def format_choice(self, output: CompletionOutput) -> Json:
        text = self.prompt.complete_text + output.text if self.is_echo_pending else output.text
        logprobs = self._format_logprobs(output) if self.has_logprobs else None
        self.is_echo_pending = False
        return create_choice(output, "text", text, logprobs)

    def _format_logprobs(self, output: CompletionOutput) -> Json:
        prompt, token_ids, offsets = self.prompt, output.token_ids, []
        entries: list[TokenLogprobs | None] = [*output.logprobs]
        if self.is_echo_pending:
            token_ids, entries = prompt.ids + token_ids, [None, *output.prompt_logprobs, *entries]
            offsets, self.echo_length = [start for start, _ in prompt.offsets], len(prompt.complete_text)
        return {
            "tokens": [self.tokenizer.get_token_name(token_id) for token_id in token_ids],
            "token_logprobs": [entry and clamp_logprob(entry.logprob) for entry in entries],
            "top_logprobs": [
                entry and get_top_logprobs_by_name(self.tokenizer, token_id, entry)
                for token_id, entry in zip(token_ids, entries, strict=True)
            ],
            "text_offset": offsets + [self.echo_length + token_text.offset for token_text in output.token_texts],
        }


def truncate_token_text(token_text: TokenText, content_length: int) -> bytes:
    """Return the token's bytes that belong to the first `content_length` characters."""
    data, pending_bytes = token_text.data or b"", token_text.pending_bytes
    while data and token_text.start + len((pending_bytes + data).decode(errors="replace")) > content_length:
        data = data[:-1]
    return data


def format_logprob(data: bytes, logprob: float) -> Json:
    return {"token": data.decode(errors="backslashreplace"), "logprob": clamp_logprob(logprob), "bytes": list(data)}


class ChatChoiceFormatter:
    """The bytes of `logprobs.content` join to `content`, so an entry is buffered until its text is sent."""

    def __init__(self, tokenizer: Tokenizer, body: ChatRequest) -> None:
        self.tokenizer, self.has_logprobs = tokenizer, body.logprobs
        self.field = "delta" if body.stream else "message"
        self.is_first, self.content_length = True, 0
        self.buffered: deque[tuple[TokenText, TokenLogprobs]] = deque()

    def format_choice(self, output: CompletionOutput) -> Json:
        message: Json = {"content": output.text}
        if self.is_first:
            message, self.is_first = {"role": "assistant", "content": output.text, "refusal": None}, False
        return create_choice(output, self.field, message, self._format_logprobs(output) if self.has_logprobs else None)

    def _format_logprobs(self, output: CompletionOutput) -> Json:
        pairs = zip(output.token_texts, output.logprobs, strict=True)
        self.buffered.extend((token_text, entry) for token_text, entry in pairs if token_text.data is not None)
        self.content_length += len(output.text)
        content = []
        while self.buffered and self.buffered[0][0].stop <= self.content_length:
            token_text, entry = self.buffered.popleft()
            content.append(self._format_entry(token_text.data or b"", entry))
        if output.finish_reason:  # a stop string may begin inside a token
            for token_text, entry in self.buffered:
                if data := truncate_token_text(token_text, self.content_length):
                    content.append(self._format_entry(data, entry))
        return {"content": content, "refusal": None}

    def _format_entry(self, data: bytes, entry: TokenLogprobs) -> Json:
        tokenizer = self.tokenizer
        top_logprobs = [
            format_logprob(tokenizer.token_bytes[token_id], logprob) for token_id, logprob in entry.top_logprobs
        ]
        return format_logprob(data, entry.logprob) | {"top_logprobs": top_logprobs}
