"""Rewrite a JSON schema into the subset that llguidance enforces exactly. Each rewrite keeps or narrows the schema."""

import itertools
import math
from collections.abc import Iterable, Mapping
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any

from .document import SchemaDocument
from .formats import LOOKAROUND_SUBSETS, build_uuid_pattern, convert_format
from .keywords import (
    APPLICATORS,
    KEYWORDS,
    KEYWORDS_BY_TYPE,
    REFERENCE_PREFIX,
    TYPES,
    Node,
    Schema,
    get_keyword,
    get_strings,
    get_type_name,
    get_types,
    get_union_keyword,
    get_values,
    iterate_members,
)

MAX_EXACT_INTEGER = 2**53 - 1  # llguidance reads every number as a double, which rounds larger integers
EXACT_DECIMALS = Context(prec=15, rounding=ROUND_CEILING)  # with more digits, its parser may be off by one ulp
UNREACHABLE_COUNT = 2**30  # no output has this many characters, items or properties
MAX_SUBSETS = 256  # that an array with uniqueItems may expand to

COUNT_KEYWORDS = "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"


def normalize_schema(schema: Mapping[str, object]) -> Node:
    """Return a schema without annotations whose references all point into its `$defs`. Raises ValueError."""
    if "x-guidance" in schema:
        raise ValueError("x-guidance is not supported, since it allows output that violates the schema")
    normalizer = SchemaNormalizer(SchemaDocument(schema))
    root = normalizer.convert_schema(normalizer.document.root)
    definitions = {}
    for index, (target, tags) in enumerate(normalizer.targets):  # the list grows during the loop
        definitions[str(index)] = normalizer.convert_schema(target, tags)
    return (root if isinstance(root, dict) else {"allOf": [root]}) | {"$defs": definitions}


def is_trivial(schema: object) -> bool:
    return schema is True or (isinstance(schema, dict) and KEYWORDS.isdisjoint(schema))


def check_exact_numbers(keyword: str, value: object) -> None:
    for _, number, _ in iterate_members([value]):
        if isinstance(number, int | float) and abs(number) > MAX_EXACT_INTEGER:
            raise ValueError(
                f"{keyword} has {number}, and numbers are exact only to ±{MAX_EXACT_INTEGER}: use a string"
            )


def convert_bounds(node: Node) -> Node:
    """Move bounds inward to numbers that both llguidance and the client parse exactly."""
    bounds: Node = {}
    for inclusive, exclusive, sign in ("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1):
        for keyword in inclusive, exclusive:
            if keyword == exclusive and isinstance(node.get(keyword), bool):  # draft 4 marks a bound as exclusive
                value = node.get(inclusive) if node[keyword] else None
            else:
                value = get_keyword(node, keyword, int, float)
            if value is None:
                continue
            check_exact_numbers(keyword, sign * max(sign * value, -MAX_EXACT_INTEGER))
            lower = Decimal(str(max(sign * value, -MAX_EXACT_INTEGER)))  # an upper bound is negated
            if keyword == exclusive and lower and node.get("type") != "integer" and "multipleOf" not in node:
                # 0.99999999999999999 is less than 1, but a client parses it as 1.0.
                keyword, lower = inclusive, EXACT_DECIMALS.next_plus(lower)
            bound = int(lower) if lower == int(lower) else float(EXACT_DECIMALS.plus(lower))
            bounds[keyword] = sign * max(bound, sign * bounds.get(keyword, sign * bound))
    return bounds


def add_constraint(result: Node, constraint: Node) -> None:
    if result.keys().isdisjoint(constraint):
        result.update(constraint)
    else:
        result.setdefault("allOf", []).append(constraint)


def check_property_count(result: Node) -> None:
    """A grammar does not track names, so it would count a repeated name as two properties."""
    is_open = result.get("additionalProperties") is not False or "patternProperties" in result
    required_count = len(result.get("required", ()))
    if is_open and result.get("minProperties", 0) > required_count + 1:
        raise ValueError(
            f"minProperties={result['minProperties']} cannot be enforced with {required_count} required properties, "
            "since the others may repeat a name: list them in required, or use an array with minItems"
        )


class SchemaNormalizer:
    def __init__(self, document: SchemaDocument) -> None:
        self.document = document
        self.targets: list[tuple[object, frozenset[str]]] = []  # of references, each with its tags
        self.target_indices: dict[tuple[int, frozenset[str]], int] = {}

    def convert_schema(self, schema: object, tags: frozenset[str] = frozenset()) -> Schema:
        """`tags` are the properties that distinguish the branches of an enclosing oneOf. They become required."""
        self.document.add_steps()
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise ValueError(f"a schema must be an object or a boolean, not {get_type_name(schema)}")
        if is_trivial(schema.get("not")):
            return False
        excluded = {key for name in TYPES - get_types(schema) for key in KEYWORDS_BY_TYPE.get(name, ())}
        node = {key: value for key, value in schema.items() if key in KEYWORDS and key not in excluded}
        self._check_unsupported_keywords(schema, node)

        result = {key: node[key] for key in ("type", "const", "enum", "pattern", "multipleOf") if key in node}
        check_exact_numbers("const", node.get("const"))
        check_exact_numbers("enum", get_keyword(node, "enum", list))
        if get_keyword(node, "pattern", str) in LOOKAROUND_SUBSETS:
            result["pattern"] = LOOKAROUND_SUBSETS[node["pattern"]]
        if get_keyword(node, "multipleOf", int, float, default=1) <= 0:
            raise ValueError(f"multipleOf must be positive, not {node['multipleOf']}")
        for keyword in COUNT_KEYWORDS:
            count = get_keyword(node, keyword, int, float)
            if count is not None and not (keyword.startswith("max") and count >= UNREACHABLE_COUNT):
                result[keyword] = count
        result |= convert_bounds(node) | self._convert_items(node)

        union_keyword = get_union_keyword(schema)
        # The order of these keywords is the order of the properties in the output.
        for keyword in node:
            if keyword in APPLICATORS:
                branch_tags = tags if keyword == union_keyword else frozenset()
                for key, value in self._convert_applicator(schema, keyword, branch_tags).items():
                    self._add_applicator(result, key, value)
            elif keyword == "properties":
                result[keyword] = self._convert_members(node, keyword)
        result |= self._convert_properties(node, () if union_keyword else sorted(tags))

        if "format" in node:
            add_constraint(result, convert_format(get_keyword(node, "format", str), "pattern" in node))
        if get_keyword(node, "uniqueItems", bool) and result.get("maxItems", 2) > 1:
            self._enumerate_subsets(node, result)
        check_property_count(result)
        if "propertyNames" in node:
            self._restrict_names(node["propertyNames"], result)
        if result.keys() == {"allOf"} and len(result["allOf"]) == 1:
            return result["allOf"][0]  # type: ignore[no-any-return]
        return result or True

    def _check_unsupported_keywords(self, schema: Node, node: Node) -> None:
        has_applicator = not node.keys().isdisjoint(APPLICATORS)
        constrains = {
            "not": node.get("not") is not False,
            "if": not (is_trivial(schema.get("then", True)) and is_trivial(schema.get("else", True))),
            "contains": schema.get("minContains") != 0 or "maxContains" in schema,
            "$dynamicRef": True,
            "$recursiveRef": True,
            **{key: bool(node.get(key)) for key in ("dependencies", "dependentRequired", "dependentSchemas")},
            **{
                key: has_applicator and not is_trivial(node.get(key))
                for key in ("unevaluatedItems", "unevaluatedProperties")
            },
        }
        for keyword in node:
            if constrains.get(keyword):
                raise ValueError(f"the keyword {keyword} cannot be enforced")

    @staticmethod
    def _add_applicator(result: Node, keyword: str, value: Any) -> None:
        if keyword == "allOf":
            result.setdefault(keyword, []).extend(value)
        else:
            add_constraint(result, {keyword: value})

    def _convert_members(self, node: Node, keyword: str) -> Node:
        return {
            name: self.convert_schema(member) for name, member in get_keyword(node, keyword, dict, default={}).items()
        }

    def _convert_items(self, node: Node) -> Node:
        is_tuple = isinstance(node.get("items"), list)  # before draft 2020-12
        prefix_keyword, remaining_keyword = ("items", "additionalItems") if is_tuple else ("prefixItems", "items")
        prefix = [self.convert_schema(item) for item in get_keyword(node, prefix_keyword, list, default=[])]
        remaining_items = self.convert_schema(node.get(remaining_keyword, node.get("unevaluatedItems", True)))
        return ({"prefixItems": prefix} if prefix else {}) | (
            {} if remaining_items is True else {"items": remaining_items}
        )

    def _convert_properties(self, node: Node, tags: Iterable[str]) -> Node:
        additional = self.convert_schema(node.get("additionalProperties", node.get("unevaluatedProperties", True)))
        result: Node = {} if additional is True else {"additionalProperties": additional}
        if patterns := self._convert_members(node, "patternProperties"):
            result["patternProperties"] = patterns
        if required := [*get_strings(node, "required"), *tags]:
            result["required"] = list(dict.fromkeys(required))
        return result

    def _convert_applicator(self, node: Node, keyword: str, tags: frozenset[str]) -> Node:
        branches = self.document.get_branches(node, keyword)
        if keyword == "$ref" and branches[0] is False:  # llguidance rejects it even where it is optional
            return {"allOf": branches}
        if keyword == "$ref":
            index = self.target_indices.setdefault((id(branches[0]), tags), len(self.targets))
            if index == len(self.targets):
                self.targets.append((branches[0], tags))
            return {keyword: f"{REFERENCE_PREFIX}{index}"}
        if keyword == "oneOf" and (own_tags := self._find_tags(branches, get_types(node))) is not None:
            keyword, tags = "anyOf", tags | own_tags
        return {keyword: [self.convert_schema(branch, tags) for branch in branches]}

    def _find_tags(self, branches: list[object], types: frozenset[str]) -> frozenset[str] | None:
        """Return the properties to require so that no value matches two `branches`, or None if none is found."""
        variants = [list(self.document.find_variants(branch, types)) for branch in branches]
        objects = [node for node, node_types in itertools.chain(*variants) if "object" in node_types]
        if self._are_disjoint(variants, None):
            return frozenset()
        names = get_keyword(objects[0], "properties", dict, default={}) if objects else {}
        # A tag that is already required comes first, since it narrows nothing.
        required = [name for name in names if all(name in get_strings(node, "required") for node in objects)]
        for name in dict.fromkeys([*required, *names]):
            if self._are_disjoint(variants, name):
                return frozenset(() if name in required else [name])
        return None

    def _are_disjoint(self, variants: list[list[tuple[Node, frozenset[str]]]], tag: str | None) -> bool:
        """`variants` is indexed by branch. Scalars are compared by value, and objects by the value of `tag`."""
        branches_by_type: dict[str, dict[object, int]] = {}  # type -> value, or ... for all values -> branch
        for branch_index, branch_variants in enumerate(variants):
            for node, types in branch_variants:
                self.document.add_steps()
                values: list[tuple[str, object]] = [(name, ...) for name in types]
                if (literals := self.document.find_literals(node)) is not None:
                    values = literals
                elif "const" in node or "enum" in node:
                    values = [(get_type_name(value), ...) for value in get_values(node)]
                elif "object" in types and (
                    literals := self.document.find_literals(get_keyword(node, "properties", dict, default={}).get(tag))
                ):
                    values = [(name, ...) for name in types - {"object"}] + [
                        ("object", literal) for literal in literals
                    ]
                for name, value in values:
                    branch_by_value = branches_by_type.setdefault(name, {})
                    overlapping_branches = (
                        branch_by_value.values()
                        if value is ...
                        else [branch_by_value[key] for key in (value, ...) if key in branch_by_value]
                    )
                    if any(index != branch_index for index in overlapping_branches):
                        return False
                    branch_by_value[value] = branch_index
        return True

    def _enumerate_subsets(self, node: Node, result: Node) -> None:
        """Replace uniqueItems with a list of all the arrays, each in the order in which `items` lists its values."""
        literals = None if "prefixItems" in result else self.document.find_literals(node.get("items"))
        values = [value for _, value in literals or ()]
        lengths = range(int(result.get("minItems", 0)), int(min(len(values), result.get("maxItems", math.inf))) + 1)
        combinations = (subset for length in lengths for subset in itertools.combinations(values, length))
        subsets = list(map(list, itertools.islice(combinations, MAX_SUBSETS + 1)))
        if literals is None or len(subsets) > MAX_SUBSETS:
            raise ValueError(
                f"uniqueItems can be enforced only if items is an enum with at most {MAX_SUBSETS} subsets: "
                "use a list instead of a set"
            )
        self.document.add_steps(sum(map(len, subsets)))
        check_exact_numbers("enum", values)
        del result["items"]
        other_types = sorted(get_types(node) - {"array"})
        constraint: Node = {"enum": subsets}
        add_constraint(result, {"anyOf": [constraint, {"type": other_types}]} if other_types else constraint)

    def _restrict_names(self, names: object, result: Node) -> None:
        """Replace propertyNames with an object schema that allows only those names."""
        closed: Node = {"additionalProperties": False}
        if (literals := self.document.find_literals(names)) is not None:
            closed["properties"] = {value: True for name, value in literals if name == "string"}
        elif names is not False:
            while isinstance(names, dict) and KEYWORDS.intersection(names) == {"$ref"}:
                (names,) = self.document.get_branches(names, "$ref")
            if (pattern := convert_name_pattern(self.convert_schema(names))) is None:
                return
            closed["patternProperties"] = {pattern: True}
        if result.keys().isdisjoint(("properties", "patternProperties")):
            # Without an intersection, which llguidance cannot take of a recursive reference.
            value_schema = result.get("additionalProperties", True)
            result |= {key: members and dict.fromkeys(members, value_schema) for key, members in closed.items()}
        else:
            result.setdefault("allOf", []).append(closed)


def convert_name_pattern(names: Schema) -> str | None:
    """Return a pattern for the normalized schema of propertyNames, or None if it allows any string."""
    node = {} if names is True else names or {"type": []}
    keywords = node.keys() - {"type"}
    if "string" in get_types(node):
        if not keywords:
            return None
        if keywords == {"pattern"} or (
            keywords == {"pattern", "format"} and node["format"] == "uuid"
        ):  # zod emits both
            return str(node["pattern"])
        if keywords <= {"minLength", "maxLength"}:
            max_length = int(node["maxLength"]) if "maxLength" in node else ""
            return rf"^[\s\S]{{{int(node.get('minLength', 0))},{max_length}}}$"
        if node.get("format") == "uuid" and keywords == {"format"}:
            return f"^{build_uuid_pattern('[1-8]')}$"
    raise ValueError("propertyNames can be enforced only with one of enum, pattern, and minLength with maxLength")
