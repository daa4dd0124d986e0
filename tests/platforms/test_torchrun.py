"""What torchrun changes: the grace, the signals that arrive, and who starts the next attempt."""

import re
import signal
import subprocess
import sys

import pytest

from expmgr.config.schema import PreemptionConfig
from expmgr.platforms import detect_platform
from expmgr.platforms.monitor import PreemptionMonitor
from expmgr.platforms.torchrun import Torchrun
from tests.helpers.harness import TINY, assert_same_run
from tests.helpers.servers import free_port


def torchrun(lab, *options, job=(), ranks=1, trouble=""):
    agent = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}", *options]
    return lab.python("-m", "torch.distributed.run", *agent, "-m", "expmgr.train", *TINY, *job, trouble=trouble)


@pytest.mark.parametrize(
    ("variables", "configured", "grace", "remarks"),
    [
        ({}, None, 30, ["--signals-to-handle=SIGHUP,SIGINT,SIGQUIT,SIGTERM,SIGUSR1"]),
        ({}, 120, 30, ["--signals-to-handle", "--shutdown-timeout=120"]),
        ({"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "90", "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGUSR1"}, None, 90, []),
        ({"TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGHUP,SIGQUIT"}, 120, 120, []),  # the Slurm recipe's
    ],
)
def test_start_up_tells_what_torchrun_will_do(monkeypatch, caplog, variables, configured, grace, remarks):
    for name, value in {"TORCHELASTIC_RUN_ID": "none", **variables}.items():
        monkeypatch.setenv(name, value)
    monitor = PreemptionMonitor(PreemptionConfig(grace_seconds=configured), detect_platform(), 0.0)
    monitor.warn_of_launcher()
    assert monitor.grace_seconds == grace
    assert all(remark in message for remark, message in zip(remarks, caplog.messages, strict=True))


def test_an_older_torchrun_is_not_given_flags_that_it_lacks(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2.9.1+cpu")
    remarks = Torchrun.detect({"TORCHELASTIC_RUN_ID": "none"}).remarks([signal.SIGUSR1], 120)
    assert [re.search(r"upgrade to torch ([\d.]+),", remark)[1] for remark in remarks] == ["2.10", "2.12"]


def test_the_shutdown_timeout_is_read_from_the_agents_command_line():
    worker = "from expmgr.platforms import detect_platform; print(detect_platform().torchrun.grace_seconds)"
    agent = [
        "bash",
        "-c",
        'TORCHELASTIC_RUN_ID=1 "$0" -c "$1"; true',
        sys.executable,
        worker,
        "--shutdown-timeout",
        "77",
    ]
    assert subprocess.check_output(agent, text=True) == "77.0\n"


@pytest.mark.slow
def test_workers_save_and_leave_when_torchrun_dies(lab):
    launch = torchrun(lab, trouble="step:4=hold").wait_for("holding").signal(signal.SIGUSR1)
    launch.wait_for("Notice received (the end of torchrun)")
    (lab.folder / "go").touch()
    launch.wait(expect=-signal.SIGUSR1)
    assert (lab.run().state, lab.run().step) == ("preempted", 5)


@pytest.mark.slow
def test_torchrun_restarts_a_failure_and_is_refused_a_bug(lab, undisturbed):
    restarts = ["preemption.max_restarts=3"]
    launch = torchrun(lab, "--max-restarts=2", job=restarts, trouble="step:4=raise").wait(expect=1)
    assert "torchrun starts it again" in launch.output
    assert "not tried again. Launch the command again" in launch.output
    assert [attempt.outcome for attempt in lab.run().attempts] == ["failed", "failed"]
    lab.train(expect=0)
    assert_same_run(lab.run(), undisturbed())
