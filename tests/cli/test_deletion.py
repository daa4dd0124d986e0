"""Only what was named exactly is deleted, nothing outside a run is, and no best checkpoint goes by mistake."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from expmgr.cli.commands import app
from tests.helpers.scripted_runs import ScriptedRun

IDS = ("exp1", "exp10", "exp")
KEEPS = (
    {"monitor": "val_loss", "last": 1},
    {"last": 1},
    {"monitor": "val_los", "last": 1},
    {"monitor": "val_loss", "mode": "max", "last": 1},
)


def command(*arguments, answer=""):
    return CliRunner().invoke(app, list(map(str, arguments)), input=answer)


def trained(root, run_id, steps=4):
    """Its best checkpoint is that of step 1, and step 2 is a milestone."""
    run = ScriptedRun(root, run={"id": run_id}, checkpoint={"keep": {"monitor": "val_loss", "last": 3}})
    attempt = run.launch()
    for step in range(1, steps + 1):
        attempt.train(step).save(score=float(step), milestone=step == 2)
    attempt.train(steps + 1).preempt()
    return run


def go_on(run, keep):
    attempt = run.launch(config={"checkpoint": {"keep": keep}})
    for _ in range(3):
        attempt.train(attempt.step + 1).save(score=9.0)
    attempt.train(attempt.step + 1).preempt()


def files_under(folder):
    return {Path(top, name): Path(top, name).read_bytes() for top, _, names in os.walk(folder) for name in names}


def move_out(path, outside):
    """Move a file or a folder away and link it back, as one does to make room on a disk."""
    moved = Path(tempfile.mkdtemp(dir=outside), path.name)
    path.rename(moved)
    path.symlink_to(moved)
    return moved


ACTIONS = st.one_of(
    st.tuples(st.just("rm"), st.sampled_from([*IDS, "ex", "demo/exp1", "demo/e", "exp1_copy", "link", "", "demo/"])),
    st.tuples(st.just("prune"), st.sampled_from([*IDS, "ex", "exp1_copy"])),
    st.tuples(st.just("train"), st.sampled_from(IDS), st.sampled_from(KEEPS)),
    st.tuples(st.just("move"), st.sampled_from(IDS), st.sampled_from(["checkpoints/*", "checkpoints/*/state.ckpt"])),
)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(ACTIONS, min_size=3, max_size=8))
def test_no_order_of_commands_and_launches_deletes_what_it_must_not(actions):
    with tempfile.TemporaryDirectory() as top:
        root, outside = Path(top, "runs"), Path(top, "outside")
        runs = {run_id: trained(root, run_id) for run_id in IDS}
        shutil.copytree(root / "demo/exp1", root / "demo/exp1_copy")
        (root / "demo/link").symlink_to(trained(outside, "linked").url)
        for verb, name, *details in actions:
            target = root / "demo" / name.removeprefix("demo/")
            is_exact = target.parent == root / "demo" and os.path.lexists(target)
            others = [outside, *(folder for folder in root.glob("demo/*") if not (is_exact and folder == target))]
            before = [files_under(folder) for folder in others]
            if verb == "rm":
                done = command("rm", name, "--yes", "--keep-mlflow", "--root", root)
                assert (done.exit_code == 0) == is_exact and not (is_exact and os.path.lexists(target))
            elif verb == "prune":
                command("prune", name, "--keep-last", 1, "--root", root)
            elif is_exact and verb == "train":
                go_on(runs[name], *details)
            elif is_exact:
                for path in list(target.glob(*details)):
                    if path.resolve() == path:
                        move_out(path, outside)
                continue
            assert [files_under(folder) for folder in others] == before
            for run in runs.values():
                if os.path.exists(run.url):
                    assert {1, 2} <= {checkpoint.step for checkpoint in run.open().checkpoints}


def test_the_start_of_an_id_deletes_only_after_the_run_is_shown_and_confirmed(tmp_path):
    run = trained(tmp_path, "exp10")
    refused = command("rm", "exp1", "--yes", "--root", tmp_path)
    assert "must be named exactly" in str(refused.exception) and run.open().checkpoints
    asked = command("rm", "exp1", "--keep-mlflow", "--root", tmp_path, answer="y\n")
    assert "Delete demo/exp10 for good?" in asked.output and not os.path.exists(run.url)


def test_a_copy_is_listed_under_its_own_folder_s_name(tmp_path):
    shutil.copytree(trained(tmp_path, "a").url, tmp_path / "demo/a_backup")
    assert sorted(row.split()[1] for row in command("ls", "--root", tmp_path).output.splitlines()[1:]) == [
        "a",
        "a_backup",
    ]


def test_behind_a_linked_checkpoints_folder_an_attempt_deletes_only_what_it_wrote(tmp_path):
    run = trained(tmp_path / "runs", "a")
    moved = move_out(Path(run.url, "checkpoints"), tmp_path)
    before = files_under(moved)
    go_on(run, KEEPS[0])
    assert files_under(moved).items() >= before.items()
    assert len(list(moved.glob("*-a0002/manifest.json"))) == 1
    assert "deletes nothing outside a run" in str(command("prune", run.url).exception)


@pytest.mark.parametrize("release", [("--keep-best", 0), ("--drop-milestones",)])
def test_prune_releases_a_best_checkpoint_or_a_milestone_when_told_to(tmp_path, release):
    run = trained(tmp_path, "a")
    go_on(run, {"last": 1})
    assert command("prune", run.url, *release).exit_code == 0
    assert len({1, 2} & {checkpoint.step for checkpoint in run.open().checkpoints}) == 1


@pytest.mark.parametrize("name", ["run.json", "refusals.json", "summary.json.gz", "attempts/model.ckpt"])
def test_an_export_replaces_none_of_a_runs_records(tmp_path, name):
    run = ScriptedRun(tmp_path)
    run.launch().train(1).finish()
    assert "among the run's own" in str(command("export", run.url, f"{run.url}/{name}", "--force").exception)


def test_ctrl_c_ends_a_command_with_130(monkeypatch):
    monkeypatch.setattr("expmgr.runs.finding.find", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    assert command("show", "any").exit_code == 130
