"""llguidance matchers: the token bitmask of one sequence at each step."""

import re
import time
from array import array
from functools import cached_property, partial

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from ..errors import RequestError

# llguidance's unit of work on regular expressions takes about 50 ns and 40 bytes.
COMPILE_FUEL, MASK_FUEL = 200_000, 400_000
MAX_GRAMMAR_SIZE = 32768  # symbols
REPLAY_CHUNK_TOKENS = 256  # between two masks, each of which resets the fuel limit

LARK_CONTEXT = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \|.*", re.DOTALL)
CAUSES_BY_ERROR_PREFIX = {
    "NoExtension": "no JSON value satisfies it",
    "Unable to determine if regex is empty": "a pattern or format is too complex to combine with its other keywords",
    "min/maxProperties only": "minProperties and maxProperties need all of `properties` to be required",
    "initial lexer configuration": "its patterns, formats and literals are too large to compile",
    "fuel exhausted": "its patterns, lengths and multipleOf are too complex to compile",
    "Parser Error: token": "it requires a character that this model's vocabulary lacks",
    "oneOf constraints are not supported": "the branches of a oneOf must differ in type, value or tag: use anyOf",
}


def create_schema_error(cause: str, param: str) -> RequestError:
    cause = LARK_CONTEXT.sub("", cause)
    cause = next(
        (replacement for prefix, replacement in CAUSES_BY_ERROR_PREFIX.items() if cause.startswith(prefix)), cause
    )
    single_line = " ".join(cause.split())
    shortened = single_line if len(single_line) < 500 else f"{single_line[:250]} ... {single_line[-250:]}"
    return RequestError(f"the JSON schema cannot be used: {shortened}", param)


def create_matcher(vocabulary: LLTokenizer, grammar: str, max_lexer_states: int) -> LLMatcher:
    limits = LLParserLimits(
        initial_lexer_fuel=COMPILE_FUEL,
        step_lexer_fuel=MASK_FUEL,
        max_lexer_states=max_lexer_states,
        max_grammar_size=MAX_GRAMMAR_SIZE,
        max_items_in_row=1 << 16,  # SchemaCost has already bounded the parser's items
        step_max_items=1 << 18,
        precompute_large_lexemes=False,
        verbose_errors=False,
    )
    return LLMatcher(vocabulary, grammar, log_level=0, limits=limits)


class CompiledSchema:
    """Shared by the sequences of a request. Their matchers also share the lexer's cache of states."""

    def __init__(self, vocabulary: LLTokenizer, grammar: str, max_lexer_states: int, param: str) -> None:
        self.param = param
        self._create_matcher = partial(create_matcher, vocabulary, grammar, max_lexer_states)
        self.clear_cache()

    def clear_cache(self) -> None:
        self.initial_matcher = self._create_matcher()


class SchemaGrammar:
    def __init__(self, compiled: CompiledSchema, mask_seconds: float = 0.0) -> None:
        self.compiled = compiled
        self.mask_seconds = mask_seconds  # thread CPU time of the most recent mask
        self.token_ids = array("I")

    @cached_property
    def matcher(self) -> LLMatcher:
        """Copied on first use, so that a large `n` neither blocks the event loop nor allocates memory early."""
        return self.compiled.initial_matcher.deep_copy()

    def compute_bitmask(self) -> NDArray[np.uint8]:
        """Return one bit for each token that may come next."""
        start_time = time.thread_time()
        mask = self.matcher.compute_bitmask()
        # llguidance fails when its cache of states is full, and cannot evict. Most states come from lookahead,
        # so a replay with an empty cache needs far fewer. Another sequence may have cleared the cache already.
        if self.matcher.is_error():
            mask = self._replay_tokens()
        if self.matcher.is_error():
            self.compiled.clear_cache()
            mask = self._replay_tokens()
        self.mask_seconds = time.thread_time() - start_time
        if self.matcher.is_error():
            raise create_schema_error(self.matcher.get_error(), self.compiled.param)
        return np.frombuffer(mask, np.uint8)

    def _replay_tokens(self) -> bytes:
        self.matcher = self.compiled.initial_matcher.deep_copy()
        for start in range(0, len(self.token_ids), REPLAY_CHUNK_TOKENS):
            self.matcher.compute_bitmask()
            self.matcher.consume_tokens(self.token_ids[start : start + REPLAY_CHUNK_TOKENS].tolist())
        return self.matcher.compute_bitmask()

    def list_forced_tokens(self) -> list[int]:
        return self.matcher.compute_ff_tokens()

    def accept_token(self, token_id: int) -> None:
        self.token_ids.append(token_id)
        self.matcher.consume_token(token_id)

    def copy(self) -> "SchemaGrammar":
        """Return a grammar in the initial state, for another sequence."""
        return SchemaGrammar(self.compiled, self.mask_seconds)
