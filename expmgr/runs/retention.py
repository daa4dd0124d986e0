"""Decides which checkpoints to keep. A checkpoint stays if any rule keeps it.

Each rule is a pure function of the list of manifests, oldest first.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from expmgr.config.schema import KeepConfig
from expmgr.runs.format.manifest import Manifest

Rule = Callable[[Sequence[Manifest]], Iterable[Manifest]]


@dataclass(frozen=True)
class KeepBest:
    count: int
    monitor: str | None
    mode: str

    def keep(self, checkpoints: Sequence[Manifest]) -> list[Manifest]:
        """Return the best checkpoints, best first. Of two with the same score, the older wins."""
        monitor, sign = self.monitor, 1 if self.mode == "min" else -1
        if monitor is None:
            return []
        scored = [c for c in checkpoints if c.scored and c.finite and math.isfinite(c.metrics.get(monitor, math.nan))]
        return sorted(scored, key=lambda checkpoint: sign * checkpoint.metrics[monitor])[: self.count]


def keep_newest(holds: Callable[[Manifest], bool]) -> Rule:
    return lambda checkpoints: [checkpoint for checkpoint in checkpoints if holds(checkpoint)][-1:]


def keep_milestones(checkpoints: Sequence[Manifest]) -> list[Manifest]:
    """Keep the milestones. They are flagged when saved, so a later change of the interval does not delete them."""
    return [checkpoint for checkpoint in checkpoints if checkpoint.milestone]


def keep_proven(proven: Collection[tuple[int, int]]) -> Rule:
    """Return a rule that keeps the newest checkpoint with a proof, until the run finishes.

    An edited script can resume only from such a checkpoint. ``proven`` holds the (attempt, step) of each one.
    """
    newest = keep_newest(lambda checkpoint: (checkpoint.attempt, checkpoint.step) in proven)
    return lambda checkpoints: [] if checkpoints and checkpoints[-1].reason == "final" else newest(checkpoints)


def keep_uploaded(created_before: float) -> Rule:
    """Return a rule for a platform that uploads checkpoints with a delay, as SageMaker does.

    It keeps the newest checkpoint made by ``created_before``, which has had time to upload, and the one after it, which
    is uploaded next.
    """

    def keep(checkpoints: Sequence[Manifest]) -> list[Manifest]:
        uploaded = [checkpoint for checkpoint in checkpoints if checkpoint.created <= created_before]
        on_their_way = [checkpoint for checkpoint in checkpoints if checkpoint.created > created_before]
        return uploaded[-1:] + on_their_way[:1]

    return keep


def best_rule(keep: KeepConfig) -> KeepBest:
    return KeepBest(keep.best, keep.monitor, keep.mode)


def best_rules_in_force(settings: Iterable[KeepConfig]) -> list[KeepBest]:
    """Return the rules for best checkpoints that still hold, given a run's settings from the oldest to the newest.

    A relaunch that omits or misspells a setting must not cost a best checkpoint, so a rule stays even if later launches
    leave it out. Only a ``best`` other than the default can lower the count for the same metric and mode.
    """
    counts: dict[tuple[str, str], int] = {}
    for keep in settings:
        if keep.monitor is not None:
            earlier = counts.get((keep.monitor, keep.mode), 0)
            counts[keep.monitor, keep.mode] = max(earlier, keep.best) if keep.best == KeepConfig.best else keep.best
    return [KeepBest(count, monitor, mode) for (monitor, mode), count in counts.items()]


def rules_for(keep: KeepConfig, earlier: Iterable[KeepConfig] = (), *, milestones: bool = True) -> list[Rule]:
    """Return all the rules of a run whose settings are ``keep`` now, and were ``earlier`` before."""
    return [
        lambda checkpoints: checkpoints[-keep.last :],
        keep_newest(lambda checkpoint: checkpoint.reason != "crash"),  # the state at a crash may be its cause
        keep_newest(lambda checkpoint: checkpoint.finite),  # however long the run goes on after it has diverged
        keep_newest(lambda checkpoint: checkpoint.pinned),  # a front end will load it at the end of training
        *(best.keep for best in best_rules_in_force([*earlier, keep])),
        *([keep_milestones] if milestones else []),
    ]


def superseded(checkpoints: Iterable[Manifest], rules: Iterable[Rule]) -> list[Manifest]:
    ordered = sorted(checkpoints, key=lambda checkpoint: checkpoint.order)
    kept = {checkpoint.name for rule in rules for checkpoint in rule(ordered)}
    return [checkpoint for checkpoint in ordered if checkpoint.name not in kept]
