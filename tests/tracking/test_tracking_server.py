"""The publisher and the UI, against a real ``mlflow server`` behind a proxy that can fail."""

import logging
import math
import os
import shlex
import signal
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress

import psutil
import pytest

from expmgr.platforms.notices import Inbox
from expmgr.platforms.signals import SignalListener
from expmgr.tracking import connection, follower, limits
from expmgr.tracking.projection import Projection
from expmgr.tracking.publisher import Publisher, Until
from tests.helpers.faulty_proxy import FaultyProxy, faulty_proxy
from tests.helpers.mlflow_stores import all_shown, client_of, new_database, running_mlflow, shown
from tests.helpers.scripted_runs import ScriptedRun, expmgr, rough_night
from tests.helpers.servers import REPOSITORY, eventually, free_port, has_ended

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("mlflow-server")]

PATIENCE = 300  # a limit that no healthy publisher reaches, however busy the machine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    new_database(folder)
    return folder


@pytest.fixture(scope="module")
def port(folder) -> Iterator[int]:
    with running_mlflow(folder) as port:
        yield port


@pytest.fixture
def uri(port, monkeypatch) -> str:
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(connection, "POLL_SECONDS", 0.5)
    return f"http://127.0.0.1:{port}"


@pytest.fixture
def proxy(port, uri) -> Iterator[FaultyProxy]:
    with faulty_proxy(port) as proxy:
        yield proxy


@pytest.fixture
def run(tmp_path) -> ScriptedRun:
    return ScriptedRun(tmp_path / "my runs", uuid.uuid4().hex)


def warnings(caplog) -> list[str]:
    return [r.getMessage() for r in caplog.records if r.name.startswith("expmgr") and r.levelno >= logging.WARNING]


def followers(parent: psutil.Process | None = None) -> list[psutil.Process]:
    found = []
    for child in (parent or psutil.Process()).children():
        with suppress(psutil.Error):
            found += [child] if "expmgr.tracking.follower" in child.cmdline() else []
    return found


@pytest.fixture(autouse=True)
def no_publisher_left(tmp_path, monkeypatch):
    """One whose store is down would go on trying for minutes, in one of the places that the machine has for that."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    before = followers()
    yield
    for child in set(followers()) - set(before):
        child.kill()


def wait_for_steps(uri: str, name: str, steps: int) -> None:
    def arrived() -> bool:
        return any(len(run.curve("loss")) >= steps for run in all_shown(uri, name))

    eventually(arrived, f"{steps} steps in MLflow", PATIENCE, every=0.5)


def test_importing_the_publisher_is_cheap():
    code = "import sys, expmgr.tracking.publisher; assert not {'mlflow', 'torch', 'jinja2'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_publisher_follows_a_run_through_notices_and_leaves_nothing_behind(run, uri, caplog, capfd):
    attempt = run.launch(live=True).train(3)
    threads, following = set(threading.enumerate()), Publisher(run.url, uri)
    with SignalListener([signal.SIGTERM, signal.SIGUSR1], Inbox()):
        following.start()
    (child,) = eventually(followers, "the publisher")
    for notice in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):  # as Slurm sends them, to every descendant
        child.send_signal(notice)
    wait_for_steps(uri, run.name, 3)
    assert shown(uri, run.name).status == "RUNNING"
    assert os.getsid(child.pid) == child.pid
    assert uri not in " ".join(child.cmdline())

    attempt.train(6).preempt()
    following.close(PATIENCE)
    parent = shown(uri, run.name)
    assert (parent.status, parent.tags["expmgr.state"], len(parent.curve("loss"))) == ("KILLED", "preempted", 6)
    assert not child.is_running() and set(threading.enumerate()) <= threads
    assert not warnings(caplog) and capfd.readouterr() == ("", "")


def test_with_the_server_down_one_warning_says_how_to_catch_up(run, uri, caplog):
    attempt = run.launch(live=True).train(3)
    following = Publisher(run.url, f"http://me:hunter2@127.0.0.1:{free_port()}")
    following.start()
    eventually(lambda: warnings(caplog), "the warning", PATIENCE)
    attempt.train(6).finish()
    following.close(PATIENCE)

    (warning,) = warnings(caplog)
    assert "Connection refused" in warning and "hunter2" not in warning
    kept = run.spec.storage.read("attempts/0001/errors/publisher.txt").decode()
    assert "Traceback (most recent call last)" in kept and "ConnectionRefusedError" in kept
    assert "\n" not in warning and "hunter2" not in kept
    expmgr(*shlex.split(warning.rpartition(": expmgr ")[2]), MLFLOW_TRACKING_URI=uri)
    assert (shown(uri, run.name).status, len(shown(uri, run.name).curve("loss"))) == ("FINISHED", 6)


def test_a_server_that_fails_returns_and_is_slow_costs_one_warning_and_no_step(run, uri, proxy, caplog):
    attempt = run.launch(live=True).train(3)
    following = Publisher(run.url, proxy.endpoint)
    following.start()
    wait_for_steps(uri, run.name, 3)
    proxy.inject("cut request")
    attempt.train(6)
    eventually(lambda: warnings(caplog), "the warning", PATIENCE)
    proxy.heal()
    wait_for_steps(uri, run.name, 6)

    assert proxy.inject("slow").struck.wait(PATIENCE)
    attempt.train(9).preempt()
    limits_in_turn = iter([math.inf] * 3)  # until a notice cuts the wait short
    following.close(lambda: next(limits_in_turn, 0))
    assert len(warnings(caplog)) == 1 and shown(uri, run.name).status == "RUNNING"
    proxy.finish.set()
    eventually(lambda: not followers(), "the publisher to leave", PATIENCE)
    assert shown(uri, run.name).status == "KILLED"

    run.launch(live=True).train(12).finish()
    Projection(run.url, uri).publish()
    parent = shown(uri, run.name)
    assert [step for step, _ in parent.curve("loss")] == list(range(1, 13))
    assert [child.tags["expmgr.outcome"] for child in parent.attempts] == ["preempted", "finished"]


@pytest.mark.parametrize("trouble", ["no interpreter", "killed", "out of time"])
def test_a_publisher_that_cannot_deliver_warns_once_and_raises_nothing(trouble, run, tmp_path, monkeypatch, caplog):
    if trouble == "no interpreter":
        monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    following = Publisher(run.url, f"http://127.0.0.1:{free_port()}")
    following.start()
    if trouble == "killed":
        eventually(followers, "the publisher")[0].kill()
        eventually(lambda: warnings(caplog), "the warning")
    following.close(0)
    following.close(0)
    (warning,) = warnings(caplog)
    assert warning.endswith(f"expmgr sync '{run.url}'")


@pytest.mark.parametrize("in_time", [True, False], ids=["delivered", "left"])
def test_a_publisher_that_is_slow_to_exit_leaves_no_zombie(in_time, run, uri, monkeypatch):
    monkeypatch.setattr(connection, "_SLICE_SECONDS", 0.0)  # as on a busy machine, no exit fits into one
    run.launch().train(3).finish()
    following = Publisher(run.url, uri)
    following.start()
    (child,) = eventually(followers, "the publisher")
    wait_for_steps(uri, run.name, 3)
    following.close(PATIENCE if in_time else 0)
    if not in_time:
        eventually(lambda: not child.is_running(), "the publisher to be reaped")
    assert not child.is_running()  # to psutil, a zombie is still running


def test_a_publisher_that_is_still_starting_is_not_waited_for_and_delivers_by_itself(run, uri, caplog):
    attempt, following = run.launch(live=True).train(3), Publisher(run.url, uri)
    following.start()
    (child,) = eventually(followers, "the publisher")
    child.suspend()
    attempt.preempt()
    following.close(math.inf, Until.TRIED_IF_STARTED)
    child.resume()
    eventually(lambda: not child.is_running(), "the publisher to leave", PATIENCE)
    assert shown(uri, run.name).tags["expmgr.state"] == "preempted" and not warnings(caplog)


def test_a_launch_whose_publisher_would_end_with_it_waits_out_a_short_failure(run, uri, proxy):
    attempt, following = run.launch(live=True).train(3), Publisher(run.url, proxy.endpoint)
    following.start()
    wait_for_steps(uri, run.name, 3)
    fault = proxy.inject("500", "runs/update", times=6)  # more than one delivery tries
    (child,) = followers()
    child.suspend()  # so that its first failure comes after the end
    attempt.finish()

    def resume_and_wait() -> float:
        with suppress(psutil.NoSuchProcess):
            child.resume()
        return PATIENCE

    following.close(resume_and_wait, Until.DELIVERED)
    assert (shown(uri, run.name).status, fault.hits) == ("FINISHED", 6)


def test_a_deleted_experiment_costs_one_line_and_no_further_try(run, uri, caplog):
    attempt, following = run.launch(live=True).train(3), Publisher(run.url, uri)
    following.start()
    wait_for_steps(uri, run.name, 3)
    client_of(uri).delete_experiment(shown(uri, run.name).experiment)
    attempt.finish()
    following.close(PATIENCE)
    (warning,) = warnings(caplog)
    assert "\n" not in warning and warning.endswith(f"expmgr sync '{run.url}' --restore --tracking-uri {uri}")
    assert not followers()


def test_only_a_few_publishers_stay_for_a_store_that_is_down(tmp_path, monkeypatch):
    monkeypatch.setattr(follower.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(follower, "_heed_signals", lambda: None)
    waiting = [follower.Follower(os.getpid(), sys.stdout, 1) for _ in range(9)]
    assert [each._may_linger() for each in waiting * 2] == ([True] * 8 + [False]) * 2


PARENT_WITH_A_WORKER = """
import os, signal, sys
from expmgr.tracking import connection
from expmgr.tracking.publisher import Publisher
connection.PATIENCE_SECONDS = float(sys.argv.pop())
connection.POLL_SECONDS = 0.5
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # as a launch has it while it starts the child
Publisher(*sys.argv[1:]).start()
if os.fork() == 0:  # holds every descriptor of the parent but its output, as a loader's worker might
    os.close(1), os.close(2)
sys.stdin.read()
"""


@pytest.mark.parametrize("server", ["healthy", "failing", "hanging"])
def test_the_publisher_of_a_killed_parent_reports_the_loss_and_can_be_ended(server, run, uri, proxy):
    command = [
        sys.executable,
        "-c",
        PARENT_WITH_A_WORKER,
        run.url,
        proxy.endpoint,
        "0" if server == "hanging" else "600",
    ]
    environment = os.environ | {"MLFLOW_HTTP_REQUEST_TIMEOUT": "3600"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=REPOSITORY, env=environment, **pipes) as parent:
        run.launch(live=True, pid=parent.pid).train(3).vanish()
        wait_for_steps(uri, run.name, 3)
        (child,) = followers(psutil.Process(parent.pid))
        if server != "healthy":
            proxy.inject("500" if server == "failing" else "stall")
        parent.kill()
        assert b"Traceback" not in parent.stdout.read()
        if server == "failing":  # until it has failed once, it takes the signal for a notice
            with suppress(psutil.NoSuchProcess):
                eventually(lambda: child.terminate() or has_ended(child), "the orphan to be ended")
        eventually(lambda: has_ended(child), "the orphan to leave")
    assert shown(uri, run.name).tags["expmgr.state"] == ("lost" if server == "healthy" else "running")


@pytest.mark.parametrize("request_", ["experiments/create", "runs/create", "runs/log-batch", "runs/update", "PUT"])
def test_a_request_that_arrived_without_its_reply_doubles_nothing(request_, tmp_path, uri, proxy, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, reference = rough_night(tmp_path / "runs", uuid.uuid4().hex), new_database(tmp_path)
    fault = proxy.inject("lose reply", request_, times=2)
    Projection(run.url, proxy.endpoint).publish()
    Projection(run.url, reference).publish()
    assert fault.hits and shown(uri, run.name) == shown(reference, run.name)


def test_more_than_a_request_holds_arrives_whole(tmp_path, uri):
    model = {f"key{number}": "é" * 7000 for number in range(40)} | {f"small{number}": number for number in range(150)}
    run = ScriptedRun(tmp_path, uuid.uuid4().hex, model=model)
    odd = {
        "a@b": 1,
        "a_b": 2,
        "x" * 300: 3,
        "../up": 4,
        "": 5,
        "system/goodput": 6,
        "nan": math.nan,
        "inf": math.inf,
    }
    run.launch().train(1, lambda _: odd).train(1201).finish()
    Projection(run.url, uri).publish()

    parent = shown(uri, run.name)
    assert len(parent.curve("loss")) == 1200
    assert {f"model.{key}" for key in model} <= parent.params.keys()
    assert parent.params["model.key0"] == "é" * 5999 + "…"
    assert [parent.curve(limits.fit_key(name))[0][1] for name in list(odd)[:6]] == [1, 2, 3, 4, 5, 6]
    assert math.isnan(parent.curve("nan")[0][1]) and parent.curve("inf")[0][1] > 1e308
