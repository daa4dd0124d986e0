"""A launch with other settings, data or training code never passes for the run that it names."""

from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import callbacks, loggers
from torch.utils.data import DataLoader, Subset

import expmgr
from tests.helpers import loops, tiny, toy
from tests.helpers.in_process import TRAIN_ON, attempt
from tests.helpers.oracle import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore")

RATES = {"fast": 0.01, "slow": 0.001}
EDITS = {
    "lr: 0.01 -> 0.001": {"optimizer": lambda model: torch.optim.Adam(model.parameters(), RATES["slow"])},
    "Adam -> AdamW": {"optimizer": lambda model: torch.optim.AdamW(model.parameters(), 0.01)},
    "batch size": {"batch_size": 8},
    "data": {"data": lambda: toy.rows(seed=1)},
}


@pytest.mark.parametrize("named", EDITS)
def test_an_unfinished_run_refuses_and_a_finished_one_gets_a_run_beside_it(tmp_path, named, caplog):
    with pytest.raises(expmgr.ExpmgrError, match=named):
        toy.train(toy.preempted(tmp_path), **EDITS[named])
    first = toy.train(tmp_path)[0]
    assert first.attempts[-1].proof == "exact"

    beside, model = toy.train(toy.preempted(tmp_path, 2, **EDITS[named]), **EDITS[named])
    assert (beside.id[:9], len(beside.attempts)) == (f"{first.id}-", 2)
    assert named in caplog.text.partition("has finished, and this launch is not the same")[2]
    assert_identical(toy.weights(model), toy.weights(toy.train(tmp_path / "alone", **EDITS[named])[1]))
    assert [toy.train(tmp_path, **parts)[0].id for parts in (EDITS[named], {})] == [beside.id, first.id]


def test_under_a_given_id_a_finished_run_is_refused_and_warn_loads_it(tmp_path):
    trained = toy.train(tmp_path, id="mine")[1]
    with pytest.raises(expmgr.ExpmgrError, match=r"(?s)loader has other data.*Choose another run\.id"):
        toy.train(tmp_path, id="mine", **EDITS["data"])
    run, model = toy.train(tmp_path, id="mine", **EDITS["data"], **TRAIN_ON)
    assert len(run.attempts) == 1
    assert_identical(toy.weights(model), toy.weights(trained))


def test_warn_goes_on_at_the_edited_rate(tmp_path):
    run = toy.train(toy.preempted(tmp_path), **EDITS["lr: 0.01 -> 0.001"], **TRAIN_ON)[0]
    (group,) = torch.load(run.latest_checkpoint.path)["optimizer"]["param_groups"]
    assert group["lr"] == pytest.approx(0.001 * 0.9**12)


def test_data_that_other_hardware_has_rounded_goes_on_and_other_data_does_not(tmp_path):
    def rounded():
        return torch.utils.data.TensorDataset(toy.rows().tensors[0] * (1 + 2e-7))

    toy.preempted(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        with pytest.raises(expmgr.ExpmgrError, match="loader has other data"):
            toy.train(tmp_path, **EDITS["data"])
        assert toy.train(tmp_path, data=rounded)[0].state == "finished"
    finally:
        torch.set_num_threads(threads)


class Fold(lightning.LightningDataModule):
    """Only its loader tells which fold it is."""

    def __init__(self, indices):
        super().__init__()
        self._make = lambda: Subset(tiny.Samples(24), indices)

    def train_dataloader(self):
        return DataLoader(self._make(), 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(tiny.Samples(8, seed=1), 4)


@pytest.mark.slow
def test_a_trainers_fold_gets_a_run_of_its_own_and_writes_nothing_into_the_first(tmp_path):
    def fit(root, fold, stops=()):
        def build():
            return tiny.Model(), {"datamodule": Fold([n for n in range(24) if n % 3 != fold])}

        options = {"callbacks": lambda: [callbacks.ModelCheckpoint()], "max_epochs": 2}
        for stop in stops:
            with pytest.raises(expmgr.Preempted):
                attempt(root, build, f"{stop}=SIGTERM", logger=loggers.CSVLogger(root, "csv"), **options)
        return attempt(root, build, logger=loggers.CSVLogger(root, "csv"), **options)

    def files():
        folders = (Path(first.path), tmp_path / "csv" / first.id)
        return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}

    first = fit(tmp_path, 0)
    before, second = files(), fit(tmp_path, 1, ["batch:1", "batch:5"])
    assert files() == before
    assert [each.proof for each in second.attempts] == [None, "exact", "exact"]
    assert [path.name for path in (tmp_path / "csv" / second.id / "checkpoints").iterdir()] == ["epoch=1-step=8.ckpt"]
    alone = fit(tmp_path / "alone", 1)
    assert_identical(*(torch.load(run.latest_checkpoint.path)["state_dict"] for run in (second, alone)))
    assert [fit(tmp_path, fold).id for fold in (1, 0)] == [second.id, first.id]


def test_each_fit_of_a_script_has_a_run_of_its_own(tmp_path):
    def script():
        manager, data, ids = loops.manager_in(tmp_path), tiny.Data(), []
        for model in (first := tiny.Model(), first, tiny.Model()):
            manager.fit(manager.trainer(max_steps=2), model, datamodule=data)
            ids.append(manager.run.id)
        return ids, toy.weights(first)

    ids, weights = script()
    assert len(set(ids)) == 3
    assert_identical(script(), (ids, weights))


SCRIPT = """
import os, time, torch, expmgr
SCALE, SCRATCH = 2, "/scratch/first"

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).relu() * SCALE

    def sample(self):
        return 1

def loss_of(model, x):
    return model(x).square().mean()

manager = expmgr.ExperimentManager(mlflow={"enabled": False})
model, began, weight = Net(4, 1), time.perf_counter(), float(os.environ.get("WEIGHT", 1))
optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(torch.randn(8, 4), 4)
with manager.loop(model=model, optimizer=optimizer) as loop:
    for x in loop.steps(loader):
        (loss_of(model, x) * weight).backward()
        optimizer.step()
        elapsed, place = time.perf_counter() - began, SCRATCH
    score = 1
print("id", manager.run.id)
"""


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        (".relu()", ".tanh()", True),
        ("SCRATCH = 2,", "SCRATCH = 3,", True),
        (".square()", ".abs()", True),
        ("* weight)", "/ weight)", True),
        ('"WEIGHT", 1', '"WEIGHT", 2', True),
        ("        optimizer.step()", "        optimizer.step()  # a comment\n        if x.any(): print(x)", False),
        ("    return model(x)", '    """A docstring."""\n\n    return (model)(x)', False),
        ("return 1", "return 2", False),
        ("score = 1", "score = model.sample()", False),
        ("/first", "/second", True),
        ("torch.randn(8, 4), 4)", "torch.randn(8, 4), 4, pin_memory=False)", False),
        ('{"enabled": False})', '{"enabled": False}, checkpoint={"every_steps": 9})', False),
        ("import os,", "import json, os,", False),
        ("manager = expmgr", "def later(): return 1\nmanager = expmgr", False),
        ("with manager", "print(loss_of(model, torch.ones(4)))\nwith manager", False),
        ("with manager", "torch.nn.init.zeros_(model.bias)\nwith manager", True),
    ],
)
def test_which_edits_count_for_a_finished_run(tmp_path, monkeypatch, old, new, counts):
    def run(source, name):
        (script := tmp_path / name).write_text(source)
        exec(compile(source, script, "exec"), variables := {"__name__": "script"})
        return variables["manager"].run.id

    monkeypatch.chdir(tmp_path)
    assert old in SCRIPT
    assert (run(SCRIPT, "first.py") != run(SCRIPT.replace(old, new), "second.py")) == counts


@pytest.mark.slow
def test_a_config_whose_file_has_changed_trains_again(lab):
    (lab.folder / "rows.txt").write_text("first")
    (lab.folder / "mine.py").write_text(
        "from tests.helpers import tiny\n"
        "class Data(tiny.Data):\n"
        "    def __init__(self, file, **rest):\n"
        "        super().__init__(**rest)\n"
        "        self.file = file\n"
        "    def train_dataloader(self):\n"
        "        return tiny.DataLoader(tiny.Samples(8, seed=len(open(self.file).read())), 4)\n"
    )
    for text, runs in (("first", 1), ("first", 1), ("the second", 2), ("the second", 2)):
        (lab.folder / "rows.txt").write_text(text)
        lab.train("data._target_=mine.Data", "+data.file=rows.txt", "trainer.max_steps=2", expect=0)
        assert len(lab.runs()) == runs


def test_an_extension_takes_its_new_rate(tmp_path):
    class Plain(tiny.Model):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATES[speed])

    for speed, steps in (("fast", 2), ("slow", 4)):  # noqa: B007
        run = attempt(tmp_path, lambda: (Plain(), {"datamodule": tiny.Data()}), settings={"id": "one"}, max_steps=steps)
    assert torch.load(run.latest_checkpoint.path)["optimizer_states"][0]["param_groups"][0]["lr"] == RATES["slow"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model.lr=1", "is not a key of expmgr's own sections"),
        ("run.tag=1,2", "is not given one value"),
        ("run.tag='2", "No closing quotation"),
        ("resume.on_mismatc=warn", "Did you mean resume.on_mismatch"),
    ],
)
def test_mistakes_in_the_overrides(tmp_path, monkeypatch, text, message):
    monkeypatch.setenv("EXPMGR_OVERRIDES", text)
    with pytest.raises(expmgr.ExpmgrError, match=message):
        loops.manager_in(tmp_path)


def test_the_overrides_reach_the_callbacks_which_patch_the_trainer_only_while_they_live(lab):
    script = """
import gc, lightning, expmgr
from tests.helpers import tiny
plain = lightning.Trainer.fit, lightning.Trainer.test
kinds = expmgr.CheckpointCallback, expmgr.PreemptionCallback
assert (lightning.Trainer.fit, lightning.Trainer.test) == plain
trainer = lightning.Trainer(max_steps=1, logger=False, callbacks=[kind() for kind in kinds])
trainer.fit(tiny.Model(), datamodule=tiny.Data())
del trainer
gc.collect()
assert (lightning.Trainer.fit, lightning.Trainer.test) == plain
"""
    (lab.folder / "script.py").write_text(script)
    overrides = "run.id=2 run.root='my runs' mlflow.enabled=false preemption.signals=[SIGUSR2]"
    lab.python("script.py", env={"EXPMGR_OVERRIDES": overrides}).wait(expect=0)
    assert lab.run("my runs").id == "2"
    assert "SIGUSR2" in Path(lab.run("my runs").path, "attempts/0001/config.yaml").read_text()
