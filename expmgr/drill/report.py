"""Runs a drill, and reports its result for a person or a CI job."""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path

from expmgr.console import count
from expmgr.drill.exercise import DEFAULT_STEPS, FEWEST_STEPS, Drill, Findings
from expmgr.drill.launching import Launcher, launch_process
from expmgr.errors import EXIT_FAILED, ConfigError, ExpmgrError
from expmgr.storage import open_storage


def command(
    arguments: list[str], *, as_json: bool, steps: int | None, root: str | None, launch: Launcher = launch_process
) -> int:
    """Drill a command, or ``expmgr.train`` with overrides.

    Returns the exit status: 0 only for a run that is bit-identical and whose save fits the grace period.
    """
    try:
        findings = _drill(arguments, DEFAULT_STEPS if steps is None else steps, root, launch)
    except ExpmgrError as error:
        if not as_json:
            raise
        print(json.dumps({"verdict": "error", "error": str(error)}, indent=2))
        return EXIT_FAILED
    print(json.dumps(asdict(findings) | {"advice": _advice(findings)}, indent=2) if as_json else _describe(findings))
    return 0 if findings.verdict == "bit-identical" and findings.fits_grace else EXIT_FAILED


def _drill(arguments: list[str], steps: int, root: str | None, launch: Launcher) -> Findings:
    if steps < FEWEST_STEPS:
        raise ConfigError("--steps", f"{steps} leaves no room for interruptions. Use {FEWEST_STEPS} or more.")
    parent: Path | None = None
    if root:
        if (parent := open_storage(root).local_path) is None:
            raise ConfigError("--root", "a drill needs a folder on this machine for its scratch runs. Name one.")
        parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".expmgr-drill-", dir=parent) as scratch:
        return Drill(arguments, steps, Path(scratch), launch).run()


def _describe(findings: Findings) -> str:
    if difference := findings.difference:
        when = "at the end" if difference.step is None else f"in step {difference.step + 1}"
        lines = [f"{findings.verdict}: the first difference is {when}: {difference.what}."]
    else:
        interruptions = count(len(findings.interruptions), "interruption")
        lines = [f"bit-identical after {findings.steps} steps and {interruptions}."]
    lines += [f"  {interruption}" for interruption in findings.interruptions]
    lines += filter(None, [_advice(findings)])
    lines += [f"Known not to be exact: {reason}." for reason in findings.inexact]
    epochs = count(findings.epochs, "epoch") if findings.epochs > 1 else "one epoch, so no epoch's end was crossed"
    lines += [
        f"Drilled {findings.run}, the first run that the command trains, for {epochs}.",
        f"A step ({findings.step_seconds:.2f} s) and a save ({findings.save_seconds:.2f} s) "
        f"{'fit' if findings.fits_grace else 'do NOT fit'} the grace period of {findings.grace_seconds:g} s.",
    ]
    return "\n".join(lines)


def _advice(findings: Findings) -> str | None:
    """Suggest what to try next. It gives no fix for a path that the audit names, as ``findings.inexact`` has those."""
    checked, paths = findings.audit["checked"], ", ".join(findings.audit["differs"])
    if findings.verdict == "not-deterministic":
        return (
            "Two undisturbed runs already differ, so no resume can match them. Look for a generator without a seed, "
            "the order of a set, or the clock. On a GPU, set trainer.deterministic=true."
        )
    if findings.verdict == "bit-identical":
        return f"The audit found that a resume changes {paths}. That may alter a longer run." if paths else None
    if paths:
        return f"Undisturbed runs agree, so something is lost on a resume. The audit points to {paths}."
    audited = f"The audit checked {count(checked, 'value')} and all match, so look" if checked else "Look"
    return (
        f"Undisturbed runs agree, so something is lost on a resume. {audited} for a value that changes during "
        "training and lies in a library, a file or a loader's worker. "
        "Make it a buffer, or save it in on_save_checkpoint or loop.state."
    )
