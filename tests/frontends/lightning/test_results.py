"""What a script measures and logs beside training reaches the run and MLflow, once."""

import csv
import json
from pathlib import Path
from unittest import mock

import lightning
import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import expmgr
from expmgr.storage import open_storage
from tests.helpers import tiny
from tests.helpers.harness import curves
from tests.helpers.in_process import attempt, plain
from tests.helpers.mlflow_stores import all_shown, artifacts, client_of, new_database, shown

BEST = {"keep": {"monitor": "val_loss", "mode": "max"}}  # an early one, since the loss falls
SCRIPT = """
import os, lightning, expmgr
from tests.helpers import tiny

class Notes(lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        import mlflow

        open("note.txt", "w").write(f"epoch {trainer.current_epoch}")
        mlflow.log_artifact("note.txt", "plain")
        mlflow.log_text("mine", "config.yaml")
        mlflow.log_text("mine too", "plain/history.html")
        os.makedirs("folder", exist_ok=True)
        open("folder/lineage.json", "w").write("[]")
        mlflow.log_artifacts("folder")
        mlflow.log_param("epoch", trainer.current_epoch)
        mlflow.log_params({"step": trainer.global_step, "same": 1})
        module.logger.experiment.log_text(module.logger.run_id, f"epoch {trainer.current_epoch}", "last.txt")

    def on_test_end(self, trainer, module):
        module.logger.experiment.log_dict(None, {"tested": True}, "test/report.json")

checkpoint = expmgr.CheckpointCallback("demo", id="one", seed=1)
trainer = lightning.Trainer(
    max_epochs=2, logger=False, enable_checkpointing=False, callbacks=[checkpoint, expmgr.PreemptionCallback(), Notes()]
)
model, data = tiny.Model(), tiny.Data()
trainer.fit(model, datamodule=data)
trainer.test(model, datamodule=data)
print("published as", checkpoint.run.mlflow_run_id)
"""


def launch(root, **sections):
    manager = expmgr.ExperimentManager(root=root, seed=1, mlflow={"enabled": False}, checkpoint=BEST, **sections)
    return manager, manager.trainer(max_epochs=3, accelerator="cpu"), tiny.Model(), tiny.Data()


def test_results_stand_at_the_step_of_their_weights_however_often_it_is_launched(any_root):
    for _ in range(2):
        manager, trainer, model, data = launch(any_root)
        trainer.test(model, datamodule=data)  # of weights that are no run's
        manager.fit(trainer, model, datamodule=data)
        (last,) = trainer.test(model, datamodule=data)
        (checked,) = trainer.validate(model, datamodule=data)
        (best,) = trainer.test(model, datamodule=data, ckpt_path="best")
        trainer.test(model, datamodule=data)  # the model still holds the best weights
    run, step = manager.run, manager.run.best_checkpoint.step
    assert step < 24 and curves(run)["test_loss"] == [(step, best["test_loss"]), (24, last["test_loss"])]
    assert [step for step, _ in curves(run)["val_loss"]] == [7, 15, 23, 24]
    assert curves(run)["val_loss"][-1][1] == checked["val_loss"]


def test_the_first_result_stands_and_a_new_metric_is_added(tmp_path, caplog):
    for shift in (0, 1):
        manager, trainer, model, data = launch(tmp_path)
        model.test_step = lambda *_, m=model, s=shift: m.log_dict({"score": 1.0 + s, f"new{s}": 5.0}, batch_size=1)
        manager.fit(trainer, model, datamodule=data)
        trainer.test(model, datamodule=data)
    assert [curves(manager.run)[name] for name in ("score", "new0", "new1")] == [[(24, 1.0)], [(24, 5.0)], [(24, 5.0)]]
    assert "score is 2 now, and the run keeps the 1 of an earlier launch" in caplog.text


def test_only_the_run_s_own_weights_are_recorded(tmp_path, monkeypatch, caplog):
    manager, trainer, model, data = launch(tmp_path / "runs")
    manager.fit(trainer, model, datamodule=data)
    trainer.save_checkpoint(tmp_path / "elsewhere.ckpt")
    trainer.test(model, datamodule=data, ckpt_path=tmp_path / "elsewhere.ckpt")
    trainer.test(model, datamodule=data)
    trainer.test(tiny.Model(), datamodule=data)
    assert "test_loss" not in curves(manager.run)
    (best,) = trainer.test(tiny.Model.load_from_checkpoint(manager.best_checkpoint), datamodule=data)
    assert curves(manager.run)["test_loss"] == [(manager.run.best_checkpoint.step, best["test_loss"])]

    monkeypatch.setattr(type(open_storage(tmp_path)), "write", mock.Mock(side_effect=PermissionError("read-only")))
    assert trainer.test(model, datamodule=data, ckpt_path="last") and "could not be stored" in caplog.text


def test_another_run_s_rows_in_the_same_table_hide_nothing(tmp_path):
    def options():
        return {"logger": lightning.pytorch.loggers.CSVLogger(tmp_path, version="shared")}

    attempt(tmp_path / "a", plain(), **options())
    with pytest.raises(expmgr.Preempted):
        attempt(tmp_path / "b", plain(), "step:2=SIGTERM", **options())
    attempt(tmp_path / "b", plain(), **options())
    rows = csv.DictReader(next(tmp_path.rglob("metrics.csv")).open())
    assert [int(row["step"]) for row in rows if row["loss_step"]] == 2 * [*range(24)]


def test_a_later_test_of_a_checkpoint_finds_its_run(tmp_path):
    manager, trainer, model, data = launch(tmp_path)
    manager.fit(trainer, model, datamodule=data)
    other = lightning.Trainer(
        logger=False, callbacks=[expmgr.CheckpointCallback(root=tmp_path, mlflow={"enabled": False})]
    )
    (result,) = other.test(tiny.Model(), datamodule=data, ckpt_path=manager.best_checkpoint)
    assert curves(manager.run)["test_loss"] == [(manager.run.best_checkpoint.step, result["test_loss"])]


@pytest.mark.slow
def test_run_test_tests_once_and_also_a_run_that_had_finished(lab):
    job = ("checkpoint.keep.monitor=val_loss", "checkpoint.keep.mode=max")
    lab.train(*job, expect=0)
    for weights in ("best", "last"):
        assert "test_loss" in lab.train(*job, f"run.test={weights}", expect=0).output
    assert "test_loss" not in lab.train(*job, "run.test=best", trouble="build=raise", expect=0).output
    assert [step for step, _ in curves(lab.run())["test_loss"]] == [lab.run().best_checkpoint.step, 12]


def test_what_a_loop_logs_after_its_block_is_a_result(tmp_path):
    for _ in range(2):
        manager = expmgr.ExperimentManager(root=tmp_path, mlflow={"enabled": False})
        with manager.loop(model=torch.nn.Linear(1, 1)) as loop:
            for _ in loop.epochs(3):
                loop.step()
        loop.log(accuracy=torch.tensor(0.5))
    assert curves(manager.run) == {"accuracy": [(3, 0.5)]}


def test_figures_and_files_land_in_the_run(tmp_path, caplog):
    from matplotlib.figure import Figure

    (tmp_path / "folder/deep").mkdir(parents=True)
    (tmp_path / "folder/deep/a.txt").write_text("a")

    class Draws(tiny.Model):
        def on_train_end(self):
            files = self.logger.experiment
            files.log_artifact(self.logger.run_id, tmp_path / "folder")
            files.log_figure(run_id=None, figure=Figure(), artifact_file="plots/empty.svg")
            files.add_figure("figure", Figure(), global_step=3)
            files.add_images("batch", torch.ones(2, 3, 4, 5), 7)
            files.add_image("grey", np.full((4, 5), 9, np.uint8), dataformats="HW")
            files.add_scalar("by_hand", 2.0, 24)
            self.logger.log_image("samples", [torch.zeros(1, 4, 5)], step=1)
            files.log_metric("as for Comet", 1.0, step=1)
            files.add_histogram("weights", torch.ones(3))
            with pytest.raises(expmgr.ExpmgrError, match="leads out of the run's artifacts"):
                files.log_text(None, "x", "../run.json")

    run = attempt(tmp_path / "runs", lambda: (Draws(), {"datamodule": tiny.Data()}))
    stored = Path(run.path, "artifacts")
    assert {str(path.relative_to(stored)) for path in stored.rglob("*.*")} == {
        *("folder/deep/a.txt", "plots/empty.svg", "figure/step-000000003.png", "batch/step-000000007.png"),
        *("grey.png", "samples/step-000000001.png"),
    }
    assert np.array_equal(Image.open(stored / "batch/step-000000007.png"), np.full((4, 10, 3), 255))
    assert np.array_equal(Image.open(stored / "grey.png"), np.full((4, 5), 9))
    assert curves(run)["by_hand"] == [(24, 2.0)] and "experiment.add_histogram is not stored" in caplog.text


@pytest.mark.slow
def test_everything_reaches_one_mlflow_run(lab):
    uri = new_database(lab.folder)
    (lab.folder / "train.py").write_text(SCRIPT)
    lab.python("train.py", trouble="step:10=SIGTERM").wait(expect=75)
    assert shown(uri).status == "KILLED"
    printed = [lab.python("train.py").wait(expect=0).output for _ in range(2)]

    run = shown(uri)
    assert all(f"published as {run.id}" in output for output in printed) and not all_shown(uri, "Default")
    assert (run.status, run.curve("test_loss")) == ("FINISHED", curves(lab.run())["test_loss"])
    assert [run.params[key] for key in ("epoch", "step", "same")] == ["0", "8", "1"]
    files = artifacts(uri, run.id)
    assert (files["plain/note.txt"], files["last.txt"]) == ("epoch 1", "epoch 1")
    assert json.loads(files["test/report.json"]) == {"tested": True}
    assert (files["config.yaml"], files["lineage.json"], files["plain/history.html"]) == ("mine", "[]", "mine too")
    assert "<html" in files["history.html"]
    assert len(client_of(uri).search_runs([run.experiment])) == 3


@pytest.mark.slow
def test_csv_and_tensorboard_show_a_step_that_is_trained_again_once(lab, undisturbed):
    job = ("+loggers=[csv,tensorboard]", "checkpoint.every_steps=3", "checkpoint.background=false")
    lab.train(*job, trouble="step:5=SIGKILL", expect=-9)
    lab.train(*job, trouble="step:8=SIGKILL", expect=-9)
    lab.train(*job, expect=0)
    (table,) = lab.folder.rglob("metrics.csv")
    rows = list(csv.DictReader(table.open()))
    events = EventAccumulator(str(next(lab.folder.rglob("*tfevents*")).parent), purge_orphaned_data=False).Reload()
    for name in ("loss_step", "val_loss"):
        expected = curves(undisturbed())[name]
        assert [(int(row["step"]), float(row[name])) for row in rows if row[name]] == expected
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected
