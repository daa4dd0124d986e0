"""How the ranks' reasons for inexactness reach rank 0's journal."""

from types import SimpleNamespace

from expmgr.engine.checks import Checks
from expmgr.lifecycle.acquire import StartPlan


def test_reasons_wait_for_the_claim_and_one_that_all_ranks_find_is_recorded_once():
    scope, recorded = SimpleNamespace(attempt=None), []
    leader, other = Checks(scope), Checks(SimpleNamespace(attempt=None))
    for checks in (leader, other, other):
        checks.inexact("found by all")
    other.inexact("found by one")
    assert not (leader.has_undelivered or other.has_undelivered)

    scope.attempt = SimpleNamespace(inexact=recorded.append)
    for checks in (leader, other):
        checks.note_claim(StartPlan("uid", 1))
    assert (leader.has_undelivered, other.has_undelivered) == (False, True)

    sent = []
    other.deliver(SimpleNamespace(gather=lambda reasons: sent.append(reasons) or [reasons]))
    leader.deliver(SimpleNamespace(gather=lambda reasons: [reasons, *sent]))
    assert recorded == ["found by all", "on rank 1, found by one"]
    assert not other.has_undelivered
