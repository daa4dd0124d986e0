from unittest import mock

import pytest

from expmgr.config.checks import parse_settings
from expmgr.lifecycle import finalize
from expmgr.lifecycle.finalize import Fault, why_no_restart
from expmgr.platforms.notices import Notice
from tests.helpers.scripted_runs import ScriptedRun


@pytest.mark.parametrize(
    ("config", "fruitless", "deliberate", "outcome", "requeued"),
    [
        ({}, 1, False, "preempted", True),
        ({}, 1, True, "interrupted", False),
        ({"preemption": {"requeue": False}}, 1, False, "preempted", False),
        ({"checkpoint": {"enabled": False}}, 3, False, "preempted", False),
        ({}, 2, False, "preempted", True),
        ({}, 3, False, finalize.STUCK, False),
    ],
)
def test_only_a_preempted_run_that_gets_somewhere_is_requeued(
    tmp_path, config, fruitless, deliberate, outcome, requeued
):
    run, platform = ScriptedRun(tmp_path), mock.Mock(**{"was_cancelled.return_value": False})
    for _ in range(fruitless - 1):
        run.launch().train(5).vanish()
    attempt, notice = run.launch().train(5).writer, Notice("SIGTERM", deliberate=deliberate)
    assert finalize.noticed(attempt, notice, platform, parse_settings(config)) == outcome
    assert platform.requeue.called == requeued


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
    assert (refusal or "None") in str(why_no_restart([Fault.of(*each) for each in failures], 2))


@pytest.mark.slow
def test_a_preempted_run_that_gets_nowhere_ends_with_1(lab):
    lab.train(trouble="step:2=SIGTERM", expect=75)
    for _ in range(2):
        lab.train(trouble="step:3=SIGKILL")
    hurried = lab.train("preemption.grace_seconds=3", trouble="step:3=SIGTERM+hang", expect=1)
    assert "It exits with 1" in hurried.output and lab.run().state == "preempted"
