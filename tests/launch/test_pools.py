"""A sweep under Hydra's joblib launcher."""

import pytest

from tests.helpers.harness import TINY, assert_same_run
from tests.helpers.servers import eventually


@pytest.mark.slow
def test_a_notice_to_the_sweep_lets_each_job_save_and_starts_no_other(lab, undisturbed):
    # In an interpreter of its own, since a pool starts helpers and ends its workers in ways that a fork skips.
    (lab.folder / "anew.py").write_text("import os, sys; os.execv(sys.executable, [sys.executable, *sys.argv[1:]])")
    sweep = "anew.py", "-m", "expmgr.train", *TINY, "-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
    sweep += ("model.lr=0.01,0.02,0.03",)
    launch = lab.python(*sweep, trouble="step:3=hold")
    eventually(lambda: launch.output.count("holding") == 2, "both jobs")
    launch.signal()
    eventually(lambda: launch.output.count("Notice received") == 2, "both jobs to hear of it")
    (lab.folder / "go").touch()
    launch.wait(75)
    assert [(run.state, run.step) for run in lab.runs()] == [("preempted", 4)] * 2
    lab.python(*sweep).wait(0)
    assert [run.state for run in lab.runs()] == ["finished"] * 3
    assert_same_run(next(run for run in lab.runs() if run.id == undisturbed().id), undisturbed())
