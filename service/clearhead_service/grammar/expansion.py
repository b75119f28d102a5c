"""The size of a normalized schema once llguidance has expanded its intersections."""

from functools import reduce
from typing import NamedTuple

from .keywords import (
    APPLICATORS,
    BOUND_KEYWORDS,
    Node,
    Schema,
    allows_unlisted_names,
    count_bytes,
    get_definition_name,
    get_named_children,
    get_types,
    get_values,
    get_wildcard_children,
    iterate_members,
)
from .limits import StepCounter, check_limit

# A unit of size is about 1 KiB at the peak of a compilation. These are the sizes of the parts of a schema.
MAX_SIZE = 10240
CONTAINER_SIZE, PROPERTY_SIZE, OPTIONAL_PROPERTY_SIZE, COUNT_BIT_SIZE, RANGE_SIZE, FORMAT_SIZE = 8, 6, 4, 6, 4, 16
BYTES_PER_UNIT = 64  # of a literal

MAX_PARSER_ITEMS = 256  # alternatives that the parser tracks at one position; the time of a mask grows with them
COUNT_KEYWORDS = "minItems", "maxItems", "minProperties", "maxProperties"


class Expansion(NamedTuple):
    size: int = 1
    width: int = 1  # copies that an intersection with it makes of a part of the other operand
    container_count: int = 0  # objects and arrays among the alternatives of one position
    parser_item_count: int = 0  # Earley items at one position
    is_recursive: bool = False


def count_optional_properties(node: Node) -> int:
    return len(node.get("properties", {}).keys() - node.get("required", ()))


def count_counter_bits(node: Node) -> int:
    """llguidance counts items and properties with a rule for each bit."""
    return sum(int(node.get(keyword, 0)).bit_length() for keyword in COUNT_KEYWORDS)


def is_container(node: Node) -> bool:
    if "type" in node:
        return not get_types(node).isdisjoint(("object", "array"))
    return bool(node.keys() - {*APPLICATORS, "const", "enum", "$defs", "format", "pattern"})


def count_parser_items(node: Node) -> int:
    """Return the alternatives that the keywords of `node` add to the parser, without those of its subschemas."""
    literal_count = sum(isinstance(value, list | dict) for value in get_values(node))
    optional_count = count_optional_properties(node)
    if "minProperties" in node or "maxProperties" in node:  # each optional property becomes an alternative object
        optional_count *= 1 + optional_count // 4
    return (
        literal_count // 2
        + is_container(node)
        + 3 * allows_unlisted_names(node)
        + optional_count
        + count_counter_bits(node)
    )


def check_expanded_size(size: int) -> None:
    check_limit("the estimated KiB to compile its parts", size, MAX_SIZE)


def check_parser_items(parser_item_count: int) -> None:
    check_limit(
        "the alternative objects, arrays and optional properties of one value", parser_item_count, MAX_PARSER_ITEMS
    )


def compute_intersection(first: Expansion, second: Expansion) -> Expansion:
    if first.is_recursive and second.is_recursive:
        raise ValueError("the intersection of two recursive schemas cannot be enforced")
    is_recursive = first.is_recursive or second.is_recursive  # it is unrolled along each part of the other operand
    size = first.size * second.width + second.size * first.width
    size += is_recursive * first.size * second.size // CONTAINER_SIZE
    check_expanded_size(size)
    parser_item_count = first.parser_item_count * max(1, second.container_count) + second.parser_item_count * max(
        1, first.container_count
    )
    if first.container_count and second.container_count:
        check_parser_items(parser_item_count)
    counts = first.container_count, second.container_count
    return Expansion(
        size, first.width * second.width, max(counts[0] * counts[1], *counts), parser_item_count, is_recursive
    )


def compute_union(branches: list[Expansion]) -> Expansion:
    size, width, container_count, parser_item_count, recursive_count = map(
        sum, zip(*branches or [Expansion()], strict=True)
    )
    return Expansion(size, width, container_count, parser_item_count, recursive_count > 0)


def measure_literal(value: object) -> Expansion:
    container_count = int(isinstance(value, list | dict))
    size = 1 + count_bytes(value) // BYTES_PER_UNIT + container_count
    size += sum(PROPERTY_SIZE + 1 if isinstance(key, str) else 2 for key, _, _ in iterate_members(value))
    return Expansion(size, 1, container_count)


class ExpansionEstimator(StepCounter):
    def __init__(self, definitions: dict[str, Schema]) -> None:
        super().__init__()
        self.definitions = definitions
        self.inlined: dict[str, Expansion] = {}

    def measure_schema(self, schema: Schema, inlines_references: bool = False) -> Expansion:
        """llguidance copies the target of a reference only where it is part of an intersection."""
        if isinstance(schema, bool):
            return Expansion()
        self.add_steps(1 + sum(len(value) for value in schema.values() if isinstance(value, list | dict)))
        applicators = [keyword for keyword in APPLICATORS if keyword in schema]
        has_own_keywords = bool(schema.keys() - {*APPLICATORS, "const", "enum", "$defs"})
        literal_keywords = schema.keys() & {"const", "enum"}
        operand_count = has_own_keywords + len(literal_keywords) + len(applicators)
        inlines_references |= operand_count > 1 or len(schema.get("allOf", ())) > 1

        operands = [self._measure_own_keywords(schema, inlines_references)] if has_own_keywords else []
        for keyword in literal_keywords:
            operands.append(compute_union(list(map(measure_literal, get_values({keyword: schema[keyword]})))))
        for keyword in applicators:
            if keyword != "$ref":
                branches = [self.measure_schema(branch, inlines_references) for branch in schema[keyword]]
                operands += branches if keyword == "allOf" else [compute_union(branches)]
            elif inlines_references:
                if (name := get_definition_name(schema)) not in self.inlined:
                    self.inlined[name] = Expansion(is_recursive=True)  # for recursive references
                    self.inlined[name] = self.measure_schema(self.definitions[name], True)
                operands.append(self.inlined[name])
        if len(operands) == 2 and schema.keys() - {*applicators, *literal_keywords, "$defs"} == {"type"}:
            return operands[1]  # a type alone only removes alternatives
        return reduce(compute_intersection, operands or [Expansion()])

    def _measure_own_keywords(self, node: Node, inlines_references: bool) -> Expansion:
        has_both = bool(node.get("patternProperties") and node.get("properties"))  # a property may have two schemas
        inlines_references |= has_both
        named = [self.measure_schema(child, inlines_references) for _, child in get_named_children(node)]
        wildcards = [self.measure_schema(child, inlines_references) for child in get_wildcard_children(node)]
        if has_both:
            largest = max(wildcards)._replace(width=max(child.width for child in wildcards), is_recursive=False)
            named = [compute_intersection(child, largest) for child in named]

        names = {*node.get("properties", ()), *node.get("required", ())}
        optional_count = count_optional_properties(node)
        size = (
            1
            + CONTAINER_SIZE * is_container(node)
            + PROPERTY_SIZE * len(names)
            + OPTIONAL_PROPERTY_SIZE * optional_count
            + COUNT_BIT_SIZE * count_counter_bits(node)
            + RANGE_SIZE * len(node.keys() & BOUND_KEYWORDS)
            + FORMAT_SIZE * ("format" in node)
            + len(node.get("prefixItems", ()))
            + sum(map(len, [node.get("pattern", ""), *node.get("patternProperties", ())])) // 8
            + sum(map(count_bytes, names)) // BYTES_PER_UNIT
            + sum(child.size for child in named)
            # A required name that is not in `properties` gets its own copy of a wildcard's schema.
            + sum(child.size for child in wildcards) * (1 + len(names) - len(node.get("properties", ())))
        )
        if "minProperties" in node or "maxProperties" in node:
            size += PROPERTY_SIZE * optional_count * len(names)
        children = named + wildcards
        return Expansion(
            size,
            # The other operand's part is copied for each alternative, and a wildcard's schema for each such part.
            max([1, *(child.width for child in named), *(max(child.width, child.size // 4) for child in wildcards)]),
            max([int(is_container(node)), *(child.container_count for child in children)]),
            max([count_parser_items(node), *(child.parser_item_count for child in children)]),
            any(child.is_recursive for child in children),
        )


def measure_size(schema: Node) -> int:
    estimator = ExpansionEstimator(schema["$defs"])
    return sum(estimator.measure_schema(root).size for root in (schema, *schema["$defs"].values()))
