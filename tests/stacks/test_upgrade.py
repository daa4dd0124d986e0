"""``make stacks`` runs this, once it has installed the oldest and the newest stack."""

import subprocess

from tests.helpers.harness import REPOSITORY, TINY, environment, final_state


def train_on(stack, lab, trouble=""):
    command = [REPOSITORY / ".tools" / stack / "bin/python", "-m", "expmgr.train", *TINY]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=lab.folder, env=environment(trouble), **options)


def test_a_run_preempted_on_the_oldest_goes_on_on_the_newest(lab, undisturbed):
    stopped = train_on("oldest", lab, "step:5=SIGTERM")
    assert stopped.returncode == 75, stopped.stdout
    resumed = train_on("newest", lab)
    assert resumed.returncode == 0 and "A resume is not exact: torch has changed from 2.6" in resumed.stdout
    run = lab.run()
    assert (run.attempts[1].first_step, run.attempts[1].audit["differs"]) == (6, [])
    # Builds of torch draw different dropout masks, so the samples are compared and not the losses.
    ours, theirs = (final_state(each)["callbacks"]["Witness"]["ids"] for each in (run, undisturbed()))
    assert ours == theirs and len(ours) > 50
