"""A JSON schema as the client sent it: its size limits, its references, and the values that its subschemas match."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from .keywords import (
    JSON_ENCODER,
    KEYWORDS,
    Node,
    get_keyword,
    get_type_name,
    get_types,
    get_union_keyword,
    get_values,
    has_one_branch,
    iterate_members,
)
from .limits import StepCounter, check_limit

MAX_CHARACTERS, MAX_VALUES = 65536, 4096
MAX_PATTERN_CHARACTERS, MAX_NAME_PATTERNS = 4096, 64  # llguidance's work grows with the square of these
MAX_REFERENCE_DEPTH = 1024  # llguidance follows references by recursion, and a stack overflow crashes the process

TypedScalar = tuple[str, object]  # a scalar with its type's name, since True == 1 in Python


def check_size(schema: Mapping[str, object]) -> None:
    pattern_characters = name_pattern_count = reference_depth = 0
    for count, (key, value, depth) in enumerate(iterate_members(schema), 1):
        if count > MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES} values")
        if key == "$ref":
            reference_depth += depth  # as if all references formed one chain
        elif key == "pattern" and isinstance(value, str):
            pattern_characters += len(value)
        elif key == "patternProperties" and isinstance(value, dict):
            pattern_characters += sum(map(len, value))
            name_pattern_count += len(value)
    check_limit("its characters", len(JSON_ENCODER.encode(schema)), MAX_CHARACTERS)
    check_limit("the characters of its patterns", pattern_characters, MAX_PATTERN_CHARACTERS)
    check_limit("its patternProperties", name_pattern_count, MAX_NAME_PATTERNS)
    check_limit("the depths at which it has a $ref", reference_depth, MAX_REFERENCE_DEPTH)


class SchemaDocument(StepCounter):
    def __init__(self, root: Mapping[str, object]) -> None:
        super().__init__()
        check_size(root)
        self.root = dict(root)
        self.nodes_by_uri: dict[tuple[str, str], Node] = {("", ""): self.root}  # by document and anchor
        self.base_uris: dict[int, str] = {}  # by the id() of each node
        self._index_nodes(self.root, "")

    def _index_nodes(self, value: object, base_uri: str) -> None:
        if isinstance(value, dict):
            if isinstance(uri := value.get("$id"), str):
                base_uri, anchor = join_uri(base_uri, uri)
                self.nodes_by_uri[base_uri, anchor] = value
            if isinstance(anchor_name := value.get("$anchor"), str):
                self.nodes_by_uri[base_uri, anchor_name] = value
            self.base_uris[id(value)] = base_uri
        for member in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            self._index_nodes(member, base_uri)

    def resolve_reference(self, node: Node) -> object:
        reference = get_keyword(node, "$ref", str)
        uri, fragment = join_uri(self.base_uris[id(node)], reference)
        anchor, *segments = unquote(fragment).split("/")
        try:
            target: Any = self.nodes_by_uri[uri, anchor]
            for segment in segments:
                target = target[
                    int(segment) if isinstance(target, list) else segment.replace("~1", "/").replace("~0", "~")
                ]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the $ref {reference!r} is not in this schema") from None
        return target

    def get_branches(self, node: Node, keyword: str) -> list[object]:
        self.add_steps()
        return [self.resolve_reference(node)] if keyword == "$ref" else list(get_keyword(node, keyword, list))

    def find_variants(self, schema: object, types: frozenset[str]) -> Iterator[tuple[Node, frozenset[str]]]:
        """Yield the leaves of nested unions, each with its types. They match at least all that `schema` matches."""
        self.add_steps()
        if schema is False:
            return
        node = schema if isinstance(schema, dict) else {}
        if keyword := get_union_keyword(node):
            for branch in self.get_branches(node, keyword):
                yield from self.find_variants(branch, types & get_types(node))
        else:
            yield node, types & get_types(node)

    def find_literals(self, schema: object) -> list[TypedScalar] | None:
        """Return exactly the values that `schema` matches, or None unless it enumerates a set of scalars."""
        if not isinstance(schema, dict):
            return None
        keywords = list(KEYWORDS.intersection(schema) - {"type"})
        literals: list[TypedScalar] = []
        if keywords in (["const"], ["enum"]):
            literals = [(get_type_name(value), value) for value in get_values(schema)]
        elif keywords in (["$ref"], ["anyOf"]) or (keywords == ["allOf"] and has_one_branch(schema)):
            for branch in self.get_branches(schema, keywords[0]):
                if (branch_literals := self.find_literals(branch)) is None:
                    return None
                literals += branch_literals
        elif not keywords and get_types(schema) <= {"boolean", "null"}:
            literals = [("boolean", False), ("boolean", True), ("null", None)]
        else:
            return None
        self.add_steps(len(literals))
        if any(isinstance(value, list | dict) for _, value in literals):
            return None
        types, is_integer = get_types(schema), "number" not in schema.get("type", "number")
        return [
            (name, value)
            for name, value in dict.fromkeys(literals)
            if name in types and not (is_integer and isinstance(value, float) and not value.is_integer())
        ]


def join_uri(base_uri: str, reference: str) -> tuple[str, str]:
    """Return the document and the fragment. urljoin alone would drop a base such as urn:example."""
    uri, fragment = urldefrag(reference)
    return urljoin(base_uri, uri), fragment
