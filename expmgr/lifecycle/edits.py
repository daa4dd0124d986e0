"""Decides which checkpoints a launch with edited code or arguments may go on from, and records the edit."""

import logging

from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.folder import RunFolder
from expmgr.runs.format.manifest import Manifest, Stage
from expmgr.runs.format.proofs import first_step_of, proof_of
from expmgr.runs.format.records import Owner
from expmgr.runs.history import history
from expmgr.runs.identity import launches, resolution
from expmgr.runs.identity.spec import RunSpec

log = logging.getLogger(__name__)


class Edits:
    """Compares this launch's code and command with those of the launches that saved a run's checkpoints."""

    def __init__(self, spec: RunSpec, run: RunFolder, world_size: int) -> None:
        self._spec, self._run, self._world_size = spec, run, world_size
        self._since: dict[int, list[str] | None] = {}  # by attempt, and None where its record does not tell
        self.starts_again_after: Manifest | None = (
            None  # the run's only checkpoint, if the run starts over in spite of it
        )

    def since(self, checkpoint: Manifest) -> list[str]:
        if (number := checkpoint.attempt) not in self._since:
            program = (launches.read_launch(self._run, number) or launches.Launch({})).program
            self._since[number] = launches.edits(program, self._spec) if program and self._spec.program else None
        return self._since[number] or []

    def allow(self, checkpoint: Manifest) -> bool:
        """Tell whether this launch may resume from the checkpoint: it has no edits, or a proof can judge them."""
        resume = self._spec.settings.resume
        is_extended = checkpoint.position.stage is Stage.FINAL and checkpoint == self._run.catalog.accepted[-1]
        if not self.since(checkpoint) or is_extended or resume.on_mismatch == "warn":
            return True
        if checkpoint.world_size != self._world_size:
            return resume.allow_resize
        return proof_of(self._run.storage, checkpoint) is not None

    def start_again_or_refuse(self, newest: Manifest) -> None:
        """Handle an edited launch that may resume from no checkpoint.

        It starts over if that repeats only the first step, and is otherwise refused.
        """
        has_same_ranks = newest.world_size == self._world_size
        first = first_step_of(self._run.storage, newest.attempt) if has_same_ranks else None
        if not (first and first.step == newest.step):
            why = "no checkpoint has a proof that" if has_same_ranks else "on another number of ranks no proof"
            reason = f"{'; '.join(self.since(newest))}, and {why} could show this to be harmless"
            raise resolution.refusal(self._spec, [reason])
        self.starts_again_after = newest

    def record(self, checkpoint: Manifest, attempt: ActiveAttempt, owner: Owner) -> None:
        """Log and record what has changed since the checkpoint, and whether a later one is skipped because of that."""
        newest = self._run.catalog.accepted[-1]
        then = next((files.owner for files in self._run.files if files.number == checkpoint.attempt), owner)
        if edits := self.since(checkpoint):
            attempt.journal.event("edited", edits=edits)
            log.warning("This launch differs from attempt %d: %s.", checkpoint.attempt, "; ".join(edits))
        elif self._since[checkpoint.attempt] is None and (changed := history.changed_code(then.code, owner.code)):
            log.warning("The code has changed since attempt %d: %s.", checkpoint.attempt, ", ".join(changed))
        if not self.allow(newest):
            start = "starts from the beginning" if self.starts_again_after else f"goes back to step {checkpoint.step}"
            log.info(
                "%s has no proof that could show the change to be harmless, so run %s %s.",
                newest.name,
                self._spec.label,
                start,
            )
