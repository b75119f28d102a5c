"""The order in which requests get a shared resource. Steps, worker threads and memory all use it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol


class Claim(Protocol):
    @property
    def tenant(self) -> int: ...


@dataclass(slots=True)
class Account:
    usage: float = 0.0
    debt: float = 0.0  # what the tenant's small claims have used ahead of its first claim
    is_out_of_turn: bool = False  # whether its latest selected claim is such a one


class FairShare:
    """Tenants get equal shares. Half of a tenant's share goes to its smallest claims, and half to its claims in turn.

    So a small claim waits for at most one large claim, and small claims cannot starve a large one.
    """

    def __init__(self, max_debt: float) -> None:
        """Small claims may use `max_debt` of the resource before the first claim gets its turn."""
        self.max_debt = max_debt
        self._accounts: defaultdict[int, Account] = defaultdict(Account)
        self._min_usage = 0.0  # a tenant that was idle resumes from here, so it accumulates no credit

    def order_claims[T: Claim](self, sizes: Mapping[T, float]) -> Iterator[T]:
        """Yield each key of `sizes`, whose order is that of the turns. Call `charge_claim` before taking the next."""
        by_turn: defaultdict[int, dict[T, None]] = defaultdict(dict)
        for claim in sizes:
            by_turn[claim.tenant][claim] = None
        by_size = {tenant: iter(sorted(claims, key=sizes.__getitem__)) for tenant, claims in by_turn.items()}
        for tenant in by_turn:
            self._accounts[tenant].usage = max(self._accounts[tenant].usage, self._min_usage)
        while by_turn:
            tenant = min(by_turn, key=lambda tenant: self._accounts[tenant].usage)
            account, claims = self._accounts[tenant], by_turn[tenant]
            first = next(iter(claims))
            claim = next(filter(claims.__contains__, by_size[tenant])) if account.debt < self.max_debt else first
            account.is_out_of_turn = claim is not first
            del claims[claim]
            if not claims:
                del by_turn[tenant]
            yield claim

    def charge_claim(self, claim: Claim, cost: float) -> None:
        account = self._accounts[claim.tenant]
        self._min_usage = max(self._min_usage, account.usage)
        account.usage += cost
        account.debt = account.debt + cost if account.is_out_of_turn else max(0.0, account.debt - cost)
