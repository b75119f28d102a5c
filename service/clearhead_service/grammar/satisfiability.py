"""The parts of a normalized schema that llguidance compiles, but would fail on or violate during generation."""

import json
import re
from collections.abc import Callable, Collection
from decimal import Decimal

from llguidance import LLMatcher

from .keywords import Node, Schema, get_definition_name, get_types, get_values, iterate_members

CONTROL_CHARACTER = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")  # that JSON can write only as \uXXXX

ByteMatcherFactory = Callable[[Node], LLMatcher]  # compiles a schema for a vocabulary of single bytes


def check_recursion(schema: Node) -> None:
    """Raise ValueError if a definition must contain itself."""
    finite: set[str] = set()

    def has_finite_value(node: Schema) -> bool:
        if isinstance(node, bool):
            return True  # llguidance handles false
        required = [
            node.get("properties", {}).get(name, node.get("additionalProperties", True))
            for name in node.get("required", ())
        ]
        items = [*node.get("prefixItems", ()), node.get("items", True)][: int(node.get("minItems", 0))]
        children = {"object": required, "array": items}
        return (
            any(all(map(has_finite_value, children.get(name, ()))) for name in get_types(node) or ["null"])
            and ("$ref" not in node or get_definition_name(node) in finite)
            and all(map(has_finite_value, node.get("allOf", ())))
            and all(any(map(has_finite_value, node[key])) for key in ("anyOf", "oneOf") if node.get(key))
        )

    while len(finite) < len(schema["$defs"]):
        previous_count = len(finite)
        for name, definition in reversed(schema["$defs"].items()):
            if name not in finite and has_finite_value(definition):
                finite.add(name)
        if len(finite) == previous_count:
            raise ValueError("no JSON value satisfies it, since a $ref must contain itself")


def accepts_prefix(matcher: LLMatcher, text: str) -> bool:
    return matcher.validate_tokens(list(text.encode())) == len(text.encode())


def check_control_characters(nodes: Collection[Node], create_matcher: ByteMatcherFactory) -> None:
    """For a grammar without \\u escapes: raise ValueError if a string needs one."""
    strings = [value for node in nodes for _, value, _ in iterate_members(get_values(node)) if isinstance(value, str)]
    unencodable = list(filter(CONTROL_CHARACTER.search, strings))
    for pattern in {node["pattern"] for node in nodes if "pattern" in node}:
        matcher = create_matcher({"type": "string", "pattern": pattern})
        if not matcher.is_error() and not accepts_prefix(matcher, '"'):
            unencodable.append(pattern)
    if unencodable:
        raise ValueError(
            f"{unencodable[0]!r} needs a control character, "
            'which requires "additionalProperties": false in each object that has properties'
        )


def check_fractions(nodes: Collection[Node], create_matcher: ByteMatcherFactory) -> None:
    """Raise ValueError if llguidance would write a literal of more than 15 digits as a neighboring double."""
    for value in {
        value for node in nodes for _, value, _ in iterate_members(get_values(node)) if isinstance(value, float)
    }:
        text = f"{Decimal(str(value)):f}"
        if len(text) > 16 and not value.is_integer() and not accepts_prefix(create_matcher({"const": value}), text):
            raise ValueError(f"the number {value} cannot be written exactly: round it to 15 digits, or use a string")


def remove_exhausted_patterns(nodes: Collection[Node], create_matcher: ByteMatcherFactory) -> bool:
    """Close objects in which no name could follow a comma, since `properties` or a pattern covers all of them.

    Return whether this added properties.
    """
    has_added = False
    names = list(
        dict.fromkeys(name for node in nodes for key in ("properties", "required") for name in node.get(key, ()))
    )

    def allows_name(**keywords: object) -> bool:
        matcher = create_matcher({"type": "object", "minProperties": 1, **keywords})
        return matcher.is_error() or accepts_prefix(matcher, '{"')  # compiling the whole schema reports an error

    for node in nodes:
        patterns = node.get("patternProperties", {})
        if patterns and not allows_name(patternProperties=dict.fromkeys(patterns, False)):
            node["additionalProperties"] = False
        for pattern in list(patterns):
            matcher = create_matcher({"type": "string", "pattern": pattern})
            matches = [name for name in names if accepts_prefix(matcher, json.dumps(name, ensure_ascii=False))]
            used_names = dict.fromkeys(matches, False)
            if not allows_name(properties=used_names, patternProperties={pattern: True}, additionalProperties=False):
                value_schema, properties = patterns.pop(pattern), node.setdefault("properties", {})
                for name in matches:
                    properties[name] = {"allOf": [properties.get(name, True), value_schema]}
                has_added = True
    return has_added
