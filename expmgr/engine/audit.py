"""The checks around a save and a resume that both front ends share, and what start-up says of them."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from expmgr.console import count
from expmgr.engine import repeats
from expmgr.engine.advice import advise_on_size
from expmgr.engine.core import Engine
from expmgr.engine.role import Role
from expmgr.errors import MismatchError
from expmgr.state import structure
from expmgr.state.audit import Auditor, Difference, Findings, Rules
from expmgr.state.modules import ModuleIndex
from expmgr.state.rank_state import RankState

log = logging.getLogger(__name__)

_MOST_NAMED, _MOST_RECORDED = 5, 200
# A resume may change these, since batches are seeded one by one.
_LOADER_OPTIONS = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory")


class Audit:
    """Owns this rank's ``Auditor``, and the model's structure as training found it. Make it before any loading."""

    def __init__(self, engine: Engine, index: ModuleIndex, roots: Callable[[], Mapping[str, object]]) -> None:
        self._engine, self._index, settings = engine, index, engine.spec.settings
        ignored = (key.rpartition(".")[2] for key in settings.run.ignore)
        self._rules = Rules(
            engine.spec.secrets, tuple(settings.resume.unchecked), frozenset((*_LOADER_OPTIONS, *ignored))
        )
        self.attributes = Auditor(roots, self._rules, index)
        self._shapes: structure.Shapes | None = None

    def refuse_repeat(self, models: Mapping[str, torch.nn.Module], given: Mapping[str, object]) -> None:
        """Raise if this process has already finished the run with another model or other data.

        A collective, before loading. ``given`` are the settings and the data that the models are fitted with.
        """
        engine = self._engine
        subject = repeats.Subject.of(models, given, self._rules, engine.scope.experiment)
        difference = repeats.check(engine.plan.run_uid, subject, finished=engine.plan.attempt is None)
        if engine.plan.attempt is None and (difference := engine.group.broadcast(difference)):
            raise repeats.refusal(engine.spec.label, difference)

    def note_trained(self, models: Mapping[str, torch.nn.Module], given: Mapping[str, object]) -> None:
        """Remember the objects as training has left them, so that ``refuse_repeat`` accepts them in another fit."""
        subject = repeats.Subject.of(models, given, self._rules, self._engine.scope.experiment)
        repeats.allow(self._engine.plan.run_uid, subject)

    def training_begins(self, device: torch.device) -> None:
        self._index.refresh()
        self._shapes = structure.shapes_of(self._index)
        for reason in self._index.inexact_reasons(device):
            self._engine.role.inexact(reason)
        if self._engine.group.is_leader:
            advise_on_size(self._engine.spec.settings.checkpoint, self._index)

    def describe_structure(self, optimizers: Iterable[torch.optim.Optimizer]) -> dict[str, Any]:
        """The model's structure, for a checkpoint's header. Warns once if a newly built model could not load it."""
        if self._shapes is not None and (change := structure.changes(self._shapes, structure.shapes_of(self._index))):
            self._shapes = None
            self._engine.role.warn(
                f"Since training began the model has {change}. A resume will fail unless the model is given that "
                "form before the checkpoint is loaded: in its constructor, or in a hook that runs again on a resume."
            )
        return {"frozen": self._index.frozen(), "structure": structure.describe(self._index, optimizers)}

    def note_loading(self, own: RankState) -> None:
        if own.attributes:
            self.attributes.note_loading(own.attributes)

    def restore(self, own: RankState) -> None:
        if own.attributes:
            self.attributes.restore(own.attributes)

    def conclude(self, own: RankState, saved_ranks: int, *, extended: bool = False) -> None:
        """Compare the restored objects with the checkpoint's fingerprint, and report the result.

        A collective, once a resume is complete. Under ``resume.on_mismatch=refuse`` a difference raises on all ranks.
        """
        group, role, plan = self._engine.group, self._engine.role, self._engine.plan
        if plan.forks or plan.attempt is None:
            return
        if own.attributes is None or extended or saved_ranks != group.size:
            why = "the run is being extended" if extended else "the number of ranks has changed"
            if group.is_leader:
                log.info(
                    "This resume is unchecked: %s.", why if own.attributes else "its checkpoint has no fingerprint"
                )
            role.record_audit(0, [])
            return
        ranks = group.gather(self.attributes.compare(own.attributes))
        reasons = _announce(ranks, role) if group.is_leader else []
        if self._engine.spec.settings.resume.on_mismatch == "refuse" and (reasons := group.broadcast(reasons)):
            raise MismatchError("; ".join(reasons))


def _announce(ranks: list[Findings], role: Role) -> list[str]:
    differing: dict[str, str] = {}
    for rank, findings in enumerate(ranks):
        for difference in findings.differences:
            differing.setdefault(difference.path, f"on rank {rank}, " * bool(rank) + _explained(difference))
    checked, restored = sum(f.checked for f in ranks), sum(f.restored for f in ranks)
    role.record_audit(checked, [*differing][:_MOST_RECORDED])
    verdict = f"{len(differing)} differ{'s' * (len(differing) == 1)}" if differing else "all match"
    put_back = f", after restoring {count(restored, 'attribute')}" if restored else ""
    log.info("Checked %s against the checkpoint%s: %s.", count(checked, "value"), put_back, verdict)
    if sampled := max(findings.sampled for findings in ranks):
        log.info("The audit reached its bound on size, and checked %s only by a sample.", count(sampled, "large value"))
    if any(findings.cut_short for findings in ranks):
        log.warning("The audit reached its bound on paths, and left the rest unchecked. resume.unchecked makes room.")
    if settings := ranks[0].settings[:_MOST_NAMED]:
        log.info("This launch has other settings: %s.", "; ".join(f"{s.path}: {s.was} -> {s.now}" for s in settings))
    reasons = [*differing.values()][:_MOST_NAMED]
    if len(differing) > _MOST_NAMED:
        reasons.append(f"{len(differing) - _MOST_NAMED} more values differ, which `expmgr show --json` lists")
    for reason in reasons:
        role.inexact(reason)
    return reasons


def _explained(difference: Difference) -> str:
    fix = "Build it the same way in every launch, from the seed, or save it in a state_dict"
    if difference.changed_by_training:
        fix = "Training changed it, and not all of its object's changes can be put back. Save it in a state_dict"
    exempt = "or, if it does not affect the result, list it in resume.unchecked"
    return f"{difference.path} was {difference.was} at the save, and is now {difference.now}. {fix}, {exempt}"
