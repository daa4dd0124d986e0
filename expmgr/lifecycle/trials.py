"""Records how Optuna has pruned a trial, and ends a relaunch of that trial in the same way.

Optuna is never imported here: a launch that has not imported it cannot be part of a search.
"""

import logging
import sys
import traceback
from typing import Any, NoReturn

from expmgr.errors import explained_io_errors
from expmgr.runs.folder import RunFolder, find_folder
from expmgr.runs.history.history import last_event
from expmgr.runs.identity.resolution import changes_from, last_trained
from expmgr.runs.identity.spec import RunSpec

log = logging.getLogger(__name__)


def is_pruning(error: BaseException) -> bool:
    return isinstance(error, getattr(sys.modules.get("optuna"), "TrialPruned", ()))


def parameters() -> dict[str, Any]:
    """Return the plain values that the running trial has been given, which tell it from the search's other trials."""
    given = trial.params if (trial := _running_trial()) else {}
    return {f"trial.{name}": value for name, value in given.items() if isinstance(value, int | float | str | None)}


def reports() -> dict[str, float]:
    """Return what the running trial has reported, by the step."""
    trial = _running_trial()
    stored = trial.study.get_trials(deepcopy=False)[trial.number].intermediate_values if trial else {}
    return {str(step): value for step, value in stored.items()}


def stays_pruned(spec: RunSpec, run: RunFolder) -> bool:
    """Tell whether a pruned run stays pruned. Outside a search, or if the user insists, it resumes like any other."""
    insists = spec.settings.run.id and spec.settings.resume.on_mismatch == "warn"
    return "optuna" in sys.modules and run.state == "pruned" and not (insists or changes_from(spec, run))


def prune_again(spec: RunSpec, *, announce: bool) -> NoReturn:
    """Raise ``TrialPruned`` for a run that was pruned before, after replaying its reports into the running trial.

    Optuna's sampler and pruner then see the same history as they did the first time.
    """
    with explained_io_errors(spec.storage.url):
        run = find_folder(spec.storage)
    if run and (trained := last_trained(run)) and (trial := _running_trial()):
        for step, value in last_event(trained, "reported").get("values", {}).items():
            trial.report(value, int(step))
    if announce:
        log.info("Run %s was pruned at step %s, and is not trained again.", spec.label, run and run.step)
    raise sys.modules["optuna"].TrialPruned


def _running_trial() -> Any:
    """Return the trial for which ``study.optimize`` has called the script, or None."""
    if optuna := sys.modules.get("optuna"):
        for frame, _ in traceback.walk_stack(sys._getframe()):
            is_optunas = str(frame.f_globals.get("__name__")).startswith("optuna.")
            if is_optunas and isinstance(trial := frame.f_locals.get("trial"), optuna.Trial):
                return trial
    return None
