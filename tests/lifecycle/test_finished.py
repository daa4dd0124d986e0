"""What it costs to load a run that has finished."""

from contextlib import ExitStack
from unittest import mock

from expmgr.lifecycle import claim
from expmgr.lifecycle.acquire import acquire
from expmgr.lifecycle.group import Group
from expmgr.platforms.base import Platform
from expmgr.runs.format.records import Owner
from tests.helpers.scripted_runs import ScriptedRun


def test_the_claim_and_the_load_share_one_check_of_the_final_checkpoint(tmp_path):
    run = ScriptedRun(tmp_path)
    run.launch().train(5).finish()
    with mock.patch.object(claim, "verified_copy", wraps=claim.verified_copy) as checks, ExitStack() as copies:
        plan = acquire(run.spec, None, Owner(0.0, "host", 1), Platform(), mock.MagicMock(), print, copies, Group())
    assert (plan.attempt, plan.checkpoint.reason, plan.state.exists(), checks.call_count) == (None, "final", True, 1)
