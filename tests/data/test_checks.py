"""A resume compares its batches with those that followed the save, and takes another way if they differ."""

import logging
import random
import time
from signal import SIGTERM, raise_signal

import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

import expmgr
from expmgr.data import source
from expmgr.data.checks import is_short
from expmgr.errors import MismatchError
from tests.data.test_loaders import StatefulStream, Stream, batched, fitting
from tests.helpers import loops, tiny
from tests.helpers.harness import assert_same_run, final_state
from tests.helpers.in_process import TRAIN_ON, after_stops, attempt

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLES = tiny.Samples(48)


class Counted(IterableDataset):
    """Its state is the number of rows read in this pass. It starts where that says, and then forgets it."""

    size = 24

    def __init__(self):
        self.read, self.start = 0, None

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.start = state["read"]

    def rows(self):
        worker = get_worker_info()
        self.read, self.start = self.start or 0, self.next_start()
        for index in self.order()[slice(worker.id, None, worker.num_workers) if worker else slice(None)][self.read :]:
            self.read += 1
            yield index

    def order(self):
        return range(self.size)

    def next_start(self):
        return None

    def __iter__(self):
        return (SAMPLES[index] for index in self.rows())


class Sticky(Counted):
    """Every later epoch starts at the loaded place too."""

    def next_start(self):
        return self.start


class Buffered(Counted):
    """Its state leaves out the rows that wait in its buffer."""

    def __iter__(self):
        buffer, chance = [], random.Random(1)
        for index in self.rows():
            buffer.append(index)
            if len(buffer) == 5:
                yield SAMPLES[buffer.pop(chance.randrange(5))]
        yield from (SAMPLES[index] for index in buffer)


class SizedBuffered(Buffered):
    def __len__(self):
        return 24


class GoesOn(Buffered):
    """Endless, so that its buffer is full when an epoch is cut off."""

    def __init__(self):
        super().__init__()
        self.buffer = []

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]

    def __iter__(self):
        while True:
            self.buffer.append(self.read % 48)
            self.read += 1
            if len(self.buffer) == 5:
                yield SAMPLES[self.buffer.pop(self.read % 3)]


class ToldTheEpoch(Counted):
    epoch = 0

    def state_dict(self):
        return super().state_dict() | {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.start, self.epoch = state["read"], state["epoch"]

    def order(self):
        return random.Random(self.epoch).sample(range(24), 24)


class CannotLoad(Counted):
    def load_state_dict(self, state):
        raise NotImplementedError


class UnevenShares(StatefulStream):
    """One worker ends early, and its state then stands for the start of its next pass."""

    def mine(self):
        return [range(6), range(8, 24)][get_worker_info().id]


class ItsOwnIterator(IterableDataset):
    def __iter__(self):
        self.left = list(range(24))
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return SAMPLES[self.left.pop(0)]


class Hook(lightning.Callback):
    def __init__(self, **hooks):
        for name, act in hooks.items():
            setattr(self, name, lambda trainer, *_, act=act: act(trainer.train_dataloader, trainer.current_epoch))


def tell_the_epoch():
    return [Hook(on_train_epoch_start=lambda loader, epoch: setattr(loader.dataset, "epoch", epoch))]


def reasons(run):
    return [reason for each in run.attempts for reason in each.inexact]


def ids(run):
    return final_state(run)["callbacks"]["Witness"]["ids"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


STREAMS = {
    "sticky": lambda: batched(Sticky()),
    "buffered": lambda: batched(Buffered()),
    "told the epoch": lambda: batched(ToldTheEpoch()),
    "sized and buffered": lambda: batched(SizedBuffered()),
    "cannot load": lambda: batched(CannotLoad()),
    "its own iterator": lambda: batched(ItsOwnIterator()),
    "sticky, in persistent workers": lambda: batched(Sticky(), num_workers=2, persistent_workers=True),
    "buffered, in workers": lambda: batched(Buffered(), num_workers=2),
    "uneven shares": lambda: batched(UnevenShares(), num_workers=2),
}


@pytest.mark.parametrize("kind", [*list(STREAMS)[:2], *map(slow, list(STREAMS)[2:])])
@pytest.mark.slow
def test_a_stream_whose_state_misleads_resumes_exactly(tmp_path, kind):
    build, options = fitting(STREAMS[kind]), {"max_epochs": 5, "callbacks": tell_the_epoch}
    run = after_stops(tmp_path / "a", build, ["batch:0", "batch:8", "val:18", "epoch_end:3"], **options)
    assert run.step == 30
    assert_same_run(run, attempt(tmp_path / "b", build, **options))
    assert reasons(run) == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Sticky, Buffered, GoesOn])
def test_so_does_one_whose_epochs_are_cut_short(tmp_path, kind):
    build, options = fitting(lambda: batched(kind())), {"max_epochs": 5, "limit_train_batches": 4}
    run = after_stops(tmp_path / "a", build, ["batch:1", "val:8", "epoch_end:2", "batch:13"], **options)
    assert_same_run(run, attempt(tmp_path / "b", build, **options))
    assert reasons(run) == []


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["batch:3", "batch:8", "val:9"])
@pytest.mark.parametrize("kind", [SizedBuffered, Counted])
def test_a_crash_checkpoint_has_no_next_batch_and_resumes_exactly(tmp_path, kind, stop):
    build, options = fitting(lambda: batched(kind())), {"val_check_interval": 3}
    with pytest.raises(RuntimeError, match="ordered"):
        attempt(tmp_path / "a", build, f"{stop}=raise", **options)
    run = attempt(tmp_path / "a", build, **options)
    assert_same_run(run, attempt(tmp_path / "b", build, **options))
    assert reasons(run) == []


@pytest.mark.slow
def test_a_single_sample_that_is_right_by_chance_does_not_vouch_for_a_state(tmp_path):
    build, options = fitting(lambda: DataLoader(Buffered(), 2)), {"max_epochs": 1}
    expected = ids(attempt(tmp_path / "b", build, **options))
    assert ids(after_stops(tmp_path / "a", build, [f"batch:{n}" for n in range(11)], **options)) == expected


@pytest.mark.parametrize("kind", [Sticky, Buffered])
def test_a_hand_written_loop_too(tmp_path, kind):
    def train(root, stop=None):
        manager, model, loader = loops.manager_in(root), loops.network(), batched(kind())
        with manager.loop(model=model) as loop:
            for _ in loop.epochs(3):
                for batch in loop.batches(loader):
                    loop.state.setdefault("ids", []).extend(batch["id"].tolist())
                    loop.step()
                    if loop.global_step == stop:
                        raise_signal(SIGTERM)
        return loop.state["ids"], reasons(manager.run)

    for stop in (2, 12):
        with pytest.raises(expmgr.Preempted):
            train(tmp_path / "a", stop)
    assert train(tmp_path / "a") == ([sample["id"] for sample in kind()] * 3, [])


def test_a_fallback_shows_its_progress_and_cost(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(source, "_SECONDS_BETWEEN_REPORTS", 0)
    with caplog.at_level(logging.INFO, "expmgr"):
        after_stops(tmp_path, fitting(STREAMS["buffered"]), ["batch:2"], max_epochs=1)
    assert "Buffered is read again from the start of the epoch to skip 3 batches" in caplog.text
    assert "Skipped 2 of 3 batches of the training loader" in caplog.text
    assert "Reading 3 batches of the training loader again took" in caplog.text


def test_streams_state_never_replays_and_names_what_that_lost(tmp_path, caplog):
    settings = {"resume": {"streams": "state", "on_mismatch": "warn"}}
    run = after_stops(tmp_path, fitting(STREAMS["buffered"]), ["batch:1"], settings=settings, max_epochs=1)
    assert "read again" not in caplog.text
    assert len(ids(run)) == 20
    reason = reasons(run)[0]
    assert "gives other values of batch.id, batch.x, batch.y in batch 2" in reason


def test_streams_replay_never_asks_for_the_state(tmp_path):
    class Mute(StatefulStream):
        state_dict = load_state_dict = lambda *_: pytest.fail("it was asked")

    build = fitting(lambda: batched(Mute()))
    run = after_stops(tmp_path / "a", build, ["batch:8"], settings={"resume": {"streams": "replay"}})
    assert ids(run) == ids(attempt(tmp_path / "b", fitting(lambda: batched(StatefulStream()))))


class Shifted(Sticky):
    """What it notes at a load is no piece of the state, so it is not recognised."""

    def load_state_dict(self, state):
        self.skipped = range(state["read"])

    def rows(self):
        self.start = len(vars(self).get("skipped", ()))
        return super().rows()


def test_a_short_epoch_after_a_resume_is_named(tmp_path):
    (reason,) = reasons(after_stops(tmp_path, fitting(lambda: batched(Shifted())), ["batch:1"], settings=TRAIN_ON))
    assert reason.startswith("epoch 1 of the training loader has 4 batches, where the one before had 6")


def test_a_stream_that_ends_before_its_place_is_named(tmp_path):
    def stream(size):
        return fitting(lambda: batched(type("Files", (Stream,), {"mine": lambda _: range(size)})()))

    with pytest.raises(expmgr.Preempted):
        attempt(tmp_path, stream(24), "batch:3=SIGTERM")
    with pytest.raises(MismatchError, match="has ended after 2 batches of an epoch that had come to 4"):
        attempt(tmp_path, stream(8))


@pytest.mark.parametrize(
    ("batches", "earlier", "stated", "short"),
    [
        (0, [6], None, True),
        (5, [6, 6], None, True),
        (5, [6], 6, True),
        (5, [6], None, False),
        (4, [7, 5, 6], None, False),
        (2, [7, 5, 6], None, True),
        (3, [3, 3], 6, False),
        (0, [], 6, False),
    ],
)
def test_an_epoch_is_short_only_beyond_what_the_earlier_ones_explain(batches, earlier, stated, short):
    assert is_short(batches, earlier, stated=stated, remainder=None) == short


class Stamped(tiny.Samples):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"loaded_at": time.time_ns(), "file": f"/job-{time.time_ns()}/{index}.png"}


def test_a_field_that_differs_is_named_and_can_be_refused_or_passed_over(tmp_path):
    def resumed(root, **resume):
        build = fitting(lambda: batched(Stamped(24)))
        return after_stops(tmp_path / root, build, ["batch:2"], settings={"resume": resume}, max_epochs=1)

    (reason,) = reasons(resumed("warned", on_mismatch="warn"))
    assert reason.startswith("the training loader gives other values of batch.loaded_at in batch 3 of the epoch")
    assert reasons(resumed("passed over", unchecked=["batch.loaded_*"])) == []
    with pytest.raises(MismatchError, match=r"batch\.loaded_at"):
        resumed("refused")


class Counting(tiny.Samples):
    def __init__(self):
        super().__init__(24)
        self.loads, self.visits = [], np.zeros(24)

    def __getitem__(self, index):
        self.loads.append(index)
        self.visits[index] += 1
        return super().__getitem__(index)


def test_a_save_loads_no_sample_twice_and_holds_the_dataset_as_at_its_step(tmp_path, monkeypatch):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return batched(dataset)

        def state_dict(self):
            return {"loads": dataset.loads}

    digested, dataset = [], Counting()
    monkeypatch.setattr(source, "digest_batch", lambda batch: digested.append(batch["id"][0].item()) or {"batch": ""})
    settings, options = (
        {"checkpoint": {"every_steps": 3, "keep": {"last": 9}}},
        {"limit_val_batches": 0, "max_steps": 5},
    )
    run = attempt(tmp_path, lambda: (tiny.Model(), {"datamodule": Data()}), settings=settings, **options)
    assert dataset.loads == list(range(20))
    assert dataset.visits.tolist() == [1] * 20 + [0] * 4
    assert digested == [4, 12]  # after the first step and the third, and at no other
    saved = {c.step: torch.load(c.path)[Data.__qualname__]["loads"] for c in run.checkpoints}
    assert saved == {step: list(range(4 * step)) for step in (1, 3, 5)}


def test_a_sample_that_cannot_be_loaded_does_not_cost_the_save_before_it(tmp_path):
    with pytest.raises(expmgr.Preempted):
        attempt(tmp_path, fitting(lambda: batched(tiny.Samples(24))), "batch:2=SIGTERM,load:13=raise")
    (folder,) = tmp_path.glob("test/*/checkpoints/step-000000003-*")
    assert (folder / "manifest.json").exists()


class Doubling(DataLoader):
    def _get_iterator(self):
        return (batch | {"id": batch["id"] * 2} for batch in super()._get_iterator())


@pytest.mark.parametrize("workers", [0, slow(2)])
def test_a_loaders_own_iterator_is_used(tmp_path, workers):
    build = fitting(lambda: batched(tiny.Samples(24), Doubling, shuffle=True, num_workers=workers))
    run = after_stops(tmp_path / "a", build, ["batch:8"], max_epochs=2)
    assert sorted(ids(run)[24:]) == list(range(0, 48, 2))
    assert_same_run(run, attempt(tmp_path / "b", build, max_epochs=2))
    assert reasons(run) == []


@pytest.mark.parametrize("dataset", [lambda: tiny.Samples(24), Counted])
def test_a_collate_fn_that_a_hook_replaces_is_used(tmp_path, dataset):
    def replace(loader, epoch):
        loader.collate_fn = lambda rows: default_collate([row | {"id": epoch} for row in rows])

    build, options = fitting(lambda: batched(dataset())), {"callbacks": lambda: [Hook(on_train_epoch_start=replace)]}
    run = after_stops(tmp_path, build, ["batch:8"], **options)
    assert ids(run) == [0] * 24 + [1] * 24 + [2] * 24
    assert reasons(run) == []
