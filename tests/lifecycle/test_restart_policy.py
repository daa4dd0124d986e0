from dataclasses import replace

import pytest

from expmgr.lifecycle.restart_policy import Fault, RestartContext, is_stuck, should_requeue, why_no_restart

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


OUT_OF_MEMORY = "On rank {}: OutOfMemoryError: Tried to allocate 2.00 GiB, of which {} MiB is free"


@pytest.mark.parametrize(
    ("failures", "refusal"),
    [
        ([(5, "A")], None),
        ([(5, "A"), (6, "A")], None),
        ([(5, "A"), (5, "B")], None),
        ([(5, "A"), (5, "A")], "taken for a bug"),
        ([(5, OUT_OF_MEMORY.format(1, 12.5)), (5, OUT_OF_MEMORY.format(0, 310))], "taken for a bug"),
        ([(5, "A"), (6, "A"), (7, "A")], "3 attempts in a row"),
    ],
)
def test_a_failure_is_tried_again_unless_it_repeats_or_is_one_too_many(failures, refusal):
    context = replace(PREEMPTED, outcome="failed", max_restarts=2, faults=tuple(Fault.of(*each) for each in failures))
    assert should_requeue(context) == (refusal is None)
    assert (refusal or "None") in str(why_no_restart(context))


@pytest.mark.slow
def test_a_preempted_run_that_gets_nowhere_ends_with_1(lab):
    lab.train(trouble="step:2=SIGTERM", expect=75)
    for _ in range(2):
        lab.train(trouble="step:3=SIGKILL")
    hurried = lab.train("preemption.grace_seconds=3", trouble="step:3=SIGTERM+hang", expect=1)
    assert "It exits with 1" in hurried.output and lab.run().state == "preempted"
