"""Collects what an attempt's checks find, and decides by the config which findings refuse the launch."""

import logging
from collections.abc import Sequence

from expmgr.data.checks import DataChecks
from expmgr.engine.core import Engine
from expmgr.errors import MismatchError
from expmgr.lifecycle.scope import AttemptScope
from expmgr.runs.identity import resolution
from expmgr.runs.identity.ids import Change
from expmgr.runs.identity.ways_on import ways_on
from expmgr.state.audit import Auditor, Rules

log = logging.getLogger(__name__)


class Checks:
    """Takes the findings of the engine and of the front end. Any one rank may report one at any time."""

    def __init__(self, scope: AttemptScope) -> None:
        self._scope, self._is_claimed = scope, False
        self._engine: Engine | None = None
        self._early_reasons: list[tuple[str, bool]] = []  # for inexactness, from before the claim
        self.loaded_by_datasets: set[tuple[type, str]] = set()
        self.has_departed = False  # from the run's start, so that this launch would not repeat its first step

    @property
    def only_warn(self) -> bool:
        return self._scope.spec.settings.resume.on_mismatch == "warn"

    def audit_with(self, auditor: Auditor, rules: Rules) -> None:
        self._auditor, self._rules = auditor, rules

    def report_to(self, engine: Engine, *, is_claimed: bool) -> None:
        self._engine, self._is_claimed = engine, is_claimed
        if is_claimed and engine.plan.attempt:
            for reason, is_expected in (*self._early_reasons, *((each, False) for each in engine.plan.departures)):
                self.inexact(reason, is_expected=is_expected)

    def warn(self, message: str) -> None:
        assert self._engine
        self._engine.role.warn(message)

    def inexact(self, reason: str, *, is_expected: bool = False) -> None:
        """Report a reason why a resume may not be exact.

        Set ``is_expected`` if it is known to change the next step. A step that differs then does not fail the proof.
        """
        if not (self._engine and self._is_claimed):
            self._early_reasons.append((reason, is_expected))
            return
        self._engine.role.inexact(reason)
        if is_expected:
            self._engine.verifier.why_no_proof = reason

    def mismatch(self, *reasons: str) -> None:
        """Report checks of the resume that have failed, which ends the attempt by default."""
        assert self._engine
        self._engine.role.mismatch(*reasons)

    def refuse_resize(self, what: str) -> None:
        """Refuse a resume on another number of ranks that changes the global batch, unless resizing is allowed."""
        assert self._engine
        if not (self._scope.spec.settings.resume.may_resize or self._engine.plan.forks):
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
        plan = self._engine and self._engine.plan
        return DataChecks(
            self._scope.spec.settings.resume,
            self.inexact,
            self.mismatch,
            self.warn,
            self._rules,
            forks=bool(plan and plan.forks),
            rounds=bool(plan and plan.departures),
            is_changed=lambda: self._auditor.has_changed_data,
            loaded=self.loaded_by_datasets,
            refuse_resize=self.refuse_resize,
        )
