"""The launches of a drill. Each is a new interpreter, as after a real preemption: even the order of a set changes."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from expmgr.config.checks import parse_signals
from expmgr.drill.trace import STRIKE, TRACE_FOLDER, Difference, first_divergence, read_trace
from expmgr.errors import EXIT_PREEMPTED, ExpmgrError
from expmgr.platforms import detect_platform
from expmgr.runs import history
from expmgr.runs.folder import RunFolder, open_folder

DEFAULT_STEPS, FEWEST_STEPS = 12, 6

# Runs `python -m expmgr.train ARGUMENTS` with these further variables, and gives its status and output.
Launcher = Callable[[list[str], dict[str, str]], tuple[int, str]]


@dataclass(frozen=True)
class Strike:
    signal: str
    moment: str  # batch, validation or update
    step: int
    latest: int  # past this step, any batch will do

    def __str__(self) -> str:
        when = {"batch": "in a batch", "validation": "in a validation", "update": "just before an update"}
        return f"{self.signal} {when[self.moment]}"


@dataclass(frozen=True)
class Findings:
    verdict: str  # bit-identical, not-deterministic or resume-differs
    steps: int
    difference: Difference | None
    interruptions: list[str]
    inexact: list[str]
    step_seconds: float
    save_seconds: float
    grace_seconds: float
    fits_grace: bool


def launch_process(arguments: list[str], variables: dict[str, str]) -> tuple[int, str]:
    command = [sys.executable, "-m", "expmgr.train", *arguments]
    done = subprocess.run(
        command,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    return done.returncode, done.stdout


class Drill:
    def __init__(
        self, overrides: list[str], steps: int, scratch: Path, launch: Launcher, say: Callable[[str], None]
    ) -> None:
        self._overrides, self._steps, self._scratch, self._launch, self._say = overrides, steps, scratch, launch, say

    def run(self) -> Findings:
        self._say("Training it undisturbed")
        self._train("first", {0})
        self._say("Training it undisturbed again")
        self._train("second", {0})
        interruptions: list[str] = []
        if difference := self._difference("first", "second"):
            return self._findings("not-deterministic", difference, interruptions, "first")
        for strike in self._strikes():
            # A killed rank shows as a signal, or as the failure of the rank that is left.
            expected = {-9, 137, 1} if strike.signal == "SIGKILL" else {EXIT_PREEMPTED}
            self._say(f"Sending {strike}")
            if self._train("disturbed", {0, *expected}, strike) == 0:
                break
            interruptions.append(f"{strike}, going on from step {self._open('disturbed').step}")
        else:
            self._say("Finishing")
            self._train("disturbed", {0})
        if not interruptions:
            raise ExpmgrError("The run ended before it could be interrupted. Let it train for more steps.")
        difference = self._difference("first", "disturbed")
        return self._findings(
            "resume-differs" if difference else "bit-identical", difference, interruptions, "disturbed"
        )

    def _strikes(self) -> list[Strike]:
        run = self._open("first")
        assert run.owner
        notices = [number.name for number in parse_signals(run.owner.settings["preemption.signals"])] or ["SIGKILL"]
        third, last = max(run.step // 3, 1), run.step - 1
        return [
            Strike(notices[0], "batch", min(1, last), last),
            Strike(notices[-1], "validation", third, 2 * third - 1),
            Strike("SIGKILL", "update", min(2 * third + 1, last), last),
        ]

    def _train(self, name: str, expected: set[int], strike: Strike | None = None) -> int:
        folder = self._scratch / name
        folder.mkdir(exist_ok=True)
        variables = {TRACE_FOLDER: str(folder), STRIKE: json.dumps(strike and asdict(strike))}
        status, output = self._launch([*self._overrides, *self._arguments(folder)], variables)
        if status not in expected:
            tail = "\n".join(output.splitlines()[-30:])
            raise ExpmgrError(f"The experiment ended with status {status}, so there is nothing to compare:\n{tail}")
        return status

    def _arguments(self, folder: Path) -> list[str]:
        """Short, in a folder of its own, and of no concern to MLflow or a scheduler."""
        third = max(self._steps // 3, 1)
        shortened = {
            "trainer.max_steps": self._steps,
            "trainer.limit_val_batches": 3,
            "trainer.check_val_every_n_epoch": "null",
            "trainer.val_check_interval": third,
        }
        given = {override.lstrip("+").partition("=")[0] for override in self._overrides}
        if given & {"trainer.val_check_interval", "trainer.check_val_every_n_epoch"}:
            given |= {"trainer.val_check_interval", "trainer.check_val_every_n_epoch"}
        fixed = {
            "run.root": json.dumps(str(folder), ensure_ascii=False),
            "run.name": "drill",
            "run.id": "run",
            "resume.mode": "auto",
            "mlflow.enabled": "false",
            "preemption.enabled": "true",
            "preemption.requeue": "false",
            "preemption.max_seconds": "null",
            "preemption.cloud": "null",
            "checkpoint.enabled": "true",
            "checkpoint.every_steps": third,
            "+callbacks.expmgr_drill._target_": "expmgr.frontends.lightning.probe.Probe",
        }
        chosen = {key: value for key, value in shortened.items() if key not in given} | fixed
        return [f"{key}={value}" for key, value in chosen.items()]

    def _open(self, name: str) -> RunFolder:
        return open_folder(self._scratch / name / "drill" / "run")

    def _difference(self, expected: str, found: str) -> Difference | None:
        traced = first_divergence(read_trace(self._scratch / expected), read_trace(self._scratch / found))
        if traced:
            return traced
        from expmgr.drill.endings import difference_at_the_end

        return difference_at_the_end(self._open(expected), self._open(found))

    def _findings(self, verdict: str, difference: Difference | None, interruptions: list[str], name: str) -> Findings:
        run = self._open(name)
        assert run.owner
        steps: dict[int, float] = {}
        for line in read_trace(self._scratch / "first"):
            steps[line["step"]] = steps.get(line["step"], 0.0) + line["seconds"] * (line["rank"] == 0)
        # The first step also pays for warming up.
        step = max(list(steps.values())[1:] or steps.values(), default=0.0)
        save = max(
            (line["seconds"] for files in run.files for line in history.events(files, "checkpoint")), default=0.0
        )
        grace = run.owner.settings["preemption.grace_seconds"] or detect_platform().grace_seconds
        inexact = sorted({reason for attempt in run.attempts for reason in attempt.inexact})
        return Findings(verdict, run.step, difference, interruptions, inexact, step, save, grace, step + save <= grace)
