"""Every kind of loader resumes exactly, or start-up says why not."""

import itertools
import random
import tracemalloc

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader

import expmgr
from tests.helpers import tiny
from tests.helpers.harness import assert_same_run, final_state
from tests.helpers.in_process import TRAIN_ON, after_stops, attempt
from tests.helpers.tiers import slow_except

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(tiny.Model):
    def training_step(self, batch):
        parts = [part for part in (batch if isinstance(batch, list) else [batch]) if part is not None]
        return super().training_step({key: torch.cat([part[key] for part in parts]) for key in ("x", "y")})


class OwnGenerator(tiny.Samples):
    def __init__(self):
        super().__init__(24)
        self.noise = np.random.default_rng(3)

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"x": sample["x"] + self.noise.random()}


class ShufflesInPlace:
    """Each epoch's order builds on the last one's."""

    def __init__(self):
        self.order, self.epoch = list(range(24)), 0

    def __len__(self):
        return 6

    def __iter__(self):
        random.Random(self.epoch).shuffle(self.order)
        for start in range(0, 24, 4):
            yield random.sample(self.order[start : start + 4], 4)
        self.epoch += 1


class Stream(IterableDataset):
    def __init__(self):
        self.samples, self.passes = tiny.Samples(24), 0

    def mine(self):
        worker = get_worker_info()
        order = random.Random(self.passes).sample(range(24), 24)
        return order[worker.id :: worker.num_workers] if worker else order

    def __iter__(self):
        self.passes += 1
        return (self.samples[index] for index in self.mine())


class StatefulStream(Stream):
    position = 0

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)

    def __iter__(self):
        for index in self.mine()[self.position :]:
            self.position += 1
            yield self.samples[index]
        self.position, self.passes = 0, self.passes + 1


class SizedStream(Stream):
    def __len__(self):
        return 24


class OwnLoader:
    def __iter__(self):
        samples = tiny.Samples(24)
        return (default_collate([samples[int(i)] for i in batch]) for batch in torch.randperm(24).split(4))


class NewGeneratorEachEpoch(OwnGenerator):
    """Its generator also lies behind many rows of plain data."""

    def __init__(self):
        super().__init__()
        self.tokens = [[[n] * 32] * 32 for n in range(200)]
        self.sampler = DistributedSampler(range(24), 1, 0)
        self.sampler.set_epoch = lambda epoch: setattr(self, "noise", np.random.default_rng(epoch))


def with_its_sampler(dataset):
    return batched(dataset, sampler=dataset.sampler)


def batched(dataset, kind=DataLoader, **options):
    return kind(dataset, batch_size=4, **options)


def uneven_pair():
    return [batched(tiny.Samples(24), shuffle=True), batched(tiny.Samples(16), shuffle=True)]


LOADERS = {
    "weighted sampler": lambda: batched(tiny.Samples(24), sampler=WeightedRandomSampler(range(1, 25), 24)),
    "sampler that is told the epoch": lambda: batched(tiny.Samples(24), sampler=DistributedSampler(range(24), 1, 0)),
    "the same, in a batch sampler": lambda: DataLoader(
        tiny.Samples(24), batch_sampler=BatchSampler(DistributedSampler(range(24), 1, 0), 4, drop_last=False)
    ),
    "sampler's generator": lambda: batched(tiny.Samples(24), shuffle=True, generator=torch.Generator().manual_seed(1)),
    "dataset's generator": lambda: batched(OwnGenerator()),
    "a new one each epoch": lambda: with_its_sampler(NewGeneratorEachEpoch()),
    "batch sampler with a memory": lambda: DataLoader(tiny.Samples(24), batch_sampler=ShufflesInPlace()),
    "the same, with workers": lambda: DataLoader(tiny.Samples(24), batch_sampler=ShufflesInPlace(), num_workers=2),
    "cycled pair": uneven_pair,
    "padded pair": lambda: CombinedLoader(uneven_pair(), "max_size"),
    "cut pair": lambda: CombinedLoader([batched(tiny.Samples(40), shuffle=True), batched(SizedStream())], "min_size"),
    "stream cycled beside a set": lambda: [batched(tiny.Samples(8), shuffle=True), batched(StatefulStream())],
    "stream": lambda: batched(Stream()),
    "sized stream": lambda: batched(SizedStream()),
    "stream in workers": lambda: batched(Stream(), num_workers=2),
    "stream in persistent workers": lambda: batched(Stream(), num_workers=2, persistent_workers=True),
    "stateful stream": lambda: batched(StatefulStream()),
    "stateful stream in workers": lambda: batched(StatefulStream(), StatefulDataLoader, num_workers=2),
    "the same, persistent": lambda: batched(StatefulStream(), num_workers=2, persistent_workers=True),
    "stateful loader over a set": lambda: batched(tiny.Samples(24), StatefulDataLoader, shuffle=True),
    "an iterable of its own": OwnLoader,
}


def fitting(loader):
    return lambda: (Model(), {"train_dataloaders": loader(), "val_dataloaders": batched(tiny.Samples(10))})


@pytest.mark.parametrize("kind", slow_except(LOADERS, "stateful stream"))
def test_resumes_exactly(tmp_path, kind):
    """Each has six batches an epoch. The stops fall in mid-epoch, on its last batch, and on its start."""
    build = fitting(LOADERS[kind])
    undisturbed = attempt(tmp_path / "a", build, max_epochs=4)
    stops = ["batch:0", "batch:4", "val:6", "batch:8", "epoch_end:1", "batch:15", "val:18", "batch:20"]
    run = after_stops(tmp_path / "b", build, stops, max_epochs=4)
    assert undisturbed.step == 24
    assert_same_run(run, undisturbed)
    assert [a.inexact for a in run.attempts] == [[]] * 9


def test_a_sampler_whose_length_varies_ends_each_epoch_as_in_plain_lightning(tmp_path):
    class Buckets(torch.utils.data.Sampler):
        sampler, epoch = property(lambda self: self), 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 6 - self.epoch % 2

        def __iter__(self):
            return iter(torch.randperm(24).view(6, 4).tolist()[: len(self)])

    build = fitting(lambda: DataLoader(tiny.Samples(24), batch_sampler=Buckets()))
    run = after_stops(tmp_path / "a", build, ["batch:7", "batch:9"], accumulate_grad_batches=2)
    assert run.step == 9
    assert_same_run(run, attempt(tmp_path / "b", build, accumulate_grad_batches=2))


class Split(IterableDataset):
    def __iter__(self):
        random.seed(0)
        return (tiny.Samples(40)[n] for n in range(40) if random.random() < 0.7)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_seeds_itself_gets_the_numbers_that_it_asked_for(tmp_path, workers):
    expected = [sample["id"] for sample in Split()]
    run = after_stops(
        tmp_path,
        fitting(lambda: DataLoader(Split(), 8, num_workers=workers, drop_last=True)),
        ["batch:0"],
        max_epochs=1,
    )
    assert final_state(run)["callbacks"]["Witness"]["ids"] == expected[: len(expected) // 8 * 8]


class Drawing(IterableDataset):
    def __iter__(self):
        return (tiny.Samples(99)[n] for n in np.random.randint(99, size=8).tolist())


def seed_numpy(_):
    np.random.seed(5)


def test_a_streams_workers_keep_the_seeds_that_the_user_gives_them(tmp_path):
    """That is how ranks are told apart."""
    loader = batched(Drawing(), num_workers=1, worker_init_fn=seed_numpy)
    ids = final_state(attempt(tmp_path, fitting(lambda: loader), max_epochs=1))["callbacks"]["Witness"]["ids"]
    assert ids == np.random.RandomState(5).randint(99, size=8).tolist()


def test_an_endless_iterator_goes_on_across_epochs(tmp_path):
    def endless():
        samples = tiny.Samples(100)
        return (default_collate([samples[n], samples[n + 1]]) for n in itertools.count(0, 2))

    build, options = fitting(endless), {"limit_train_batches": 5}
    run = after_stops(tmp_path / "a", build, ["batch:2", "val:5", "batch:11"], **options)
    assert_same_run(run, attempt(tmp_path / "b", build, **options))
    assert final_state(run)["callbacks"]["Witness"]["ids"] == list(range(30))


def test_only_a_replay_is_warned_of(tmp_path, caplog):
    after_stops(tmp_path / "a", fitting(LOADERS["stateful stream"]), ["batch:2"])
    assert "read again" not in caplog.text
    after_stops(tmp_path / "b", fitting(LOADERS["stream"]), ["batch:2"])
    assert "Stream is read again from the start of the epoch to skip 3 batches" in caplog.text


def test_the_users_own_seed_still_decides_the_order(tmp_path):
    def ids(seed):
        loader = batched(tiny.Samples(24), shuffle=True, generator=torch.Generator().manual_seed(seed))
        return final_state(attempt(tmp_path / str(seed), fitting(lambda: loader)))["callbacks"]["Witness"]["ids"]

    assert ids(1) != ids(2)


def mark(_):
    get_worker_info().dataset.rows.zero_()


def test_a_worker_init_fn_finds_the_users_dataset(tmp_path):
    zeroed = tiny.Samples(8)
    zeroed.rows.zero_()
    run = attempt(tmp_path, fitting(lambda: batched(tiny.Samples(8), num_workers=1, worker_init_fn=mark)), max_epochs=1)
    other = attempt(tmp_path / "b", fitting(lambda: batched(zeroed)), max_epochs=1)
    assert_same_run(run, other)


class Billion(torch.utils.data.Dataset):
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        return {"id": index, "x": torch.randn(6), "y": torch.ones(1)}


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.slow
def test_a_billion_samples_are_never_listed(tmp_path, shuffled):
    sampler = torch.utils.data.RandomSampler(Billion(), replacement=True) if shuffled else None
    build, options = fitting(lambda: batched(Billion(), sampler=sampler)), {"max_steps": 6}
    undisturbed = attempt(tmp_path / "a", build, **options)
    tracemalloc.start()
    run = after_stops(tmp_path / "b", build, ["batch:2"], **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same_run(run, undisturbed)
    assert peak < 50e6


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        (
            lambda: batched(tiny.Samples(24)),
            lambda: batched(tiny.Samples(8)),
            "train_dataloader's size: 24 -> 8",
        ),
        (
            lambda: batched(tiny.Samples(24)),
            lambda: batched(tiny.Samples(24, seed=5)),
            "train_dataloader has other data",
        ),
        (LOADERS["stream in workers"], LOADERS["stream"], "streams through 0 workers instead of 2"),
        (uneven_pair, lambda: uneven_pair()[0], "1 training loaders instead of 2"),
    ],
)
def test_changed_data_is_named_and_recorded(tmp_path, caplog, before, after, named):
    with pytest.raises(expmgr.Preempted):
        attempt(tmp_path, fitting(before), "batch:2=SIGTERM")
    with pytest.raises(expmgr.ExpmgrError, match=named):
        attempt(tmp_path, fitting(after))
    run = attempt(tmp_path, fitting(after), settings=TRAIN_ON)
    assert named in caplog.text
    assert any(named in reason for reason in run.attempts[2].inexact)
    assert run.state == "finished"
    assert not run.latest_checkpoint.exact


def test_another_number_of_threads_is_named(tmp_path):
    with pytest.raises(expmgr.Preempted):
        attempt(tmp_path, fitting(OwnLoader), "batch:2=SIGTERM")
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        (reason,) = attempt(tmp_path, fitting(OwnLoader), max_epochs=3).attempts[1].inexact
    finally:
        torch.set_num_threads(threads)
    assert reason.startswith("the hardware has changed")


def test_without_exact_the_loaders_are_the_users_own(tmp_path):
    settings = {"resume": {"exact": False}}
    build = fitting(lambda: batched(tiny.Samples(24)))
    run = after_stops(tmp_path, build, ["batch:3", "epoch_end:0"], settings=settings, max_epochs=2)
    assert final_state(run)["callbacks"]["Witness"]["ids"] == [*range(16), *range(8), *range(24)]
    assert "resume.exact is false" in run.attempts[1].inexact[0]
