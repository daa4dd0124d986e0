"""Stalls, divergence and each rank's error, as the readers of a run folder tell them."""

import json
import time

from click.testing import CliRunner

from expmgr.cli import commands
from expmgr.reports import wording
from expmgr.reports.page import history_page
from expmgr.tracking.publisher import Publisher
from tests.helpers.scripted_runs import ScriptedRun
from tests.helpers.servers import eventually


def printed(run: ScriptedRun, *arguments: str) -> str:
    return CliRunner().invoke(commands.app, [*arguments, "--root", run.root], catch_exceptions=False).stdout


def test_a_stall_shows_while_it_lasts_and_stays_as_a_remark(tmp_path):
    run, since = ScriptedRun(tmp_path), time.time() - 725
    attempt = run.launch(live=True).train(3).event("stalled", step=3, since=since, seconds=600.0)
    (listed,) = json.loads(printed(run, "ls", "--json"))
    assert (listed["state"], listed["stalled_since"]) == ("running", since)
    assert "stalled 12 min" in printed(run, "ls") and "stalled 12 min" in printed(run, "show", run.id)

    attempt.event("progressing", step=4)
    assert run.open().attempts[-1].stalled_since is None and "stalled" not in printed(run, "ls")
    attempt.event("stalled", step=4, since=since, seconds=60.0).end("failed", "stalled")
    (ended,) = run.open().attempts
    assert ended.stalled_since is None
    assert ended.warnings == [f"Stalled at step {s}, with no progress for {t} s" for s, t in ((3, 600), (4, 60))]


def test_an_attempt_that_was_killed_in_a_stall_is_lost(tmp_path):
    run = ScriptedRun(tmp_path)
    run.launch().train(3).event("stalled", step=3, since=run.clock.now, seconds=600.0).vanish()
    assert (run.open().state, run.open().attempts[-1].stalled_since) == ("lost", None)


def test_the_first_cause_is_the_error_and_the_other_ranks_are_remarks(tmp_path):
    run = ScriptedRun(tmp_path)
    attempt = run.launch().train(3)
    for rank, message in enumerate(["OSError: closed by peer", "MemoryError: full", "MemoryError: full"]):
        attempt.event("error", rank=rank, step=3, message=message)
    attempt.end("failed", "Rank 2: MemoryError: full")
    assert wording.remarks(run.open().attempts[-1]) == [
        "Error: Rank 2: MemoryError: full",
        "Warning: Rank 0 raised at step 3: OSError: closed by peer",
        "Warning: Rank 1 raised at step 3: MemoryError: full",
    ]


def test_a_checkpoint_that_is_not_finite_is_marked_kept_or_pruned(tmp_path):
    run = ScriptedRun(tmp_path)
    attempt = run.launch().train(1).save()
    pruned = {"name": "step-000000002-a0001", "step": 2, "epoch": 0, "reason": "periodic", "parent": None}
    attempt.event("checkpoint", **pruned, metrics={}, exact=True, finite=False, size=1, seconds=0.1, trained=2.0)
    attempt.event("pruned", names=[pruned["name"]]).train(3).save(finite=False).vanish()
    assert [(c.finite, bool(c.path)) for c in run.open().lineage] == [(True, True), (False, False), (False, True)]
    assert printed(run, "show", run.id).count("not finite") == history_page(run.open()).count("not finite") == 2


def test_a_publisher_that_crashes_leaves_its_traceback(tmp_path, monkeypatch, caplog):
    (tmp_path / "tenacity.py").write_text("raise ImportError('broken by hunter2')")
    monkeypatch.syspath_prepend(tmp_path)
    run = ScriptedRun(tmp_path / "runs")
    attempt = run.launch(live=True)
    following = Publisher(run.url, "http://me:hunter2@127.0.0.1:9")
    following.start()
    eventually(lambda: run.spec.storage.size("attempts/0001/errors/publisher.txt"), "the traceback")
    following.close(0)
    attempt.vanish()
    kept = run.spec.storage.read("attempts/0001/errors/publisher.txt").decode()
    assert "Traceback" in kept and "ImportError: broken by ***" in kept and kept in caplog.text
