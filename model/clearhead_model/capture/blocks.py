"""Divide a query about a prompt into blocks of bounded work, which the scheduler distributes over steps.

The division depends on the query alone, so the order of every sum is the same however a prompt was scheduled.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..config import PAGE_SIZE
from .query import AttentionQuery, RunColumns

# Work is counted in elementwise operations on one value, of which a core does about 1e9 per second.
MAX_BLOCK_VALUES = 100_000_000
WEIGHT_PASSES, STAT_PASSES, RUN_PASSES = 3, 0.5, 30  # over each weight
SPANS_PER_PASS = 30  # a product with this many spans or rows takes as long as one pass
MEMBER_VALUES = 3000  # the Python work for one member of a block

Member = tuple[int, int, int]  # an output row, one of its positions, and how often the row lists that position


class Block(NamedTuple):
    """Members whose positions lie in one page."""

    members: Sequence[Member]
    start: int  # the earliest position of this block and all later ones
    stop: int
    value_count: float

    def list_rows(self) -> list[int]:
        return list(dict.fromkeys(row for row, _, _ in self.members))


def count_row_passes(query: AttentionQuery) -> float:
    """Return the operations per head and key that reduce one output row, once its weights are known."""
    columns = query.columns
    column_passes = RUN_PASSES if isinstance(columns, RunColumns) else columns.count / SPANS_PER_PASS if columns else 0
    selection_passes = 3 + 1.5 * math.sqrt(min(query.top_cols, 4096)) if query.top_cols else 0  # fitted to `topk`
    return 1 + column_passes + selection_passes * query.map_count / len(query.heads)


def count_position_values(query: AttentionQuery, key_count: int) -> float:
    """Return the work for one position, which no block divides."""
    return len(query.heads) * key_count * (WEIGHT_PASSES + STAT_PASSES * len(query.stats) + count_row_passes(query))


def plan_blocks(query: AttentionQuery, rows: Mapping[int, Sequence[int]]) -> list[Block]:
    """`rows` has the positions of each output row that is to be computed."""
    pages: defaultdict[int, defaultdict[int, list[Member]]] = defaultdict(lambda: defaultdict(list))
    for row, positions in rows.items():
        for position, count in sorted(Counter(positions).items()) if len(positions) > 1 else [(positions[0], 1)]:
            pages[position // PAGE_SIZE][row].append((row, position, count))
    blocks: list[Block] = []
    for page in sorted(pages):
        members_by_row = sorted(pages.pop(page).values(), key=lambda members: members[0][1])
        blocks += split_page(query, rows, members_by_row, query.count_padded_keys(page * PAGE_SIZE))
    for index in reversed(range(len(blocks) - 1)):
        blocks[index] = blocks[index]._replace(start=min(blocks[index].start, blocks[index + 1].start))
    return blocks


def split_page(
    query: AttentionQuery, rows: Mapping[int, Sequence[int]], members_by_row: list[list[Member]], key_count: int
) -> Iterator[Block]:
    """A row's members stay adjacent, so that each block reduces few rows."""
    weight_count = len(query.heads) * key_count
    position_values = weight_count * (WEIGHT_PASSES + STAT_PASSES * len(query.stats))
    row_values = len(query.heads) * query.get_working_width(key_count) * count_row_passes(query)
    members: list[Member] = []
    positions: set[int] = set()
    value_count = 0.0
    for row_members in members_by_row:
        # With `top_cols`, a row's last block finds the columns that are visible from any of its positions.
        mask_values = MEMBER_VALUES * min(len(rows[row_members[0][0]]), key_count) if query.top_cols else 0
        for index, member in enumerate(row_members):
            if value_count >= MAX_BLOCK_VALUES:
                yield Block(members, min(positions), max(positions) + 1, value_count)
                members, positions, value_count = [], set(), 0.0
            value_count += row_values + mask_values if index == 0 or not members else weight_count / SPANS_PER_PASS
            value_count += MEMBER_VALUES + (0 if member[1] in positions else position_values)
            members.append(member)
            positions.add(member[1])
    yield Block(members, min(positions), max(positions) + 1, value_count)
