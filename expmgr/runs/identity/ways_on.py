"""Writes the settings that let a refused launch go on, in a form that can be pasted into that launch."""

import os
import shlex

from expmgr.config import hydra_job, overrides
from expmgr.pins import startup
from expmgr.runs.identity.script import Script
from expmgr.runs.identity.spec import RunSpec


def ways_on(spec: RunSpec, *needed: str, run_id: str | None = None, may_start_anew: bool = True) -> str:
    """Format the advice that ends a refusal: the overrides that continue the run anyway, or start a new one.

    ``needed`` are further overrides that continuing takes. ``run_id`` names the run to continue, if not ``spec``'s.
    """
    script = Script.current()
    # There, an id would be given to the launch's other runs too.
    has_other_runs = script.has_finished_a_fit or hydra_job.arguments_of_a_sweeps_job() is not None
    naming = [] if has_other_runs else [overrides.override("run.id", run_id or spec.id)]
    ways = {"to go on all the same": [*naming, "resume.on_mismatch=warn", *needed]}
    ways |= {"to start a new run beside it": ["resume.on_mismatch=new"]} if may_start_anew else {}
    which = "one of these" if may_start_anew else "this"
    # The variable outranks the command, and neither another app nor `expmgr resume` takes these keys.
    if hydra_job.is_expmgrs_own() and not (os.environ.get(overrides.VARIABLE) or os.environ.get(startup.RESUMING)):
        lead, lines = f"add {which} to the command", [shlex.join(each) for each in ways.values()]
    elif script.is_a_notebook:
        lead = f"run {which} before the manager is made"
        lines = [f"%env {overrides.VARIABLE}={overrides.text_with(*each)}" for each in ways.values()]
    else:
        lead, lines = f"put {which} before the command", [overrides.line_with(*each) for each in ways.values()]
    width = max(map(len, lines))
    return f"{lead}:" + "".join(f"\n  {line:{width}}  {effect}" for line, effect in zip(lines, ways, strict=True))
