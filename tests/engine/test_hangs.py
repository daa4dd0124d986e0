"""A training thread that is stuck, even outside Python, is no longer the last word."""

import multiprocessing
import signal
import time
from contextlib import closing

import pytest
import torch

from expmgr.config.schema import PreemptionConfig
from expmgr.engine.activity import Activity, Phase
from expmgr.engine.health import Health, HealthCheck, Trouble
from expmgr.platforms.base import Platform
from expmgr.platforms.monitor import PreemptionMonitor
from expmgr.platforms.notices import Notice
from expmgr.platforms.signals import WakeupPipe
from tests.helpers.harness import assert_same_run
from tests.helpers.servers import eventually

GRACE = "preemption.grace_seconds=2"


def test_a_notice_to_a_hung_step_saves_the_last_boundary(lab, undisturbed):
    launch = lab.start(GRACE, trouble="batch:9=hang").wait_for("hanging").signal().wait(expect=75)
    assert "Notice received (SIGTERM)" in launch.output
    assert (lab.run().state, lab.run().attempts[0].notice, lab.run().step) == ("preempted", "SIGTERM", 4)
    lab.train(expect=0)
    assert_same_run(lab.run(), undisturbed())


@pytest.mark.slow
def test_a_stop_request_a_time_limit_and_a_stall_each_end_a_hung_step(lab, undisturbed):
    launch = lab.start(GRACE, trouble="step:2=hang").wait_for("hanging")
    lab.python("-m", "expmgr.cli", "stop", lab.run().path).wait(expect=0)
    launch.wait(expect=130)
    lab.train(GRACE, "preemption.max_seconds=10", trouble="step:4=hang", expect=75)
    stalls = ("preemption.stall_seconds=2", "preemption.max_restarts=1")
    assert "in training_step" in lab.train(*stalls, trouble="step:7=hang", expect=75).output
    lab.train(GRACE, trouble="update:9=SIGTERM+hang", expect=75)
    lab.train(expect=0)
    attempts = lab.run().attempts
    assert [(a.outcome, a.first_step) for a in attempts] == [
        *(("interrupted", 0), ("preempted", 2), ("failed", 4), ("preempted", 7), ("finished", 7))
    ]
    assert "preemption.stall_seconds" in attempts[2].error
    assert "Nothing is saved on this notice, because the optimizer had begun" in attempts[3].warnings[0]
    assert_same_run(lab.run(), undisturbed())


@pytest.mark.slow
def test_a_step_that_wakes_up_during_the_save_changes_nothing(lab, undisturbed):
    # An odd step, since at an even one the snapshot before the validation reaches the point `save` first.
    launch = lab.train("preemption.stall_seconds=2", trouble="step:5=doze,save:5=wake+sleep-2", expect=1)
    assert "waking" in launch.output
    assert (lab.run().step, lab.run().attempts[0].last_step) == (5, 5)
    lab.train(expect=0)
    assert_same_run(lab.run(), undisturbed())


@pytest.mark.slow
def test_a_stall_is_shown_while_it_lasts(lab):
    (lab.folder / "impatient.py").write_text(
        "import expmgr.engine.health, tests.helpers.loops\n"
        "expmgr.engine.health._LEAST_WARNING_SECONDS = 1\n"
        "tests.helpers.loops.train('runs')\n"
    )
    launch = lab.python("impatient.py", trouble="batch:7=hold").wait_for("at step 7").wait_for("in train\n")
    eventually(lambda: lab.run().attempts[0].stalled_since, "the stall's record")
    assert "stalled" in lab.python("-m", "expmgr.cli", "ls").wait(expect=0).output
    (lab.folder / "go").touch()
    launch.wait(expect=0)
    assert any("Stalled at step 7" in warning for warning in lab.run().attempts[0].warnings)


@pytest.mark.slow
def test_a_slow_first_batch_validation_or_save_is_no_stall(lab):
    lab.train("preemption.stall_seconds=2", trouble="batch:0=sleep-3,save:1=sleep-3,val:4=sleep-3", expect=0)
    assert not lab.run().attempts[0].warnings


def health_after(seconds, phase, notice=None, **config):
    activity, monitor = Activity(), PreemptionMonitor(PreemptionConfig(), Platform(), 0.0)
    activity.phase, activity.since, monitor.inbox.notice = phase, activity.since - seconds, notice
    return HealthCheck(activity, monitor, config.get("stall_seconds")).examine()


@pytest.mark.parametrize(
    ("phase", "fine", "stalled"), [(Phase.STEP, 5, 11), (Phase.SLOW, 90, 101), (Phase.WRITING, 500, 601)]
)
def test_each_phase_has_its_patience(phase, fine, stalled):
    assert health_after(fine, phase, stall_seconds=10).trouble is None
    assert health_after(stalled, phase, stall_seconds=10).trouble is Trouble.STALL
    assert (health_after(1e6, phase).moves, health_after(1e6, phase).trouble) == (False, None)


def test_compiling_is_no_stall():
    found = []

    def backend(graph, _):
        found.append(health_after(100, Phase.STEP, stall_seconds=10).trouble)
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert found == [None]


def test_without_a_kill_to_come_work_is_given_up_only_for_a_stall():
    long_ago = time.time() - 40
    assert health_after(40, Phase.STEP, Notice("SIGTERM", received=long_ago)).trouble is Trouble.LATE
    assert health_after(40, Phase.STEP, Notice("Ctrl-C", deliberate=True, received=long_ago)).trouble is None
    assert health_after(70, Phase.STEP, Notice("Ctrl-C", deliberate=True, received=long_ago)).trouble is Trouble.LATE


def test_one_rank_that_works_keeps_all_from_a_stall():
    waits, saves = health_after(20, Phase.STEP, stall_seconds=10), health_after(20, Phase.WRITING, stall_seconds=10)
    assert Health(*map(max, waits, saves)).trouble is None


def test_a_signal_to_a_fork_is_none_to_its_parent():
    earlier = signal.signal(signal.SIGUSR2, lambda *_: None)
    with closing(WakeupPipe()) as pipe:
        child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGUSR2])
        child.start()
        child.join()
        assert signal.SIGUSR2 not in pipe.drain()
        signal.raise_signal(signal.SIGUSR2)
        assert signal.SIGUSR2 in pipe.drain()
    signal.signal(signal.SIGUSR2, earlier)
