"""A script's variables are state, its counts go on, and a loop that could not go on is refused at once."""

import copy
import itertools
import os
import signal
import weakref
from collections import deque
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

import expmgr
from expmgr.engine.mark_budget import MarkBudget
from expmgr.frontends.loop.forms import Forms
from tests.helpers import toy
from tests.helpers.loops import manager_in
from tests.helpers.oracle import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore")
calls = 0


def parts(root, **sections):
    manager, model = manager_in(root, **sections), toy.network()
    return manager, model, toy.adam(model), DataLoader(toy.rows(), 4, shuffle=True)


def train_on(model, optimizer, x, weight=1.0):
    optimizer.zero_grad()
    (loss := weight * model(x).square().mean()).backward()
    optimizer.step()
    return loss.item()


def stop_if(condition):
    if condition:
        os.kill(os.getpid(), signal.SIGTERM)


def assert_exact(script, tmp_path, stops=(2, 4, 7)):
    """The script takes a root and the step to stop at, and returns all that it has computed."""
    expected = script(tmp_path / "undisturbed", None)
    for stop in stops:
        with pytest.raises(expmgr.Preempted):
            script(tmp_path / "stopped", stop)
    assert_identical(script(tmp_path / "stopped", None), expected)
    run = expmgr.open_run(next((tmp_path / "stopped/test").iterdir()))
    assert [(attempt.inexact, attempt.warnings) for attempt in run.attempts] == [([], [])] * (len(stops) + 1)
    assert_identical(script(tmp_path / "stopped", None), expected)  # as a finished run


def count_a_call():
    global calls
    calls += 1
    return calls


def test_locals_closures_and_globals_go_on_and_reach_the_code_after_training(tmp_path):
    def script(root, stop):
        global calls
        manager, model, optimizer, loader = parts(root)
        calls, replay, tally = 0, deque(maxlen=3), SimpleNamespace(rows=0)

        def weight():
            return 1 + total / 100

        with manager.loop(model=model, optimizer=optimizer) as loop:
            total, history = 0.0, []
            for _ in loop.epochs(3):
                for (x,) in loop.steps(loader):
                    replay.append(x)
                    tally.rows += len(x)
                    total += (loss := train_on(model, optimizer, torch.cat([*replay]), weight() / count_a_call()))
                    stop_if(loop.global_step + 1 == stop)
                history.append(loss)
            history.append(total)
        return toy.weights(model), history, calls, tally.rows

    assert_exact(script, tmp_path)


def test_a_boundary_without_a_snapshot_still_saves_the_variables_as_they_are(tmp_path, monkeypatch):
    def script(root, stop):
        manager, model, optimizer, loader = parts(root)
        with manager.loop(model=model, optimizer=optimizer) as loop:
            total = 0.0
            for _ in loop.epochs(3):
                for (x,) in loop.steps(loader):
                    total += train_on(model, optimizer, x)
                    stop_if(loop.global_step + 1 == stop)
        return toy.weights(model), total

    monkeypatch.setattr(MarkBudget, "at_boundary", lambda budget, _: setattr(budget, "stride", 1000))
    assert_exact(script, tmp_path, stops=(3, 7))


def test_the_totals_of_a_helper_go_on(tmp_path):
    def train_one_epoch(loop, model, optimizer, loader, stop):
        total = 0.0
        bar = tqdm(loop.batches(loader))
        for (x,) in bar:
            total += train_on(model, optimizer, x)
            loop.step()
            bar.set_postfix(total=total)
            stop_if(loop.global_step == stop)
            if loop.batch_index == 2:
                break
        return total

    def script(root, stop):
        manager, model, optimizer, loader = parts(root)
        with manager.loop(model=model, optimizer=optimizer) as loop:
            totals = []
            for _ in loop.epochs(3):
                total = train_one_epoch(loop, model, optimizer, loader, stop)
                totals.append(total)
        return totals

    assert_exact(script, tmp_path)


def test_a_loop_without_iterators_is_restored_after_the_set_up_in_its_block(tmp_path):
    def script(root, stop):
        manager, model, optimizer, _ = parts(root)
        with manager.loop(model=model, optimizer=optimizer) as loop:
            target, noise, ahead = copy.deepcopy(model), 1.0, torch.randn(2, 4)
            for step in range(loop.global_step, 9):
                train_on(model, optimizer, ahead * noise + target(ahead).detach())
                noise, ahead = 0.9 * noise, torch.randn(2, 4)
                if step % 3 == 0:
                    target.load_state_dict(model.state_dict())
                stop_if(step + 1 == stop)
                loop.step()
        return toy.weights(model), toy.weights(target), noise, step

    assert_exact(script, tmp_path)


def test_code_after_the_step_is_not_skipped_and_a_finished_run_stays_out_of_an_endless_loop(tmp_path):
    def ends_the_block(root, stop):
        (manager, model, optimizer, _), done, scores = parts(root), 0, []
        with manager.loop(model=model, optimizer=optimizer) as loop:
            while True:
                loss = train_on(model, optimizer, torch.randn(2, 4))
                stop_if(done + 1 == stop)
                loop.step()
                done += 1
                scores.append(loss)
                if done == 9:
                    break
        return toy.weights(model), done, scores

    def goes_on_in_the_block(root, stop):
        manager, model, optimizer, _ = parts(root)
        with manager.loop(model=model, optimizer=optimizer) as loop:
            total = 0.0
            while True:
                loss = train_on(model, optimizer, torch.randn(2, 4))
                loop.step()
                total += loss
                stop_if(loop.global_step == stop)
                if loop.global_step == 9:
                    break
            summary = f"{total!r}"
        return toy.weights(model), summary

    assert_exact(ends_the_block, tmp_path / "a")
    assert_exact(goes_on_in_the_block, tmp_path / "b")


@pytest.mark.parametrize(
    "counted",
    [enumerate, lambda items: enumerate(tqdm(items, disable=False), 1), lambda items: tqdm(enumerate(items))],
    ids=["alone", "around tqdm", "inside tqdm"],
)
def test_enumerate_goes_on(tmp_path, counted):
    def script(root, stop):
        (manager, model, optimizer, loader), seen = parts(root), []
        with manager.loop(model=model, optimizer=optimizer) as loop:
            for number, _ in counted(loop.epochs(3)):
                for index, (x,) in counted(loop.steps(loader)):
                    train_on(model, optimizer, x)
                    seen.append((number, index))
                    stop_if(loop.global_step + 1 == stop)
        return seen

    assert_exact(script, tmp_path)


def test_activations_and_a_frozen_teacher_are_neither_stored_nor_kept_alive(tmp_path):
    (manager, model, optimizer, loader), teacher = (
        parts(tmp_path, checkpoint={"every_steps": 2}),
        torch.nn.Linear(4, 99_999),
    )
    watch, sizes = [lambda: None], lambda: [kept.size for kept in manager.run.checkpoints]
    with manager.loop(model=model, optimizer=optimizer) as loop:
        for (x,) in loop.steps(loader):
            logits = teacher(x).detach()
            assert watch[0]() is None
            watch[0] = weakref.ref(logits).__call__
            train_on(model, optimizer, x, logits.mean())
    assert len(sizes()) > 1 and max(sizes()) < 100_000


def test_a_variable_that_cannot_be_restored_is_named_at_the_save_and_refuses_the_resume(tmp_path, caplog):
    def script(stop):
        manager, model, optimizer, loader = parts(tmp_path)
        weights = itertools.count(1)
        with manager.loop(model=model, optimizer=optimizer) as loop:
            for (x,) in loop.steps(loader):
                train_on(model, optimizer, x, next(weights))
                stop_if(loop.global_step + 1 == stop)

    with pytest.raises(expmgr.Preempted):
        script(2)
    assert "Training has changed variables.weights" in caplog.text
    with pytest.raises(expmgr.ExpmgrError, match=r"variables\.weights"):
        script(None)


def plain_epochs(loop, loader, train):
    for _ in range(3):
        for (x,) in loop.steps(loader):
            train(x)
        loop.log(score=1)


def plain_steps(loop, loader, train):
    for _ in range(5):
        train(torch.ones(1, 4))
        loop.step()


def pulled_steps(loop, loader, train):
    batches = loop.batches(loader)
    for _ in range(3):
        train(*next(batches))
        loop.step()


def count_after_the_step(loop, loader, train):
    done = 0
    while done < 5:
        train(torch.ones(1, 4))
        loop.step()
        done += 1


def sliced(loop, loader, train):
    for _ in loop.epochs(2):
        for (x,) in itertools.islice(loop.steps(loader), 3):
            train(x)


@pytest.mark.parametrize(
    ("form", "fix"),
    [
        (plain_epochs, r"for epoch in loop\.epochs"),
        (plain_steps, r"range\(loop\.global_step, steps\)"),
        (pulled_steps, r"range\(loop\.global_step, steps\)"),
        (count_after_the_step, r"Call loop\.step last"),
        (sliced, r"loop\.batch_index"),
    ],
)
def test_a_count_that_cannot_go_on_is_refused_at_the_first_step(tmp_path, form, fix):
    manager, model, optimizer, loader = parts(tmp_path)
    with pytest.raises(expmgr.ExpmgrError, match=fix), manager.loop(model=model, optimizer=optimizer) as loop:
        form(loop, loader, lambda x: train_on(model, optimizer, x))
    assert (manager.run.state, manager.run.step) == ("failed", 0)


def test_a_run_that_was_stored_under_a_plain_range_goes_on_under_loop_epochs(tmp_path):
    def script(root, stop, counted):
        manager, model, optimizer, loader = parts(root)
        with manager.loop(model=model, optimizer=optimizer) as loop:
            for _ in counted(loop):
                for (x,) in loop.steps(loader):
                    train_on(model, optimizer, x)
                    stop_if(loop.global_step + 1 == stop)
                with torch.no_grad():
                    loop.log(score=sum(model(x).sum() for (x,) in loop.batches(DataLoader(toy.rows(1), 8))))
        return toy.weights(model), loop.global_step

    with mock.patch.object(Forms, "problem_of_pass", return_value=None):  # as in a release that allowed it
        expected = script(tmp_path / "a", None, lambda loop: range(3))
        with pytest.raises(expmgr.Preempted):
            script(tmp_path / "b", 10, lambda loop: range(3))
    with pytest.raises(expmgr.ExpmgrError, match=r"loop\.epochs"):
        script(tmp_path / "b", None, lambda loop: range(3))
    assert_identical(script(tmp_path / "b", None, lambda loop: loop.epochs(3)), expected)


def test_a_resume_that_does_not_come_back_to_its_place_fails_and_stays_resumable(tmp_path):
    toy.preempted(tmp_path)
    manager, model, optimizer, _ = parts(tmp_path)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    with pytest.raises(expmgr.ExpmgrError, match="did not come back"):  # noqa: SIM117
        with manager.loop(model=model, optimizer=optimizer, schedule=schedule) as loop:
            for _ in loop.epochs(3):
                break
    assert toy.train(tmp_path)[0].step == 12


def by_hand(model, x):
    model.zero_grad()
    model(x).square().mean().backward()
    for weights in model.parameters():
        weights.data -= 0.01 * weights.grad


def test_updates_by_hand_are_counted_as_steps(tmp_path):
    def script(root, stop):
        manager, model, _, loader = parts(root)
        with manager.loop(model=model) as loop:
            for _ in loop.epochs(3):
                for (x,) in loop.steps(loader):
                    by_hand(model, x)
                    stop_if(loop.global_step + 1 == stop)
        assert loop.global_step == 12
        return toy.weights(model)

    assert_exact(script, tmp_path)


@pytest.mark.parametrize("fused", [False, True])
def test_a_crash_after_an_update_that_no_version_counter_sees_saves_nothing(tmp_path, fused):
    manager, model, _, loader = parts(tmp_path)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    with suppress(MemoryError), manager.loop(model=model) as loop:
        for (x,) in loop.batches(loader):
            train_on(model, optimizer, x) if fused else by_hand(model, x)
            if loop.global_step == 3:
                raise MemoryError
            loop.step()
    assert "crash" not in [kept.reason for kept in manager.run.checkpoints]


def for_epochs(root, epochs, **sections):
    (manager, model, optimizer, loader), seen = parts(root, id="mine", **sections), 0
    with manager.loop(model=model, optimizer=optimizer) as loop:
        for _ in loop.epochs(epochs):
            for (x,) in loop.steps(loader):
                seen += len(x)
                train_on(model, optimizer, x)
    return toy.weights(model), seen, loop.global_step


@pytest.mark.parametrize("identity", [lambda n: {"epochs": n, "steps": 4 * n}, lambda n: {}], ids=["named", "unnamed"])
def test_a_finished_loop_is_extended_under_its_id(tmp_path, identity):
    expected = for_epochs(tmp_path / "a", 3, identity=identity(3))
    for_epochs(tmp_path / "b", 2, identity=identity(2))
    for _ in range(2):
        assert_identical(for_epochs(tmp_path / "b", 3, identity=identity(3)), expected)
    assert len(expmgr.open_run(tmp_path / "b/test/mine").attempts) == 2


@pytest.mark.parametrize("stop", [4, None], ids=["preempted", "finished"])
def test_a_loop_that_takes_one_step_more_than_its_limit_is_extended(tmp_path, stop):
    def script(root, max_iters, stop=None, depth=2):
        manager, model, optimizer, _ = parts(root, id="mine", identity={"max_iters": max_iters, "depth": depth})
        step = 0
        with manager.loop(model=model, optimizer=optimizer) as loop:
            while True:
                train_on(model, optimizer, torch.randn(4, 4))
                step += 1
                stop_if(step == stop)
                loop.step()
                if step > max_iters:
                    break
        return toy.weights(model), step

    with pytest.raises(expmgr.Preempted) if stop else nullcontext():
        script(tmp_path / "a", 6, stop)
    with pytest.raises(expmgr.ExpmgrError, match="depth: 2 -> 3"):
        script(tmp_path / "a", 6, depth=3)
    assert_identical(script(tmp_path / "a", 9), script(tmp_path / "b", 9))


def test_another_number_that_was_raised_is_no_extension(tmp_path):
    expected = for_epochs(tmp_path, 2, identity={"epochs": 2, "depth": 2})
    for epochs in (2, 3):
        with pytest.raises(expmgr.ExpmgrError, match="depth: 2 -> 5"):
            for_epochs(tmp_path, epochs, identity={"epochs": epochs, "depth": 5})
    assert_identical(for_epochs(tmp_path, 2, identity={"epochs": 2, "depth": 2}), expected)


def test_a_loop_without_epochs_is_extended_only_by_its_own_length(tmp_path):
    def script(passes, depth):
        manager, model, optimizer, loader = parts(tmp_path, id="mine", identity={"passes": passes, "depth": depth})
        with manager.loop(model=model, optimizer=optimizer) as loop:
            for _ in range(passes):
                for (x,) in loop.steps(loader):
                    train_on(model, optimizer, x)
        return loop.global_step

    assert script(2, depth=5) == 8
    with pytest.raises(expmgr.ExpmgrError, match="depth: 5 -> 6"):
        script(2, depth=6)
    assert script(3, depth=5) == 12
