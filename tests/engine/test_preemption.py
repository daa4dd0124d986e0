"""A notice, at whatever moment, ends in a checkpoint from which the same command finishes the same run."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

import expmgr
from tests.helpers.harness import TINY, assert_same_run, environment
from tests.helpers.in_process import attempt, plain


def test_a_signal_saves_and_the_same_command_ends_identical(lab, undisturbed):
    command = ["preemption.signals=[SIGTERM,SIGUSR1]"]
    assert "New run tiny/" in lab.train(*command, trouble="step:4=SIGTERM", expect=75).output
    assert (lab.run().state, lab.run().step, lab.run().latest_checkpoint.reason) == ("preempted", 5, "notice")
    assert "at step 5 from step-000000005-a0001" in lab.train(*command, trouble="step:8=SIGUSR1", expect=75).output
    lab.train(*command, expect=0)

    run = lab.run()
    assert_same_run(run, undisturbed())
    assert [(a.outcome, a.notice, a.first_step, a.last_step, a.steps_lost) for a in run.attempts] == [
        ("preempted", "SIGTERM", 0, 5, 0),
        ("preempted", "SIGUSR1", 5, 9, 0),
        ("finished", None, 9, 12, 0),
    ]
    assert [c.parent for c in run.lineage] == [None, *(c.name for c in run.lineage[:-1])]

    again = lab.train(*command, trouble="build=raise", expect=0)
    assert "already finished" in again.output
    assert len(lab.run().attempts) == 3


@pytest.mark.parametrize("listed", ["[usr2]", "12", "[SIGINT,USR2]"])
@pytest.mark.slow
def test_any_signal_can_be_listed(lab, listed):
    name = "SIGINT" if "INT" in listed else "SIGUSR2"
    lab.train(f"preemption.signals={listed}", trouble=f"step:2={name}", expect=75)
    assert lab.run().attempts[0].notice == name


@pytest.mark.parametrize("point", ["build", "setup", "restore"])
@pytest.mark.slow
def test_a_notice_before_training_ends_the_launch_at_once(lab, undisturbed, point):
    lab.train(trouble="step:4=SIGTERM", expect=75)
    before = lab.run().checkpoints
    lab.start(trouble=f"{point}=hold").wait_for("holding").signal().wait(expect=75)
    assert lab.run().checkpoints == before
    assert lab.run().state == "preempted"
    lab.train(expect=0)
    assert_same_run(lab.run(), undisturbed())


@pytest.mark.parametrize("importing", ["hydra", "torch"])
def test_a_notice_during_imports_gives_75(lab, importing):
    command = [sys.executable, "-X", "importtime", "-m", "expmgr.train", *TINY]
    with subprocess.Popen(command, cwd=lab.folder, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        assert any(f" {importing}." in line for line in process.stderr)
        process.send_signal(signal.SIGUSR1)
        rest = process.stderr.read()
    assert process.returncode == 75
    assert "SIGUSR1 during start-up" in rest
    assert not list(lab.folder.iterdir())


@pytest.mark.slow
def test_a_notice_in_a_validation_does_not_wait_for_its_end(lab, undisturbed):
    lab.train(trouble="val:12=SIGTERM,val_end:12=raise", expect=75)
    assert lab.run().latest_checkpoint.name == "step-000000006-a0001-preval"
    lab.train(expect=0)
    assert_same_run(lab.run(), undisturbed())


@pytest.mark.slow
def test_a_position_is_saved_once(lab):
    for _ in range(2):  # with no time to finish the validation
        lab.train("preemption.grace_seconds=2", trouble="val:12=SIGTERM+sleep-1", expect=75)
    assert [c.name for c in lab.run().lineage] == ["step-000000001-a0001", "step-000000006-a0001-preval"]


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.slow
def test_a_notice_during_a_save(lab, undisturbed, background):
    saves = ["checkpoint.every_steps=3", f"checkpoint.background={background}"]
    lab.train(*saves, trouble="save:3=SIGTERM", expect=75)
    assert lab.run().step == 4
    lab.train(*saves, expect=0)
    assert_same_run(lab.run(), undisturbed())


@pytest.mark.parametrize("workers", [["data.num_workers=2"], ["data.num_workers=2", "resume.exact=false"]])
@pytest.mark.slow
def test_repeated_signals_to_the_whole_group_change_nothing(lab, undisturbed, workers):
    launch = lab.train(*workers, trouble="batch:8=group-SIGTERM+group-SIGUSR1,save:5=group-SIGTERM", expect=75)
    assert "Traceback" not in launch.output
    assert (lab.run().step, lab.run().attempts[0].notice) == (5, "SIGTERM")
    if "resume.exact=false" not in workers:
        lab.train(*workers, expect=0)
        assert_same_run(lab.run(), undisturbed())


def test_ctrl_c_saves_and_exits_130(lab, undisturbed):
    lab.train("data.num_workers=2", trouble="step:4=group-SIGINT", expect=130)
    assert (lab.run().state, lab.run().step) == ("interrupted", 5)
    lab.train(expect=0)
    assert_same_run(lab.run(), undisturbed())


def test_a_second_ctrl_c_leaves_at_once(lab):
    launch = lab.start(trouble="step:4=hold").wait_for("holding").signal(signal.SIGINT).wait_for("Ctrl-C again")
    launch.signal(signal.SIGINT).wait(expect=130)
    assert lab.run().step == 1


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", -15), ("SIGUSR1", -10), ("SIGINT", 130)])
@pytest.mark.slow
def test_with_preemption_off_signals_do_what_they_did(lab, name, status):
    lab.train("preemption.enabled=false", trouble=f"step:4={name}", expect=status)
    assert [c.step for c in lab.run().lineage] == [1]


@pytest.mark.slow
def test_twenty_preemptions_leave_what_the_policy_allows(lab, undisturbed):
    long = ["trainer.max_epochs=6"]
    keep = ["checkpoint.keep.monitor=val_loss", "checkpoint.keep.every_steps=10"]
    for step in range(20):
        lab.train(*long, *keep, trouble=f"step:{step}=SIGTERM", expect=75)
    lab.train(*long, *keep, expect=0)

    run = lab.run()
    assert_same_run(run, undisturbed(*long))
    best = min(run.metrics()["val_loss"], key=lambda point: point.value)
    assert run.best_checkpoint.metrics["val_loss"] == best.value
    assert {c.step for c in run.checkpoints} == {10, 20, best.step + 1, run.lineage[-2].step, 24}
    files = [path for path in Path(run.path, "checkpoints").rglob("*") if path.is_file()]
    assert len(files) == 2 * len(run.checkpoints) <= 2 * 5


@pytest.mark.slow
def test_a_time_limit_stops_the_attempt_before_it(lab):
    slow = ["model.pause=0.1", "trainer.max_epochs=1000"]
    lab.train(*slow, "preemption.max_seconds=8", expect=75)
    (attempt,) = lab.run().attempts
    assert (attempt.notice, attempt.steps_lost) == ("time limit", 0)
    assert attempt.notice_time < attempt.started + 8


@pytest.mark.slow
def test_a_window_that_would_outlast_the_grace_is_dropped(lab, undisturbed):
    window = ["trainer.accumulate_grad_batches=8", "trainer.val_check_interval=1.0"]
    lab.train(*window, "preemption.grace_seconds=0.001", trouble="batch:17=SIGTERM,batch:19=raise", expect=75)
    assert lab.run().latest_checkpoint.name == "step-000000002-a0001"
    assert "do not fit the grace period" in lab.run().attempts[0].warnings[0]
    lab.train(*window, expect=0)
    assert_same_run(lab.run(), undisturbed(*window))


def test_a_notice_in_the_last_step_ends_the_script_once_the_run_has_finished(tmp_path):
    with pytest.raises(expmgr.Preempted):
        attempt(tmp_path, plain(), "batch:23=SIGTERM", limit_val_batches=0)
    assert [(a.outcome, a.last_step) for a in attempt(tmp_path, plain(), limit_val_batches=0).attempts] == [
        ("finished", 24)
    ]


def test_a_notice_after_the_last_step_leaves_the_entry_point_nothing_to_do(lab):
    lab.train(trouble="fit_end=SIGTERM", expect=0)
