"""The ``expmgr`` command, run as a process."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from expmgr.cli import checking, commands, pruning
from expmgr.reports import report
from expmgr.runs import ownership
from expmgr.runs.format.records import Owner
from expmgr.storage.folder import Folder
from tests.helpers.mlflow_stores import all_shown, new_database, shown
from tests.helpers.scripted_runs import ScriptedRun, audited_run, expmgr, expmgr_json, hostile_run, rough_night
from tests.helpers.servers import eventually, free_port

BEST, BEFORE_LAST, FINAL = "step-000000010-a0001", "step-000000040-a0003", "step-000000050-a0003-final"


@pytest.fixture
def night(tmp_path, monkeypatch) -> ScriptedRun:
    """In the default root of the working folder."""
    monkeypatch.chdir(tmp_path)
    return rough_night(tmp_path / "runs")


def state_file(run: ScriptedRun, name: str) -> Path:
    return Path(run.url, "checkpoints", name, "state.ckpt")


def corrupt(run: ScriptedRun, name: str) -> None:
    state_file(run, name).write_bytes(b"X" + state_file(run, name).read_bytes()[1:])


def stored(run: ScriptedRun) -> list[str]:
    return run.spec.storage.folders("checkpoints")


def on_a_terminal(*arguments: object, columns: int, program: tuple[str, str] = ("-m", "expmgr.cli")) -> str:
    ours, theirs = pty.openpty()
    command = [sys.executable, *program, *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    environment |= {"COLUMNS": str(columns), "TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment), open(ours, "rb", 0) as screen:
        os.close(theirs)
        written = b""
        with suppress(OSError):  # how a terminal tells that its other side has closed
            while chunk := screen.read(1 << 16):
                written += chunk
    return written.decode()


def test_ls_lists_the_runs_of_a_root(any_root):
    night, new = rough_night(any_root), ScriptedRun(any_root, "other")
    listed = expmgr_json("ls", "--root", any_root)
    assert [(run["id"], run["state"], run["step"], run["attempts"], run["steps_lost"]) for run in listed] == [
        (night.id, "finished", 50, 3, 7),
        (new.id, "new", 0, 0, 0),
    ]
    header, first, _ = expmgr("ls", "--root", any_root).stdout.splitlines()
    assert header.split()[:3] == ["NAME", "ID", "STATE"]
    assert first.split()[:9] == ["demo", night.id, "finished", "50", "0.7", "0.5", "3", "7", "68%"]


def test_a_locale_without_unicode_gets_the_same_tables(night, monkeypatch):
    in_unicode = expmgr("show", night.id).stdout
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert expmgr("show", night.id).stdout == in_unicode.encode("ascii", "replace").decode() != in_unicode


def test_ls_of_an_empty_root_says_where_it_looked(tmp_path):
    done = expmgr("ls", "--json", cwd=tmp_path)
    assert json.loads(done.stdout) == [] and f"No runs in {tmp_path}/runs" in done.stderr


def test_a_garbled_run_does_not_hide_the_others(night):
    Path(ScriptedRun(night.root, "other").url, "run.json").write_text("{")
    Path(night.root, "demo", "notes").mkdir()
    done = expmgr("ls", status=1)
    assert night.id in done.stdout and "run.json is garbled" in done.stderr


def test_show_gives_the_attempts_the_lineage_and_the_paths(night):
    content = expmgr_json("show", night.id)
    assert (content["id"], content["state"], content["step"]) == (night.id, "finished", 50)
    assert [(a["outcome"], a["first_step"], a["last_step"], a["resumed_from"]) for a in content["attempts"]] == [
        ("preempted", 0, 20, None),
        ("lost", 20, 37, "step-000000020-a0001"),
        ("finished", 30, 50, "step-000000030-a0002"),
    ]
    assert [(c["step"], c["reason"], c["path"], c["parent"]) for c in content["checkpoints"]] == [
        (10, "best", str(state_file(night, BEST)), None),
        (40, "periodic", str(state_file(night, BEFORE_LAST)), "step-000000030-a0002"),
        (50, "final", str(state_file(night, FINAL)), BEFORE_LAST),
    ]
    text = expmgr("show", night.id).stdout
    assert f"Latest: {state_file(night, FINAL)}\nBest:   {state_file(night, BEST)}\n" in text
    assert re.search(r"step-000000020-a0001 +notice +step-000000010-a0001 +pruned", text)
    assert "SIGTERM, saved in 1.5 s" in text and "\x1b" not in text


def test_a_narrow_terminal_drops_columns_and_breaks_no_name(night):
    screen = on_a_terminal("show", night.id, columns=80)
    plain = re.sub(r"\x1b\[[0-9;]*m", "", screen)
    assert screen != plain and "HOST" not in plain
    assert re.search(r"3 +finished +30 → 50 +0 +step-000000030-a0002", plain)
    assert str(state_file(night, FINAL)) in plain


def test_users_text_is_neither_markup_nor_a_control(tmp_path):
    run = hostile_run(tmp_path)
    screen = on_a_terminal("show", run.url, columns=400) + on_a_terminal("ls", "--root", tmp_path, columns=400)
    assert "[red]x[/red] ' \" \\ \\x1b[31m" in screen and "\\ \x1b" not in screen and screen.count(run.name) >= 2
    assert expmgr_json("show", run.url)["checkpoints"][0]["metrics"] == {"val_loss": None}


@pytest.mark.slow
def test_run_is_a_path_an_id_or_a_unique_prefix(tmp_path):
    for name, run_id in (("a", "12"), ("a", "1234"), ("a", "77"), ("b", "77")):
        ScriptedRun(tmp_path / "runs", name, run={"id": run_id})
    for wanted, folder in (("runs/a/77/", "a/77"), ("12", "a/12"), ("123", "a/1234"), ("b/7", "b/77")):
        assert expmgr_json("show", wanted, cwd=tmp_path)["path"] == f"{tmp_path}/runs/{folder}"
    assert "matches 2 runs. Name one of them: a/77, b/77" in expmgr("show", "77", cwd=tmp_path, status=1).stderr
    for wanted in ("9", "", "runs", "x" * 5000):
        assert expmgr("show", wanted, cwd=tmp_path, status=1).stderr.startswith("expmgr: ")
    assert "ftp:// is not supported" in expmgr("ls", "--root", "ftp://host", status=1).stderr


@pytest.mark.parametrize("command", ["--help", "ls", "show RUN", "verify RUN", "prune RUN"])
def test_looking_imports_neither_torch_nor_mlflow(command, night):
    imports = expmgr(*command.replace("RUN", night.id).split(), PYTHONPROFILEIMPORTTIME="1").stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "click" in modules and not modules & {"torch", "mlflow", "lightning", "numpy", "s3fs", "rich.console"}


def test_a_report_reads_only_the_end_of_a_long_journal(tmp_path, monkeypatch):
    run = ScriptedRun(tmp_path)
    run.launch().train(20_000).vanish()
    read, sizes = Folder.read, []

    def counted(*arguments) -> bytes:
        sizes.append(len(data := read(*arguments)))
        return data

    monkeypatch.setattr(Folder, "read", counted)
    assert report.full_report(run.open())["steps_lost"] == 20_000
    assert sum(sizes) < sum(run.spec.storage.files("attempts/0001/metrics").values()) / 10


def test_verify_names_each_damage_and_the_checkpoint_to_go_on_from(night):
    assert expmgr_json("verify", night.id)["resume_from"] == FINAL
    corrupt(night, FINAL)
    state_file(night, BEST).with_name("manifest.json").unlink()
    content = expmgr_json("verify", night.id, status=1)
    assert (content["ok"], content["resume_from"]) == (False, BEFORE_LAST)
    assert {checkpoint["name"]: checkpoint["problem"] for checkpoint in content["checkpoints"]} == {
        BEST: "its manifest is missing",
        BEFORE_LAST: None,
        FINAL: "state.ckpt does not match its digest",
    }
    state_file(night, BEFORE_LAST).write_bytes(b"")
    assert "None is good" in expmgr("verify", night.id, status=1).stdout


def test_a_long_check_shows_progress_on_a_terminal_only(night):
    all_is_long = "-c", "from expmgr import cli, console; console._QUIET_SECONDS = -1; cli.main()"
    assert f"Checking {FINAL}" in on_a_terminal("verify", night.id, columns=120, program=all_is_long)
    piped = subprocess.run([sys.executable, *all_is_long, "verify", night.id], capture_output=True, text=True)
    assert FINAL in piped.stdout and "Checking" not in piped.stdout and not piped.stderr


def test_what_the_owner_prunes_during_a_check_is_not_damage(tmp_path):
    run = ScriptedRun(tmp_path)
    attempt = run.launch(live=True).train(1).save().train(2).save()
    opened = run.open()
    assert len(opened.checkpoints) == 2
    attempt.train(3).save().vanish()
    assert checking.check_all(opened) == {"step-000000002-a0001": None}


def test_stop_reaches_the_live_attempt_and_can_wait_for_it(any_root):
    run = ScriptedRun(any_root)
    attempt = run.launch(live=True).train(4)
    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(expmgr_json, "stop", run.url, "--wait")
        eventually(lambda: attempt.stop_requests or stopping.done(), "the request")
        assert not stopping.done()
        attempt.save("notice").end("interrupted")
        assert stopping.result() == {"id": run.id, "attempt": 1, "outcome": "interrupted", "step": 4}
    assert "is not running" in expmgr("stop", run.url, status=1).stderr


def test_prune_applies_the_policy_and_leaves_no_damage(any_root):
    run = rough_night(any_root)
    assert expmgr_json("prune", run.url)["removed"] == []
    tighter = "prune", run.url, "--keep-last", 1, "--keep-best", 0
    assert "Would remove 2 checkpoints, 2 kB." in expmgr(*tighter, "--dry-run").stdout
    assert stored(run) == [BEST, BEFORE_LAST, FINAL] and not run.spec.storage.files("prunes")

    assert expmgr_json(*tighter)["removed"] == [BEST, BEFORE_LAST]
    assert stored(run) == [FINAL]
    assert expmgr_json("verify", run.url)["checkpoints"] == [{"name": FINAL, "ok": True, "problem": None}]
    run.launch().vanish()
    assert (run.open().attempts[-1].skipped, len(run.open().lineage)) == ({}, 5)


def test_prune_never_removes_the_newest_good_checkpoint(night):
    assert "--keep-last" in expmgr("prune", night.id, "--keep-last", 0, status=2).stderr
    corrupt(night, FINAL)
    content = expmgr_json("prune", night.id, "--keep-last", 1, "--keep-best", 0)
    assert (content["removed"], content["kept"], list(content["damaged"])) == ([BEST], [BEFORE_LAST], [FINAL])
    assert stored(night) == [BEFORE_LAST, FINAL]


def test_prune_spares_milestones_and_other_people_s_files(tmp_path):
    run = ScriptedRun(tmp_path)
    run.launch().train(1).save(milestone=True).train(2).save().train(3).finish()
    notes = state_file(run, "step-000000002-a0001").with_name("notes.txt")
    notes.write_text("mine")
    assert expmgr_json("prune", run.url, "--keep-last", 1)["removed"] == ["step-000000002-a0001"]
    again = expmgr_json("prune", run.url, "--keep-last", 1, "--drop-milestones")
    assert (again["removed"], again["debris"], again["damaged"]) == (["step-000000001-a0001"], [], {})
    assert notes.read_text() == "mine"


def test_prune_clears_an_unfinished_save_only_once_its_writer_is_gone(tmp_path):
    run, unfinished = ScriptedRun(tmp_path), "step-000000009-a0001"
    attempt = run.launch().train(1).save()  # silent for a day, on another host
    run.spec.storage.write(f"checkpoints/{unfinished}/state.ckpt", b"half")
    state_file(run, unfinished).with_name(".state.ckpt.0123abcd.expmgr-partial").write_text("half")
    assert expmgr_json("prune", run.url)["debris"] == [] and unfinished in stored(run)
    attempt.end("failed")
    assert expmgr_json("prune", run.url)["debris"] == [unfinished] and unfinished not in stored(run)


def test_a_prune_that_is_cut_short_leaves_no_damage(night, monkeypatch):
    plan = pruning.plan(night.open(), last=1, best=1, milestones=True, uploads=0)
    delete = Folder.delete

    def all_but_data(folder: Folder, key: str) -> None:
        if key.endswith("state.ckpt"):
            raise KeyboardInterrupt
        delete(folder, key)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Folder, "delete", all_but_data)
        pruning.carry_out(night.open(), plan)
    assert expmgr_json("verify", night.id)["ok"]
    assert expmgr_json("prune", night.id)["debris"] == [BEFORE_LAST]
    assert stored(night) == [BEST, FINAL]


def test_prune_waits_for_an_attempt_that_is_choosing_its_checkpoint(night):
    assert ownership.try_claim(night.spec.storage, 4, Owner(night.record.created, "node-3", 1))
    assert "Try again" in expmgr("prune", night.id, "--keep-last", 1, status=1).stderr
    assert stored(night) == [BEST, BEFORE_LAST, FINAL]


def test_prune_beside_an_owner_that_keeps_saving(tmp_path):
    run = ScriptedRun(tmp_path, checkpoint={"keep": {"last": 3}})
    attempt, enough = run.launch(live=True).train(1).save(), threading.Event()

    def keep_saving() -> None:
        while not enough.is_set():
            attempt.train(attempt.step + 1).save()

    with ThreadPoolExecutor() as pool:
        saving, removed = pool.submit(keep_saving), 0
        try:
            while removed < 30 and not saving.done():
                plan = pruning.plan(opened := run.open(), last=1, best=0, milestones=True, uploads=0)
                pruning.carry_out(opened, plan)
                removed += len(plan.remove)
                assert not plan.damaged and not any(checking.check_all(run.open()).values())
        finally:
            enough.set()
        saving.result()
    attempt.end("interrupted")
    assert expmgr_json("verify", run.url)["resume_from"] == attempt.parent
    assert not run.open().attempts[0].warnings


@pytest.mark.slow
def test_sync_brings_the_same_history_back_to_a_deleted_database(night, tmp_path):
    rough_night(night.root, seed=1)
    uri = new_database(tmp_path)
    assert expmgr("sync").stdout.count(f"is up to date in {uri}") == 2
    (tmp_path / "mlflow.db").rename(tmp_path / "before.db")
    shutil.rmtree(tmp_path / "mlruns")

    results = expmgr_json("sync")
    rebuilt = all_shown(uri, "demo")
    assert {result["mlflow_run_id"] for result in results} == {run.id for run in rebuilt}
    assert rebuilt == all_shown(f"sqlite:///{tmp_path}/before.db", "demo") and len(rebuilt) == 2


@pytest.mark.slow
def test_sync_goes_where_each_run_published_and_on_past_one_that_fails(tmp_path):
    own, down = new_database(tmp_path / "own"), f"http://127.0.0.1:{free_port()}"
    for name, uri in (("down", down), ("masked", down.replace("//", "//me:hunter2@")), ("own", own)):
        rough_night(tmp_path / "runs", name, mlflow={"tracking_uri": uri})
    done = expmgr("sync", "--json", cwd=tmp_path, status=1)
    refused, masked, published = json.loads(done.stdout)
    assert "Connection refused" in refused["error"] and "secret is not stored" in masked["error"]
    assert published["mlflow_run_id"] == shown(own, "own").id and done.stderr.count("--tracking-uri") == 2

    expmgr("sync", f"masked/{masked['id']}", "--tracking-uri", own, cwd=tmp_path)
    assert shown(own, "masked").status == "FINISHED"


def test_show_gives_the_audit_of_each_attempt_that_resumed(tmp_path):
    url = audited_run(tmp_path).url
    attempts = json.loads(CliRunner().invoke(commands.app, ["show", url, "--json"]).output)["attempts"]
    assert [attempt["audit"] for attempt in attempts] == [
        None,
        {"checked": 1200, "differs": []},
        {"checked": 1200, "differs": ["model.queue"]},
        {"checked": 0, "differs": []},
    ]
    text = CliRunner().invoke(commands.app, ["show", url]).output
    for said in ("1,200 checked, all match", "3. Differs after the resume: model.queue", "unchecked", "steps 21 to 27"):
        assert said in text


def test_drill_passes_hydra_s_options_on_and_its_status_back():
    overrides = ["--config-dir", "my/conf", "+exp=mine", "--config-name=other", "~model.lr"]
    with mock.patch("expmgr.drill.command", return_value=3) as command:
        result = CliRunner().invoke(commands.app, ["drill", *overrides[:3], "--steps", "7", "--json", *overrides[3:]])
    command.assert_called_once_with(overrides, as_json=True, steps=7, root=None)
    assert result.exit_code == 3
