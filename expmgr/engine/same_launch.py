"""Compares a launch with those that made the runs of its name, and chooses the run that it belongs to."""

import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from expmgr.config.overrides import line_with
from expmgr.config.tree import is_under
from expmgr.data.digests import data_differences
from expmgr.errors import MismatchError
from expmgr.lifecycle import claim, trials
from expmgr.runs.folder import RunFolder
from expmgr.runs.format.proofs import Proof, first_step_of
from expmgr.runs.format.records import Owner
from expmgr.runs.identity import launches, resolution
from expmgr.runs.identity.launches import Launch
from expmgr.runs.identity.provenance import rounding_changes
from expmgr.runs.identity.spec import RunSpec
from expmgr.runs.identity.ways_on import ways_on

log = logging.getLogger(__name__)

_MOST_NAMED = 4


class Choice(NamedTuple):
    """Names the run that was chosen for a launch.

    If ``first_steps`` is set, the choice is still open. It holds the recorded first step of each finished run that may
    be this launch's, by the run's id.
    """

    id: str
    first_steps: Mapping[str, Proof] = {}
    refusal: MismatchError | None = None  # which stands unless the script turns out to ask for more epochs
    is_pruned: bool = False


class RunChooser:
    """Chooses between the run that the config names and its variants, whose ids add a suffix to that run's id.

    It applies the table in docs/reference/identity.md.
    """

    def __init__(self, spec: RunSpec, named: RunFolder | None, launch: Launch, owner: Owner, taken: Sequence[str]):
        """List the runs that this launch may belong to.

        ``named`` is the run that the config names, if it exists. ``taken`` holds the ids of the runs that this script's
        earlier fits have used, which are left out.
        """
        self._spec, self._launch, self._owner, self._is_first = spec, launch, owner, not taken
        self._policy, self._beside = spec.settings.resume.on_mismatch, launches.runs_beside(spec, len(taken))
        runs = (run for run in filter(None, (named, *self._beside)) if run.id not in taken)
        found = (_Candidate(spec, run, launch, owner) for run in runs if launches.last_attempt_that_counts(run))
        self._candidates = [each for each in found if each.then is None or each.then.stage in (None, launch.stage)]
        self._same = [each for each in self._candidates if not each.differences]

    def choose(self, *, repeats_first_step: bool, may_extend: bool) -> Choice:
        """Choose the launch's run. Set ``may_extend`` for a script whose length is known only once it trains."""
        if unfinished := [each for each in self._same if not each.is_finished]:
            return Choice(unfinished[0].run.id)
        if pruned := [each for each in self._same if each.is_pruned and each.then]:
            return Choice(pruned[0].run.id, is_pruned=True)
        if self._same:
            steps = {each.run.id: each.first_step(self._owner) for each in self._same if repeats_first_step}
            return Choice(self._same[0].run.id, {run_id: step for run_id, step in steps.items() if step})
        for each in self._candidates:
            if not (each.is_finished or each.serious or self._policy == "new"):  # its proof judges the edit
                return Choice(each.run.id)
        if not self._candidates:
            is_named = self._is_first
            return Choice(self._spec.id if is_named else launches.id_beside(self._spec, self._launch, self._beside))
        first = self._candidates[0]
        if not (first.is_finished or self._policy == "new"):  # which refuses it as it resumes
            return Choice(first.run.id)
        try:
            return self._other_than(first, first.differences)
        except MismatchError as refusal:
            if may_extend and not (first.serious or first.is_pruned):
                return Choice(first.run.id, refusal=refusal)
            raise

    def after_another_first_step(self, difference: str, digest: str) -> Choice:
        """Choose the run for a launch whose first step matches none of the first steps that finished runs recorded."""
        if unproven := [each for each in self._same if not each.first_step(self._owner)]:
            return Choice(unproven[0].run.id)
        return self._other_than(self._same[0], [f"its first step gives another result, in which {difference}"], digest)

    def _other_than(self, other: "_Candidate", differences: list[str], first_step: str = "") -> Choice:
        listed = "; ".join(differences[:_MOST_NAMED]) + ("; and more" if differences[_MOST_NAMED:] else "")
        state = "was pruned" if other.is_pruned else "has finished" if other.is_finished else "is unfinished"
        summary = f"Run {other.run.label} {state}, and this launch is not the same: {listed}."
        if self._policy == "warn":
            log.warning("%s", summary)
            return Choice(other.run.id)
        if self._spec.settings.run.id and self._policy != "new":
            raise MismatchError(f"{summary}\nChoose another run.id, or {ways_on(self._spec, run_id=other.run.id)}")
        load_it = line_with("resume.on_mismatch=warn")
        log.warning("%s So a new run starts beside it. Use %s to load that run all the same.", summary, load_it)
        return Choice(launches.id_beside(self._spec, self._launch, self._beside, first_step))


class _Candidate:
    """Lists how a launch differs from the one that a run was last trained with."""

    def __init__(self, spec: RunSpec, run: RunFolder, now: Launch, owner: Owner) -> None:
        self._spec, self.run, self.is_pruned = spec, run, trials.stays_pruned(spec, run)
        self.is_finished = self.is_pruned or resolution.is_finished(spec, run)
        then = self.then = launches.read_launch(run)
        self.serious: list[str] = []  # no resume would pass with these
        edits: list[str] = []
        if spec.settings.resume.on_mismatch == "new" and not self.is_finished and launches.was_refused(run):
            self.serious.append("its resume was refused")
        if then and not resolution.changes_from(spec, run):  # otherwise it is an extension
            rounds = any(change for files in run.files for change in rounding_changes(files.owner, owner))
            self.serious += edited_settings(then, now).values()
            is_the_scripts_batch = self.is_finished and not (spec.accumulation or spec.settings.resume.allow_resize)
            if run.files[-1].owner.world_size == owner.world_size:  # a rank may hold only its share
                self.serious += data_changes(then, now, spec, rounds=rounds).values()
            elif is_the_scripts_batch and _global_batches(then, run.files[-1].owner) != _global_batches(now, owner):
                self.serious.append("the number of ranks has changed, and with it the global batch")
            edits = launches.edits(then.program, spec) if then.program else []
        if self.is_finished and not (then and then.program) and (trained := resolution.last_trained(run)):
            edits = launches.edits_by_files(trained.owner, spec, spec.program.arguments if spec.program else None)
        self.differences = [*self.serious, *edits]

    def first_step(self, now: Owner) -> Proof | None:
        """Return the record of the run's first step, or None if this launch cannot be expected to repeat that step."""
        if self.then is None or self.then.has_departed or self.run.origin:
            return None
        if not claim.is_complete(self._spec, self.run, thorough=True):  # so its end is trained again
            return None
        starts = (each for each in reversed(self.run.attempts) if each.first_step == 0 and each.last_step)
        for number in (each.number for each in starts):
            if proof := first_step_of(self.run.storage, number):
                then = next(files.owner for files in self.run.files if files.number == number)
                is_usable = len(proof.ranks) == now.world_size
                return replace(proof, may_round=any(rounding_changes(then, now))) if is_usable else None
        return None


def edited_settings(then: Launch, now: Launch, loaded: Mapping[str, Any] | None = None) -> dict[str, str]:
    """Describe each setting that differs, by its name.

    A script may build a resumed optimizer with the ``loaded`` value, which is not an edit.
    """
    numbers = {key: value for key, value in (loaded or {}).items() if not isinstance(value, str)}
    common = ((key, was, now.settings[key]) for key, was in then.settings.items() if key in now.settings)
    edits = (
        (key, was, new)
        for key, was, new in common
        if not (_is_close(new, was) or (key in numbers and _is_close(new, numbers[key])))
    )
    return {key: f"{key}: {was} -> {new}" for key, was, new in edits}


def data_changes(
    then: Launch, now: Launch, spec: RunSpec, *, rounds: bool, without: Collection[str] = ()
) -> dict[str, str]:
    """Describe each dataset that differs between two launches, by name. ``without`` lists the fields to ignore."""
    old, new, found = then.data or {}, now.data or {}, dict[str, str]()
    for name in sorted(name for name in old.keys() & new.keys() if not is_under(name, spec.settings.run.ignore)):
        with suppress(KeyError, TypeError, IndexError):  # a damaged record tells nothing
            was = old[name] | {entry: new[name][entry] for entry in without}
            for what in _differences(was, new[name], rounds=rounds):
                found.setdefault(name, f"{name} has other data" if what == "content" else f"{name}'s {what}")
    return found


def _global_batches(launch: Launch, owner: Owner) -> int | None:
    """Return the first loader's batch size times the number of ranks, or that number alone if no size is known."""
    sizes = (each.get("batch size") for each in (launch.data or {}).values())
    return next((size * owner.world_size for size in sizes if isinstance(size, int)), owner.world_size)


def _differences(then: Mapping[str, Any], now: Mapping[str, Any], *, rounds: bool) -> Iterator[str]:
    if "rows" not in then and len(then.get("files", ())) > len(now["files"]):  # 0.3 counted Arrow's cache files
        then = {**then, "files": now["files"]}
    yield from data_differences(then, now, rounds=rounds)
    compared = slice(1 if rounds else 2)
    if "rows" in then and then["rows"][compared] != now["rows"][compared]:
        yield "content"


def _is_close(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_close, one, other))
    if isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-9) or (math.isnan(one) and math.isnan(other))
    return bool(one == other)
