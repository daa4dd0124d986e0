"""After a load the optimizers are what they were at the save, whatever their own ``load_state_dict`` does."""

import itertools
import mmap
from collections import OrderedDict
from pathlib import Path

import pytest
import torch

import expmgr
from expmgr.checkpoints.files import collector_paused, read_file
from expmgr.state import round_trip
from tests.helpers import toy
from tests.helpers.harness import assert_same_run
from tests.helpers.oracle import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore")
ORDERS = itertools.cycle([1, -1])


class Masters(torch.optim.Optimizer):
    """Keeps float32 weights and float16 momentum for a bfloat16 model, and one count for all parameters."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        count = torch.zeros(2)
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            if not state:
                state.update(master=p.float(), speed=torch.zeros_like(p, dtype=torch.float16), count=count)
            state["count"] += 1
            state["speed"].mul_(0.9).add_(p.grad)
            p.copy_(state["master"].sub_(state["speed"] / state["count"][0], alpha=self.param_groups[0]["lr"]))


class Flat(torch.optim.Optimizer):
    """Its state is views of one tensor, which it decays as a whole."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.01})
        parameters = self.param_groups[0]["params"]
        self.all = torch.zeros(sum(p.numel() for p in parameters))
        for p, part in zip(parameters, self.all.split([p.numel() for p in parameters]), strict=True):
            self.state[p]["speed"] = part.view_as(p)

    @torch.no_grad()
    def step(self):
        self.all *= 0.9
        for p in self.param_groups[0]["params"]:
            p.sub_(self.state[p]["speed"].add_(p.grad), alpha=self.param_groups[0]["lr"])


class Wrapper(torch.optim.Optimizer):
    """Shares its groups with the optimizer inside, whose state its own ``state_dict`` leaves out."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.01})
        self.inner = torch.optim.Adam(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()


class Uninitialised(torch.optim.Optimizer):
    """Skips ``Optimizer.__init__``, and so takes no hooks."""

    def __init__(self, model):
        self.inner = toy.adam(model)
        self.param_groups, self.defaults, self.state = self.inner.param_groups, self.inner.defaults, OrderedDict()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    def step(self):
        self.inner.step()

    def zero_grad(self):
        self.inner.zero_grad()


def in_another_order(model):
    return torch.optim.Adam([*model.parameters()][:: next(ORDERS)], 0.01)


def with_a_parameter_of_no_model(model):
    scale = torch.nn.Parameter(torch.ones(()))
    model.register_forward_hook(lambda _, __, output: output * scale)
    return torch.optim.Adam([*model.parameters(), scale], 0.01)


@pytest.mark.parametrize("optimizer", [Masters, Flat, Wrapper, Uninitialised, with_a_parameter_of_no_model])
@pytest.mark.slow
def test_an_unusual_optimizer_resumes_exactly(tmp_path, optimizer):
    parts = {
        "optimizer": optimizer,
        "model": (lambda: toy.network().bfloat16()) if optimizer is Masters else toy.network,
    }
    run = toy.train(toy.preempted(toy.preempted(tmp_path / "a", 3, **parts), 9, **parts), **parts)[0]
    assert [(each.proof, each.inexact, each.warnings) for each in run.attempts[1:]] == [("exact", [], [])] * 2
    assert_same_run(run, toy.train(tmp_path / "b", **parts)[0])


def test_state_goes_to_its_parameter_by_name(tmp_path):
    run, model = toy.train(toy.preempted(tmp_path / "a", optimizer=in_another_order), optimizer=in_another_order)
    assert run.attempts[1].proof == "exact"
    assert_identical(toy.weights(model), toy.weights(toy.train(tmp_path / "b")[1]))


class Misloads(torch.optim.Adam):
    """Loses one tensor of the state that it loads."""

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.state[self.param_groups[0]["params"][0]]["exp_avg"] = torch.ones(8, 4)


@pytest.mark.parametrize("kind", [torch.optim.Adam, Misloads])
def test_a_resume_compares_no_tensor_that_it_copies_and_lets_the_file_go(tmp_path, monkeypatch, kind):
    compared, mapped, are_same = [], [], round_trip.are_same

    def optimizer(model):
        made = kind(model.parameters(), 0.01)
        made.register_step_pre_hook(lambda *_: mapped.append(str(tmp_path) in Path("/proc/self/maps").read_text()))
        return made

    monkeypatch.setattr(round_trip, "are_same", lambda *pair: compared.append(1) or are_same(*pair))
    with collector_paused():
        run, model = toy.train(toy.preempted(tmp_path, optimizer=optimizer), optimizer=optimizer)
    weights = len(toy.weights(model))
    assert (run.attempts[1].proof, any(mapped), len(compared)) == ("exact", False, weights + (kind is Misloads))


def test_a_write_to_a_loaded_tensor_never_reaches_the_file(tmp_path):
    torch.save({"a": torch.zeros(3)}, file := tmp_path / "file")
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        read_file(file, trust_pickle=False, name="it")["a"].add_(1)
    assert not torch.load(file)["a"].any()


def test_a_model_of_another_dtype_is_refused(tmp_path):
    with pytest.raises(
        expmgr.ExpmgrError, match=r"model\.0\.weight was float32\[8, 4\] at the save, and is now float64"
    ):
        toy.train(toy.preempted(tmp_path), model=lambda: toy.network().double())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["compression", "local steps"])
def test_ranks_that_differ_and_a_communication_hook(lab, kind):
    def launch(root, stop, expect):
        arguments = ("-m", "tests.helpers.unlike_ranks", kind, root, stop)
        ranks = [lab.python(*arguments, env={"RANK": str(rank), "WORLD_SIZE": "2"}) for rank in range(2)]
        return [rank.wait(expect).output.splitlines()[-1:] for rank in ranks]

    launch("stopped", 5, 75)
    assert launch("stopped", -1, 0) == launch("undisturbed", -1, 0)
    assert [(each.proof, each.inexact) for each in lab.run("stopped").attempts] == [(None, []), ("exact", [])]
