"""The automaton size of regular expressions. llguidance builds automata lazily, so it would fail during generation."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from .limits import check_limit

MAX_POSITIONS = 8192  # characters and classes, with counted repetitions expanded
MAX_SUBSET_STEPS = 400_000  # of the subset constructions for one schema

CHARACTER_CLASS = r"\[\^?\]?(?:\\.|\[:\w+:\]|[^\]])*\]"
ESCAPE = r"\\(?:[pPux]\{[^}]*\}|[pP].|u\w{4}|x\w\w|.)"
GROUP_START = r"\(\?P?<\w+>|\(\?[a-zA-Z-]*[:)]"
REGEX_TOKEN = re.compile(
    rf"{CHARACTER_CLASS}|{ESCAPE}|{GROUP_START}|\{{\s*\d+\s*(?:,\s*\d*\s*)?\}}\??|[*+?]\??|.", re.DOTALL
)
UNICODE_PROPERTY = re.compile(r"\\[pP](?:\{[^}]*\}|.)")
NON_ASCII = re.compile(r"^\.$|^\[\^|\\[DWSsu]|[^\x00-\x7f]")
SET_OPERATION = re.compile(r"\[\[|--|&&|~~|\|\|")
QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
START_ANCHORS, END_ANCHORS = ("^", r"\A"), ("$", r"\z")
SAMPLE_CHARACTERS = "".join(map(chr, range(128))) + "éÉя中٣\u2003😀"


class Repetition(NamedTuple):
    body: "Expression"
    min_count: int
    max_count: int | None


Expression = str | Repetition | list[list["Expression"]]  # an atom, a repetition, or alternative sequences


def parse_alternatives(tokens: Iterator[str]) -> list[list[Expression]]:
    """Parse up to the end of a group. llguidance reports syntax errors."""
    alternatives: list[list[Expression]] = [[]]
    for token in tokens:
        sequence = alternatives[-1]
        if token == ")":
            break
        if token == "|":
            alternatives.append([])
        elif token[0] == "(":
            if "x" in token and "<" not in token:  # it would change which atom a repetition applies to
                raise ValueError("the flag x of regular expressions is not supported")
            if token[-1] != ")":  # else it only sets flags
                sequence.append(parse_alternatives(tokens))
        elif token[0] in QUANTIFIERS and sequence:
            sequence[-1] = Repetition(sequence[-1], *QUANTIFIERS[token[0]])
        elif token[0] == "{" and len(token) > 1 and sequence:
            counts = [count.strip() for count in token.strip("{}?").split(",")]
            sequence[-1] = Repetition(sequence[-1], int(counts[0]), int(counts[-1]) if counts[-1] else None)
        else:
            sequence.append(token)
    return alternatives


def count_atoms(expression: Expression, count: int = 1) -> Iterator[tuple[str, int]]:
    """Yield each atom with the number of its copies once counted repetitions are expanded."""
    if isinstance(expression, str):
        yield expression, count
    elif isinstance(expression, Repetition):
        yield from count_atoms(expression.body, count * max(1, expression.min_count, expression.max_count or 0))
    else:
        for sequence in expression:
            for member in sequence or [""]:
                yield from count_atoms(member, count)


def count_ambiguous_states(expression: Expression, outer_count: int = 0) -> int:
    """Estimate the extra states of counted repetitions for which the lexer tracks several counts at once."""
    if isinstance(expression, str):
        return 0
    if isinstance(expression, Repetition):  # a loop inside one, as in (\w+ ?){20}, gives a range of counts
        body, min_count, max_count = expression
        inner_states = count_ambiguous_states(body, max(outer_count, min_count, max_count or 0))
        return inner_states + (outer_count**2 if max_count is None else 0)
    total = 0
    for sequence in expression:
        follows_loop = False  # a loop before one, as in .+-.{6}, gives a set of counts
        for member in sequence:
            total += count_ambiguous_states(member, outer_count)
            if isinstance(member, Repetition):
                total += 4 << min(member.max_count, 7) if follows_loop and member.max_count else 0
                follows_loop |= member.max_count is None
    return total


def count_character_states(count: int) -> int:
    """Return the lexer states to allow for a counter of arbitrary characters.

    Each count has 14, inside UTF-8 sequences and escapes. A text uses at most 4, and a mask looks ahead to some more.
    """
    return min(14 * count, 4 * count + 384)


class Pattern:
    def __init__(self, text: str) -> None:
        self.text = text
        self.expression = parse_alternatives(iter(REGEX_TOKEN.findall(text)))
        atoms = list(count_atoms(self.expression))
        self.position_count = sum(count for _, count in atoms)
        if self.position_count > MAX_POSITIONS:
            raise ValueError(
                f"the pattern {text!r} expands to more than {MAX_POSITIONS} characters: lower its repetition counts"
            )
        # Matches of an unanchored pattern overlap, which takes more states.
        is_anchored = all(sequence and sequence[0] in START_ANCHORS for sequence in self.expression)
        self.max_dfa_states = 32 + self.position_count * (2 if is_anchored else 8)
        self.max_dfa_states += min(count_ambiguous_states(self.expression), 1024)
        # The lexer reads bytes, so it also has states inside multi-byte characters.
        property_count = sum(count for atom, count in atoms if UNICODE_PROPERTY.search(atom))
        self.lexer_states = (
            self.max_dfa_states
            + count_character_states(sum(count for atom, count in atoms if NON_ASCII.search(atom)))
            + min(320 * property_count, 24 * property_count + 4096)
        )


def match_characters(atom: str, characters: str) -> frozenset[str]:
    """Return the `characters` that `atom` matches. Syntax that Python lacks counts as a class of letters."""
    if len(atom) == 1 and atom != ".":
        return frozenset(atom)
    if not SET_OPERATION.search(atom):
        with suppress(re.error):
            return frozenset(re.findall(UNICODE_PROPERTY.sub(r"\\w", atom), characters))
    return frozenset(filter(str.isalpha, characters))


class Automaton:
    """The NFA that searches for several patterns at once."""

    def __init__(self, patterns: Iterable[Pattern]) -> None:
        self.atoms: list[str] = []  # by state; "" for a state with only empty transitions
        self.targets: list[list[int]] = []
        any_text = Repetition(r"[\s\S]", 0, None)
        final = self._add_state("", [])
        searches = [self._build_states([[any_text, pattern.expression, any_text]], final) for pattern in patterns]
        self.start = self._add_state("", searches)

    def _add_state(self, atom: str, targets: list[int]) -> int:
        self.atoms.append(atom)
        self.targets.append(targets)
        return len(self.atoms) - 1

    def _build_states(self, expression: Expression, end: int) -> int:
        """Return a state from which a match of `expression` leads to `end`."""
        if isinstance(expression, str):
            return self._add_state(expression, [] if expression in END_ANCHORS else [end])
        if isinstance(expression, Repetition):
            body, min_count, max_count = expression
            start = end
            if max_count is None:
                loop = self._add_state("", [end])
                self.targets[loop].append(self._build_states(body, loop))
                start, min_count = (self.targets[loop][1], min_count - 1) if min_count else (loop, 0)
            for _ in range((max_count or 0) - min_count):
                start = self._add_state("", [self._build_states(body, start), end])
            for _ in range(min_count):
                start = self._build_states(body, start)
            return start
        starts = []
        for sequence in expression:
            start = end
            for member in reversed(sequence):
                start = self._build_states(member, start)
            starts.append(start)
        return self._add_state("", starts)

    def find_closure(self, states: list[int], empty_atoms: Collection[str] = ("",)) -> frozenset[int]:
        closure = set(states)
        for state in states:  # the list grows during the loop
            if self.atoms[state] in empty_atoms:
                states += (targets := [target for target in self.targets[state] if target not in closure])
                closure.update(targets)
        return frozenset(closure)


def find_character_classes(atoms: Iterable[str], characters: str) -> set[frozenset[str]]:
    """Return the atoms that match each class of characters that no atom distinguishes."""
    atoms_by_character: dict[str, set[str]] = {character: set() for character in characters}
    for atom in set(atoms) - {"", *START_ANCHORS, *END_ANCHORS}:
        for character in match_characters(atom, characters) & atoms_by_character.keys():
            atoms_by_character[character].add(atom)
    return set(map(frozenset, atoms_by_character.values()))


def check_automata(pattern_groups: Iterable[Collection[Pattern]]) -> None:
    """Raise ValueError if the DFA of a group, whose patterns apply to the same string, exceeds their max_dfa_states."""
    step_count = 0
    for patterns in pattern_groups:
        position_count = sum(pattern.position_count for pattern in patterns)
        check_limit("the expanded characters of the patterns of one value", position_count, MAX_POSITIONS)
        automaton, texts = Automaton(patterns), sorted(pattern.text for pattern in patterns)
        classes = find_character_classes(automaton.atoms, "".join({*SAMPLE_CHARACTERS, *"".join(texts)}))
        max_states = sum(pattern.max_dfa_states for pattern in patterns)
        step_count += len(automaton.atoms)

        start = tuple(automaton.find_closure([automaton.start], ("", *START_ANCHORS)))
        pending, visited = [start], {start}
        while pending:
            closure = automaton.find_closure(list(pending.pop()))
            subset = sorted(state for state in closure if automaton.atoms[state])
            step_count += len(closure) + len(classes) * len(subset)
            if len(visited) > max_states or step_count > MAX_SUBSET_STEPS:
                raise ValueError(
                    f"matching {' and '.join(map(repr, texts))} takes too many states: anchor each pattern with "
                    "^ and $, and avoid a counted repetition that can start at many characters"
                )
            for atoms in classes:
                kernel = tuple(automaton.targets[state][0] for state in subset if automaton.atoms[state] in atoms)
                if kernel not in visited:
                    visited.add(kernel)
                    pending.append(kernel)
