"""Resumes a stored run of format 3, beside the curves that the same version gave for a run that was never stopped."""

import json
import shutil

import pytest

import expmgr
from tests.helpers.harness import REPOSITORY, curves


def resume_format_3(lab, front_end):
    shutil.copytree(REPOSITORY / "tests/released/format-3", lab.folder, dirs_exist_ok=True)
    (stored,) = [run for run in lab.runs() if run.name == front_end]
    assert (stored.state, stored.step) == ("preempted", 7)
    lab.python("-m", "expmgr.cli", "verify", stored.path).wait(expect=0)

    resumed = lab.python(f"with_{front_end}.py").wait(expect=0).output
    assert f"Resuming run {front_end}/{stored.id} at step 7" in resumed and "all match" in resumed
    run, expected = expmgr.open_run(stored.path), json.loads((lab.folder / "undisturbed.json").read_text())[front_end]
    # Its first half may have been computed on another processor, which rounds differently.
    assert run.attempts[1].proof in ("exact", "close")
    assert curves(run)["rows"] == [tuple(point) for point in expected["rows"]] and len(expected["rows"]) == 15
    for name, points in expected.items():
        assert dict(curves(run)[name]) == pytest.approx(dict(points), rel=1e-3)
