import re

import pytest

from expmgr.runs.folder import open_folder
from expmgr.tracking.views import run_name
from tests.helpers.harness import TINY, assert_same_run

MONITOR = "checkpoint.keep.monitor=val_loss"


def by_rate(lab):
    return {open_folder(run.path).record.identity["model.lr"]: run for run in lab.runs()}


@pytest.mark.slow
def test_a_notice_ends_the_sweep_and_any_order_resumes_it(lab, undisturbed):
    lab.train("model.lr=0.02", expect=0)
    lab.train("-m", "model.lr=0.02,0.01,0.03", "seed=0", trouble="step:4=SIGTERM", expect=75)
    assert {rate: run.state for rate, run in by_rate(lab).items()} == {0.02: "finished", 0.01: "preempted"}
    lab.train("seed=0", "-m", "model.lr=0.03,0.01,0.02", expect=0)

    runs = by_rate(lab)
    assert {rate: len(run.attempts) for rate, run in runs.items()} == {0.02: 1, 0.01: 2, 0.03: 1}
    assert_same_run(runs[0.01], undisturbed())
    (label,) = {files.owner.sweep for rate in (0.01, 0.03) for files in open_folder(runs[rate].path).files}
    assert re.fullmatch(r"tiny-[0-9a-f]{8}", label)


@pytest.mark.slow
def test_a_notice_as_a_job_finishes_starts_no_other(lab):
    lab.train("-m", "model.lr=0.01,0.02", trouble="fit_end=SIGTERM", expect=75)
    assert lab.run().state == "finished"


def test_a_failed_job_does_not_stop_the_others(lab):
    lab.train("-m", "model.lr=0.01,0.02", trouble="step:4=raise", expect=1)
    assert {rate: run.state for rate, run in by_rate(lab).items()} == {0.01: "failed", 0.02: "finished"}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_that_diverges_fails_by_itself(lab, ranks):
    lab.train("-m", "model.lr=0.01,1e30,0.02", f"trainer.devices={ranks}", expect=1)
    states = {rate: run.state for rate, run in by_rate(lab).items()}
    assert states == {0.01: "finished", 1e30: "failed", 0.02: "finished"}


@pytest.mark.slow
def test_a_search_goes_on_past_trials_that_diverge_and_fails_if_all_do(lab):
    search = ["-m", "hydra/sweeper=seeded_optuna", "hydra.sweeper.n_trials=6", MONITOR, "trainer.max_epochs=1"]
    output = lab.train(*search, "model.lr=choice(1e30,0.01)", expect=0).output
    runs = by_rate(lab)
    assert (runs[1e30].state, runs[0.01].state) == ("failed", "finished")
    assert f"Best value: {runs[0.01].metrics()['val_loss'][-1].value}" in output
    assert "no trial of the search has a finite" in lab.train(*search, "model.lr=choice(1e30,1e31)", expect=1).output


@pytest.mark.slow
def test_jobs_that_would_share_an_id_are_refused_and_a_repeat_is_not(lab):
    refused = lab.train("-m", "checkpoint.every_steps=5,6", expect=1)
    assert "checkpoint.every_steps: the jobs with 5 and 6 would share run" in refused.output
    assert lab.train("-m", "model.lr=0.02,0.02", expect=0).output.count("already finished") == 1
    lab.train("-m", "checkpoint.every_steps=5,6", "run.tag=${checkpoint.every_steps}", expect=0)
    assert len(lab.runs()) == 4


@pytest.mark.slow
def test_an_optuna_search_resumes_to_the_same_trials_and_result(lab):
    search = ["-m", "hydra/sweeper=seeded_optuna", "hydra.sweeper.n_trials=4", "model.lr=interval(0.001,0.1)", MONITOR]
    search += ["hydra.sweeper.sampler.n_startup_trials=2", "trainer.max_epochs=1"]
    undisturbed = lab.train(*search, "run.root=undisturbed", expect=0).output
    lab.train(*search, trouble="fit_end=SIGTERM", expect=75)
    lab.train(*search, trouble="step:2=SIGTERM", expect=75)
    resumed = lab.train(*search, expect=0).output

    assert {run.id for run in lab.runs()} == {run.id for run in lab.runs("undisturbed")}
    assert sorted(len(run.attempts) for run in lab.runs()) == [1, 1, 1, 2]
    best = min(run.metrics()["val_loss"][-1].value for run in lab.runs())
    assert f"Best value: {best}" in resumed
    assert f"Best value: {best}" in undisturbed


WATCHED = """
import logging, os, signal, threading, psutil
from expmgr import train
from expmgr.launch import app

def snapshot():
    threads = sorted(thread.name for thread in threading.enumerate() if thread.name != "QueueFeederThread")
    handlers = [repr(signal.getsignal(number)).split(" at ")[0] for number in (signal.SIGTERM, signal.SIGINT)]
    loggers = len(logging.root.handlers), logging.getLogRecordFactory()
    return threads, handlers, loggers, psutil.Process().children(), [name for name in os.environ if "MLFLOW" in name]

def watched(config, run_job=app.run_job):
    run_job(config)
    print("after a job", snapshot()[::2], snapshot()[3])

app.run_job = watched
before = snapshot()
train.main()
print("before the sweep", before[::2], before[3])
assert snapshot()[1] == before[1]
"""


@pytest.mark.slow
def test_nothing_leaks_from_job_to_job(lab):
    (lab.folder / "watched.py").write_text(WATCHED)
    sweep = ["-m", "model.lr=0.01,0.02", "data.num_workers=1", "+data.persistent=true", "mlflow.enabled=true"]
    output = lab.python("watched.py", *TINY, *sweep, "trainer.max_epochs=1").wait(expect=0).output
    first, second = re.findall("after a job (.*)", re.sub(r"status='[\w-]+'", "", output))
    assert first == second
    assert first.startswith("(['MainThread', 'expmgr-publisher'], ")  # which the jobs share
    assert first.count("psutil.Process") == 1


@pytest.mark.slow
def test_a_job_is_named_for_what_its_sweep_varies(lab):
    lab.train("-m", "model.lr=0.1,0.001", "trainer.max_epochs=1", expect=0)
    lab.train("-m", "model.lr=0.3,0.4", "trainer.max_epochs=1", "run.id=mine${model.lr}", "run.root=named", expect=0)
    names = [run_name(open_folder(run.path)) for run in (*lab.runs(), *lab.runs("named"))]
    assert sorted(name[:-8] for name in names[:2]) == ["lr=0.001 · ", "lr=0.1 · "]
    assert names[2:] == ["mine0.3", "mine0.4"]


@pytest.mark.slow
def test_submitits_job_files_are_private(lab):
    secret = "Zq9f8e7d6c5b4a3928"
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.submitit_folder=shared/%j", "trainer.max_steps=1"]
    lab.train("-m", *launcher, f"mlflow.tracking_uri='postgresql://me:{secret}@127.0.0.1:9/db'", expect=0)
    files = [path for path in lab.folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    (private,) = (lab.folder / "shared").iterdir()
    assert files and all(path.is_relative_to(private) for path in files) and private.stat().st_mode & 0o077 == 0
