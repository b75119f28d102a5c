from clearhead_service.processing.memory_budget import MemoryBudget


def create_budget():
    return MemoryBudget(20_000, max_claim_size=19_000)


def list_granted(*reservations):
    return [reservation.granted.is_set() for reservation in reservations]


def test_claim_bypasses_a_blocked_one_only_if_it_cannot_delay_it():
    budget = create_budget()
    first = budget.request_memory(0, 10_000)
    blocked = budget.request_memory(0, 15_000)
    for _ in range(7):  # these use up the credit of small claims
        budget.release_memory(budget.request_memory(0, 3000))
    bypassing, too_large = budget.request_memory(0, 3000), budget.request_memory(0, 3000)
    assert list_granted(blocked, bypassing, too_large) == [False, True, False]
    budget.release_memory(first)
    assert list_granted(blocked, too_large) == [True, False]


def test_spare_pool_keeps_room_for_smaller_claims_and_for_other_tenants():
    budget = create_budget()
    budget.request_memory(0, 19_000)
    assert not all(list_granted(*(budget.request_memory(0, 20) for _ in range(100))))
    assert list_granted(budget.request_memory(0, 15), budget.request_memory(1, 30)) == [True, True]


def test_tenants_alternate_whatever_their_number_of_claims():
    budget = create_budget()
    claims = [budget.request_memory(tenant, 19_000) for tenant in [0] * 5 + [1] * 2]
    tenants = []
    while claims:
        (granted,) = (claim for claim in claims if claim.granted.is_set())
        tenants.append(granted.tenant)
        claims.remove(granted)
        budget.release_memory(granted)
    assert tenants == [0, 1, 0, 1, 0, 0, 0]


def test_cancelled_claim_unblocks_the_next():
    budget = create_budget()
    first, cancelled, last = (budget.request_memory(0, size) for size in (9000, 19_000, 18_000))
    budget.release_memory(cancelled)
    budget.release_memory(first)
    assert last.granted.is_set()
    budget.release_memory(last)
    assert (budget.reserved_bytes, budget.waiting) == (0, {})
