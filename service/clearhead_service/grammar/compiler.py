"""Compilation of a JSON schema into an llguidance grammar."""

import json
from collections.abc import Mapping
from functools import cached_property, partial

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from ..text.tokenizer import Tokenizer
from .cost import SchemaCost
from .keywords import Node, allows_unlisted_names, get_types, get_values
from .matcher import CompiledSchema, SchemaGrammar, create_matcher, create_schema_error
from .normalizer import normalize_schema
from .patterns import check_automata
from .satisfiability import check_control_characters, check_fractions, check_recursion, remove_exhausted_patterns

# Forced text gets its canonical tokens, but llguidance tokenizes all that remains of it for each mask.
MAX_FORCED_BYTES = 4096


def build_grammar(schema: Node, *, allows_unicode_escapes: bool, forces_tokens: bool = True) -> str:
    options = {
        "whitespace_flexible": False,  # a small model can generate white space until max_tokens
        "item_separator": ", ",
        "key_separator": ": ",
        "json_allowed_escapes": 'nrbtf\\"' + "u" * allows_unicode_escapes,
    }
    text = json.dumps(schema | {"x-guidance": options})
    return f"%llguidance {json.dumps({'no_forcing': not forces_tokens})}\nstart: %json {text}"


def describes_object(node: Node) -> bool:
    has_type = "type" in node and "object" in get_types(node)
    return has_type or any(isinstance(value, dict) for value in get_values(node))


class TokenizerAdapter:
    """The tokenizer interface of llguidance. Text is never encoded with a special token or a stop token."""

    def __init__(self, tokenizer: Tokenizer, stop_token_ids: frozenset[int]) -> None:
        self.tokenizer, self.reserved_ids = tokenizer, stop_token_ids.union(tokenizer.special_tokens)
        # TokenizerWrapper reads these four attributes.
        self.tokens, self.special_token_ids = tokenizer.token_bytes[: tokenizer.vocab_size], sorted(self.reserved_ids)
        self.eos_token_id, self.bos_token_id = min(stop_token_ids), None
        self.vocabulary = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(stop_token_ids))

    def __call__(self, text: str) -> list[int]:
        """Tokenize forced `text`: canonically, unless those tokens are reserved or decode to a different text."""
        ids = self.tokenizer.encode("\0" + text, add_special_tokens=False).ids  # NUL absorbs a prepended space
        for candidate_ids in ids, ids[1:], ids[2:]:
            if (
                self.reserved_ids.isdisjoint(candidate_ids)
                and b"".join(self.tokens[token] for token in candidate_ids) == text.encode()
            ):
                return list(candidate_ids)
        return self.vocabulary.greedy_tokenize(text)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, stop_token_ids: frozenset[int]) -> None:
        self.tokenizer, self.stop_token_ids = tokenizer, stop_token_ids
        # Built eagerly: on first use it would hold the GIL for a tenth of a second, and grow the process by 20 MB.
        self._vocabulary = TokenizerAdapter(tokenizer, stop_token_ids).vocabulary if stop_token_ids else None
        self._has_braces = b"{" in tokenizer.token_bytes and b"}" in tokenizer.token_bytes  # T5 has none

    @cached_property
    def _byte_vocabulary(self) -> LLTokenizer:
        return LLTokenizer("byte")

    def compile_schema(self, schema: Mapping[str, object], param: str) -> SchemaGrammar:
        """Raise RequestError if `schema` cannot be enforced within the limits. Do not call it on the event loop."""
        if self._vocabulary is None:
            raise create_schema_error("this model has no EOS token to terminate the JSON", param)
        try:
            grammar, max_lexer_states = self._convert_schema(schema)
        except RecursionError:
            raise create_schema_error("it is nested too deeply, or a $ref refers directly to itself", param) from None
        except (ValueError, OverflowError) as error:
            raise create_schema_error(str(error), param) from error
        compiled = CompiledSchema(self._vocabulary, grammar, max_lexer_states, param)
        if compiled.initial_matcher.is_error():
            raise create_schema_error(compiled.initial_matcher.get_error(), param)
        schema_grammar = SchemaGrammar(compiled)
        schema_grammar.compute_bitmask()  # some errors occur only in the first mask
        return schema_grammar.copy()

    def _convert_schema(self, schema: Mapping[str, object]) -> tuple[str, int]:
        """Return the grammar and the limit on its lexer states."""
        normalized = normalize_schema(schema)
        cost = SchemaCost(normalized)
        check_recursion(normalized)
        check_automata({scalars.patterns for scalars in cost.scalars if scalars.patterns})
        nodes = cost.nodes.values()
        if not self._has_braces and any(map(describes_object, nodes)):
            raise ValueError('it has an object, but this model\'s vocabulary has no "{" or "}"')
        # With escapes, an unlisted name such as "\u0061" could repeat the property "a" with a value of another type.
        allows_unicode_escapes = not any(map(allows_unlisted_names, nodes))
        build_text = partial(build_grammar, allows_unicode_escapes=allows_unicode_escapes)

        def create_byte_matcher(part: Node) -> LLMatcher:
            return create_matcher(self._byte_vocabulary, build_text(part), cost.lexer_states)

        if not allows_unicode_escapes:
            check_control_characters(nodes, create_byte_matcher)
        check_fractions(nodes, create_byte_matcher)
        if remove_exhausted_patterns(nodes, create_byte_matcher):
            cost = SchemaCost(normalized)
        return build_text(normalized, forces_tokens=cost.forced_bytes <= MAX_FORCED_BYTES), cost.lexer_states
