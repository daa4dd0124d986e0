"""Judges a resume: the round trip and the audit once the state is restored, and the proof after the first step."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict

import torch

from expmgr.console import count
from expmgr.engine.role import Role
from expmgr.lifecycle.group import Group
from expmgr.runs.format.manifest import Manifest, Stage
from expmgr.runs.format.records import PROOFS_FILE, attempt_folder, read_object
from expmgr.runs.format.typed import checked
from expmgr.state.audit import Difference, Findings, Rules
from expmgr.state.audit.describe import MOST_HASHED_BYTES
from expmgr.state.capture import TrainingState
from expmgr.state.determinism import sums_may_be_reordered
from expmgr.state.proof import Measurement, Proof, Samples, digest_of, distance, encode
from expmgr.storage import Storage

log = logging.getLogger(__name__)

_MOST_NAMED, _MOST_RECORDED = 5, 200
_PROOFS_KEPT = 2
# How far two results of a step may be apart, as a share of what the step changed, before rounding cannot be the cause.
# docs/performance.md has the measurements. The second is for an accelerator's kernels, which work in low precision.
TOLERANCE, WIDE_TOLERANCE = 1e-3, 0.1


class Verifier:
    """Records the proof of each checkpoint, and checks a resume. Every public method is a collective."""

    def __init__(self, state: TrainingState, rules: Rules, group: Group, role: Role) -> None:
        self._state, self._training, self._rules, self._group, self._role = state, state.training, rules, group, role
        self.is_expected_to_differ = False  # so the proof is recorded and not judged
        self._proofs: dict[str, object] = {}
        self._expected: Proof | None = None
        self._before: Samples = {}
        self._checked, self._fresh = 0, list[Difference]()
        self.is_waiting = False  # for the first step after a resume

    def audit(self) -> None:
        """Compare the restored objects with what was there at the save, and raise on all ranks if they differ."""
        own = self._state.auditor.compare()
        own.differences[:0] = self._state.misloaded
        ranks = self._group.gather(own)
        if self._group.is_leader:
            self._announce(ranks)
        self._fail([findings.differences for findings in ranks], self._training.lost_on_resume())
        self.is_waiting = bool(self._group.all_reduce_max([bool(own.pending)])[0])

    def expect(self, run: Storage, checkpoint: Manifest) -> None:
        """Get ready to compare the first step with the one that followed this checkpoint, if that was recorded."""
        proof = None
        if self._group.is_leader and checkpoint.position.stage in (Stage.READY, Stage.SCORED):
            proofs = read_object(run, f"{attempt_folder(checkpoint.attempt)}/{PROOFS_FILE}") or {}
            proof = checked(proofs.get(str(checkpoint.step)), Proof)
        self._expected = self._group.broadcast(proof)
        self.is_waiting |= self._expected is not None
        if self._expected and self._group.is_leader:
            self._before = Measurement(self._training).samples()
        elif self._group.is_leader:
            log.info("This resume has no proof, since no step was recorded after its checkpoint.")
            for each in (each for each in self._fresh if "[" in each.was):  # an array, and so no clock or path
                self._role.inexact(f"{each.path} was {each.was} at the save, and this launch has built {each.now}")

    def skip(self, why: str) -> None:
        self._role.record("audit", checked=0, differs=[])
        if self._group.is_leader:
            log.info("This resume is unchecked: %s.", why)

    def training_begins(self) -> None:
        if self._expected:
            self._role.hold_records()

    def training_ends(self) -> None:
        if self.is_waiting:  # no step has followed the resume
            self._role.release_records()

    def check_first_step(self) -> None:
        expected, self._expected, self.is_waiting = self._expected, None, False
        after_the_step = expected.attributes[self._group.rank] if expected else {}
        missing = self._group.gather(self._state.auditor.compare_again(after_the_step))
        reasons = []
        if expected:
            measured = Measurement(self._training)
            ranks = self._group.gather(digest_of(digests := measured.digests()))
            reasons = self._judge(expected, measured, ranks, digests) if self._group.is_leader else []
        self._fail(missing, reasons)
        self._role.release_records()

    def record_proof(self, checkpoint_step: int) -> None:
        """Record the step that has just followed the checkpoint of ``checkpoint_step``."""
        try:
            measured = Measurement(self._training)
            own = digest_of(digests := measured.digests()), self._state.auditor.texts_after_a_step()
            leaders = (
                (digests, measured.buffer_digests(), encode(measured.samples())) if self._group.is_leader else None
            )
        except (RuntimeError, NotImplementedError) as error:  # an unusual tensor must not end the training
            log.warning("The step after this checkpoint cannot be recorded, so a resume has no proof: %s", error)
            own, leaders = ("", {}), None
        totals, attributes = zip(*self._group.gather(own), strict=True)
        if leaders and all(totals):
            proof = Proof(self._training.step, list(totals), list(attributes), *leaders)
            self._proofs = dict([*self._proofs.items(), (str(checkpoint_step), asdict(proof))][-_PROOFS_KEPT:])
            self._role.store(PROOFS_FILE, self._proofs)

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
            self._role.inexact("the audit reached its bound on paths. List what does not matter in resume.unchecked")
        if too_large := sorted({path for findings in ranks for path in findings.too_large}):
            self._role.inexact(
                f"{_some(too_large, ', ')} could be compared only by a sample, since a save reads at most "
                f"{MOST_HASHED_BYTES >> 30} GiB. If training does not change it, list it in resume.unchecked"
            )
        if fresh := ranks[0].fresh:
            self._fresh = fresh
            log.info("This launch has other settings: %s.", self._listed_fresh())

    def _judge(self, expected: Proof, measured: Measurement, ranks: list[str], digests: list[str]) -> list[str]:
        """Record the proof's verdict, and return the reason if it fails."""
        pairs = zip(measured.names, digests, expected.tensors, strict=False)
        differing = [name for name, ours, theirs in pairs if ours != theirs]
        buffers = measured.buffer_digests().items()
        differing += [n for n, own in buffers if own != expected.buffers.get(n, own) and not self._is_unchecked(n)]
        step = f"step {self._training.step}"
        if ranks == expected.ranks and not differing:
            self._role.record("proof", verdict="exact")
            log.info("Proof: %s gave exactly what it gave before the interruption.", step)
            return []

        is_wide = self._training.device.type != "cpu" and not torch.are_deterministic_algorithms_enabled()
        is_wide |= self.is_expected_to_differ or sums_may_be_reordered()
        share = distance(
            self._before,
            measured.samples(),
            expected.samples,
            is_low_precision=is_wide,
            is_unchecked=self._is_unchecked,
        ).share
        # Rounding shows in the gradients first. On another rank alone, it can only where each has a shard.
        may_be_rounding = (
            not measured.gradient_carriers.isdisjoint(differing) if differing else self._training.is_sharded
        )
        is_close = may_be_rounding and share <= (WIDE_TOLERANCE if is_wide else TOLERANCE)
        self._role.record("proof", verdict="close" if is_close else "differs")
        where = differing[0] if differing else f"the state of rank {_first_unlike(ranks, expected.ranks)}"
        amount = f", by {share:.2g} of the step" if 0 < share < math.inf else ""
        if self.is_expected_to_differ:
            log.info("Proof, which is not judged here: %s differs from before%s.", step, amount)
        elif is_close:
            self._role.inexact(f"{step} differs from before by no more than rounding, so a kernel is not deterministic")
        else:
            hint = f". This launch has other values of {self._listed_fresh()}" if self._fresh else ""
            return [
                f"{step} does not give what it gave before the interruption. {where} differs{amount}. Either the code "
                f"was edited, or it keeps state where no checkpoint sees it, as in a global or a closure{hint}"
            ]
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
        self._role.mismatch(*self._group.broadcast([*named, *others] if self._group.is_leader else []))

    def _is_unchecked(self, buffer: str) -> bool:
        return self._rules.is_unchecked(buffer) or self._rules.is_unchecked(f"model.{buffer}")

    def _listed_fresh(self) -> str:
        return _some([f"{each.path}: {each.was} -> {each.now}" for each in self._fresh], "; ")


def _some(items: Sequence[str], separator: str) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return separator.join(items[:_MOST_NAMED]) + more


def _first_unlike(ours: list[str], theirs: list[str]) -> int:
    return next((rank for rank, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), 0)
