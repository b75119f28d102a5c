"""Builders of JSON schemas, and random walks through the masks of a compiled one."""

import json
from fractions import Fraction

import jsonschema
import numpy as np
from tiny_models import EOS, VOCAB_SIZE, create_byte_tokenizer

from clearhead_service.grammar.compiler import GrammarCompiler
from clearhead_service.text.tokenizer import Tokenizer

STRING, INTEGER, BOOLEAN, NULL = ({"type": name} for name in ("string", "integer", "boolean", "null"))


def build_object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def build_array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


def build_string(**keywords):
    return STRING | keywords


def build_reference_chain(length):
    definitions = {str(index): {"properties": {"next": {"$ref": f"#/$defs/{index + 1}"}}} for index in range(length)}
    return {"$defs": definitions | {str(length): NULL}, "$ref": "#/$defs/0"}


def create_tiny_compiler(directory):
    create_byte_tokenizer().save_pretrained(directory)
    return GrammarCompiler(Tokenizer(directory, VOCAB_SIZE), frozenset([EOS]))


def check_decimal_multiple(validator, multiple, instance, _):
    """jsonschema divides binary floats, by which 0.07 is no multiple of 0.01."""
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(multiple)):
        yield jsonschema.ValidationError(f"{instance} is not a multiple of {multiple}")


def assert_matches_schema(text, schema):
    base = jsonschema.validators.validator_for(schema)
    validator = jsonschema.validators.extend(base, {"multipleOf": check_decimal_multiple})
    validator(schema, format_checker=base.FORMAT_CHECKER).validate(json.loads(text))


def get_allowed_tokens(grammar, token_count):
    return np.unpackbits(grammar.compute_bitmask(), count=token_count, bitorder="little").view(bool)


def sample_tokens(grammar, random, preferences, max_tokens):
    """Yield random allowed tokens. `preferences` is [choice, token] of bool: each step prefers those of one choice."""
    for _ in range(max_tokens):
        allowed = get_allowed_tokens(grammar, preferences.shape[1])
        preferred = allowed & preferences[random.randrange(len(preferences))]
        token = int(random.choice(np.flatnonzero(preferred if preferred.any() else allowed)))
        yield token
        grammar.accept_token(token)
