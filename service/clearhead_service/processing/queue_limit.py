"""The limit on waiting sequences."""

from collections import Counter
from collections.abc import Iterable

from ..errors import BusyError


def check_queue_limit(max_queue: int, waiting: Iterable[tuple[int, int]], tenant: int, sequence_count: int) -> None:
    """Raise BusyError unless a request fits in the queue, or is within its fair share of a queue that others fill.

    `waiting` has the tenant and the number of waiting sequences of each other request.
    """
    lengths: Counter[int] = Counter({tenant: 0})
    request_count = 1  # of `tenant`
    for owner, count in waiting:
        if count:
            lengths[owner] += count
            request_count += owner == tenant
    queue_length, tenant_share = lengths.total(), max_queue / len(lengths)
    fits = not queue_length or queue_length + sequence_count <= max_queue
    is_tenant_within_share = lengths[tenant] + sequence_count <= tenant_share
    is_request_within_share = sequence_count <= tenant_share / request_count and (
        sequence_count == 1 or queue_length + sequence_count <= 2 * max_queue
    )
    if not (fits or is_tenant_within_share or is_request_within_share):
        raise BusyError(f"the request queue is full: queue_length={queue_length}, max_queue={max_queue}; retry in 1 s")
