"""Whatever kind of value an ordinary script keeps, and wherever, it comes back exactly, and no secret is stored."""

import array
import copy
import datetime
import os
import sys
import types
from collections import OrderedDict

import pandas
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import expmgr
from tests.frontends.loop.test_variables import assert_exact, parts, stop_if, train_on
from tests.helpers import toy
from tests.helpers.oracle import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore")


class Frozen(OrderedDict):
    def update(self, *_):
        raise TypeError("frozen")

    pop = __delitem__ = clear = update


def counter():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


def with_a_class_attribute():
    class Patience:
        bad = 0

    return Patience


def a_module():
    module = sys.modules["stopping"] = types.ModuleType("stopping")
    module.__spec__ = True
    exec("bad = 0\ndef advance():\n    global bad\n    bad += 1\n    return bad", vars(module))
    return module


def _raise_bad(kind):
    kind.bad += 1
    return kind.bad


def _add_a_row(frame):
    frame.loc[len(frame)] = [0.5, "a"]
    return len(frame)


def _count_beside_a_parameter(state):
    state["bad"] += 1
    return state["bad"]


def _add_a_key(config):
    config[f"key {len(config)}"] = [1]
    return len(config)


# How each is made, and how the end of an epoch changes it and gets a number from it.
KINDS = {
    "closure": (counter, lambda advance: advance()),
    "class attribute": (with_a_class_attribute, _raise_bad),
    "another module": (a_module, lambda module: module.advance()),
    "DataFrame": (lambda: pandas.DataFrame(columns=["score", "name"]), _add_a_row),
    "array": (lambda: array.array("d"), lambda values: values.append(1) or len(values)),
    "dates": (list, lambda dates: dates.append(datetime.date(2026, 1, 1)) or len(dates)),
    "beside a parameter": (lambda: {"t": torch.nn.Parameter(torch.ones(1)), "bad": 0}, _count_beside_a_parameter),
    "frozen dict": (lambda: Frozen(width=8), _add_a_key),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_state_that_only_a_later_epoch_uses(tmp_path, kind):
    def script(root, stop):
        (manager, model, optimizer, loader), weight = parts(root), 1
        make, advance = KINDS[kind]
        held = make()
        if kind == "another module":
            held, advance = held.advance, lambda function: function()
        with manager.loop(model=model, optimizer=optimizer) as loop:
            for _ in loop.epochs(4):
                for (x,) in loop.steps(loader):
                    train_on(model, optimizer, x, weight)
                    stop_if(loop.global_step == stop)
                weight = advance(held)
        return toy.weights(model), weight

    assert_exact(script, tmp_path, stops=(5, 9))


def test_a_copy_of_the_best_model_and_what_the_block_takes_from_the_untrained_one(tmp_path):
    def script(root, stop):
        (manager, model, optimizer, loader), best = parts(root), None
        with manager.loop(model=model, optimizer=optimizer) as loop:
            first = copy.deepcopy(model.state_dict())
            for epoch in loop.epochs(4):
                for (x,) in loop.steps(loader):
                    train_on(model, optimizer, x)
                    stop_if(loop.global_step == stop)
                if epoch < 2:
                    best = copy.deepcopy(model)
                elif epoch == 2:
                    model.load_state_dict(first)
        return toy.weights(model), toy.weights(best), best(torch.ones(4)).requires_grad

    assert_exact(script, tmp_path, stops=(5, 9, 10))


@pytest.mark.parametrize("logs_last", [False, True])
def test_a_range_goes_on_where_it_was(tmp_path, logs_last):
    def script(root, stop):
        manager, model, optimizer, _ = parts(root)
        start = 0
        if logs_last:
            with manager.loop(model=model, optimizer=optimizer) as loop:
                for step in range(start, 10):
                    train_on(model, optimizer, torch.randn(2, 4), step)
                    loop.step()
                    stop_if(loop.global_step == stop)
        else:
            with manager.loop(model=model, optimizer=optimizer) as loop:
                for step in range(3, 23, 2):
                    train_on(model, optimizer, torch.randn(2, 4), step)
                    stop_if(loop.global_step == stop)
                    loop.step()
        return toy.weights(model), loop.global_step

    assert_exact(script, tmp_path)


def prefetching(batches):
    current = next(batches, None)
    while current is not None:
        ahead = next(batches, None)
        yield current
        current = ahead


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.slow
def test_a_prefetcher_loses_no_batch(tmp_path, window):
    def script(root, stop, crash=None):
        manager, model, optimizer, _ = parts(root)
        loader, seen = DataLoader(toy.rows(), 2, shuffle=True), 0
        with manager.loop(model=model, optimizer=optimizer) as loop:
            for _ in loop.epochs(3):
                for (x,) in prefetching(loop.batches(loader)):
                    assert loop.global_step != crash
                    model(x).square().mean().backward()
                    if (seen := seen + 1) % window == 0:
                        optimizer.step()
                        optimizer.zero_grad()
                        loop.step()
                        stop_if(loop.global_step == stop)
        return toy.weights(model), seen

    assert_exact(script, tmp_path, stops=(2, 7, 10))
    with pytest.raises(AssertionError):
        script(tmp_path / "crashed", None, crash=10)
    assert_identical(script(tmp_path / "crashed", None), script(tmp_path / "undisturbed", None))


def test_an_update_before_a_break_is_counted(tmp_path):
    def script(root, stop):
        manager, model, optimizer, loader = parts(root)
        with manager.loop(model=model, optimizer=optimizer) as loop:
            for _ in loop.epochs(3):
                for (x,) in loop.steps(loader):
                    train_on(model, optimizer, x)
                    stop_if(loop.global_step == stop)
                    if loop.batch_index == 2:
                        break
        return toy.weights(model), loop.global_step

    assert_exact(script, tmp_path, stops=(1, 5))
    assert script(tmp_path / "stopped", None)[1] == 9


def test_a_loader_that_is_made_from_each_epochs_rollout(tmp_path):
    def script(root, stop):
        manager, model, optimizer, _ = parts(root)
        with manager.loop(model=model, optimizer=optimizer) as loop:
            for _ in loop.epochs(4):
                states = torch.randn(12, 4)
                rollout = TensorDataset(states + model(states).detach())
                for (x,) in loop.steps(DataLoader(rollout, 4, shuffle=True)):
                    train_on(model, optimizer, x)
                    stop_if(loop.global_step == stop)
        return toy.weights(model)

    assert_exact(script, tmp_path, stops=(1, 4, 8))


@pytest.mark.slow
def test_a_validation_loader_with_persistent_workers_that_the_script_reads_itself(tmp_path):
    def script(root, stop):
        manager, model, optimizer, loader = parts(root)
        loaders = {"val": DataLoader(toy.rows(), 8, num_workers=1, persistent_workers=True)}
        with manager.loop(model=model, optimizer=optimizer) as loop:
            for _ in loop.epochs(3):
                for (x,) in loop.steps(loader):
                    train_on(model, optimizer, x + torch.randn(4))
                    stop_if(loop.global_step == stop)
                loop.log(batches=len(list(loaders["val"])))
        return toy.weights(model)

    assert_exact(script, tmp_path, stops=(5,))


def test_a_renamed_variable_is_a_refusal_that_names_it(tmp_path):
    source = """
manager, model, optimizer, loader = parts(root)
bad = 0
with manager.loop(model=model, optimizer=optimizer) as loop:
    for (x,) in loop.steps(loader):
        train_on(model, optimizer, x)
        bad += 1
        stop_if(loop.global_step == stop)
"""

    def run(text, stop):
        given = {"parts": parts, "train_on": train_on, "stop_if": stop_if}
        exec(text, given | {"__name__": "script", "root": tmp_path, "stop": stop})

    with pytest.raises(expmgr.Preempted):
        run(source, 1)
    with pytest.raises(expmgr.ExpmgrError, match=r"variables\.bad was saved, and the script has no such variable"):
        run(source.replace("bad", "patience"), None)


SECRETS = """
import json, os, signal, torch, expmgr
vault = lambda name: json.loads(os.environ["VAULT"])[name]

class Client:
    def __init__(self):
        self.calls, self.auth_token = 0, None
    def state_dict(self):
        return {"calls": self.calls, "auth_token": self.auth_token}
    def load_state_dict(self, state):
        vars(self).update(state)

def renew():
    global session_token
    session_token = vault("global")

manager = expmgr.ExperimentManager()
model, client, headers, api_key, url = torch.nn.Linear(4, 1), Client(), {}, None, None
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with manager.loop(model=model, optimizer=optimizer, client=client) as loop:
    for step in range(loop.global_step, 6):
        optimizer.zero_grad()
        model(torch.randn(4)).backward()
        optimizer.step()
        api_key, headers["Authorization"], client.auth_token = api_key or vault("key"), vault("header"), vault("client")
        url, headers["calls"] = url or f"service/{api_key}", headers.get("calls", 0) + 1
        model.credentials, loop.state["login"] = [{"Id": vault("model")}], {"password": vault("state")}
        client.calls += 1
        renew()
        if step == int(os.environ["FAIL"]):
            raise OSError(f"{url} has refused {api_key}")
        loop.step()
print("RESULT", client.calls, headers["calls"], api_key == vault("key"))
"""


@pytest.mark.slow
def test_no_secret_is_in_any_file_of_a_run_or_of_mlflow(lab):
    names = ("global", "key", "header", "client", "model", "state")
    vault = {name: f"made{number}up{name}{os.urandom(6).hex()}" for number, name in enumerate(names)}
    (lab.folder / "train.py").write_text(SECRETS)
    env = {"VAULT": str(vault).replace("'", '"')}
    lab.python("train.py", env=env | {"FAIL": "3"}).wait(expect=1)
    assert "RESULT 6 6 True" in lab.python("train.py", env=env | {"FAIL": "-1"}).wait(expect=0).output
    files = [path for path in lab.folder.rglob("*") if path.is_file()]
    assert {"mlflow.db", "state.ckpt", "rank-0.txt"} <= {path.name for path in files}
    assert [(name, path) for path in files for name, text in vault.items() if text.encode() in path.read_bytes()] == []
