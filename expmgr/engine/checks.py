"""Collects what an attempt's checks find, and decides by the config which findings refuse the launch."""

import logging
from collections.abc import Sequence

from expmgr.data.checks import DataChecks
from expmgr.errors import MismatchError
from expmgr.lifecycle.acquire import StartPlan
from expmgr.lifecycle.group import Group
from expmgr.lifecycle.scope import AttemptScope
from expmgr.runs.identity import resolution
from expmgr.runs.identity.ids import Change
from expmgr.runs.identity.ways_on import ways_on
from expmgr.state.audit import Auditor, Rules

log = logging.getLogger(__name__)


class Checks:
    """Takes the findings of the engine and of the front end. Any one rank may report one at any time."""

    def __init__(self, scope: AttemptScope) -> None:
        self._scope, self._plan = scope, StartPlan("", None)
        self._known: set[str] = set()  # each reason for inexactness is recorded once, even if all ranks find it
        self._unrecorded: list[str] = []  # of those, until the run is claimed and rank 0 has been told
        self.why_no_proof: str | None = None  # a known cause for which the same code would take another step
        self.may_round = False  # in another way than before the resume, so the proof gets the wide tolerance
        self.loaded_by_datasets: set[tuple[type, str]] = set()
        self.has_departed = False  # from the run's start, so that this launch would not repeat its first step

    @property
    def only_warn(self) -> bool:
        return self._scope.spec.settings.resume.on_mismatch == "warn"

    @property
    def has_undelivered(self) -> bool:
        """Whether this rank has reasons for inexactness that ``deliver`` would bring to rank 0's journal."""
        return bool(self._unrecorded and self._plan.attempt)

    def audit_with(self, auditor: Auditor, rules: Rules) -> None:
        self._auditor, self._rules = auditor, rules

    def note_claim(self, plan: StartPlan) -> None:
        """Record the reasons for inexactness found before the run was claimed, and those that ``plan`` lists."""
        self._plan = plan
        if attempt := self._scope.attempt:
            while self._unrecorded:
                attempt.inexact(self._unrecorded.pop(0))
        for reason in plan.departures if plan.attempt else ():
            self.may_round = True
            self.inexact(reason)

    def deliver(self, group: Group) -> None:
        """Send the other ranks' reasons for inexactness to rank 0, which alone has a journal. This is a collective."""
        reasons, self._unrecorded = self._unrecorded, []
        for rank, theirs in enumerate(group.gather(reasons)):
            for reason in theirs:
                if self._scope.attempt and reason not in self._known:
                    self._known.add(reason)
                    self._scope.attempt.inexact(f"on rank {rank}, {reason}")

    def warn(self, message: str) -> None:
        if self._scope.attempt:
            self._scope.attempt.warn(message)

    def inexact(self, reason: str, *, is_expected: bool = False, quietly: bool = False) -> None:
        """Report a reason why a resume may not be exact.

        Set ``is_expected`` if it is known to change the next step. A step that differs then does not fail the proof.
        """
        if is_expected:
            self.why_no_proof = reason
        if self._scope.attempt:
            self._scope.attempt.inexact(reason, quietly=quietly)
        elif reason not in self._known:
            self._unrecorded.append(reason)
        self._known.add(reason)

    def mismatch(self, *reasons: str) -> None:
        """Report checks of the resume that have failed. This raises, unless ``resume.on_mismatch`` is ``warn``."""
        for reason in reasons:
            self.inexact(reason, quietly=not self.only_warn)
        if reasons and not self.only_warn:
            raise resolution.refusal(self._scope.spec, reasons)

    def refuse_resize(self, what: str) -> None:
        """Refuse a resume on another number of ranks that changes the global batch, unless resizing is allowed."""
        if not (self._scope.spec.settings.resume.may_resize or self._plan.forks):
            raise resolution.resize_refusal(self._scope.spec, what)

    def refuse_config(self, changes: Sequence[Change]) -> None:
        """Refuse changes to the settings that identify the run, other than a longer training.

        Under ``resume.on_mismatch=warn``, record them instead.
        """
        if not self.only_warn:
            raise resolution.changed_config(self._scope.spec, list(changes))
        self.has_departed = True
        self.inexact(f"the config has changed ({'; '.join(map(str, changes))})")

    def refuse_length(self, problem: str, fix: str) -> None:
        """Refuse a training length that a finished run cannot take. Under ``resume.on_mismatch=warn``, only warn."""
        if not self.only_warn:
            others = ways_on(self._scope.spec, may_start_anew=False)
            raise MismatchError(f"{problem} {fix}\nTo keep that run, {others}")
        log.warning("%s", problem)

    def for_data(self) -> DataChecks:
        """Return the settings by which a loader is checked on a resume, and the ways to report what is found."""
        return DataChecks(
            self._scope.spec.settings.resume,
            self.inexact,
            self.mismatch,
            self.warn,
            self._rules,
            forks=self._plan.forks,
            rounds=bool(self._plan.departures),
            is_changed=lambda: self._auditor.has_changed_data,
            loaded=self.loaded_by_datasets,
            refuse_resize=self.refuse_resize,
        )
