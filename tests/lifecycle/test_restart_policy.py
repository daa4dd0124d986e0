from dataclasses import replace

import pytest

from expmgr.lifecycle.restart_policy import RestartContext, is_stuck, should_requeue

PREEMPTED = RestartContext("preempted", requeue=True, checkpointing=True)


@pytest.mark.parametrize(
    ("change", "requeued", "stuck"),
    [
        ({}, True, False),
        ({"outcome": "interrupted"}, False, False),
        ({"outcome": "failed"}, False, False),
        ({"outcome": "finished"}, False, False),
        ({"requeue": False}, False, False),
        ({"checkpointing": False, "fruitless": 3}, False, False),
        ({"fruitless": 2}, True, False),
        ({"fruitless": 3}, False, True),
    ],
)
def test_only_a_preempted_run_that_gets_somewhere_is_requeued(change, requeued, stuck):
    context = replace(PREEMPTED, **change)
    assert (should_requeue(context), is_stuck(context)) == (requeued, stuck)
