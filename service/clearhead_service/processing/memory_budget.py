"""Memory that requests reserve before their work starts, and wait for if it is exhausted."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from ..engine.fair_share import FairShare

# A claim on the spare pool needs this multiple of its size to be free, so that it leaves room for smaller ones.
FIRST_HEADROOM_FACTOR, HEADROOM_FACTOR = 4, 8


@dataclass(eq=False)
class Reservation:
    tenant: int
    size: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    source: Literal["main", "bypass", "spare"] | None = None


class MemoryBudget:
    """The main pool is granted in fair order. A claim may bypass a blocked one if both would fit in that pool.

    The spare pool serves small claims while the main one is full, and no tenant gets more than half of it.
    """

    def __init__(self, size: int, max_claim_size: int) -> None:
        self.size, self.main_size = size, max_claim_size
        self.main_free, self.spare_free = max_claim_size, size - max_claim_size
        self.waiting: dict[Reservation, float] = {}  # sizes, in order of arrival
        self._bypass_bytes = 0
        self._spare_usage: Counter[int] = Counter()  # by tenant
        self._share = FairShare(max_claim_size)

    @property
    def reserved_bytes(self) -> int:
        return self.size - self.main_free - self.spare_free

    def request_memory(self, tenant: int, size: int) -> Reservation:
        """The caller waits for `granted`, and calls `release_memory` in any case."""
        self.waiting[reservation := Reservation(tenant, size)] = size
        self._grant_claims()
        return reservation

    def release_memory(self, reservation: Reservation) -> None:
        if self.waiting.pop(reservation, None) is None:
            self._record_usage(reservation, -reservation.size)
        self._grant_claims()

    def _grant_claims(self) -> None:
        blocked = None
        for claim in self._share.order_claims(self.waiting):
            fits, usage = claim.size <= self.main_free, self._spare_usage[claim.tenant]
            if fits and blocked is None:
                claim.source = "main"
                self._share.charge_claim(claim, claim.size)
            elif fits and blocked and self._bypass_bytes + claim.size + blocked.size <= self.main_size:
                claim.source = "bypass"
            elif usage + (HEADROOM_FACTOR if usage else FIRST_HEADROOM_FACTOR) * claim.size <= self.spare_free:
                claim.source = "spare"
            else:
                blocked = blocked or claim
                continue
            del self.waiting[claim]
            self._record_usage(claim, claim.size)
            claim.granted.set()

    def _record_usage(self, reservation: Reservation, size: int) -> None:
        if reservation.source == "spare":
            self.spare_free -= size
            self._spare_usage[reservation.tenant] += size
        else:
            self.main_free -= size
            self._bypass_bytes += size if reservation.source == "bypass" else 0
