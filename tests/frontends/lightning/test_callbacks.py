"""The two callbacks on a Trainer that expmgr did not build, in both of Lightning's packages."""

import csv
import os
import signal
from dataclasses import make_dataclass
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import hydra
import lightning
import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

import expmgr
from expmgr.frontends.lightning import naming
from tests.helpers import either, in_process, tiny, trouble
from tests.helpers.harness import assert_same_run, final_state
from tests.helpers.servers import free_port

pytestmark = pytest.mark.filterwarnings("ignore")

PACKAGES = pytest.mark.parametrize("package", either.PARTS)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
OFF = {"enabled": False}


def fit(root, ordered="", *, package="pytorch_lightning", model=None, trainer=None, ckpt_path=None, **arguments):
    trouble.reset()
    saving = expmgr.CheckpointCallback(**{"root": root, "seed": 0, "mlflow": OFF} | arguments)
    options = QUIET | {"max_epochs": 3, "log_every_n_steps": 1} | (trainer or {})
    module, data = either.PARTS[package]
    with mock.patch.dict(os.environ, TROUBLE=ordered):
        built = import_module(package).Trainer(callbacks=[saving, expmgr.PreemptionCallback()], **options)
        built.fit(module(**model or {}), data(), ckpt_path=ckpt_path)
    return saving.run


@pytest.mark.slow
@PACKAGES
def test_a_stop_at_every_step(tmp_path, package):
    for point in ["prepare", *(f"step:{n}" for n in range(12))]:
        with pytest.raises(expmgr.Preempted):
            fit(tmp_path / "a", f"{point}=SIGTERM", package=package)
    run = fit(tmp_path / "a", package=package)
    assert [attempt.first_step for attempt in run.attempts] == [*range(12)]  # the last has finished the run
    assert_same_run(run, fit(tmp_path / "b", package=package))


def test_a_managers_callbacks_go_on_with_the_run_that_its_fit_began(tmp_path):
    options = {"gradient_clip_val": 0.5, "gradient_clip_algorithm": "value", "val_check_interval": 0.5}
    options |= {"precision": "bf16-mixed", "accumulate_grad_batches": 2, "limit_val_batches": 2}
    with pytest.raises(expmgr.Preempted):
        in_process.attempt(tmp_path / "a", in_process.plain(), "batch:9=SIGTERM", **options)
    manager = expmgr.ExperimentManager("test", root=tmp_path / "a", seed=7, mlflow=OFF)
    trainer = lightning.Trainer(
        callbacks=[*manager.callbacks(), tiny.Witness()], **QUIET | in_process.TRAINER | options
    )
    before = [type(part) for part in (trainer.fit_loop, trainer._checkpoint_connector, *trainer.callbacks)]
    trainer.fit(tiny.Model(), datamodule=tiny.Data())
    assert len(manager.run.attempts) == 2
    assert_same_run(manager.run, in_process.attempt(tmp_path / "b", in_process.plain(), **options))
    assert [type(part) for part in (trainer.fit_loop, trainer._checkpoint_connector, *trainer.callbacks)] == before


@pytest.mark.slow
def test_classes_hyperparameters_and_settings_name_the_run(tmp_path):
    def run_id(trainer=None, **options):
        return fit(tmp_path, trainer={"max_steps": 1} | (trainer or {}), **options).id

    first = run_id()
    assert first == run_id(trainer={"log_every_n_steps": 5}, every_steps=3)
    others = [{"model": {"lr": 0.1}}, {"trainer": {"max_steps": 2}}, {"package": "lightning.pytorch"}, {"seed": 1}]
    assert len({first, *(run_id(**options) for options in others), run_id(tag="again")}) == 6
    named = run_id(identity={"a": 1})
    assert run_id(identity={"a": 1}, model={"lr": 0.1}).startswith(f"{named}-")
    assert run_id(ignore=["model.lr"]) == run_id(ignore=["model.lr"], model={"lr": 0.1}).partition("-")[0]


@pytest.mark.parametrize("kind", [SimpleNamespace, make_dataclass("Config", ["lr"]), lambda lr: torch.tensor([1, lr])])
def test_a_config_object_among_the_hyperparameters_counts_by_its_content(kind):
    def described(lr):
        return naming._describe(SimpleNamespace(hparams={"config": kind(lr=lr)}))

    assert described(0.1) == described(0.1) != described(0.2)


def test_a_seed_that_the_script_sets_before_or_after_names_the_run_and_is_left_alone(tmp_path):
    def run_id(before, after=None):
        torch.manual_seed(before)
        torch.rand(1)
        state, saving = torch.get_rng_state(), expmgr.CheckpointCallback(root=tmp_path, mlflow=OFF)
        assert torch.equal(torch.get_rng_state(), state)
        if after:
            torch.manual_seed(after)
        lightning.Trainer(callbacks=[saving], max_steps=1, **QUIET).fit(either.Model(), either.Data())
        return saving.run.id

    assert len({run_id(1), run_id(1), run_id(2), run_id(1, after=3), run_id(1, after=4)}) == 4


def test_the_checkpoint_callback_alone_saves_and_resumes_and_handles_no_signal(tmp_path):
    looked = mock.Mock()

    class Look(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            looked([signal.getsignal(number) for number in signal.Signals])
            if looked.call_count == 6:
                raise MemoryError

    def launch():
        saving = expmgr.CheckpointCallback(root=tmp_path, seed=0, mlflow=OFF)
        lightning.Trainer(callbacks=[saving, Look()], max_epochs=2, **QUIET).fit(either.Model(), either.Data())
        return saving.run

    with pytest.raises(MemoryError):
        launch()
    assert launch().attempts[1].first_step == 5
    assert looked.call_args_list[0].args[0] == [signal.getsignal(number) for number in signal.Signals]


def test_mistakes(tmp_path):
    def refused(message, *callbacks, model=either.Model):
        with pytest.raises(expmgr.ExpmgrError, match=message):
            lightning.Trainer(callbacks=list(callbacks), max_steps=1, **QUIET).fit(model(), either.Data())

    def saving():
        return expmgr.CheckpointCallback(root=tmp_path)

    class Late(either.Model):
        def configure_callbacks(self):
            return [saving()]

    refused(r"Add expmgr\.CheckpointCallback", expmgr.PreemptionCallback())
    refused("Keep one", saving(), saving())
    refused("Pass it to the Trainer", model=Late)
    with pytest.raises(expmgr.ExpmgrError, match=r"Did you mean checkpoint\.keep\.last"):
        expmgr.CheckpointCallback(keep={"lats": 1})
    with pytest.raises(expmgr.ExpmgrError, match="Did you mean SIGTERM"):
        expmgr.PreemptionCallback(signals=["SIGTREM"])
    manager = expmgr.ExperimentManager(root=tmp_path)
    with pytest.raises(expmgr.ExpmgrError, match=r"call trainer\.fit instead"):
        manager.fit(manager.trainer(callbacks=[saving()]), either.Model(), either.Data())
    assert not list(tmp_path.iterdir())


def test_a_ckpt_path_starts_a_fork_which_then_resumes_by_itself(tmp_path):
    source = fit(tmp_path, keep={"every_steps": 5})
    start = source.checkpoints[0].path
    with pytest.raises(expmgr.Preempted):
        fit(tmp_path, "step:7=SIGTERM", ckpt_path=start)
    fork = fit(tmp_path, ckpt_path=start)
    assert (fork.origin.run_id, [attempt.first_step for attempt in fork.attempts]) == (source.id, [5, 8])
    assert torch.equal(*(final_state(run)["state_dict"]["layers.0.weight"] for run in (source, fork)))
    assert fit(tmp_path, ckpt_path="last").id == source.id != fork.id


def test_the_tuner_is_no_part_of_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saving = expmgr.CheckpointCallback(mlflow=OFF)
    trainer, model = lightning.Trainer(callbacks=[saving], max_steps=2, **QUIET), either.Model()
    lightning.pytorch.tuner.Tuner(trainer).lr_find(model, either.Data(), num_training=5, attr_name="rate")
    assert not (tmp_path / "runs").exists()
    trainer.fit(model, either.Data())
    assert (saving.run.state, saving.run.step) == ("finished", 2)


def test_from_a_hydra_config_with_lightnings_default_logger(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = OmegaConf.create("""
        _target_: lightning.Trainer
        max_epochs: 2
        log_every_n_steps: 1
        logger: {_target_: lightning.pytorch.loggers.CSVLogger, save_dir: logs}
        callbacks:
          - {_target_: expmgr.CheckpointCallback, seed: 1, keep: {monitor: val_loss}, mlflow: {enabled: false}}
          - {_target_: expmgr.PreemptionCallback, signals: [USR2]}
    """)
    with mock.patch.dict(os.environ, TROUBLE="step:4=SIGUSR2"), pytest.raises(expmgr.Preempted):
        lightning.Trainer(**_arguments(config)).fit(either.Model(), either.Data())
    trainer = lightning.Trainer(**_arguments(config))
    trainer.fit(either.Model(), either.Data())
    (table,) = tmp_path.glob("logs/lightning_logs/*/metrics.csv")
    assert [row["step"] for row in csv.DictReader(table.open()) if row["loss_step"]] == [str(n) for n in range(8)]
    assert trainer.validate(either.Model(), either.Data(), ckpt_path=trainer.callbacks[0].best_checkpoint)


def _arguments(config):
    built = {"logger": hydra.utils.instantiate(config.logger), "max_epochs": 2, "log_every_n_steps": 1}
    return built | {"callbacks": [hydra.utils.instantiate(callback) for callback in config.callbacks]}


CLI_CONFIG = """
seed_everything: 3
trainer:
  accelerator: cpu
  max_epochs: 3
  log_every_n_steps: 1
  enable_progress_bar: false
  callbacks:
    - class_path: expmgr.CheckpointCallback
      init_args: {root: ROOT, every_seconds: 600, keep: {last: 1}, mlflow: {enabled: false}}
    - class_path: expmgr.PreemptionCallback
      init_args: {signals: [SIGTERM, 10], requeue: false}
"""


def cli(lab, package, root, *arguments, **options):
    (lab.folder / f"{root}.yaml").write_text(CLI_CONFIG.replace("ROOT", root))
    return lab.python(
        "-m", "tests.helpers.either", f"--{package}", "fit", f"--config={root}.yaml", *arguments, **options
    )


@pytest.mark.parametrize(("package", "logger"), [("lightning.pytorch", "false"), ("pytorch_lightning", "true")])
@pytest.mark.slow
def test_lightning_cli(lab, package, logger):
    job = [f"--trainer.logger={logger}", "--trainer.default_root_dir=logs"]
    cli(lab, package, "runs", *job, trouble="prepare=SIGTERM").wait(expect=75)
    cli(lab, package, "runs", *job, trouble="step:5=SIGUSR1").wait(expect=75)
    assert "at step 6" in cli(lab, package, "runs", *job).wait(expect=0).output
    assert "already finished" in cli(lab, package, "runs", *job).wait(expect=0).output
    (saved,) = lab.folder.glob("logs/**/config.yaml")
    assert "expmgr.CheckpointCallback" in saved.read_text()
    cli(lab, package, "undisturbed", "--trainer.default_root_dir=other", "--trainer.logger=true").wait(expect=0)
    ours, theirs = (final_state(lab.run(root)) for root in ("runs", "undisturbed"))
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    assert "differs only in model.lr" in cli(lab, package, "runs", "--model.lr=0.1").wait(expect=0).output


def test_lightning_cli_still_refuses_to_pass_over_a_config_that_is_not_the_runs(lab):
    (lab.folder / "config.yaml").write_text("mine")
    assert "to NOT exist" in cli(lab, "lightning.pytorch", "runs", "--trainer.logger=false").wait(expect=1).output
    assert (lab.folder / "config.yaml").read_text() == "mine"


@PACKAGES
@pytest.mark.parametrize("launcher", ["outside", pytest.param("lightning", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_lightning_cli_on_two_ranks(lab, package, launcher):
    def ranks(root, expect, outside=launcher == "outside", **options):
        job = [
            "--trainer.devices=2",
            "--trainer.strategy=ddp",
            "--trainer.enable_checkpointing=false",
            "--data.size=32",
        ]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "NODE_RANK": "0"}
        places = [shared | {"LOCAL_RANK": str(rank)} for rank in range(2)] if outside else [{}]
        for launch in [cli(lab, package, root, *job, env=place, **options) for place in places]:
            launch.wait(expect)

    ranks("runs", 75, trouble="step:5@1=SIGTERM")
    ranks("runs", 0)
    ranks("undisturbed", 0, outside=True)
    assert [attempt.first_step for attempt in lab.run().attempts] == [0, 6]
    assert_same_run(lab.run(), lab.run("undisturbed"))


def test_the_old_package_through_the_manager(tmp_path):
    """Both packages are imported here, so the trainer's cannot be known before fit."""

    def build():
        return either.OldModel(), {"train_dataloaders": DataLoader(either.Rows(16), 4, shuffle=True)}

    def launch(root, ordered=""):
        trouble.reset()
        manager = expmgr.ExperimentManager(root=root, seed=0, mlflow=OFF)
        trainer, (model, data) = manager.trainer(max_epochs=2, enable_progress_bar=True), build()
        with mock.patch.dict(os.environ, TROUBLE=ordered):
            manager.fit(trainer, model, **data)
        assert type(trainer).__module__.startswith("pytorch_lightning.")
        return manager.run

    with pytest.raises(expmgr.Preempted):
        launch(tmp_path / "a", "step:4=SIGTERM")
    assert_same_run(launch(tmp_path / "a"), launch(tmp_path / "b"))


@pytest.mark.slow
def test_the_old_package_through_the_entry_point(lab):
    (lab.folder / "conf/exp").mkdir(parents=True)
    parts = "model: {_target_: tests.helpers.either.OldModel}\ndata: {_target_: tests.helpers.either.OldData}\n"
    (lab.folder / "conf/exp/old.yaml").write_text(parts + "trainer: {max_epochs: 2}\nmlflow: {enabled: false}\n")
    command = ["-m", "expmgr.train", "--config-dir", "conf", "+exp=old", "+loggers=csv"]
    lab.python(*command, trouble="step:4=SIGTERM").wait(expect=75)
    lab.python(*command).wait(expect=0)
    lab.python(*command, "run.root=undisturbed").wait(expect=0)
    assert_same_run(lab.run(), lab.run("undisturbed"))
    assert len(list(lab.folder.glob("runs/old/*/files/csv/*/metrics.csv"))) == 1


def test_a_trainer_that_validates_by_the_clock_is_named_by_its_interval_and_resumes(tmp_path):
    def launch(minutes, ordered=""):
        trainer = {"val_check_interval": {"minutes": minutes}, "max_epochs": 1}
        return fit(tmp_path, ordered, package="lightning.pytorch", trainer=trainer)

    with pytest.raises(expmgr.Preempted):
        launch(5, "step:2=SIGTERM")
    resumed, other = launch(5), launch(6)
    assert (resumed.state, len(resumed.attempts), len(other.attempts)) == ("finished", 2, 1)
