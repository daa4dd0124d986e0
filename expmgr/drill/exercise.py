"""Makes the launches of a drill, and draws its conclusions from them.

How a launch went is read from its run folder. Its exit status may be a launcher's: torchrun turns every other into 1.
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from expmgr.config.checks import parse_signals
from expmgr.drill import launching
from expmgr.drill.trace import Difference, first_difference, read_trace
from expmgr.errors import ExpmgrError
from expmgr.lifecycle.drill_orders import END_NOTICE, DrillOrders, Strike
from expmgr.platforms import detect_platform
from expmgr.runs.folder import RunFolder, find_folder, open_folder, run_folders
from expmgr.runs.history import history
from expmgr.runs.identity.ids import differences
from expmgr.storage import open_storage

DEFAULT_STEPS, FEWEST_STEPS = 12, 6

_OUTPUT_LINES = 30


@dataclass(frozen=True)
class Findings:
    """Holds a drill's verdict, and the evidence for it."""

    verdict: str  # bit-identical, not-deterministic or resume-differs
    run: str
    steps: int
    epochs: int
    difference: Difference | None
    interruptions: list[str]
    inexact: list[str]
    audit: dict[str, Any]  # of all the resumes together
    step_seconds: float
    save_seconds: float
    grace_seconds: float
    fits_grace: bool


class Drill:
    """Makes a drill's scratch runs. It trains the command twice undisturbed and once interrupted, and compares.

    Each run is trained at the same path and then moved, since a script may use its path.
    """

    def __init__(self, arguments: list[str], steps: int, scratch: Path, launch: launching.Launcher) -> None:
        self._scratch, self._root, self._launch = scratch, scratch / "runs", launch
        given = launching.overrides_in(arguments)
        if (own_length := given.get("trainer.max_steps", "")).isdecimal():
            steps = max(int(own_length), 1)
        self._arguments = launching.completed(arguments, self._root, steps)
        self._orders = DrillOrders(str(self._root), steps, given=list(given))
        self._first: RunFolder | None = None
        self._strikes: list[Strike] = []

    def run(self) -> Findings:
        _say("Training it undisturbed")
        first = self._first = self._set_aside(self._train(), "first")
        if not read_trace(first).batches:
            raise ExpmgrError("The run ended without a training batch. In a loop, call loop.step after each update.")
        self._orders = replace(self._orders, last_step=first.step if _was_cut_short(first) else first.step + 1)
        _say("Training it undisturbed again")
        second = self._set_aside(self._train(), "second")
        if difference := first_difference(first, second):
            return self._findings("not-deterministic", difference, first, first)
        disturbed = self._disturb(first)
        if not self._interruptions(disturbed):
            raise ExpmgrError("The run ended before it could be interrupted. Let it train for more steps.")
        difference = first_difference(first, disturbed)
        return self._findings("resume-differs" if difference else "bit-identical", difference, first, disturbed)

    def _disturb(self, first: RunFolder) -> RunFolder:
        """Train the run with a notice in the first epoch, another at its end, and a kill in the next."""
        assert first.owner
        notices = [number.name for number in parse_signals(first.owner.settings["preemption.signals"])] or ["SIGKILL"]
        trace = read_trace(first)
        steps = trace.steps
        turn = trace.second_epoch or steps[len(steps) // 3]
        run = self._strike(notices[0], "batch", max(step for step in steps[:2] if step < turn or step == steps[0]))
        if not self._is_over(run):
            validations = [step for step in trace.validations if run.step <= step < first.step]
            # One far into the next epoch would leave no room there for the kill.
            near = [step for step in validations if step <= turn + 1]
            moment, step = ("validation", max(near)) if near else ("batch", max(turn, run.step))
            run = self._strike(notices[-1], moment, step)
        if not self._is_over(run):
            # It saves after one more step, and is killed with a further one to be trained again.
            ahead = [step for step in steps if step > max(run.step, turn)][:2] or steps[-1:]
            run = self._strike("SIGKILL", "update", ahead[-1], save_step=ahead[0] or None)
        if not self._is_over(run):
            _say("Finishing")
            run = self._train()
        return run

    def _strike(self, signal: str, moment: str, step: int, save_step: int | None = None) -> RunFolder:
        self._strikes.append(strike := Strike(signal, moment, step, str(self._scratch / f"strike{len(self._strikes)}")))
        _say(f"Sending {strike}")
        return self._train(strike, save_step)

    def _train(self, strike: Strike | None = None, save_step: int | None = None) -> RunFolder:
        orders, before = replace(self._orders, strike=strike, save_step=save_step), self._runs()
        variables = orders.to_environment() | launching.muted_trackers(self._scratch)
        status, output = self._launch(self._arguments, variables)
        tail = "\n".join(output.splitlines()[-_OUTPUT_LINES:])
        runs = self._runs()
        if not runs and status == 0:
            raise ExpmgrError(
                "The command ended without training through expmgr, so there is nothing to drill. It must come to "
                "manager.fit, manager.loop or a fit with expmgr.CheckpointCallback, on this machine and with the "
                f"environment that it was given.{tail and ' It printed:'}\n{tail}".rstrip()
            )
        if runs:
            run = runs[0]
            self._check_same_run(runs[-1] if before and len(run.attempts) == len(before[0].attempts) else run)
            struck = strike and Path(strike.receipt).exists()
            if self._is_over(run) or (strike and struck and (strike.signal == "SIGKILL" or _has_left(run))):
                return run
        when = "" if runs else " before it had begun a run with expmgr"
        raise ExpmgrError(f"The experiment ended with status {status}{when}, so there is nothing to compare:\n{tail}")

    def _runs(self) -> list[RunFolder]:
        """Return the scratch runs that have an attempt, oldest first. A shell script may train more than one."""
        root = open_storage(self._root)
        found = (find_folder(root.child(folder)) for folder in run_folders(root))
        return sorted((run for run in found if run and run.attempts), key=lambda run: run.record.created)

    def _check_same_run(self, run: RunFolder) -> None:
        if self._first and (run.name, run.id) != (self._first.name, self._first.id):
            changes = "".join(f"\n  {c}" for c in differences(self._first.record.identity, run.record.identity))
            raise ExpmgrError(
                f"The same command named run {self._first.name}/{self._first.id} and then {run.label}, so a "
                f"relaunch would start over. Keep what changes between launches out of its name and identity.{changes}"
            )

    def _is_over(self, run: RunFolder) -> bool:
        last_step = self._orders.last_step
        # A strike in the last step is the notice on record.
        arrived = last_step is not None and run.step >= last_step and _has_left(run)
        return run.state == "finished" or _was_cut_short(run) or arrived

    def _set_aside(self, run: RunFolder, name: str) -> RunFolder:
        return open_folder(self._root.rename(self._scratch / name) / run.name / run.id)

    def _interruptions(self, run: RunFolder) -> list[str]:
        """Describe the signals that were sent and were followed by a resume."""
        told = []
        for strike in self._strikes:
            if (receipt := Path(strike.receipt)).exists():
                later = (a for a in run.attempts if a.number > int(receipt.read_text()) and a.first_step is not None)
                if resumed := next(later, None):
                    told.append(f"{strike}, going on from step {resumed.first_step}")
        return told

    def _findings(self, verdict: str, difference: Difference | None, first: RunFolder, run: RunFolder) -> Findings:
        assert run.owner
        trace = read_trace(first)
        saves = (line["seconds"] for files in run.files for line in history.events(files, "checkpoint"))
        step, save = trace.step_seconds, max(saves, default=0.0)
        grace = run.owner.settings["preemption.grace_seconds"] or detect_platform().grace_seconds
        audits = [attempt.audit for attempt in run.attempts if attempt.audit]
        return Findings(
            verdict=verdict,
            run=run.label,
            steps=run.step - trace.steps[0],
            epochs=trace.epochs,
            difference=difference,
            interruptions=self._interruptions(run),
            inexact=list(dict.fromkeys(reason for attempt in run.attempts for reason in attempt.inexact)),
            audit={
                "checked": sum(audit["checked"] for audit in audits),
                "differs": list(dict.fromkeys(path for audit in audits for path in audit["differs"])),
            },
            step_seconds=step,
            save_seconds=save,
            grace_seconds=grace,
            fits_grace=step + save <= grace,
        )


def _has_left(run: RunFolder) -> bool:
    return run.state in ("preempted", "interrupted")


def _was_cut_short(run: RunFolder) -> bool:
    return _has_left(run) and run.attempts[-1].notice == END_NOTICE


def _say(news: str) -> None:
    print(f"{news}...", file=sys.stderr)
