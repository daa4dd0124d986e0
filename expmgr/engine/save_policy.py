"""Decides whether a save is due, in pure functions. Only rank 0 asks about time, so no two clocks can disagree."""

from collections.abc import Iterable
from typing import NamedTuple

from expmgr.checkpoints.retries import RETRY_SECONDS
from expmgr.config.schema import CheckpointConfig, KeepConfig
from expmgr.runs.format.manifest import Manifest
from expmgr.runs.history.cadence import crosses
from expmgr.runs.retention import best_rule


class SaveContext(NamedTuple):
    """Holds what ``is_due`` needs to know at a boundary."""

    previous_step: int  # at the boundary before this one
    step: int
    has_checkpoint: bool
    saving: bool  # a save is under way in the background
    failures: int  # failed saves in a row
    waited: float  # seconds since the last try
    interval: float | None  # seconds between saves


def is_scheduled(config: CheckpointConfig, previous_step: int, step: int) -> bool:
    """Tell whether an ``every_steps`` rule asks for a save. It depends only on the step, so every rank can tell."""
    return crosses(config.every_steps, previous_step, step) or crosses(config.keep.every_steps, previous_step, step)


def is_due(config: CheckpointConfig, context: SaveContext) -> bool:
    if is_scheduled(config, context.previous_step, context.step):
        return True
    if context.saving:
        return False
    if context.failures:
        return context.waited >= RETRY_SECONDS[min(context.failures, len(RETRY_SECONDS)) - 1]
    # A run's first save comes at once, so that a state that cannot be saved shows in the first minute.
    return not context.has_checkpoint or (context.interval is not None and context.waited >= context.interval)


def is_among_best(keep: KeepConfig, rivals: Iterable[Manifest], candidate: Manifest) -> bool:
    distinct = {rival.name: rival for rival in rivals}
    return any(best is candidate for best in best_rule(keep).keep([*distinct.values(), candidate]))
