"""A refused launch, as the run folder, the command line and MLflow tell it."""

import html
import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import expmgr
from expmgr.cli import commands
from expmgr.errors import MismatchError
from expmgr.lifecycle import finalize
from expmgr.runs.folder import open_folder
from expmgr.runs.format.refusals import REFUSALS_FILE, read_refusals
from expmgr.runs.identity import resolution
from expmgr.tracking.projection import Projection
from tests.helpers import toy
from tests.helpers.mlflow_stores import artifacts, new_database, shown
from tests.helpers.scripted_runs import HOSTILE, REFUSAL, ScriptedRun


@pytest.fixture
def uri(tmp_path, monkeypatch) -> str:
    monkeypatch.chdir(tmp_path)
    return new_database(tmp_path)


def published(url, uri, name="demo"):
    Projection(str(url), uri).publish()
    return shown(uri, name)


def printed(root, *arguments):
    return CliRunner().invoke(commands.app, [*arguments, "--root", str(root)], catch_exceptions=False).stdout


def faster(model):
    return torch.optim.Adam(model.parameters(), 0.02)


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_tells(page, message):
    """Each line of the message is a line of the description."""
    lines = [line.strip() for line in html.unescape(page.description).splitlines()]
    assert all(" ".join(line.split()) in lines for line in message.splitlines()), lines
    assert page.tags["expmgr.refusal"] == message and "expmgr.error" not in page.tags


def test_a_refused_resume_is_no_crash_and_leaves_no_mark_once_the_run_goes_on(tmp_path, uri):
    root = toy.preempted(tmp_path / "runs")
    with pytest.raises(MismatchError) as refusal:
        toy.train(root, optimizer=faster)
    (folder,) = root.glob("test/*")
    run = published(folder, uri, "test")
    for page in (run, run.attempts[1]):
        assert page.status == "KILLED" and page.name.endswith("(refused)") and "expmgr.inexact" not in page.tags
        assert_tells(page, str(refusal.value))
    assert (run.tags["expmgr.state"], run.attempts[1].tags["expmgr.outcome"]) == ("refused", "refused")
    assert "refused at step 5" in artifacts(uri, run.id)["expmgr-state.svg"]
    assert "refused" in printed(root, "ls", "--state", "refused") and "on_mismatch" in printed(
        root, "show", folder.name
    )
    (listed,) = json.loads(printed(root, "ls", "--state", "failed", "--json"))  # as programs have always asked
    assert (listed["state"], listed["refusal"]["message"]) == ("failed", str(refusal.value))

    toy.train(root)
    run = published(folder, uri, "test")
    assert (run.status, run.name) == ("FINISHED", folder.name)
    assert not {"expmgr.inexact", "expmgr.refusal"} & run.tags.keys()


def test_a_refusal_under_a_given_id_shows_and_leaves_the_run_finished(tmp_path, uri):
    folder = toy.train(tmp_path / "runs", id="mine")[0].path
    before, times = files_of(folder), published(folder, uri, "test").times
    for _ in range(2):
        with pytest.raises(MismatchError) as refusal:
            toy.train(tmp_path / "runs", id="mine", optimizer=faster)
    assert {path.name for path, _ in files_of(folder).items() - before.items()} == {REFUSALS_FILE, "mlflow.json"}
    assert len(read_refusals(open_folder(folder).storage)) == 1

    run = published(folder, uri, "test")
    assert (run.status, run.name, run.times, len(run.attempts)) == ("FINISHED", "mine", times, 1)
    assert_tells(run, str(refusal.value))
    assert len(toy.train(tmp_path / "runs", id="mine")[0].attempts) == 1


def test_a_refusal_before_anything_is_built_is_recorded_without_secrets(tmp_path, monkeypatch):
    def refuse(*_):
        raise MismatchError("It differs in hunter2-is-secret.\nUndo that.")

    root = toy.preempted(tmp_path)
    monkeypatch.setenv("SOME_PASSWORD", "hunter2-is-secret")
    monkeypatch.setattr(resolution, "check_launch", refuse)
    with pytest.raises(MismatchError):
        toy.train(root)
    (folder,) = root.glob("test/*")
    assert [attempt.outcome for attempt in expmgr.open_run(folder).attempts] == ["preempted"]
    assert "Refused at step 5" in (told := printed(root, "show", folder.name)) and "in ***.\nUndo that." in told


@pytest.mark.slow
def test_a_refusal_beside_a_live_owner_changes_neither_it_nor_its_ending(tmp_path, uri):
    run = ScriptedRun(tmp_path / "runs")
    attempt = run.launch(live=True).train(3)
    assert not finalize.refused_unclaimed(run.spec, REFUSAL), "the owner's publisher delivers it"
    page = published(run.url, uri)
    assert page.status == "RUNNING"
    assert_tells(page, REFUSAL)
    attempt.train(5).preempt()
    assert published(run.url, uri).tags["expmgr.state"] == "preempted"

    assert finalize.refused_unclaimed(run.spec, f"{HOSTILE}\n# two\n- three\n===")
    page = published(run.url, uri)
    assert page.tags["expmgr.state"] == "refused" and "<img" not in artifacts(uri, page.id)["history.html"]
    assert not [markup for markup in ("<img", "**bold", "`", "\n#", "\n- three", "\n=") if markup in page.description]
    run.launch().train(9).finish()
    page = published(run.url, uri)
    assert "expmgr.refusal" not in page.tags and page.description.count("A launch was refused") == 2


def test_a_refused_attempt_does_not_undo_a_finish(tmp_path, uri):
    run = ScriptedRun(tmp_path / "runs", run={"id": "mine"})
    run.launch().train(5).finish()
    before = published(run.url, uri)
    run.launch(config={"model": {"lr": 0.5}}).refuse()
    assert run.open().state == "finished" and resolution.is_finished(run.spec, run.open())
    after = published(run.url, uri)
    assert (after.id, after.status, after.times) == (before.id, "FINISHED", before.times)
    assert "Attempt 1 finished" in after.description and "expmgr.changed_config" not in after.tags
    assert_tells(after, REFUSAL)


def test_a_record_that_is_damaged_or_cannot_be_written_stops_nothing(tmp_path):
    run = ScriptedRun(tmp_path)
    run.launch().train(5).preempt()
    record = Path(run.url, REFUSALS_FILE)
    for damage in ("{", '{"refusals": [{"time": "x"}]}'):
        record.write_text(damage)
        assert "Preempted" in printed(tmp_path, "show", run.id)
    record.unlink()
    record.mkdir()
    assert not finalize.refused_unclaimed(run.spec, REFUSAL)
    assert not finalize.refused_unclaimed(run.spec_with(seed=1), REFUSAL) and len([*tmp_path.glob("*/*")]) == 1
