"""The keywords of JSON Schema, and functions that read them from a node."""

import json
from collections.abc import Iterator
from typing import Any

TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})
TYPE_NAMES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
APPLICATORS = "$ref", "allOf", "anyOf", "oneOf"
BOUND_KEYWORDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
KEYWORDS_BY_TYPE = {
    "number": (*BOUND_KEYWORDS, "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": (
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
        "contains",
    ),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    ),
}
# Any other keyword is an annotation.
KEYWORDS = frozenset({"type", "const", "enum", "not", "if", "$dynamicRef", "$recursiveRef", *APPLICATORS}).union(
    *KEYWORDS_BY_TYPE.values()
)
REFERENCE_PREFIX = "#/$defs/"  # of every reference in a normalized schema
JSON_ENCODER = json.JSONEncoder(allow_nan=False, ensure_ascii=False, separators=(",", ":"))

Node = dict[str, Any]
Schema = Node | bool


def iterate_members(value: object, depth: int = 1) -> Iterator[tuple[object, object, int]]:
    """Yield the key, value and depth of each member of a JSON value, recursively."""
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, member in members:
        yield key, member, depth
        yield from iterate_members(member, depth + 1)


def count_bytes(value: object) -> int:
    return len(JSON_ENCODER.encode(value).encode())


def get_keyword(node: Node, keyword: str, *expected_types: type, default: Any = None) -> Any:
    value = node.get(keyword, default)
    if keyword in node and type(value) not in expected_types:
        raise ValueError(f"{keyword} has an invalid value: {json.dumps(value)[:100]}")
    return value


def get_strings(node: Node, keyword: str) -> list[str]:
    values: list[Any] = get_keyword(node, keyword, list, default=[])
    if not all(isinstance(value, str) for value in values):
        raise ValueError(f"{keyword} must be a list of strings")
    return values


def get_types(node: Node) -> frozenset[str]:
    """Return the types that `node` allows, with integer counted as number."""
    if "type" not in node:
        return TYPES
    names = [node["type"]] if isinstance(node["type"], str) else get_strings(node, "type")
    return frozenset("number" if name == "integer" else name for name in names)


def get_type_name(value: object) -> str:
    return TYPE_NAMES.get(type(value), "object")


def get_values(node: Node) -> list[Any]:
    """Return the values of `const` or `enum`."""
    return [node["const"]] if "const" in node else list(get_keyword(node, "enum", list, default=[]))


def get_union_keyword(node: Node) -> str | None:
    """Return the applicator whose branches, taken together, match at least all that `node` matches."""
    if "properties" in node:
        return None
    return next((key for key in APPLICATORS if key in node and (key != "allOf" or has_one_branch(node))), None)


def has_one_branch(node: Node) -> bool:
    return len(get_keyword(node, "allOf", list)) == 1


def get_definition_name(node: Node) -> str:
    """Return the key in `$defs` of the target of a normalized `$ref`."""
    return str(node["$ref"]).removeprefix(REFERENCE_PREFIX)


def get_named_children(node: Node) -> list[tuple[str | int, Schema]]:
    return [*node.get("properties", {}).items(), *enumerate(node.get("prefixItems", ()))]


def get_wildcard_children(node: Node) -> list[Schema]:
    remaining = [node[keyword] for keyword in ("additionalProperties", "items") if keyword in node]
    return [*node.get("patternProperties", {}).values(), *remaining]


def allows_unlisted_names(node: Node) -> bool:
    """Return whether an object may have properties beside those that it names or matches by pattern."""
    is_open = "object" in get_types(node) and node.get("additionalProperties") is not False
    return is_open and not node.keys().isdisjoint(("properties", "required", "patternProperties"))
