"""Persistent workers keep their dataset and their random state, and a resume gives new ones the same."""

import os
from pathlib import Path

import lightning
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import expmgr
from expmgr.errors import MismatchError
from tests.data.test_loaders import Model, batched, fitting
from tests.helpers import tiny
from tests.helpers.harness import assert_same_run
from tests.helpers.in_process import after_stops, attempt
from tests.helpers.tiers import slow_except

pytestmark = pytest.mark.filterwarnings("ignore")

PERSISTENT = {"num_workers": 1, "persistent_workers": True}
STOPS = ["batch:2", "val:6", "batch:8", "epoch_end:1", "batch:15"]


class Staged(tiny.Samples):
    epoch = 0

    def __init__(self, size=24):
        super().__init__(size)
        self.layer, self.scales = torch.nn.LeakyReLU(0.5), {"x": [1.0]}
        self.shared, self.table = torch.zeros(()).share_memory_(), torch.zeros(3)

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        scale = self.epoch + sum(self.scales["x"]) + self.shared + self.table.sum()
        return sample | {"x": self.layer(sample["x"]) * scale}


class StagedStream(IterableDataset):
    def __init__(self):
        self.rows = Staged()

    def __iter__(self):
        return (self.rows[index] for index in range(24))


CHANGES = {
    "a number": lambda data, epoch: setattr(data, "epoch", epoch + 1),
    "a number, from the second epoch on": lambda data, epoch: epoch and setattr(data, "epoch", epoch),
    "a library's object": lambda data, epoch: setattr(data, "layer", [torch.nn.Tanh, torch.nn.ELU][epoch % 2]()),
    "inside a library's object": lambda data, epoch: setattr(data.layer, "negative_slope", epoch / 10),
    "in place": lambda data, epoch: (data.scales["x"].append(0.5), data.table.add_(0.1)),
    "shared memory, which workers do see": lambda data, epoch: data.shared.fill_(epoch),
}


def changing(change, find=lambda trainer: trainer.train_dataloader.dataset):
    hook = lightning.pytorch.callbacks.LambdaCallback
    return lambda: [hook(on_train_epoch_start=lambda trainer, _: change(find(trainer), trainer.current_epoch))]


def assert_exact(root, build, stops=STOPS, **options):
    run = after_stops(root / "a", build, stops, **options)
    assert [(each.inexact, each.warnings) for each in run.attempts] == [([], [])] * (len(stops) + 1)
    assert_same_run(run, attempt(root / "b", build, **options))


@pytest.mark.parametrize("change", slow_except(CHANGES, "a number"))
def test_a_change_that_the_workers_have_missed_stays_hidden_from_new_ones(tmp_path, change):
    assert_exact(tmp_path, fitting(lambda: batched(Staged(), **PERSISTENT)), callbacks=changing(CHANGES[change]))


@pytest.mark.slow
def test_the_same_for_a_stream(tmp_path):
    callbacks = changing(CHANGES["a number"], lambda trainer: trainer.train_dataloader.dataset.rows)
    assert_exact(tmp_path, fitting(lambda: batched(StagedStream(), **PERSISTENT)), callbacks=callbacks)


@pytest.mark.slow
def test_the_same_for_a_validation(tmp_path):
    def build():
        return Model(), {"train_dataloaders": batched(Staged()), "val_dataloaders": batched(Staged(8), **PERSISTENT)}

    assert_exact(tmp_path, build, callbacks=changing(CHANGES["a number"], lambda it: it.val_dataloaders.dataset))


@pytest.mark.slow
def test_workers_that_are_not_forked_see_a_tensor_change_in_place(tmp_path):
    def build():
        held_out = batched(Staged(8), multiprocessing_context="forkserver", **PERSISTENT)
        return Model(), {"train_dataloaders": batched(Staged()), "val_dataloaders": held_out}

    def callbacks():
        hook = lightning.pytorch.callbacks.LambdaCallback
        return [hook(on_train_batch_start=lambda trainer, *_: scale(trainer.val_dataloaders, trainer.global_step))]

    def scale(loader, step):
        if step > 6:  # by when the loader exists
            loader.dataset.table.fill_(step)

    assert_exact(tmp_path, build, ["batch:8"], callbacks=callbacks)


@pytest.mark.slow
def test_an_earlier_value_that_cannot_be_saved_is_foretold_and_refused(tmp_path):
    callbacks = changing(lambda data, epoch: setattr(data, "table", torch.full((1 << 19,), epoch / (1 << 19))))
    with pytest.raises(MismatchError, match=r"have not seen a change to dataset\.table"):
        after_stops(tmp_path, fitting(lambda: batched(Staged(), **PERSISTENT)), ["batch:8"], callbacks=callbacks)
    (warning,) = expmgr.open_run(*(tmp_path / "test").iterdir()).attempts[0].warnings
    assert warning.startswith("A resume will be refused") and "persistent_workers=False" in warning


class Logged(Staged):
    def __getitem__(self, index):
        with open(os.environ["LOADS"], "a") as file:
            file.write("x")
        return super().__getitem__(index)


class CountsInTheWorker(Logged):
    def __getitem__(self, index):
        self.epoch += 0.01
        return super().__getitem__(index)


class Prefetcher:
    """It reads one batch ahead and adds noise of its own."""

    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        held = []
        for batch in self.loader:
            held.append(batch | {"x": batch["x"] + torch.rand(())})
            if len(held) == 2:
                yield held.pop(0)
        yield from held


WRAPPED = {
    "persistent": lambda: batched(Logged(), shuffle=True, **PERSISTENT),
    "persistent, with a generator": lambda: batched(Logged(), shuffle=True, generator=torch.Generator(), **PERSISTENT),
    "workers and a generator": lambda: batched(Logged(), shuffle=True, generator=torch.Generator(), num_workers=1),
    "no workers, with a generator": lambda: batched(Logged(), shuffle=True, generator=torch.Generator()),
}


@pytest.fixture
def loads(tmp_path, monkeypatch):
    monkeypatch.setenv("LOADS", str(tmp_path / "loads"))
    return Path(tmp_path / "loads")


@pytest.mark.parametrize("kind", slow_except(WRAPPED, "no workers, with a generator"))
def test_a_wrapper_resumes_without_loading_earlier_epochs(tmp_path, loads, kind):
    build, callbacks = fitting(lambda: Prefetcher(WRAPPED[kind]())), None
    if kind == "persistent":
        callbacks = changing(CHANGES["a number"], lambda trainer: trainer.train_dataloader.loader.dataset)
    options = {"max_epochs": 5, "callbacks": callbacks or tuple}
    for point in ("val:6", "epoch_end:1", "batch:26"):
        with pytest.raises(expmgr.Preempted):
            attempt(tmp_path / "a", build, f"{point}=SIGTERM", **options)
    loads.unlink()
    run = attempt(tmp_path / "a", build, **options)
    assert loads.stat().st_size == 24
    assert [each.inexact for each in run.attempts] == [[]] * 4
    assert_same_run(run, attempt(tmp_path / "b", build, **options))


@pytest.mark.slow
def test_a_wrapper_whose_workers_count_falls_back_on_reading_every_epoch(tmp_path, loads):
    assert_exact(tmp_path, fitting(lambda: Prefetcher(batched(CountsInTheWorker(), **PERSISTENT))), ["batch:14"])


def test_a_wrapped_loader_is_left_as_it_was_found(tmp_path):
    loader = DataLoader(Staged(), 4, **PERSISTENT)
    attempt(tmp_path, fitting(lambda: Prefetcher(loader)), max_epochs=1)
    assert loader._iterator is None and len(list(loader)) == 6
