"""Each case is trained undisturbed and through four stops, and must have the result that the catalog pins."""

import re
import signal

import pytest
import torch

from tests.conformance.catalog import CASES, EXACT, NAMED, REFUSED
from tests.helpers.harness import curves, environments_for, final_state
from tests.helpers.oracle import assert_identical

# In mid-epoch; before the validation that ends an epoch; a kill; and after an epoch's last hooks.
STOPS = ["batch:0.2=SIGTERM", "last_batch:1=SIGTERM", "batch:2.4=SIGKILL", "epoch_end:2=SIGTERM"]


def with_result(result):
    return pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.result == result])


def attempt(lab, name, *arguments, stop=""):
    """Rank 0's output."""
    ranks = CASES[name].ranks
    environments = environments_for(ranks) if ranks > 1 else [{}]
    launches = [
        lab.python("-m", "tests.conformance.launch", name, *arguments, trouble=stop, env=e) for e in environments
    ]
    status = 0 if not stop else -signal.SIGKILL if stop.endswith("KILL") else 75
    if status < 0 and ranks > 1:  # the first to die may take the others with it
        assert status in [launch.wait().status for launch in launches]
        return launches[0].output
    return [launch.wait(status).output for launch in launches][0]  # noqa: RUF015


def through_stops(lab, name):
    return [*(attempt(lab, name, stop=stop) for stop in STOPS), attempt(lab, name)]


def outcome(run, by_the_clock):
    assert run.state == "finished"
    state, logged = final_state(run), curves(run)
    for values in (logged, state.get("callbacks", {})) if by_the_clock else ():
        for key in list(filter(re.compile(by_the_clock).search, values)):
            del values[key]
    return opened(state), logged


def opened(value):
    """Opens the modules that a checkpoint holds as objects. Their pickles would differ by their tensors' addresses."""
    if isinstance(value, torch.nn.Module):
        return [repr(value), value.state_dict(), [getattr(part, "metric_state", None) for part in value.modules()]]
    if isinstance(value, dict):
        return {key: opened(item) for key, item in value.items()}
    return list(map(opened, value)) if isinstance(value, list | tuple) else value


def rows_in(output):
    return re.findall(r"^rows .*", output, re.M)


@with_result(EXACT)
def test_ends_exact_and_raises_no_alarm(lab, name):
    case = CASES[name]
    output = attempt(lab, name)
    state, logged = outcome(lab.run(), case.by_the_clock)
    assert logged
    (lab.folder / "undisturbed").mkdir()  # so that both runs have the same paths
    for written in [path for path in lab.folder.iterdir() if path.name != "undisturbed"]:
        written.rename(lab.folder / "undisturbed" / written.name)

    outputs = through_stops(lab, name)
    run = lab.run()
    assert [a.outcome for a in run.attempts] == ["preempted", "preempted", "lost", "preempted", "finished"]
    assert [a.inexact for a in run.attempts] == [[]] * 5
    assert run.attempts[1].proof == "exact" and not [
        each for a in run.attempts for each in a.warnings if "refused" in each
    ]
    resumed_state, resumed_logged = outcome(run, case.by_the_clock)
    assert resumed_logged == logged
    assert_identical(resumed_state, state)

    if case.replays is not None:
        assert ("is read again" in outputs[1]) == case.replays
        assert len(rows_in(output)) >= 25
        assert rows_in(output) == rows_in(attempt(lab, name, "plain"))


@with_result(NAMED)
def test_names_the_cause(lab, name, monkeypatch):
    monkeypatch.setenv("EXPMGR_OVERRIDES", "resume.on_mismatch=warn")
    outputs = through_stops(lab, name)
    run = lab.run()
    assert run.state == "finished"
    assert any(CASES[name].says in reason for attempt in run.attempts[1:] for reason in attempt.inexact)
    assert CASES[name].says in "".join(outputs[1:])


@with_result(REFUSED)
def test_is_refused_before_it_has_anything_to_lose(lab, name):
    output = lab.python("-m", "tests.conformance.launch", name).wait(expect=1).output
    assert CASES[name].says in output
    assert all(run.state == "failed" and run.step <= 1 for run in lab.runs())
