"""Select the part of a text that heads are scored on."""

import math
import random
from itertools import pairwise
from typing import NamedTuple

from ..client.results import Info
from ..client.sync_client import Client
from ..errors import ContextLengthError

MAX_CHUNK_TOKENS = 256
CHARACTERS_PER_TOKEN = 16  # an overestimate: this much text is tokenized to fill a chunk
MAX_SKIPPED_LINES = 256  # each can cost a request


class Sample(NamedTuple):
    prompt: list[int]
    output: list[int] | None = None  # an encoder-decoder's target

    @property
    def token_count(self) -> int:
        return len(self.prompt) + len(self.output or ())


def sample_chunks(
    client: Client, text: str, max_token_count: int, max_model_len: int, max_text_bytes: int
) -> list[list[int]]:
    """Return at most `max_token_count` token IDs, in evenly spaced chunks. Only the sampled text is sent."""
    chunk_count = math.ceil(max_token_count / min(MAX_CHUNK_TOKENS, max_model_len))
    chunk_size = max_token_count // chunk_count
    max_characters = min(chunk_size * CHARACTERS_PER_TOKEN, max_text_bytes // 4)  # a character has up to 4 bytes

    def tokenize_segments(segment_count: int) -> list[list[int]]:
        offsets = [len(text) * index // segment_count for index in range(1, segment_count)]
        word_boundaries = [max(offset, text.find(" ", offset, offset + 32)) for offset in offsets]
        ranges = pairwise([0, *word_boundaries, len(text)])
        segments = (text[start : min(stop, start + max_characters)] for start, stop in ranges)
        return [client.tokenize(prompt=segment, add_special_tokens=True).tokens for segment in segments if segment]

    chunks = tokenize_segments(min(chunk_count, math.ceil(4 * len(text) / chunk_size)))
    required_chunk_count = math.ceil(sum(map(len, chunks)) / chunk_size)
    if required_chunk_count < len(chunks):  # a short text gives fewer, fuller chunks
        chunks = tokenize_segments(required_chunk_count)
    return [chunk[:chunk_size] for chunk in chunks if len(chunk) > 1]


def sample_pairs(client: Client, info: Info, lines: list[tuple[str, str | None]], max_token_count: int) -> list[Sample]:
    """Return sources with their targets, in a fixed random order, skipping those that do not fit.

    A source without a target gets the model's own greedy output.
    """
    samples: list[Sample] = []
    remaining_count, skipped_count = max_token_count, 0
    for source, target in random.Random(0).sample(lines, len(lines)):
        if sample := tokenize_line(client, info, source, target, remaining_count):
            samples.append(sample)
            remaining_count -= sample.token_count
        elif (skipped_count := skipped_count + 1) == MAX_SKIPPED_LINES:
            break
    return samples


def tokenize_line(client: Client, info: Info, source: str, target: str | None, max_token_count: int) -> Sample | None:
    """Return None if a text exceeds the context, or both together exceed `max_token_count`."""
    if max(len(source.encode()), len((target or "").encode())) > info.limits.text_bytes:
        return None
    prompt = client.tokenize(prompt=source).tokens
    max_output_length = min(info.context - 1, max_token_count - len(prompt))
    if len(prompt) > info.context or max_output_length < 1:
        return None
    if target is None:
        output = client.generate(prompt=prompt, max_tokens=min(max_output_length, MAX_CHUNK_TOKENS)).token_ids
        return Sample(prompt, output)
    try:  # only this route tokenizes a text as a target
        token_ids = client.attention(prompt=prompt, output=target, heads=[], logprobs=0).token_ids
    except ContextLengthError:
        return None
    output = token_ids[len(prompt) + 1 :]
    return Sample(prompt, output) if 0 < len(output) <= max_output_length else None
