"""Each attempt records which files were uncommitted, and their contents only if it is asked to."""

import json
import subprocess
from pathlib import Path

import pytest

SETTINGS = "token = logits.argmax(-1)\nKEY = 'hunter2-in-code'\n"
JOB = ("model._target_=mine.Mine", "trainer.max_epochs=1")


def git(lab, *arguments):
    command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.invalid", *arguments]
    subprocess.run(command, cwd=lab.folder, check=True)


@pytest.fixture
def project(lab):
    for name in ("settings.py", "gone.txt", "same.txt"):
        (lab.folder / name).write_text("")
    git(lab, "init", "-q")
    git(lab, "add", ".")
    git(lab, "commit", "-qm", "first")
    (lab.folder / "settings.py").write_text(SETTINGS)
    (lab.folder / "gone.txt").unlink()
    (lab.folder / "mine.py").write_text("from tests.helpers import tiny\nclass Mine(tiny.Model): ...\n")
    return lab


def test_by_default_only_names_and_digests_are_recorded(project):
    project.train(*JOB, expect=0)
    folder = Path(project.run().path)
    changes = json.loads((folder / "attempts/0001/changes.json").read_text())
    assert changes.keys() == {"settings.py", "gone.txt", "mine.py"} and changes["gone.txt"] == "deleted"
    assert not [path for path in folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_save_diff_stores_a_patch_that_gives_the_code_back(project):
    project.train(*JOB, "run.save_diff=true", expect=0)
    git(project, "checkout", "-q", ".")
    (project.folder / "mine.py").unlink()
    git(project, "apply", f"{project.run().path}/attempts/0001/code.diff")
    assert (project.folder / "settings.py").read_text() == SETTINGS
    assert (project.folder / "mine.py").exists() and not (project.folder / "gone.txt").exists()


def test_a_diff_past_the_limit_is_not_stored_in_part(project):
    (project.folder / "same.txt").write_text("a line of data\n" * 1_200_000)
    assert "the diff is over 16 MiB" in project.train(*JOB, "run.save_diff=true", expect=0).output
    assert not list(Path(project.run().path).rglob("code.diff"))
