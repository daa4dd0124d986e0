"""Whether an attempt that has ended is followed by another. Pure: the caller brings the facts."""

from dataclasses import dataclass

MOST_FRUITLESS_ATTEMPTS = 3


@dataclass(frozen=True)
class RestartContext:
    outcome: str
    requeue: bool  # preemption.requeue allows it
    checkpointing: bool
    fruitless: int = 0  # attempts in a row, up to this one, that began training and kept nothing


def is_stuck(context: RestartContext) -> bool:
    return context.checkpointing and context.fruitless >= MOST_FRUITLESS_ATTEMPTS


def should_requeue(context: RestartContext) -> bool:
    """A run that cannot checkpoint, or never gets as far as a checkpoint, would start over for ever."""
    return context.outcome == "preempted" and context.requeue and context.checkpointing and not is_stuck(context)
