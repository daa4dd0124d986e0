"""Real training with MLflow on."""

import signal

import psutil
import pytest

from tests.helpers import toy
from tests.helpers.faulty_proxy import faulty_proxy
from tests.helpers.harness import PATIENCE, assert_same_run, curves
from tests.helpers.mlflow_stores import EDITED, all_shown, client_of, default_store, new_database, publishers_in, shown
from tests.helpers.scripted_runs import expmgr, expmgr_json
from tests.helpers.servers import eventually, free_port, has_ended

ON = "mlflow.enabled=true"


@pytest.mark.slow
def test_a_preempted_and_a_killed_attempt_are_one_run_in_the_default_store(lab, undisturbed):
    uri, settings = default_store(lab.folder), (ON, "checkpoint.every_steps=3", "checkpoint.background=false")
    lab.train(*settings, trouble="step:3=SIGTERM", expect=75)
    lab.train(*settings, trouble="step:8=SIGKILL", expect=-signal.SIGKILL)
    last = lab.start(*settings, trouble="step:10=hold").wait_for("holding")

    def statuses() -> list[str]:
        return [each.status for parent in all_shown(uri, "tiny") for each in (parent, *parent.attempts)]

    eventually(lambda: statuses() == ["RUNNING", "KILLED", "KILLED", "RUNNING"], "the live run", PATIENCE, every=0.5)
    (lab.folder / "go").touch()
    assert "MLflow" not in last.wait(0).output

    run, parent = lab.run(), shown(uri, "tiny")
    assert (parent.name, parent.status, parent.params["model.lr"]) == (run.id, "FINISHED", "0.01")
    expected = curves(undisturbed())
    assert expected and {name: parent.curve(name) for name in expected} == expected
    saved = {checkpoint.step: checkpoint.name for checkpoint in run.lineage}
    facts = ("outcome", "notice", "steps_lost", "resumed_from")
    assert [tuple(child.tags.get(f"expmgr.{fact}") for fact in facts) for child in parent.attempts] == [
        ("preempted", "SIGTERM", "0", None),
        ("lost", None, "2", saved[4]),
        ("finished", None, "0", saved[6]),
    ]
    assert [parent.curve(f"system/{name}")[-1] for name in ("preemptions", "steps_lost")] == [(3, 1), (3, 2)]


@pytest.mark.slow
def test_a_server_that_hangs_or_is_down_costs_a_warning_and_nothing_else(lab, undisturbed):
    patient = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "3600", "no_proxy": "127.0.0.1"}
    with faulty_proxy(free_port()) as proxy:
        stall = proxy.inject("stall")
        hung = lab.start(ON, f"mlflow.tracking_uri={proxy.endpoint}", trouble="step:2=hold,step:5=SIGTERM", env=patient)
        assert stall.struck.wait(PATIENCE)
        (lab.folder / "go").touch()
        hung.wait(75)
    assert lab.run().latest_checkpoint.step == 6
    down = lab.train(ON, f"mlflow.tracking_uri='http://me:hunter2@127.0.0.1:{free_port()}'", env=patient, expect=0)
    for publisher in publishers_in(lab.folder):  # they would go on trying for minutes
        publisher.kill()

    assert [launch.output.count("expmgr sync") for launch in (hung, down)] == [1, 1]
    assert "hunter2" not in down.output
    assert not [path for path in lab.folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert_same_run(lab.run(), undisturbed())
    uri = new_database(lab.folder)
    expmgr("sync", cwd=lab.folder, MLFLOW_TRACKING_URI=uri)
    assert [child.status for child in shown(uri, "tiny").attempts] == ["KILLED", "FINISHED"]


@pytest.mark.slow
def test_where_the_publisher_would_end_with_the_job_a_refusal_has_arrived_by_the_exit(lab):
    uri, in_a_pod = new_database(lab.folder), {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    toy.train(lab.folder / "runs", id="mine")
    (lab.folder / "edited.py").write_text(EDITED)
    lab.python("edited.py", uri, "mine", env=in_a_pod).wait(1)
    assert "on_mismatch=warn" in shown(uri, "test").tags["expmgr.refusal"]


@pytest.mark.slow
def test_a_run_is_pruned_and_stopped_from_outside_and_goes_on(lab):
    endless = "trainer.max_epochs=100000", "checkpoint.every_steps=2", "checkpoint.keep.last=4", "model.pause=0.02"
    launch = lab.start(*endless)
    eventually(lambda: any(len(run.checkpoints) >= 4 for run in lab.runs()), "four checkpoints", PATIENCE)
    run = lab.run()
    assert expmgr_json("prune", run.id, "--keep-last", 1, cwd=lab.folder)["removed"]
    stopped = expmgr_json("stop", run.id, "--wait", cwd=lab.folder)
    launch.wait(130)
    assert (stopped["outcome"], stopped["step"]) == ("interrupted", lab.run().latest_checkpoint.step)

    lab.train(*endless, trouble=f"step:{stopped['step'] + 1}=SIGTERM", expect=75)
    first, second = lab.run().attempts
    assert (first.notice, first.warnings, second.first_step, second.skipped) == ("expmgr stop", [], stopped["step"], {})
    assert expmgr_json("verify", run.id, cwd=lab.folder)["ok"]


@pytest.mark.slow
def test_a_sweep_has_one_publisher_and_every_job_reaches_mlflow(lab):
    uri = default_store(lab.folder)
    sweep = lab.start("-m", ON, "model.lr=0.1,0.2,0.3,0.4", trouble="fit_end=hold")
    sweep.wait_for("holding")
    (publisher,) = psutil.Process(sweep.pid).children()
    (lab.folder / "go").touch()
    sweep.wait_for("#3 :")
    assert psutil.Process(sweep.pid).children() == [publisher]
    assert "MLflow" not in sweep.wait(0).output and has_ended(publisher)
    assert [run.status for run in all_shown(uri, "tiny")] == ["FINISHED"] * 4


@pytest.mark.slow
def test_jobs_that_fail_at_once_all_reach_mlflow(lab):
    uri = default_store(lab.folder)
    broken = "model._target_=tests.helpers.tiny.Broken"
    assert "MLflow" not in lab.train("-m", ON, broken, "model.lr=0.1,0.2,0.3,0.4", expect=1).output
    assert [run.status for run in all_shown(uri, "tiny")] == ["FAILED"] * 4


LOGS_A_MODEL = """
import sys, time, mlflow, torch, expmgr
class Double(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input):
        return 2 * model_input
mlflow.enable_system_metrics_logging()
mlflow.set_system_metrics_sampling_interval(1)
manager = expmgr.ExperimentManager("own", mlflow={"tracking_uri": sys.argv[1]})
with manager.loop(model=torch.nn.Linear(1, 1)) as loop:
    while loop.global_step < 2:
        loop.step(loss=1.0)
    info = mlflow.pyfunc.log_model(name="model", python_model=Double(), pip_requirements=[])
    assert mlflow.active_run() is None
    while "system/cpu_utilization_percentage" not in mlflow.get_run(info.run_id).data.metrics:
        time.sleep(0.1)
"""


@pytest.mark.slow
def test_a_model_and_the_system_metrics_belong_to_the_run(lab):
    uri = new_database(lab.folder / "store")
    (lab.folder / "script.py").write_text(LOGS_A_MODEL)
    lab.python("script.py", uri).wait(0)
    run = shown(uri, "own")
    (model,) = client_of(uri).search_logged_models([run.experiment])
    assert (model.source_run_id, run.status) == (run.id, "FINISHED")
    assert not (lab.folder / "mlflow.db").exists() and not all_shown(uri, "Default")


@pytest.mark.slow
def test_another_config_under_a_given_id_is_shown_as_refused(lab):
    uri = default_store(lab.folder)
    lab.train("run.id=mine", trouble="step:3=SIGTERM", expect=75)
    lab.train(ON, "run.id=mine", "model.lr=0.5", expect=1)
    eventually(lambda: not publishers_in(lab.folder), "the delivery")
    run = shown(uri, "tiny")
    assert run.tags["expmgr.state"] == "refused" and "model.lr: 0.01 -> 0.5" in run.tags["expmgr.refusal"]
    assert len(lab.run().attempts) == 1
