"""Estimates of llguidance's memory and work for a schema, so that an expensive one is rejected before compilation."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from typing import NamedTuple

from .expansion import (
    check_expanded_size,
    check_parser_items,
    count_optional_properties,
    count_parser_items,
    measure_size,
)
from .keywords import (
    APPLICATORS,
    BOUND_KEYWORDS,
    JSON_ENCODER,
    Node,
    Schema,
    allows_unlisted_names,
    count_bytes,
    get_definition_name,
    get_named_children,
    get_values,
    get_wildcard_children,
)
from .limits import StepCounter, check_limit
from .normalizer import normalize_schema
from .patterns import UNICODE_PROPERTY, Pattern, count_character_states

MAX_PARALLEL_SCALARS = 32
MAX_MODULUS = 10_000
MAX_LEXER_STATES = 1 << 18

BASE_LEXER_STATES = 96  # for JSON's own syntax
STATES_PER_FORMAT, STATES_PER_RANGE, STATES_PER_REMAINDER = 128, 64, 4
STATES_PER_OPEN_OBJECT = 16  # for the names that are not among its properties

# docs/schemas.md has the measurements behind these sizes.
COMPILE_BYTES = 16 << 20  # the peak of one compilation, excluding the vocabulary's tables
MATCHER_BASE_BYTES = 96 << 10
BYTES_PER_SIZE_UNIT, BYTES_PER_STATE, BYTES_PER_TRANSITION = 512, 768, 8
BYTES_PER_TOKEN, BYTES_PER_PARSER_ITEM = 512, 32  # the parser's history: the second also grows with each token
STATES_PER_TOKEN = 128  # that one token adds to the count of a string's characters


class ScalarConstraints(NamedTuple):
    """The constraints that the lexer tracks in parallel at one position."""

    patterns: frozenset[Pattern]
    formats: frozenset[str] = frozenset()
    lengths: frozenset[int] = frozenset()
    ranges: frozenset[tuple[float | None, ...]] = frozenset()
    modulus: int = 0

    def count_fixed_states(self) -> int:
        return (
            sum(pattern.lexer_states for pattern in self.patterns)
            + STATES_PER_FORMAT * len(self.formats)
            + STATES_PER_RANGE * len(self.ranges)
            + STATES_PER_REMAINDER * self.modulus
        )

    def measure_numbers(self) -> int:
        """Return the size, in the units of Expansion, of the regular expressions for numbers."""
        bounds = [bound for bounds in self.ranges for bound in bounds if bound is not None]
        return sum(2 * len(f"{Decimal(str(bound)):f}") for bound in bounds) + self.modulus // 2

    def count_length_states(self) -> int:
        # Formats are ASCII. Beside a pattern, a mask looks ahead to several of its states at each count.
        counts = [(length + 1) // 2 if self.formats else length for length in self.lengths]
        return sum(count_character_states(count) + 512 * bool(self.formats or self.patterns) for count in counts)


def compute_modulus(multiples: Collection[float]) -> int:
    """Return the number of remainders that the lexer distinguishes."""
    decimals = [Decimal(str(multiple)).normalize() for multiple in multiples]
    scale = max(0, *(-int(decimal.as_tuple().exponent) for decimal in decimals))
    modulus = math.lcm(*(int(decimal.scaleb(scale)) for decimal in decimals))
    if modulus > MAX_MODULUS or scale > 9:
        raise ValueError(
            f"multipleOf={', '.join(map(str, sorted(multiples)))} has too many digits: "
            f"the limit is {MAX_MODULUS} without the decimal point, and 9 decimal places"
        )
    return modulus


def count_parallel_items(nodes: Iterable[Node]) -> int:
    """Objects that begin with different constants, as in a tagged union, are alternatives only up to those."""
    untagged_items = 0
    tagged_items: dict[str, int] = defaultdict(int)
    for node in nodes:
        name, first = next(iter(node.get("properties", {}).items()), (None, True))
        if name in node.get("required", ()) and isinstance(first, dict) and len(get_values(first)) == 1:
            tagged_items[repr((name, get_values(first)))] += count_parser_items(node)
        else:
            untagged_items += count_parser_items(node)
    return untagged_items + len(tagged_items) // 4 + max(tagged_items.values(), default=0)


class SchemaCost(StepCounter):
    """Raises ValueError if `schema` exceeds a limit."""

    def __init__(self, schema: Node) -> None:
        super().__init__()
        self.definitions: dict[str, Schema] = schema["$defs"]
        self.patterns: dict[str, Pattern] = {}
        self.nodes: dict[int, Node] = {}  # all that are reachable, by id()
        self.scalars: set[ScalarConstraints] = set()
        self.parser_item_count = 0
        self._forced_bytes: dict[str, int] = {}

        self.size = measure_size(schema)
        check_expanded_size(self.size)
        self._visit_positions(schema)
        self.size += sum(scalars.measure_numbers() for scalars in self.scalars)
        check_expanded_size(self.size)
        self.forced_bytes = self._count_forced_bytes(schema)
        self.fixed_states = BASE_LEXER_STATES + self._count_literal_states()
        self.fixed_states += sum(scalars.count_fixed_states() for scalars in self.scalars)
        length_states = sum(scalars.count_length_states() for scalars in self.scalars)
        self.lexer_states = min(self.fixed_states + length_states, MAX_LEXER_STATES)

    def _get_pattern(self, text: str) -> Pattern:
        if text not in self.patterns:
            self.patterns[text] = Pattern(text)
        return self.patterns[text]

    def _expand_applicators(self, schemas: Iterable[Schema]) -> dict[int, Node]:
        pending, nodes = list(schemas), {}
        while pending:
            self.add_steps()
            if isinstance(node := pending.pop(), dict) and id(node) not in nodes:
                nodes[id(node)] = node
                for keyword in node.keys() & APPLICATORS:
                    pending += [self.definitions[get_definition_name(node)]] if keyword == "$ref" else node[keyword]
        return nodes

    def _visit_positions(self, root: Node) -> None:
        """Visit each set of subschemas that may apply to the same value: llguidance tracks them in parallel."""
        pending: list[list[Schema]] = [[root]]
        visited = set()
        while pending:
            nodes = self._expand_applicators(pending.pop())
            if not nodes or (key := frozenset(nodes)) in visited:
                continue
            visited.add(key)
            self.nodes |= nodes
            self._record_position(nodes.values())
            wildcards: list[Schema] = []
            children = defaultdict(list)
            for node in nodes.values():
                wildcards += [child for child in get_wildcard_children(node) if isinstance(child, dict)]
                for name, child in get_named_children(node):
                    children[name].append(child)
            self.add_steps(len(children) * len(wildcards))
            pending += [wildcards, *(named + wildcards for named in children.values())]

    def _record_position(self, nodes: Collection[Node]) -> None:
        multiples = {node["multipleOf"] for node in nodes if "multipleOf" in node}
        scalars = ScalarConstraints(
            frozenset(self._get_pattern(node["pattern"]) for node in nodes if "pattern" in node),
            frozenset(node["format"] for node in nodes if "format" in node),
            frozenset(int(max(node.get("minLength", 0), node.get("maxLength", 0))) for node in nodes) - {0},
            frozenset(tuple(map(node.get, BOUND_KEYWORDS)) for node in nodes if node.keys() & BOUND_KEYWORDS),
            compute_modulus(multiples) if multiples else 0,
        )
        scalar_count = len(scalars.patterns) + len(scalars.lengths) + len(scalars.ranges)
        check_limit("the alternative patterns, lengths and ranges of one value", scalar_count, MAX_PARALLEL_SCALARS)
        names = frozenset(self._get_pattern(text) for node in nodes for text in node.get("patternProperties", ()))
        self.scalars |= {scalars, ScalarConstraints(names)}
        self.parser_item_count = max(self.parser_item_count, count_parallel_items(nodes))
        check_parser_items(self.parser_item_count)

    def _count_literal_states(self) -> int:
        """The lexer has a state for each byte of a literal, and for each set of literals that it is matched among."""
        total = 0
        for node in self.nodes.values():
            names = list({*node.get("properties", ()), *node.get("required", ())})
            total += count_bytes(names + get_values(node)) - 2 + STATES_PER_OPEN_OBJECT * allows_unlisted_names(node)
            total += 4 * count_optional_properties(node)
        return total

    def _count_forced_bytes(self, schema: Schema) -> int:
        """Return an upper bound on the length of text that the schema forces."""
        if isinstance(schema, bool):
            return 0
        total = max(map(count_bytes, get_values(schema)), default=0)
        for text in [schema["pattern"]] if "pattern" in schema else schema.get("patternProperties", ()):
            total += self._get_pattern(text).position_count
        total += sum(map(count_bytes, {*schema.get("properties", ()), *schema.get("required", ())}))
        for _, child in get_named_children(schema):
            total += 4 + self._count_forced_bytes(child)
        repeat_count = int(max(1, schema.get("minItems", 0), len(schema.get("required", ()))))
        for child in get_wildcard_children(schema):
            total += repeat_count * (8 + self._count_forced_bytes(child)) if child else 0
        for keyword in schema.keys() & APPLICATORS:
            if keyword != "$ref":
                counts = [self._count_forced_bytes(branch) for branch in schema[keyword]]
                total += sum(counts) if keyword == "allOf" else max(counts, default=0)
            else:
                if (name := get_definition_name(schema)) not in self._forced_bytes:
                    self._forced_bytes[name] = 0  # for recursive references, where the text has an alternative
                    self._forced_bytes[name] = self._count_forced_bytes(self.definitions[name])
                total += self._forced_bytes[name]
        return total


def estimate_matcher_bytes(schema: Mapping[str, object], max_tokens: int) -> int:
    """Return the memory to reserve for one sequence. `GrammarCompiler` reports an invalid schema later."""
    try:
        normalized = normalize_schema(schema)
        cost = SchemaCost(normalized)
    except (ValueError, OverflowError, RecursionError):
        return MATCHER_BASE_BYTES
    state_count = cost.lexer_states
    if not cost.patterns:
        length_count = sum(len(scalars.lengths) for scalars in cost.scalars)
        state_count = min(state_count, cost.fixed_states + length_count * STATES_PER_TOKEN * (max_tokens + 1))
    # A state has a transition for each byte that the schema distinguishes.
    alphabet_size = len(set(JSON_ENCODER.encode(normalized).encode()))
    alphabet_size += 128 * any(map(UNICODE_PROPERTY.search, cost.patterns))
    state_bytes = BYTES_PER_STATE + alphabet_size * BYTES_PER_TRANSITION
    if any(scalars.lengths and (scalars.patterns or scalars.formats) for scalars in cost.scalars):
        state_bytes *= 2  # each state is an intersection
    return (
        MATCHER_BASE_BYTES
        + cost.size * BYTES_PER_SIZE_UNIT
        + state_count * state_bytes
        + max_tokens * (BYTES_PER_TOKEN + cost.parser_item_count * BYTES_PER_PARSER_ITEM)
    )
