"""Cut an encoder's input to the context, together with its text and offsets."""

from dataclasses import replace

from ..text.batches import divide_token_budget
from ..text.offsets import TokenizedText, shift_offsets
from ..text.tokenizer import Tokenizer


def truncate_input(tokenizer: Tokenizer, tokenized: TokenizedText, max_length: int) -> TokenizedText:
    """`tokenized` exceeds `max_length`. As in transformers, separators stay, and a pair's longer text is cut first."""
    length = len(tokenized.ids)
    if tokenized.pair_range is None:
        stop = length - (tokenized.ids[-1] in tokenizer.special_tokens)
        return remove_tokens(tokenized, stop - (length - max_length), stop)
    start, stop = tokenized.pair_range
    separator_count = tokenizer.backend.num_special_tokens_to_add(True)
    lengths, budget = [length - separator_count - (stop - start), stop - start], max(max_length - separator_count, 0)
    kept_counts = divide_token_budget(lengths[0], lengths[1], budget)
    first_stop = 1 + lengths[0]  # after the token that begins every input
    shift = lengths[0] - kept_counts[0]
    truncated = remove_tokens(remove_tokens(tokenized, start + kept_counts[1], stop), first_stop - shift, first_stop)
    return replace(
        truncated,
        pair_start=tokenized.pair_start and tokenized.pair_start - shift,
        pair_range=(start - shift, start - shift + kept_counts[1]),
    )


def remove_tokens(tokenized: TokenizedText, start: int, stop: int) -> TokenizedText:
    if start == stop:
        return tokenized
    text, offsets = tokenized.text, tokenized.offsets
    text_start = offsets[start - 1][1] if start else 0
    text_stop = max(text_start, offsets[stop][0] if stop < len(offsets) else len(text))
    result = (
        text[:text_start] + text[text_stop:],
        offsets[:start] + shift_offsets(offsets[stop:], text_start - text_stop),
    )
    return TokenizedText(tokenized.ids[:start] + tokenized.ids[stop:], lambda: result)
