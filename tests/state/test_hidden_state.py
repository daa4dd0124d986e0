"""Wherever state is hidden, and whatever it is called, a resume is exact or refused."""

import itertools
import os
import tempfile
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import expmgr
from expmgr.state.audit import describe
from tests.helpers import tiny, toy
from tests.helpers.harness import assert_same_run
from tests.helpers.in_process import after_stops, attempt
from tests.helpers.oracle import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore")

PLACES = st.sampled_from(["attribute", "optimizer", "dataset", "closure", "global", "class", "hook"])
NAMES = st.sampled_from(["cache", "api_key", "token", "start_time", "pid", "path", "last", "hooks", "num_workers"])
# How a value starts, how a step changes it, and the number that it stands for.
KINDS = {
    "number": (lambda: 0, lambda value: value + 1, float),
    "text": (lambda: "a/", lambda value: value + "a", len),
    "tensor": (
        lambda: torch.zeros(70_000),
        lambda value: value.index_fill_(0, torch.tensor(77), value[77] + 1),
        torch.sum,
    ),
    "array": (lambda: np.zeros(3), lambda value: value + 1, np.sum),
    "table": (lambda: pd.DataFrame({"n": [0]}), lambda value: value + 1, lambda value: value["n"].sum()),
    "parameter in a dict": (
        lambda: {"p": nn.Parameter(torch.zeros(()))},
        lambda value: (value["p"].data.add_(1), value)[1],
        lambda value: value["p"].item(),
    ),
    "copy of a layer": (
        lambda: nn.LeakyReLU(0),
        lambda value: nn.LeakyReLU(value.negative_slope + 1),
        lambda value: value.negative_slope,
    ),
    "iterator": (itertools.count, lambda value: (next(value), value)[1], lambda value: int(repr(value)[6:-1])),
}
GLOBALS = {}


def is_not_stored(place, name, kind):
    """An iterator cannot be, and neither a secret nor an object in a dataset may be."""
    is_data = place == "dataset" and kind in ("table", "parameter in a dict", "copy of a layer")
    return kind == "iterator" or is_data or (kind == "text" and name in ("api_key", "token"))


def hiding(hidden):
    """Return the parts of a training whose loss depends on a value in each of these places."""
    owners = {}

    def advance(place, name, kind):
        _, change, number = KINDS[kind]
        table = owners[place]
        table[name] = change(table[name])
        return 1 + 0.01 * float(number(table[name]))

    def model():
        net = type("Net", (nn.Sequential,), {"shared": {}})(*toy.network())
        GLOBALS.clear()
        owners.update({"attribute": vars(net), "closure": {}, "global": GLOBALS, "class": net.shared, "hook": {}})
        for place, name, kind in hidden:
            if place == "hook":
                net[0].weight.register_hook(lambda grad, entry=(place, name, kind): grad * advance(*entry))
            else:
                net.register_forward_hook(lambda _, __, output, entry=(place, name, kind): output * advance(*entry))
        return net

    def data():
        owners["dataset"] = vars(rows := toy.rows())
        return rows

    def optimizer(net):
        owners["optimizer"] = vars(adam := toy.adam(net))
        for place, name, kind in hidden:
            owners[place][name] = KINDS[kind][0]()
        return adam

    return {"model": model, "data": data, "optimizer": optimizer}


@pytest.mark.slow
@settings(max_examples=40, phases=[Phase.generate])
@given(
    st.lists(st.tuples(PLACES, NAMES, st.sampled_from([*KINDS])), max_size=3, unique_by=lambda e: e[:2]),
    st.integers(1, 10),
)
def test_a_resume_is_exact_or_refused(hidden, stop):
    parts = hiding(hidden)
    with tempfile.TemporaryDirectory() as root:
        expected = toy.weights(toy.train(Path(root, "a"), **parts)[1])
        try:
            run, model = toy.train(toy.preempted(Path(root, "b"), stop, **parts), **parts)
        except expmgr.ExpmgrError as error:
            assert "would not be the same run" in str(error)
            assert any(is_not_stored(*each) for each in hidden)
        else:
            assert_identical(toy.weights(model), expected)
            assert (run.attempts[1].proof, run.attempts[1].inexact) == ("exact", [])


class SetUpOnce(nn.Linear):
    """Its first pass makes a hook, a file and an object, each behind a guard."""

    def __init__(self):
        super().__init__(4, 1)
        self.ready, self.is_open, self.noise, self.calls = False, False, None, 0

    def forward(self, x):
        if not self.ready:
            self.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
            self.ready = True
        if not self.is_open:
            self.file, self.is_open = open(os.devnull, "w"), True  # noqa: SIM115
        self.noise, self.calls = self.noise or np.polynomial.Polynomial([1, 2]), self.calls + 1
        self.file.write("a line")
        return super().forward(x) * (1 + 0.01 * self.noise(self.calls))


def test_a_flag_is_not_restored_without_what_it_guards(tmp_path):
    run = toy.train(
        toy.preempted(toy.preempted(tmp_path / "a", 3, model=SetUpOnce), 8, model=SetUpOnce), model=SetUpOnce
    )[0]
    assert [(each.inexact, each.warnings) for each in run.attempts] == [([], [])] * 3
    assert_same_run(run, toy.train(tmp_path / "b", model=SetUpOnce)[0])


def test_what_the_first_step_makes_and_later_ones_change_is_refused_and_warned_of(tmp_path):
    class Decaying(nn.Linear):
        rates = None

        def forward(self, x):
            self.rates = self.rates or (0.5**n for n in range(99))
            return super().forward(x) * next(self.rates)

    with pytest.raises(expmgr.ExpmgrError, match=r"model\.rates\."):
        toy.train(toy.preempted(tmp_path, model=lambda: Decaying(4, 1)), model=lambda: Decaying(4, 1))
    assert (
        "model.rates, which cannot be saved" in expmgr.open_run(*(tmp_path / "test").iterdir()).attempts[0].warnings[0]
    )


def test_an_array_past_the_budget_is_not_called_exact(tmp_path, monkeypatch):
    def large():
        model = toy.network()
        model.bank = torch.zeros(1 << 20)
        return model

    monkeypatch.setattr(describe, "MOST_HASHED_BYTES", 1 << 20)
    (reason,) = toy.train(toy.preempted(tmp_path, model=large), model=large)[0].attempts[1].inexact
    assert reason.startswith("model.bank could be compared only by a sample")


class Lazy(torch.utils.data.Dataset):
    def __init__(self, mark):
        self.mark, self.is_loaded, self.rows, self.seen = mark, False, None, {}

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if not self.is_loaded:
            self.rows, self.is_loaded = [f"private row {self.mark}"] * 16, True
        self.seen[index] = self.rows[index]
        return (torch.full((4,), float(self.rows[index][-1])),)


def test_what_a_dataset_loads_is_never_stored_and_a_fork_reads_its_own(tmp_path):
    source = toy.train(toy.preempted(tmp_path, data=lambda: Lazy(1)), data=lambda: Lazy(1))[0]
    assert source.attempts[1].proof == "exact"
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"private row" in path.read_bytes()]
    other = Lazy(2)
    toy.train(tmp_path, data=lambda: other, resume={"checkpoint": source.checkpoints[0].path})
    assert set(other.seen.values()) == {"private row 2"}


class StartHooks(tiny.Model):
    def __init__(self):
        super().__init__()
        self.scale, self.history = 1.0, []

    def on_fit_start(self):
        self.scratch, self.layers[2].p = self.given
        self.first_weights = self.layers[0].weight.detach().clone()

    def on_train_epoch_start(self):
        if self.current_epoch == 0:
            self.scale = 0.5

    def training_step(self, batch):
        assert (self.scratch, self.layers[2].p) == self.given
        self.history.append(len(self.history))
        drift = (self.layers[0].weight - self.first_weights).square().sum()
        return super().training_step(batch) * self.scale + drift


class Reader(lightning.Callback):
    """It shares a list with the model, and its load would part the two."""

    def setup(self, trainer, model, stage):
        self.history = model.history

    def state_dict(self):
        return {"history": self.history}

    def load_state_dict(self, state):
        self.history = list(state["history"])

    def on_train_batch_end(self, trainer, model, *_):
        assert self.history is model.history


@pytest.mark.slow
def test_what_start_hooks_set_stands_on_a_resume_and_in_a_fork(tmp_path):
    jobs, options = itertools.count(), {"callbacks": lambda: [Reader()], "max_epochs": 2}

    def build(dropout=0.1):
        model = StartHooks()
        model.given = f"/scratch/job-{next(jobs)}", dropout
        return model, {"datamodule": tiny.Data()}

    run = after_stops(tmp_path / "a", build, ["batch:2", "batch:10"], **options)
    assert [each.proof for each in run.attempts] == [None, "exact", "exact"]
    assert_same_run(run, attempt(tmp_path / "b", build, **options))
    assert b"/scratch/job" not in Path(run.latest_checkpoint.path).read_bytes()
    fork = {"resume": {"checkpoint": run.checkpoints[0].path}}
    assert attempt(tmp_path / "a", lambda: build(0.5), settings=fork, **options).state == "finished"


class Averaging(torch.optim.SGD):
    """Keeps its state by the ids of its parameters, and saves it by their positions."""

    def __init__(self, model):
        super().__init__(model.parameters(), 0.05)
        self.averages = {}

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = self.averages.setdefault(id(parameter), parameter.grad.clone()).lerp_(parameter.grad, 0.5)
            parameter.grad = parameter.grad.clone()
        super().step()

    def state_dict(self):
        return super().state_dict() | {"averages": list(self.averages.values())}

    def load_state_dict(self, state):
        super().load_state_dict({key: state[key] for key in ("state", "param_groups")})
        self.averages = {
            id(p): a.clone() for p, a in zip(self.param_groups[0]["params"], state["averages"], strict=True)
        }


def test_a_dict_that_is_keyed_by_ids_keeps_the_keys_of_this_process(tmp_path):
    built = []  # so that no launch gets the addresses of an earlier one

    def optimizer(model):
        built.append(Averaging(model))
        return built[-1]

    _, undisturbed = toy.train(tmp_path / "a", optimizer=optimizer)
    _, resumed = toy.train(toy.preempted(tmp_path / "b", optimizer=optimizer), optimizer=optimizer)
    assert_identical(toy.weights(resumed), toy.weights(undisturbed))


class Window(nn.Sequential):
    """Its slots start as one tensor, and each is then given a tensor of its own."""

    def __init__(self):
        super().__init__(*toy.network())
        self.calls = 0
        self.first = self.second = self.zero = torch.zeros(())

    def forward(self, rows):
        self.calls += 1
        if self.calls in (1, 2):
            setattr(self, ("first", "second")[self.calls - 1], rows.mean())
        return super().forward(rows) + self.first - self.second + self.zero


def test_values_that_were_one_object_as_built_stay_apart_through_several_resumes(tmp_path):
    _, undisturbed = toy.train(tmp_path / "a", model=Window)
    for stop in (3, 6):
        toy.preempted(tmp_path / "b", stop, model=Window)
    _, resumed = toy.train(tmp_path / "b", model=Window)
    assert_identical(toy.weights(resumed), toy.weights(undisturbed))
