"""The seam between the engine and a front end."""

from contextlib import suppress

import pytest
import torch

from expmgr.engine import events
from expmgr.engine.events import Status
from expmgr.engine.standing import OrderError
from expmgr.errors import ExpmgrError
from expmgr.session import Session
from tests.helpers import loops
from tests.helpers.harness import assert_same_run

pytestmark = pytest.mark.filterwarnings("ignore")

EVENTS = [
    events.OptimizersBuilt(),
    events.DataBuilt(),
    events.StateLoaded(),
    events.Extended(),
    events.TrainingBegins(),
    events.EpochStarts(),
    events.EpochEnds(),
    events.Boundary(),
    events.InsideWindow(),
    events.WindowGoesOn(),
    events.UpdateBegins(),
    events.Updated(),
    events.StepEnds(),
    events.ValidationBegins(1, True),
    events.ValidationBatch(),
    events.ValidationEnds(True),
    events.Scored(),
    events.UnwatchedCode(None),
    events.NewObjects(),
    events.Alive(),
]


def test_the_session_has_at_most_fifteen_public_members(tmp_path):
    with loops.manager_in(tmp_path).loop(model=torch.nn.Linear(1, 1)) as loop:
        public = [name for name in dir(loop._session) if not name.startswith("_")]
    assert len(public) <= 15, public


def test_a_call_out_of_order_raises_and_changes_nothing(tmp_path, monkeypatch):
    """Before each event of a run that crashes, resumes and is launched again, every wrong call is tried."""
    assert {type(event) for event in EVENTS} == set(events.Event.__subclasses__())
    undisturbed, at, refused = loops.train(tmp_path / "undisturbed"), Session.at, {}

    def after_the_wrong_calls(session, event):
        status = session.now.status
        for wrong in (each for each in EVENTS if status not in each.during):
            with pytest.raises(OrderError, match=f"{type(wrong).__name__} came while the session was {status.name}"):
                at(session, wrong)
            refused.setdefault(status, set()).add(type(wrong))
        with pytest.raises(OrderError):
            session.open(None)
        if status not in (Status.RESUMING, Status.FINISHED):
            with pytest.raises(OrderError):
                session.restore()
        at(session, event)

    def crash(point, number):
        if (point, number) == ("backward", 7):
            raise ZeroDivisionError

    monkeypatch.setattr(Session, "at", after_the_wrong_calls)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loops, "reached", crash)
        loops.train(tmp_path / "runs")
    loops.train(tmp_path / "runs")
    assert_same_run(loops.train(tmp_path / "runs"), undisturbed)
    assert events.StateLoaded in refused[Status.OPEN] & refused[Status.TRAINING]
    assert events.TrainingBegins in refused[Status.CHOSEN] & refused[Status.RESUMING]
    assert events.Boundary in refused[Status.READY] & refused[Status.FINISHED]


def test_after_its_block_a_loop_reads_batches_and_takes_no_step(tmp_path):
    for _ in range(2):  # the second launch finds the run finished
        model, data = torch.nn.Linear(1, 1), torch.utils.data.DataLoader(torch.ones(3, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with loops.manager_in(tmp_path).loop(model=model, optimizer=optimizer) as loop:
            for x in loop.steps(data):
                model(x).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        assert len(list(loop.batches(data))) == 3
        with pytest.raises(ExpmgrError, match=r"loop\.step was called after the with block"):
            loop.step()
        with pytest.raises(ExpmgrError, match=r"loop\.epochs was called after the with block"):
            next(loop.epochs(1))


def test_a_script_evaluates_as_its_block_is_left_and_after_an_error(tmp_path):
    def launch(fails):
        manager, seen = loops.manager_in(tmp_path), []
        model, data = torch.nn.Linear(1, 1), torch.utils.data.DataLoader(torch.ones(3, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def evaluate():
            with torch.no_grad():
                seen.append(len(list(loop.batches(data))))

        with suppress(ZeroDivisionError), manager.loop(model=model, optimizer=optimizer) as loop:
            try:
                for x in loop.steps(data):
                    model(x).sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    _ = 1 / (not fails)
            finally:
                fails or evaluate()
        evaluate()
        loop.log(score=1.0)
        return manager.run.state, set(seen)

    assert [launch(fails) for fails in (True, False, False)] == [("failed", {3}), ("finished", {3}), ("finished", {3})]
