"""The embedding lookup."""

from typing import NamedTuple

from .compiler import Bytes, Floats, unpack_record
from .metadata import StepMetadata
from .thread_pool import split_range
from .vector import WIDTH, copy_strided, get_itemsize, load_as, store


class EmbeddingOp(NamedTuple):
    step: Bytes
    token_table: Bytes  # in panels, so that a tied output head can share the memory
    token_dtype: int
    group_size: int
    column_count: int  # tokens per panel
    position_table: Bytes  # [position IDs, width], or null
    position_dtype: int
    width: int
    output: Floats


def embed_tokens(operands: Bytes, thread_index: int, thread_count: int, scratch: Bytes) -> None:
    op = unpack_record(EmbeddingOp, operands)
    step, itemsize = unpack_record(StepMetadata, op.step), get_itemsize(op.token_dtype)
    group_bytes = itemsize * op.group_size
    step_bytes = op.column_count * group_bytes
    for row in range(*split_range(step.row_count[0], thread_index, thread_count)):
        panel, column = divmod(step.token_ids[row], op.column_count)
        source = op.token_table + panel * op.column_count * op.width * itemsize + column * group_bytes
        copy_strided(scratch, group_bytes, source, step_bytes, op.width // op.group_size, group_bytes)
        for offset in range(0, op.width, WIDTH):
            x = load_as(op.token_dtype, scratch, offset)
            if op.position_table:
                x = x + load_as(op.position_dtype, op.position_table, step.position_ids[row] * op.width + offset)
            store(op.output + row * op.width + offset, x)
