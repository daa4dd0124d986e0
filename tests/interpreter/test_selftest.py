"""An interpreter on which something fails is refused before a run is claimed, and no other is."""

import itertools
import platform
import sys
import threading

import pytest

import expmgr
from expmgr.interpreter import bytecode, frames, iterators, selftest
from tests.helpers import tiny, toy
from tests.helpers.in_process import attempt

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def not_tested_yet(monkeypatch):
    monkeypatch.setattr(selftest, "_failures", {})


@pytest.mark.parametrize(
    ("module", "name", "broken", "capability"),
    [
        (bytecode, "_operands", lambda *_: frozenset(), "tell which names a function uses"),
        (iterators, "place_of", lambda _: {}, "tell whether an iterator has moved"),
        (frames, "raise_in", lambda *_: None, "halt a thread that is stuck"),
        (frames, "assign_locals", lambda *_: None, "restore a function's local variables"),
        (bytecode.Liveness, "after", lambda *_, **__: frozenset(), "tell which variables a loop still reads"),
        (iterators, "advance", lambda *_: True, "continue the count of an enumerate"),
        (frames, "jump", lambda *_: None, "continue a function at another line"),
    ],
)
def test_a_capability_that_fails_refuses_a_loop(tmp_path, monkeypatch, module, name, broken, capability):
    monkeypatch.setattr(module, name, broken)
    monkeypatch.setattr(bytecode, "names_in", bytecode.names_in.__wrapped__)  # whose cache must stay right
    monkeypatch.setattr(bytecode, "outer_names", bytecode.outer_names.__wrapped__)
    with pytest.raises(expmgr.ExpmgrError) as refusal:
        toy.train(tmp_path)
    assert str(refusal.value).startswith(f"On CPython {platform.python_version()}, expmgr cannot {capability}")
    assert str(refusal.value).endswith("Use CPython 3.11 to 3.14, or upgrade expmgr.")
    assert not [*tmp_path.rglob("run.json")]


def test_lightning_is_not_refused_for_what_only_a_loop_needs(tmp_path, monkeypatch):
    monkeypatch.delattr(frames, "assign_locals")
    assert "AttributeError" in selftest.problem(selftest.FOR_A_LOOP)
    assert attempt(tmp_path, lambda: (tiny.Model(), {"datamodule": tiny.Data()}), max_epochs=1).state == "finished"


def test_a_tracer_is_neither_disturbed_nor_a_reason_to_refuse():
    earlier, threads, answers = (sys.gettrace(), threading.gettrace()), set(), []

    def trace(frame, event, _):
        threads.add(threading.get_ident())
        if frame.f_code is stopped_in_a_debugger.__code__ and event == "call":  # where tracing is suspended
            answers.append(selftest.problem(selftest.FOR_A_LOOP))
        return trace

    def stopped_in_a_debugger():
        selftest._failures.clear()
        answers.extend([selftest.problem(selftest.FOR_A_LOOP), sys.gettrace()])

    sys.settrace(trace)
    threading.settrace(trace)
    try:
        stopped_in_a_debugger()
    finally:
        sys.settrace(earlier[0])
        threading.settrace(earlier[1])
    assert answers == [None, None, trace] and threads == {threading.get_ident()}


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sys.monitoring is new in Python 3.12")
def test_a_tool_that_monitors_every_thread_is_no_reason_to_refuse():
    monitoring, tool, lines = sys.monitoring, 4, []
    monitoring.use_tool_id(tool, "test")
    monitoring.register_callback(tool, monitoring.events.LINE, lambda code, _: lines.append(code.co_name))
    monitoring.set_events(tool, monitoring.events.LINE)
    try:
        assert selftest.problem(selftest.FOR_A_LOOP) is None
    finally:
        monitoring.set_events(tool, 0)
        monitoring.free_tool_id(tool)
    assert "_jumps" in lines


@pytest.mark.parametrize(
    "make",
    [
        lambda: itertools.count(0.5, 2),
        lambda: itertools.cycle([1, 1, 2]),
        lambda: itertools.chain([1] * 3, [1] * 3),
        lambda: itertools.tee([1] * 9)[0],
        lambda: itertools.product([1, 2, 3], repeat=2),
        lambda: itertools.zip_longest([1], [1] * 9),
    ],
    ids=["count", "cycle", "chain", "tee", "product", "zip_longest"],
)
def test_an_iterator_that_training_has_moved_refuses_the_resume(tmp_path, make):
    def model():
        (network := toy.network()).draws = make()
        network.register_forward_pre_hook(lambda module, _: (next(module.draws), None)[1])
        return network

    toy.preempted(tmp_path, 2, model=model)
    with pytest.raises(expmgr.ExpmgrError, match=r"model\.draws"):
        toy.train(tmp_path, model=model)
