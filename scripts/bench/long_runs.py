"""Work that must not grow with a run's age, and the requests of a resume from a bucket."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from expmgr.runs.format.journal import RECAP_FILE, RecapWriter
from expmgr.runs.format.records import attempt_folder
from expmgr.storage import Storage, open_storage
from expmgr.tracking.projection import Projection
from scripts.bench.disk import timed
from scripts.bench.table import Results
from tests.helpers.faulty_proxy import faulty_proxy
from tests.helpers.harness import Lab
from tests.helpers.mlflow_stores import new_database
from tests.helpers.scripted_runs import ScriptedRun, expmgr, repeat_attempt
from tests.helpers.servers import running_s3

ATTEMPTS, MILESTONES, SEGMENTS, SAVES = 1000, 1500, (10, 3000), (10, 1000)


def milestones(results: Results, scratch: Path, rounds: int) -> None:
    attempts = {kept: ScriptedRun(scratch / str(kept)).launch() for kept in (3, MILESTONES)}
    for kept, attempt in attempts.items():
        for step in range(1, kept + 1):
            attempt.train(step).save(milestone=True)
    rows = {
        f"expmgr, {kept} milestones kept": lambda each=each: 1000 * timed(each.train(each.step + 1).save)
        for kept, each in attempts.items()
    }
    results.interleave("Committing a tiny checkpoint, with retention", "ms", 10 * rounds, rows)
    for attempt in attempts.values():
        attempt.finish()


def requests(results: Results, scratch: Path, rounds: int) -> None:
    if not shutil.which("minio"):
        print("Skipping the S3 rows: minio is not on PATH.")
        return
    with running_s3(scratch) as server, faulty_proxy(server.port) as proxy, Lab(scratch) as lab:
        os.environ.update(server.environment)
        through, root = {"AWS_ENDPOINT_URL": proxy.endpoint}, f"{server.new_bucket()}/runs"

        def counted(work) -> int:
            proxy.requests.clear()
            work()
            return len(proxy.requests)

        def launch(step: int) -> None:
            job = (f"run.root={root}", "trainer.max_epochs=100")
            lab.train(*job, trouble=f"step:{step}=SIGTERM", expect=75, env=through)

        launch(1)
        repeat_attempt(path := lab.run(root).path, ATTEMPTS)
        _copy_recap(path)
        rows = {"the first launch, with no summary yet": [counted(lambda: launch(3))]}
        rows["a launch"] = [counted(lambda n=n: launch(5 + 2 * n)) for n in range(rounds)]
        rows["show"] = [counted(lambda: expmgr("show", path, **through))]
        results.add(f"S3 requests after {ATTEMPTS} attempts", "requests", rows)

        shows = {}
        for saves in SAVES:
            attempt = (run := ScriptedRun(f"{root}/saves{saves}")).launch()
            for step in range(1, saves + 1):
                attempt.train(step).save()
            attempt.vanish()
            shows[f"{saves} checkpoints"] = [counted(lambda run=run: expmgr("show", run.url, **through))]
        run.spec.storage.delete(f"{attempt_folder(1)}/{RECAP_FILE}")
        shows["the same without its recap"] = [counted(lambda: expmgr("show", run.url, **through))]
        results.add("S3 requests for show, on one attempt that was lost", "requests", shows)

        polls = {}
        for segments in SEGMENTS:
            run = ScriptedRun(f"{root}/{segments}")
            attempt = run.launch(live=True)
            attempt.writer._closing.set()
            _age(run.url, segments)
            os.environ.update(through)
            projection = Projection(run.url, new_database(scratch / f"mlflow{segments}"), thorough=False)
            projection.publish()
            polls[f"a journal of {segments} objects"] = samples = []
            for _ in range(rounds):
                attempt.train(attempt.step + 1).writer.journal.sync()
                samples.append(counted(projection.publish))
            attempt.finish()
            os.environ.update(server.environment)
        results.add("S3 requests for a poll of the publisher", "requests", polls)


def _copy_recap(url: str) -> None:
    """Give each repeated attempt the recap that it would have written as it ended."""
    run = open_storage(url)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: _write_recap(run.child(attempt_folder(number))), range(2, ATTEMPTS + 1)))


def _write_recap(attempt: Storage) -> None:
    writer = RecapWriter(attempt)
    for number, name in enumerate(sorted(attempt.files("events")), 1):
        writer.add_events(number, attempt.read(f"events/{name}"))
    writer.write_if_due(has_ended=True)


def _age(url: str, segments: int) -> None:
    """A running attempt adds one every 15 s."""
    run, line = open_storage(url), json.dumps({"time": 1.0, "step": 0}).encode() + b"\n"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: run.write(f"attempts/0001/metrics/{n + 1:06d}.jsonl", line), range(segments)))
