import json
import subprocess
import sys
from pathlib import Path

import pytest

from expmgr import ExpmgrError, drill
from tests.helpers.harness import TINY, environment


@pytest.fixture
def run_drill(lab, capsys):
    """With launches from the warm process. One test below pays for new interpreters."""

    def launch(arguments, variables):
        done = lab.python("-m", "expmgr.train", *arguments, env=variables).wait()
        return done.status, done.output

    def run(*overrides, as_json=True, steps=None):
        status = drill.command([*TINY, *overrides], as_json=as_json, steps=steps, root=str(lab.folder), launch=launch)
        printed = capsys.readouterr().out
        return status, json.loads(printed) if as_json else printed

    return run


@pytest.mark.slow
def test_the_command_passes_a_sound_experiment_and_leaves_nothing(lab):
    command = [Path(sys.executable).with_name("expmgr"), "drill", *TINY, "--json"]
    done = subprocess.run(command, cwd=lab.folder, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["verdict"], report["steps"], report["fits_grace"]) == ("bit-identical", 12, True)
    assert [line.split(",")[0] for line in report["interruptions"]] == [
        "SIGTERM in a batch",
        "SIGUSR1 in a validation",
        "SIGKILL just before an update",
    ]
    assert not list(lab.folder.iterdir())


@pytest.mark.slow
def test_hidden_state_is_caught_and_blamed_on_the_resume(run_drill):
    status, text = run_drill("model._target_=tests.helpers.tiny.HiddenState", as_json=False)
    assert status == 1
    assert "resume-differs: the first difference is in step 3: weight layers.0.weight after batch 5 of epoch 0" in text
    assert "in no state_dict" in text


@pytest.mark.slow
def test_a_difference_in_the_random_numbers_is_named(run_drill):
    _, report = run_drill("model._target_=tests.helpers.tiny.HiddenDraws")
    assert (report["verdict"], report["difference"]["kind"]) == ("resume-differs", "rng")
    assert "python" in report["difference"]["what"]


def test_an_experiment_that_differs_by_itself_is_told_apart(run_drill):
    status, report = run_drill("data._target_=tests.helpers.tiny.Unseeded")
    assert (status, report["verdict"], report["interruptions"]) == (1, "not-deterministic", [])
    assert report["difference"] == {"step": 2, "kind": "batch", "what": "the data in batch 4 of epoch 0"}


@pytest.mark.slow
def test_a_grace_period_that_is_too_short_fails_the_drill(run_drill):
    status, report = run_drill("preemption.grace_seconds=0.0001", steps=6)
    assert (status, report["verdict"], report["fits_grace"]) == (1, "bit-identical", False)


def test_what_cannot_be_drilled_is_explained(run_drill):
    status, report = run_drill("model.lrr=1")
    assert (status, report["verdict"]) == (1, "error")
    assert "Did you mean model.lr?" in report["error"]
    with pytest.raises(ExpmgrError, match="6 or more"):
        run_drill(steps=2, as_json=False)
