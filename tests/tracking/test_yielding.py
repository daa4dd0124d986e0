"""The gate that pauses the publisher's imports, on a scripted clock."""

import os
import time

import pytest

from expmgr.tracking import yielding


@pytest.mark.parametrize(("free_cores", "may_wait", "closes"), [(0.1, True, True), (1, True, False), (0, False, False)])
def test_imports_pause_only_while_no_core_is_free_and_not_for_ever(monkeypatch, free_cores, may_wait, closes):
    now = [0.0]
    monkeypatch.setattr(yielding, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    busy = len(os.sched_getaffinity(0)) - free_cores
    monkeypatch.setattr(yielding.ImportGate, "_parents_seconds", lambda _: now[0] * busy)
    gate, states = yielding.ImportGate(os.getpid()), []
    for now[0] in (2.0, 3.0, 31.0):
        gate.update(may_wait=may_wait)
        states.append(gate._open.is_set())
    assert states == [not closes, not closes, True]


@pytest.mark.slow
def test_the_parents_load_covers_the_time_that_it_has_run():
    before = time.thread_time()
    assert yielding.ImportGate(os.getpid())._parents_seconds() >= before - 0.1
