"""Whatever happens to a run's records, every reader gets through them, and a launch finds the good checkpoint."""

import json
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from expmgr.cli import commands
from expmgr.errors import ExpmgrError
from expmgr.lifecycle import claim
from expmgr.reports import report
from expmgr.reports.family import Family
from expmgr.reports.page import history_page
from expmgr.runs import ownership
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.folder import RunFolder, open_folder
from expmgr.runs.format.records import FORMAT_VERSION, Origin, Owner
from expmgr.runs.history import cadence, history
from expmgr.runs.identity import resolution
from expmgr.runs.identity.forks import open_origin
from expmgr.runs.identity.launches import read_launch
from expmgr.runs.identity.spec import RunSpec
from expmgr.storage import open_storage
from expmgr.tracking.unsent import UnsentMetrics
from expmgr.tracking.views import attempt_view, run_view
from tests.helpers.scripted_runs import ScriptedRun

EXAMPLES = int(os.environ.get("MUTATED_FOLDERS", "40"))
BEST, NEWEST = "step-000000002-a0001", "step-000000008-a0002"
OWNER, ACCEPTS = "attempts/0003/owner.json", "attempts/0003/accepts.json"

NUMBERS = [0, -1, 1, 7, 0.5, 2**31, 2**63, 10**400, -1e18, 1e18, 1e308, float("nan"), float("inf")]
TEXTS = ["", "6", "x", "running", "finished", "../..", "\0", "\ud800", NEWEST, "step-000000099-a0009"]
OTHERS = [None, True, False, [], [[]], [None], ["x"], {}, {"a": None}, {"a": {"b": [1]}}]
JUNK = [b"", b"\0" * 64, b"\xff\xfe{", b"null\n", b"[1]\n", b"{}\n", b"[" * 5000 + b"\n", b"&a {b: *a}", b"- 1"]


@pytest.fixture(scope="module")
def original(tmp_path_factory) -> ScriptedRun:
    """Has every kind of record and line. The last attempt saved nothing, so its records decide what is resumed."""
    origin = Origin("elsewhere", "all", "digest", "other", "id", "uid", BEST, 0)
    config = {"run": {"id": "night"}, "trainer": {"max_steps": 20}}
    run = ScriptedRun(tmp_path_factory.mktemp("original"), origin=origin, **config)
    first = run.launch(job_id="41", sweep="s", command=["python", "x"], versions={"torch": "2"}, code={"m": "d"})
    first.train(2).save("best", score=0.5).train(3).save().train(4).preempt()
    second = run.launch().event("audit", checked=9, differs=["model.queue"]).event("inexact", reason="it differs")
    second.train(6).save(score=0.7).event("stalled", step=6, since=run.clock.now, seconds=60.0)
    second.event("progressing", step=7).train(8).save().event("error", rank=1, step=8, message="full")
    second.event("warning", message="late").event("result", metrics={"val_loss": 0.7}).end("failed", "closed")
    run.launch().train(10).vanish()
    run.spec.storage.write("attempts/0003/heartbeat.json", json.dumps({"time": run.clock.now}).encode())
    run.spec.storage.write("prunes/ab.json", json.dumps({"time": 1.0, "names": ["step-000000003-a0001"]}).encode())
    ScriptedRun(run.root, "healthy").launch().train(1).finish()
    return run


def copy_of(run: ScriptedRun, root: Path) -> Path:
    shutil.copytree(run.root, root, dirs_exist_ok=True)
    return root / run.spec.label


def places(value: object) -> list[tuple[dict | list, object]]:
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


def mutate(path: Path, random) -> None:
    data = path.read_bytes() or b" "
    at, lines = random.randrange(len(data)), data.splitlines(keepends=True)
    match random.choice(
        ["value"] * 6 + ["field", "field", "letter", "letter", "cut", "junk", "lines", "clock", "gone"]
    ):
        case "value" | "field" | "clock" as kind if path.suffix != ".yaml":
            records = [json.loads(part) for part in (lines if path.suffix == ".jsonl" else [data])]
            found = [place for record in records for place in places(record)]
            if kind == "clock":
                for holder, key in found[random.randrange(len(found)) :]:
                    if key in ("time", "started", "created", "received", "since"):
                        holder[key] += random.choice([-7200, -1e9, 7200])
            else:
                holder, key = random.choice(found)
                holder[key] = random.choice(random.choice([NUMBERS, TEXTS, OTHERS]))
                if kind == "field":
                    del holder[key]
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
        case "cut":
            path.write_bytes(data[:at])
        case "junk":
            path.write_bytes(random.choice(JUNK))
        case "lines":
            path.write_bytes(b"".join(random.choices(lines, k=len(lines))))
        case "gone":
            path.unlink()
        case _:
            path.write_bytes(data[:at] + bytes([random.choice(b'ar019"-,\xff')]) + data[at + 1 :])


def is_of_a_newer_format(folder: Path) -> bool:
    """Which no reader can tell from damage, and which is refused by name."""
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        version = json.loads((folder / "run.json").read_bytes())["format"]
        return type(version) is int and version > FORMAT_VERSION
    return False


def is_refused(folder: Path) -> bool:
    try:
        return (folder / "run.json").exists() and not open_folder(folder).record
    except ExpmgrError as error:
        return "Delete that one file" in str(error)


def expmgr(root: Path, *arguments: str, statuses: tuple[int, ...] = (0,)) -> str:
    done = CliRunner().invoke(commands.app, [*arguments, "--root", str(root)], catch_exceptions=False)
    assert done.exit_code in statuses, done.output
    return done.stdout


def read_everything(root: Path, run: RunFolder) -> None:
    assert "healthy" in expmgr(root, "ls") and len(json.loads(expmgr(root, "ls", "--json"))) == 2
    assert "Latest: " in expmgr(root, "show", run.path)
    assert json.loads(report.to_json(report.full_report(run)))["steps_lost"] >= 0
    assert "</html>" in history_page(run) and 0 <= run.goodput <= 1
    assert all(attempt.started <= attempt.ended for attempt in run.attempts)
    numbers = [attempt.number for attempt in run.attempts]
    views = [run_view(run, "page", dict.fromkeys(numbers, "page"), Family(), totals_from=0)]
    views += [
        attempt_view(run, attempt, files.owner, "id") for attempt, files in zip(run.attempts, run.files, strict=True)
    ]
    samples = [*UnsentMetrics(run.storage).read(numbers, {}), *(sample for view in views for sample in view.samples)]
    assert all(0 <= sample.timestamp < 2**63 and abs(sample.step) <= 2**63 for sample in samples)
    assert all(isinstance(text, str) for view in views for text in (view.tags | view.params).values())
    assert all(view.describe(8000) for view in views)
    assert all(isinstance(point.step, int) for curve in run.metrics().values() for point in curve)


def resume(original: ScriptedRun, root: Path, world_size: int = 1, **changes: object) -> str:
    """A launch up to its first step. Returns the checkpoint that it goes on from."""
    spec = replace(original.spec_with(**changes), root=open_storage(root))
    record = claim.ensure_run(spec, None)
    with mock.patch.object(ownership, "LEASE_SECONDS", -1):  # the last owner has been silent for long enough
        owner = Owner(original.clock.now, "node-2", 1, world_size=world_size)
        number = claim.claim(spec, owner, patience=0, check_notice=lambda: None)
    run, attempt = open_folder(spec.storage.url), ActiveAttempt(spec, record.uid, number)
    with ExitStack() as copies:
        copies.callback(attempt.close)
        point, _ = claim.choose_resume_point(spec, run, attempt, copies)
    assert run.record.uid == original.record.uid
    saves = [line["seconds"] for files in run.files for line in history.events(files, "checkpoint")]
    interval = cadence.young_daly_interval(max(saves, default=0), cadence.seconds_between_losses(run.attempts, 0))
    assert cadence.SHORTEST_INTERVAL <= interval <= cadence.LONGEST_INTERVAL
    assert read_launch(run) is None
    assert all(isinstance(value, int | float) for value in resolution.final_metrics(run).values())
    return point.manifest.name


@pytest.mark.slow
@settings(max_examples=EXAMPLES, phases=[Phase.generate])  # a seed does not shrink
@given(st.randoms(use_true_random=True), st.integers(1, 7))
def test_no_damage_stops_a_reader_or_a_launch(original, random, count):
    with tempfile.TemporaryDirectory() as scratch, mock.patch("os.fsync"):
        root = Path(scratch)
        folder = copy_of(original, root)
        files = [path for path in sorted(folder.rglob("*")) if path.suffix in (".json", ".jsonl", ".yaml")]
        chosen = random.sample([path for path in files if path.parent.name != BEST], count)
        # Of two files that vouch for each other, one is left.
        for one, other in (("config.yaml", "owner.json"), ("config.yaml", "run.json"), ("accepts.json", "events")):
            if any(path.name == one for path in chosen):
                chosen = [path for path in chosen if other not in path.parts]
        for path in chosen:
            mutate(path, random)
        if is_of_a_newer_format(folder):
            assert "healthy" in expmgr(root, "ls", statuses=(1,))
            return
        if folder / "run.json" in chosen and is_refused(folder):
            (folder / "run.json").unlink()  # as the refusal says
        intact = folder / "checkpoints" / NEWEST / "manifest.json" not in chosen
        if (folder / "run.json").exists():
            read_everything(root, open_folder(folder))
            verified = json.loads(expmgr(root, "verify", str(folder), "--json", statuses=(0, 1)))
            assert verified["resume_from"] == NEWEST or not intact
        assert resume(original, root) == NEWEST or not intact
        assert (folder / "checkpoints" / BEST / "state.ckpt").exists()


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        (ACCEPTS, NEWEST, NEWEST.replace("8", "9")),
        (ACCEPTS, BEST, "x"),
        (OWNER, '"model.lr"', '"model.lx"'),
        (OWNER, '"trainer.max_steps": 20', '"trainer.max_steps": [20]'),
        (OWNER, '"world_size": 1', '"world_size": 7'),
        (OWNER, '"settings": {', '"settings": null, "x": {'),
        (OWNER, '"checkpoint.keep.monitor"', '"checkpoint.keep.monitos"'),
        ("run.json", "{", ""),
    ],
)
def test_damage_that_could_pass_for_a_fact_is_outvoted(original, tmp_path, file, old, new):
    path = copy_of(original, tmp_path) / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    assert open_folder(tmp_path / original.spec.label).best_checkpoint.name == BEST
    assert resume(original, tmp_path) == NEWEST


def test_a_real_change_is_still_refused_beside_damage(original, tmp_path):
    owner = copy_of(original, tmp_path) / OWNER
    owner.write_text(owner.read_text().replace('"model.lr"', '"model.lx"'))
    with pytest.raises(ExpmgrError, match="trained with another config"):
        resume(original, tmp_path, model={"lr": 0.5})
    with pytest.raises(ExpmgrError, match="world size 1 and this launch has 2"):
        resume(original, tmp_path, world_size=2)
    assert resume(original, tmp_path, trainer={"max_steps": 30}) == NEWEST


def test_another_uid_in_the_run_record_is_refused_and_the_fix_that_it_names_loses_nothing(original, tmp_path):
    record, uid = copy_of(original, tmp_path) / "run.json", original.record.uid
    record.write_text(record.read_text().replace(uid, "01"[uid[0] == "0"] + uid[1:]))
    with pytest.raises(ExpmgrError, match=r"run\.json .* Delete that one file"):
        resume(original, tmp_path)
    with ExitStack() as copies:
        spec = RunSpec.of({}, {}, default_root=str(tmp_path), default_name="fork")
        assert open_origin(f"{record.parent}/checkpoints/{NEWEST}", "all", spec, copies)[0].step == 8
    record.unlink()
    assert resume(original, tmp_path) == NEWEST


def test_a_damaged_line_is_skipped_and_costs_no_checkpoint(original, tmp_path):
    events = copy_of(original, tmp_path) / "attempts/0001/events/000001.jsonl"
    events.write_text(events.read_text().replace('"seconds":0.1', '"seconds":"x"'))
    assert open_folder(tmp_path / original.spec.label).best_checkpoint.name == BEST
    assert resume(original, tmp_path) == NEWEST


def test_a_clock_that_was_set_back_leaves_the_time_trained(tmp_path):
    run = ScriptedRun(tmp_path)
    attempt = run.launch().train(5)
    run.clock.now -= 7200
    attempt.train(10).preempt()
    (ended,) = run.open().attempts
    assert (ended.outcome, ended.ended - ended.started) == ("preempted", 10)


def test_a_folder_in_the_place_of_the_next_claim_is_named(original, tmp_path):
    (copy_of(original, tmp_path) / "attempts/0004/owner.json").mkdir(parents=True)
    with pytest.raises(ExpmgrError, match="attempts/0004 is in the way"):
        resume(original, tmp_path)
