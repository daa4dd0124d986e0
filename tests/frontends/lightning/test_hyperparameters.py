"""A checkpoint loads as the model that was trained, and expmgr itself never runs the objects in it."""

import dataclasses
import pickle

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file

import expmgr
from tests.helpers import tiny
from tests.helpers.in_process import TRAINER, after_stops, attempt

pytestmark = pytest.mark.filterwarnings("ignore")
SECRET = "hunter2-secret"
unpickled = []


@dataclasses.dataclass
class Sizes:
    depth: int = 1
    password: str = ""

    def __setstate__(self, state):
        unpickled.append(self)
        vars(self).update(state)


class WithObjects(tiny.Model):
    def __init__(self, act=torch.nn.ReLU, sizes=None, api_key=None, head=None):
        super().__init__()
        self.save_hyperparameters()
        self.act, self.head = act(), head
        self.twin = self.layers[0]  # tied weights


def with_objects(act=torch.nn.Tanh):
    return WithObjects(act, Sizes(3, SECRET), SECRET, torch.nn.Linear(2, 2)), {"datamodule": tiny.Data()}


def test_objects_are_kept_through_a_resume_and_an_export(lab):
    run = after_stops(lab.folder / "runs", with_objects, ["step:5"])
    for name in ("model.ckpt", "model.safetensors"):
        lab.python("-m", "expmgr.cli", "export", run.id, name).wait(expect=0)
    for path in (run.latest_checkpoint.path, lab.folder / "model.ckpt"):
        model = WithObjects.load_from_checkpoint(path, weights_only=False)
        assert type(model.act) is torch.nn.Tanh
        assert (model.hparams.sizes, model.hparams.api_key) == (Sizes(3, "***"), "***")
        with pytest.raises(pickle.UnpicklingError):
            torch.load(path, weights_only=True)
    torch.testing.assert_close(load_file(lab.folder / "model.safetensors"), dict(model.state_dict()), rtol=0, atol=0)
    assert not [path for path in lab.folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_a_resume_and_a_test_of_the_best_checkpoint_unpickle_nothing(tmp_path):
    settings = {"checkpoint": {"keep": {"monitor": "val_loss"}}}
    with pytest.raises(expmgr.Preempted):
        attempt(tmp_path, with_objects, "step:5=SIGTERM", settings=settings)
    manager = expmgr.ExperimentManager("test", root=tmp_path, seed=7, mlflow={"enabled": False}, **settings)
    model, data = with_objects()
    trainer = manager.trainer(callbacks=[tiny.Witness()], **TRAINER)
    before = len(unpickled)  # Lightning itself copies hyperparameters, as the model is built
    manager.fit(trainer, model, **data)
    trainer.test(model, ckpt_path="best", verbose=False, **data)
    assert (len(manager.run.attempts), len(manager.run.metrics()["test_loss"])) == (2, 1)
    assert all(sizes.password == SECRET for sizes in unpickled[before:])  # a stored one has it masked


def test_what_cannot_be_pickled_is_not_replaced_by_the_default(tmp_path, caplog):
    run = attempt(tmp_path, lambda: with_objects(lambda: torch.nn.Tanh()))
    assert "The hyperparameter act cannot be stored" in caplog.text
    with pytest.raises(TypeError):
        WithObjects.load_from_checkpoint(run.latest_checkpoint.path, weights_only=False)
    model = WithObjects.load_from_checkpoint(run.latest_checkpoint.path, weights_only=False, act=torch.nn.Tanh)
    assert type(model.act) is torch.nn.Tanh


def test_without_keep_objects_start_up_says_what_is_left_out(tmp_path, caplog):
    run = attempt(tmp_path, with_objects, settings={"checkpoint": {"keep_objects": False}})
    (said,) = [record.message for record in caplog.records if "checkpoint.keep_objects=true" in record.message]
    assert "leave out act, head and keep only the plain values of sizes" in said
    assert "act" not in torch.load(run.latest_checkpoint.path, weights_only=True)["hyper_parameters"]


def test_a_compiled_models_secrets_do_not_reach_the_users_logger(tmp_path):
    manager = expmgr.ExperimentManager("compiled", root=tmp_path / "runs", mlflow={"enabled": False})
    model, logger = WithObjects(api_key=SECRET), CSVLogger(tmp_path / "logs")
    trainer = manager.trainer(**TRAINER | {"max_steps": 1, "logger": logger})
    with torch.compiler.set_stance("force_eager"):
        manager.fit(trainer, torch.compile(model, backend="eager"), datamodule=tiny.Data())
    (file,) = tmp_path.glob("logs/**/hparams.yaml")
    assert "api_key" in file.read_text() and SECRET not in file.read_text()
    assert model.hparams_initial.api_key == SECRET
