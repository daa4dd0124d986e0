"""expmgr in a script or a Hydra app of the user's own."""

import argparse
import enum
import functools
import json
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

import expmgr
from expmgr.checkpoints.files import collector_paused
from expmgr.runs.identity.ids import run_id
from tests.helpers import tiny
from tests.helpers.harness import assert_same_run, final_state
from tests.helpers.in_process import after_stops, attempt, plain

pytestmark = pytest.mark.filterwarnings("ignore")

SCRIPT = """
import sys, torch, expmgr
from tests.helpers import tiny

manager = expmgr.ExperimentManager(name="mine", identity={"lr": 0.01}, root=sys.argv[1], mlflow={"enabled": False})
model = tiny.Model()
trainer = manager.trainer(max_epochs=2, accelerator="cpu", log_every_n_steps=1)
manager.fit(trainer, model, torch.utils.data.DataLoader(tiny.Samples(32), batch_size=4, shuffle=True))
print("after fit", model.layers[0].weight.sum().item(), trainer.global_step, trainer.callback_metrics["loss"])
"""

APP = """
import hydra, expmgr
from tests.helpers import tiny

@hydra.main(config_path=".", config_name="app", version_base="1.3")
def main(config):
    manager = expmgr.ExperimentManager.from_config(config)
    manager.fit(manager.trainer(), tiny.Model(lr=config.lr), datamodule=tiny.Data())

main()
"""


def test_a_script(lab):
    (lab.folder / "script.py").write_text(SCRIPT)
    last_line = lab.python("script.py", "undisturbed").wait(expect=0).output.splitlines()[-1]
    preempted = lab.python("script.py", "runs", trouble="step:4=SIGTERM").wait(expect=75).output
    assert "expmgr: New run mine/" in preempted
    assert "after fit" not in preempted
    assert last_line in lab.python("script.py", "runs").wait(expect=0).output
    assert_same_run(lab.run(), lab.run("undisturbed"))

    again = lab.python("script.py", "runs", trouble="step:1=raise").wait(expect=0).output
    assert "already finished" in again
    assert last_line in again
    assert len(lab.run().attempts) == 2


def test_an_app_with_its_own_hydra_main(lab):
    (lab.folder / "app.py").write_text(APP)
    config = "lr: 0.01\napi_key: hunter2222\ntrainer: {max_epochs: 1, accelerator: cpu}\nmlflow: {enabled: false}\n"
    (lab.folder / "app.yaml").write_text(config)
    lab.python(lab.folder / "app.py", trouble="step:4=SIGTERM").wait(expect=75)
    assert "Resuming" in lab.python(lab.folder / "app.py", "api_key=hunter3333").wait(expect=0).output
    assert "differs only in lr" in lab.python(lab.folder / "app.py", "lr=0.1").wait(expect=0).output
    dumps = list(lab.folder.glob("outputs/*/*/.hydra/*.yaml"))
    assert dumps
    assert not [dump for dump in dumps if "hunter" in dump.read_text()]


def manager_in(root, **options):
    return expmgr.ExperimentManager(root=root, **{"mlflow": {"enabled": False}, "seed": 0} | options)


def test_each_signals_earlier_handler_is_restored_and_never_called(tmp_path):
    called = []

    def mine(*_):
        called.append(True)

    earlier = signal.signal(signal.SIGTERM, mine)
    before = {number: signal.getsignal(number) for number in signal.Signals}
    try:
        after_stops(tmp_path, plain(), ["batch:2"])
        assert {number: signal.getsignal(number) for number in signal.Signals} == before
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert not called


def test_with_preemption_off_no_handler_is_touched_and_any_thread_will_do(tmp_path):
    during = []

    class Look(lightning.Callback):
        def on_train_batch_end(self, *_):
            during.append([signal.getsignal(number) for number in signal.Signals])

    off = {"preemption": {"enabled": False}}
    attempt(tmp_path / "a", plain(), callbacks=lambda: [Look()], settings=off)
    assert during[0] == [signal.getsignal(number) for number in signal.Signals]

    runs = []
    thread = threading.Thread(target=lambda: runs.append(attempt(tmp_path / "b", plain(), settings=off)))
    thread.start()
    thread.join()
    assert runs[0].state == "finished"


def test_the_trainers_arguments_and_the_scripts_seed_name_the_run(tmp_path):
    def id_of(seed=None, identity=None, **arguments):
        torch.seed() if seed is None else torch.manual_seed(seed)
        manager = manager_in(tmp_path, seed=None, identity=identity)
        manager.fit(manager.trainer(**{"max_steps": 1} | arguments), tiny.Model(), datamodule=tiny.Data())
        return manager.run.id

    first = id_of()
    assert first == id_of(seed=0) == id_of(log_every_n_steps=7, callbacks=[LearningRateMonitor()])
    assert len({first, id_of(seed=1), id_of(max_steps=2), id_of(identity={"lr": 1})}) == 4
    assert id_of(identity=argparse.Namespace(lr=np.float32(1))) == id_of(identity={"lr": 1})


def test_mistakes(tmp_path):
    with pytest.raises(expmgr.ExpmgrError, match=r"Did you mean checkpoint\.every_steps"):
        manager_in(tmp_path, checkpoint={"every_step": 1})
    with pytest.raises(expmgr.ExpmgrError, match=r"identity\.net: a ReLU cannot name a run"):
        manager_in(tmp_path, identity={"net": torch.nn.ReLU()})
    with pytest.raises(expmgr.ExpmgrError, match=r"Did you mean trainer\.max_epochs"):
        manager_in(tmp_path).trainer(max_epoch=1)
    with pytest.raises(expmgr.ExpmgrError, match=r"manager\.trainer\(\)"):
        manager_in(tmp_path).fit(lightning.Trainer(), tiny.Model())
    assert not list(tmp_path.iterdir())


def test_the_users_own_checkpoints_and_loggers_keep_working_and_the_best_is_one_call(tmp_path):
    def launch(ordered):
        manager = manager_in(tmp_path / "runs", checkpoint={"keep": {"monitor": "val_loss"}})
        own, table = ModelCheckpoint(monitor="val_loss", save_top_k=2), CSVLogger(tmp_path / "logs")
        trainer, model = manager.trainer(max_epochs=3, callbacks=[own], logger=table), tiny.Model()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TROUBLE", ordered)
            manager.fit(trainer, model, datamodule=tiny.Data())
        return manager, trainer, model, own, table

    with pytest.raises(expmgr.Preempted):
        launch("step:11=SIGTERM")
    manager, trainer, model, own, table = launch("")
    assert sorted(map(str, Path(own.dirpath).iterdir())) == sorted(own.best_k_models)
    assert trainer.loggers == [table]
    assert len(list((tmp_path / "logs/lightning_logs").iterdir())) == 1

    best = tiny.Model.load_from_checkpoint(manager.best_checkpoint, weights_only=True)
    torch.testing.assert_close(best.state_dict(), torch.load(own.best_model_path)["state_dict"], rtol=0, atol=0)
    assert trainer.validate(model, DataLoader(tiny.Samples(8), 4), ckpt_path=manager.best_checkpoint, verbose=False)


class Colour(enum.Enum):
    RED = "red"


class Configured(tiny.Model):
    def __init__(self, options, optimizer, folder, colour, activation):
        super().__init__()
        self.options, self.optimizer = options, optimizer

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters(), betas=self.options.betas)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: np.cos(epoch / 10))]


@pytest.mark.slow
def test_without_keep_objects_a_checkpoint_opens_safely_and_without_expmgr(tmp_path):
    def build():
        options, optimizer = OmegaConf.create({"betas": [0.8, 0.9]}), functools.partial(torch.optim.Adam, lr=0.01)
        model = Configured(options, optimizer, Path("data"), Colour.RED, torch.nn.ReLU())
        return model, {"datamodule": tiny.Data()}

    settings = {"checkpoint": {"keep_objects": False}}
    run = after_stops(tmp_path / "a", build, ["batch:10"], settings=settings)
    assert_same_run(run, attempt(tmp_path / "b", build, settings=settings))
    saved = final_state(run)["hyper_parameters"]
    assert saved["optimizer"] == {"_target_": "torch.optim.adam.Adam", "_partial_": True, "lr": 0.01}
    assert (saved["options"], saved["folder"], saved["colour"]) == ({"betas": [0.8, 0.9]}, "data", "red")
    load = "import sys, torch; torch.load(sys.argv[1], weights_only=True); assert 'expmgr' not in sys.modules"
    subprocess.run([sys.executable, "-c", load, run.checkpoints[0].path], check=True)


@pytest.mark.slow
def test_a_script_on_one_rank_imports_neither_hydra_nor_what_writes_shards(tmp_path):
    script = """
import sys, torch, expmgr
with expmgr.ExperimentManager(mlflow={"enabled": False}).loop(model=torch.nn.Linear(1, 1)) as loop:
    loop.step(loss=1.0)
assert not {"hydra", "torch.distributed.checkpoint"} & set(sys.modules)
"""
    (tmp_path / "script.py").write_text(script)
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)


class WholeConfig(tiny.Model):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.hparams_seen = config.lr, config.pause

    def on_train_start(self):
        assert Path(self.trainer.log_dir).name == "files"
        self.logger.experiment.add_text("a note", "for a logger that may be there")


def test_a_module_that_saves_its_whole_config_with_a_secret_in_it(tmp_path):
    def build():
        config = {"lr": 0.01, "pause": 0, "schedule": "step", "hub": {"credentials": {"key": "hunter2222"}}}
        return WholeConfig(OmegaConf.create(config)), {"datamodule": tiny.Data()}

    run = after_stops(tmp_path, build, ["batch:10"], callbacks=lambda: [ModelCheckpoint()])
    assert WholeConfig.load_from_checkpoint(run.latest_checkpoint.path, weights_only=True).hparams_seen == (0.01, 0)
    assert list(Path(run.path).glob("files/checkpoints/*.ckpt"))
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2222" in path.read_bytes()]


@pytest.mark.skipif(lightning.__version__ < "2.6", reason="this Lightning cannot validate by the clock")
def test_settings_that_go_by_the_clock_are_named(tmp_path):
    by_the_clock = {"max_time": {"hours": 1}, "val_check_interval": {"minutes": 5}}
    run = after_stops(tmp_path, plain(), ["batch:2"], max_epochs=1, **by_the_clock)
    for each in run.attempts:
        assert [reason.split()[0] for reason in each.inexact] == ["trainer.val_check_interval", "trainer.max_time"]
    assert (run.state, len(run.attempts)) == ("finished", 2)


def test_a_callback_that_runs_fits_of_its_own_is_refused(tmp_path):
    with pytest.raises(expmgr.ExpmgrError, match="Use Lightning's Tuner first"):
        attempt(tmp_path, plain(), callbacks=lambda: [lightning.pytorch.callbacks.LearningRateFinder()])
    assert not list(tmp_path.iterdir())


def test_a_resumed_run_does_not_hold_its_checkpoint_file(tmp_path):
    mapped = []

    class Look(lightning.Callback):
        def on_train_batch_end(self, *_):
            mapped.append(str(tmp_path) in Path("/proc/self/maps").read_text())

    with collector_paused():  # which would sooner or later hide a reference cycle
        after_stops(tmp_path, plain(), ["batch:10"], callbacks=lambda: [Look()])
    assert mapped == [False] * 24


class Tag(lightning.Callback):
    def __init__(self, label="a"):
        self.label = label


def test_an_app_that_builds_the_configs_callbacks_and_loggers_itself_gets_each_once(tmp_path):
    tag, checkpoint = {"_target_": f"{__name__}.Tag"}, {"_target_": "lightning.pytorch.callbacks.ModelCheckpoint"}
    config = {"run": {"root": str(tmp_path)}, "callbacks": {"tag": tag, "checkpoint": checkpoint}}
    config["loggers"] = {"csv": {"_target_": "lightning.pytorch.loggers.CSVLogger", "save_dir": str(tmp_path)}}
    manager = expmgr.ExperimentManager.from_config(config)
    own, logger = [Tag(), ModelCheckpoint(tmp_path)], CSVLogger(tmp_path)
    trainer = manager.trainer(callbacks=list(own), logger=logger)
    assert (trainer.callbacks, trainer.loggers) == (own, [logger])

    others = manager.trainer(callbacks=[Tag("b"), ModelCheckpoint(monitor="loss")]).callbacks
    assert [getattr(callback, "label", None) or callback.monitor for callback in others] == ["b", "a", "loss", None]


def test_text_from_the_environment_is_read_as_its_keys_type_and_an_earlier_run_is_still_found(tmp_path, monkeypatch):
    def manager_for(precision):
        trainer = {"max_steps": 1, "precision": precision}
        config = {"seed": None, "run": {"root": str(tmp_path), "tag": "${oc.env:BITS}"}, "trainer": trainer}
        torch.manual_seed(5)
        return expmgr.ExperimentManager.from_config(OmegaConf.create(config | {"mlflow": {"enabled": False}}))

    monkeypatch.setenv("BITS", "32")
    assert manager_for("${oc.env:BITS}").path == manager_for(32).path
    # As release 0.1 hashed it.
    identity = {"run.tag": "32", "seed": 5, "trainer.max_steps": 1, "trainer.precision": "32"}
    earlier = run_id(identity)
    record = {"name": "default", "id": earlier, "uid": "0" * 32, "created": 0, "identity": identity, "format": 1}
    (tmp_path / "default" / earlier).mkdir(parents=True)
    (tmp_path / "default" / earlier / "run.json").write_text(json.dumps(record))
    assert Path(manager_for("${oc.env:BITS}").path).name == earlier


@pytest.mark.slow
def test_lightning_may_be_imported_after_the_seed_is_set(tmp_path):
    script = "import expmgr; expmgr.ExperimentManager('a', seed=3); import lightning, random; print(random.random())"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert float(done.stdout) == random.Random(3).random()
