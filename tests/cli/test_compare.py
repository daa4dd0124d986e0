"""``ls`` as a table of results, ``diff`` and ``rm``."""

import os
import subprocess
import sys

import pytest

from expmgr.cli import listing
from expmgr.config.checks import parse_settings
from expmgr.errors import ConfigError
from expmgr.runs.format.results import record_result
from expmgr.storage import open_storage
from tests.helpers.mlflow_stores import all_shown, new_database, shown
from tests.helpers.scripted_runs import ScriptedRun, expmgr, expmgr_json, fork_of, hostile_run, rough_night


def scored(root, lr, *scores, name="demo", **owner):
    run = ScriptedRun(root, name, model={"lr": lr, "width": 8})
    attempt = run.launch(**owner)
    for step, score in enumerate(scores, 1):
        attempt.train(step).save(score=score)
    attempt.train(9).finish() if scores else attempt.train(1).preempt()
    return run


@pytest.mark.parametrize("can_fork", [True, False])
def test_runs_that_are_read_in_several_processes_are_listed_alike(tmp_path, monkeypatch, can_fork):
    def listed():
        found = listing.read_entries(open_storage(tmp_path))
        return [vars(each) if isinstance(each, listing.Entry) else str(each) for each in found]

    def fork():
        forks.append(can_fork)
        if not can_fork:
            raise BlockingIOError
        return plain_fork()

    runs = [scored(tmp_path, lr, 0.2, 0.4) for lr in range(4)]
    runs[0].spec.storage.write("run.json", b'{"format": 1000}')
    alone, forks, plain_fork = listed(), [], os.fork
    monkeypatch.setattr(listing, "_RUNS_AT_ONCE", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(os, "fork", fork)
    assert listed() == alone and forks
    assert sorted(isinstance(each, str) for each in alone) == [False, False, False, True]


@pytest.mark.slow
def test_ls_shows_the_metric_and_what_differs_and_filters_and_sorts(tmp_path):
    low, high, none = scored(tmp_path, 0.1, 0.2, 0.4), scored(tmp_path, 0.01, 0.3), scored(tmp_path, 1, name="other")
    record_result(low.spec.storage, "test", 9, 1, {"accuracy": 0.875})
    header, *rows = expmgr("ls", "--root", tmp_path, "--sort", "val_loss").stdout.splitlines()
    assert "val_loss  best val_loss" in header and "width" not in "".join(rows)
    assert [(row.split()[1], row.split()[-1]) for row in rows] == [
        (high.id, "lr=0.01"),
        (low.id, "lr=0.1"),
        (none.id, "lr=1"),
    ]
    assert rows[1].split()[4:6] == ["0.4", "0.2"]
    assert "0.875" in expmgr("ls", "--root", tmp_path, "--metric", "accuracy").stdout
    for options, expected in {
        "--sort best": [low, high, none],
        "--sort=-lr": [none, low, high],
        "--where model.lr=1e-2": [high],
        "--where val_loss>0.1 --where lr!=0.01": [low],
        "--state preempted": [none],
        "--name d* --sort lr": [high, low],
    }.items():
        assert [run["id"] for run in expmgr_json("ls", "--root", tmp_path, *options.split())] == [
            r.id for r in expected
        ]
    for options, problem in {
        "--sort val_los": "Did you mean val_loss?",
        "--where lr": "not a condition",
        "--state done": "The states are",
    }.items():
        assert problem in expmgr("ls", "--root", tmp_path, *options.split(), status=1).stderr


def test_diff_compares_config_code_versions_and_results(tmp_path):
    one = scored(tmp_path, 0.1, 0.2, code={"net": "aa", "data": "cc"}, versions={"torch": "2.6", "numpy": "2"})
    other = scored(tmp_path, 0.01, 0.3, code={"net": "bb", "data": "cc"}, versions={"torch": "2.7", "numpy": "2"})
    other.spec.storage.write("attempts/0001/code.diff", b"+    dropout = 0.5\n")
    found = expmgr_json("diff", one.id, other.id, "--root", tmp_path)
    assert (found["config"], found["versions"]) == ({"model.lr": [0.1, 0.01]}, {"torch": ["2.6", "2.7"]})
    assert found["code"].keys() == {"net", "uncommitted changes"} and found["results"]["val_loss"] == [0.2, 0.3]
    printed = expmgr("diff", one.id, other.id, "--root", tmp_path).stdout
    assert "+    dropout = 0.5" in printed and "The same in both: settings." in printed
    assert "\x1b" not in expmgr("diff", one.id, hostile_run(tmp_path).url, "--root", tmp_path).stdout


@pytest.mark.slow
def test_rm_asks_names_the_forks_and_refuses_a_live_run(any_root, tmp_path):
    run = rough_night(any_root)
    fork, command = fork_of(run), [sys.executable, "-m", "expmgr.cli", "rm", run.id, "--root", any_root]
    for answer, told in (("", "pass --yes"), ("n\n", "Nothing was deleted")):
        done = subprocess.run(command, input=answer, capture_output=True, text=True, cwd=tmp_path)
        assert (
            done.returncode == 1 and told in done.stderr and f"Its fork demo/{fork.id} has checkpoints" in done.stdout
        )
    assert subprocess.run(command, input="y\n", text=True, cwd=tmp_path).returncode == 0
    assert not open_storage(run.url).files("") and fork.open().state == "finished"

    live = ScriptedRun(any_root, "live")
    attempt = live.launch(live=True)
    assert "expmgr stop" in expmgr("rm", live.url, "--yes", status=1).stderr
    attempt.finish()


def test_rm_follows_no_link(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/precious").write_text("x")
    run = rough_night(tmp_path / "runs")
    os.symlink(tmp_path / "data", f"{run.url}/data")
    expmgr("rm", run.id, "--yes", cwd=tmp_path)
    assert (tmp_path / "data/precious").exists() and not list((tmp_path / "runs").iterdir())


@pytest.mark.slow
def test_prune_and_rm_reach_the_store_that_has_the_run(tmp_path):
    uri, run = new_database(tmp_path / "store"), rough_night(tmp_path / "runs")
    fork = fork_of(run, name="forks")
    expmgr("sync", "--tracking-uri", uri, cwd=tmp_path)
    assert fork.id in shown(uri).description and "expmgr.best_checkpoint" in shown(uri).tags
    expmgr("prune", run.id, "--keep-best", 0, "--keep-last", 1, cwd=tmp_path)
    assert "step-000000010" not in shown(uri).tags.get("expmgr.best_checkpoint", "")

    refused = expmgr("rm", fork.id, "-y", "--tracking-uri", "gopher://store", cwd=tmp_path, status=1)
    assert "--keep-mlflow" in refused.stderr and fork.open().checkpoints
    expmgr("rm", fork.id, "-y", cwd=tmp_path)
    assert not all_shown(uri, "forks") and fork.id not in shown(uri).description


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("10m", 600),
        ("04:00:00", 14400),
        ("2-12:00:00", 216000),
        ("05:30", 330),
        ("1h 30min", 5400),
        ("1.5H", 5400),
        ("90", 90),
        ("1d", 86400),
    ],
)
def test_durations(text, seconds):
    settings = parse_settings({"preemption": {"max_seconds": text}, "checkpoint": {"every_seconds": text}})
    assert settings.preemption.max_seconds == settings.checkpoint.every_seconds == seconds


@pytest.mark.parametrize("text", ["", "m", "10 moons", "1:99", "-5m", "0s", "5m1h", True, [1]])
def test_what_is_no_duration(text):
    with pytest.raises(ConfigError, match=r"preemption\.grace_seconds: .* 10m or 04:00:00"):
        parse_settings({"preemption": {"grace_seconds": text}})


def test_ls_shows_markup_and_escapes_in_a_metric_s_name_as_text(tmp_path):
    name = "tokens [/s] \x1b[31m"
    run = ScriptedRun(tmp_path, checkpoint={"keep": {"monitor": name}})
    run.launch().train(2, lambda step: {name: step}).finish()
    record_result(run.spec.storage, "test", 2, 1, {name: 0.5, "STEP": 1})
    for options in ([], ["--metric", name, "--metric", "STEP"]):
        printed = expmgr("ls", "--root", tmp_path, *options).stdout
        assert r"tokens [/s] \x1b[31m" in printed and "\x1b" not in printed
