"""Judges a resume: the round trip and the audit once the state is restored, and the proof after the first step."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace

from expmgr.console import count
from expmgr.engine.checks import Checks
from expmgr.engine.judge import Judge
from expmgr.engine.role import Role
from expmgr.lifecycle.acquire import StartPlan
from expmgr.lifecycle.group import Group
from expmgr.runs.format.proofs import Proof
from expmgr.runs.format.records import FIRST_STEP_FILE
from expmgr.state.audit import Difference, Findings
from expmgr.state.audit.describe import MOST_HASHED_BYTES
from expmgr.state.capture import TrainingState

log = logging.getLogger(__name__)

_MOST_NAMED, _MOST_RECORDED = 5, 200


class Verifier:
    """Records the proof of each checkpoint, and checks a resume. Every public method is a collective."""

    def __init__(
        self, state: TrainingState, judge: Judge, checks: Checks, group: Group, role: Role, plan: StartPlan
    ) -> None:
        self._state, self._training, self._judge, self._group, self._role = state, state.training, judge, group, role
        self._checks, self._plan, self._extends = checks, plan, False
        self._expected: Proof | None = None
        self._checked, self._fresh = 0, list[Difference]()
        self.is_waiting = False  # for the first step after a resume

    def audit(self) -> None:
        """Compare the restored objects with what was there at the save, and raise on all ranks if they differ."""
        own = self._state.auditor.compare()
        own.differences[:0] = self._state.misloaded
        if not self._is_resized:  # or this rank may have the state of another, which built other objects
            own.differences += own.missing_objects
        ranks = self._group.gather(own)
        if self._group.is_leader:
            self._announce(ranks)
        self._fail([findings.differences for findings in ranks], self._training.lost_on_resume())
        self.is_waiting = bool(self._group.all_reduce_max([bool(own.pending)])[0])

    def expect(self, *, extends: bool = False) -> None:
        """Get ready to compare the first step with the recorded proof, or log why this resume has no proof."""
        plan, self._extends = self._plan, extends
        why = "no step was recorded after its checkpoint"
        if self._is_resized:
            why = "the number of ranks has changed"
        elif plan.checkpoint and plan.checkpoint.replicas not in (None, self._group.replicas):
            why = "the data-parallel size has changed"
        elif extends and not plan.edits:  # the length may have a say in every step
            why = "the run is being extended"
        elif plan.proof:
            self._expected, self.is_waiting = plan.proof, True
            self._checks.may_round |= plan.proof.may_round
            return self._judge.before_step()
        if self._group.is_leader:
            log.info("This resume has no proof, since %s.", why)
            for each in (each for each in self._fresh if "[" in each.was):  # an array, and so no clock or path
                self._checks.inexact(f"{each.path} {each.change}. Training had not changed it, so it is not restored")
        return None

    def training_begins(self) -> None:
        if self._expected:
            self._role.hold_records()
        if self._expected and self._plan.checkpoint:  # for a save that this attempt makes before it has taken the step
            self._role.store_proof(
                self._plan.checkpoint.step, replace(self._expected, may_round=self._checks.may_round)
            )

    def training_ends(self) -> None:
        if self._expected and self._plan.edits:
            self._checks.mismatch(
                f"{self._edits}, and training now ends before the step that would prove that harmless"
            )
        if self.is_waiting:  # no step has followed the resume
            self._role.release_records()

    def first_step_of_the_run(self) -> None:
        """Record the run's first step.

        If an edited script has restarted the run from step 0, first compare that step with the one recorded before.
        """
        if self.is_waiting:
            self.check_first_step()
        if proof := self._judge.record({}):
            self._role.store(FIRST_STEP_FILE, asdict(proof))

    def check_first_step(self) -> None:
        expected, self._expected, self.is_waiting = self._expected, None, False
        after_the_step = expected.attributes[self._group.rank] if expected else {}
        missing = self._group.gather(self._state.auditor.compare_again(after_the_step))
        self._fail(missing, self._verdict(expected) if expected else [])
        self._role.release_records()

    def record_proof(self, checkpoint_step: int) -> None:
        """Record the step that has just followed the checkpoint of ``checkpoint_step``."""
        texts = self._training.texts_after_a_step() | self._state.auditor.texts_after_a_step()
        if proof := self._judge.record(texts):
            self._role.store_proof(checkpoint_step, proof)

    @property
    def _is_resized(self) -> bool:
        return bool(self._plan.checkpoint and self._plan.checkpoint.world_size != self._group.size)

    @property
    def _edits(self) -> str:
        return _some(self._plan.edits, "; ")

    def _announce(self, ranks: list[Findings]) -> None:
        differing = {difference.path for findings in ranks for difference in findings.differences}
        pending = {path for findings in ranks for path in findings.pending}
        self._checked, restored = sum(each.checked for each in ranks), sum(each.restored for each in ranks)
        verdict = "all match"
        if differing:
            verdict = "1 differs" if len(differing) == 1 else f"{len(differing)} differ"
        elif pending:
            verdict = f"{count(len(pending), 'value')} must be made again by the first step"
        put_back = f", after restoring {count(restored, 'attribute')}" if restored else ""
        log.info("Checked %s against the checkpoint%s: %s.", count(self._checked, "value"), put_back, verdict)
        self._role.record("audit", checked=self._checked, differs=[])
        if any(findings.cut_short for findings in ranks):
            self._checks.inexact(
                "an object was too large or too deeply nested, so some of its values were neither saved nor checked. "
                "The log of the first save names it. List what does not affect the result in resume.unchecked"
            )
        if too_large := sorted({path for findings in ranks for path in findings.too_large}):
            self._checks.inexact(
                f"{_some(too_large, ', ')} could be compared only by a sample, since a save reads at most "
                f"{MOST_HASHED_BYTES >> 30} GiB. If training does not change it, list it in resume.unchecked"
            )
        self._fresh = ranks[0].fresh
        if self._fresh and self._plan.edits:
            log.info(
                "Some values that training had not changed differ from the checkpoint's, "
                "and this launch keeps its own: %s.",
                self._listed_fresh(),
            )

    def _verdict(self, expected: Proof) -> list[str]:
        """Record how the first step compares, and return the reason if it fails."""
        found, step = self._judge.compare(expected, may_round=self._checks.may_round), f"step {self._training.step}"
        if not self._group.is_leader:
            return []
        why_not = found.why_not_comparable or self._checks.why_no_proof
        is_rescheduled = self._extends and found.has_other_settings
        if found.verdict == "differs" and (why_not or is_rescheduled):
            if self._plan.edits and not is_rescheduled:
                return [f"{self._edits}, and no step can prove that harmless, since {why_not}"]
            log.warning("This resume has no proof, since %s.", why_not or "the longer run has another schedule")
            return []
        self._role.record("proof", verdict=found.verdict)
        if found.verdict == "exact":
            log.info("Proof: %s gave exactly what it gave before the interruption.", step)
        elif found.verdict == "close" and self._plan.departures:  # for which the resume is not called exact
            log.info("Proof: %s gave what it gave before the interruption, within rounding.", step)
        elif found.verdict == "close":
            cause = "" if self._checks.may_round else ", so a kernel is not deterministic"
            self._checks.inexact(f"{step} differs from before by no more than rounding{cause}")
        else:
            cause = "The script reads something that has changed, or keeps state where no checkpoint sees it"
            cause = f"Since then {self._edits}" if self._plan.edits else cause
            hint = f". This launch has other values of {self._listed_fresh()}" if self._fresh else ""
            return [f"{step} does not give what it gave before the interruption: {found.difference}. {cause}{hint}"]
        return []

    def _fail(self, by_rank: Sequence[Sequence[Difference]], others: Iterable[str]) -> None:
        reasons: dict[str, str] = {}
        if self._group.is_leader:
            for rank, differences in enumerate(by_rank):
                for each in differences:
                    reasons.setdefault(each.path, f"on rank {rank}, {each}" if rank else str(each))
            if reasons:
                self._role.record("audit", checked=self._checked, differs=[*reasons][:_MOST_RECORDED])
        named = [*reasons.values()][:_MOST_NAMED]
        if len(reasons) > _MOST_NAMED:
            named.append(f"{len(reasons) - _MOST_NAMED} more values differ, which `expmgr show --json` lists")
        self._checks.mismatch(*self._group.broadcast([*named, *others] if self._group.is_leader else []))

    def _listed_fresh(self) -> str:
        return _some([each.path + f": {each.was} -> {each.now}" * (each.was != each.now) for each in self._fresh], "; ")


def _some(items: Sequence[str], separator: str) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return separator.join(items[:_MOST_NAMED]) + more
