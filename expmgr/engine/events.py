"""Defines the events that a front end reports to its session, and the statuses in which each is in order.

Every rank reports the same events in the same order, unless an event's docstring says otherwise.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto
from typing import ClassVar


class Status(Flag):
    """Tells how far an attempt has come. Each comment names the call that leads on."""

    NEW = auto()  # Session.open
    OPEN = auto()  # DataBuilt, from which the run is chosen
    CHOSEN = auto()  # StateLoaded
    RESUMING = auto()  # Session.restore
    FINISHED = auto()  # the run had finished before, and its final state is restored. Session.close, or Extended
    READY = auto()  # TrainingBegins
    TRAINING = auto()  # Session.close
    LEAVING = auto()  # the checkpoint for a notice is saved, and one more step is taken for its proof
    CLOSED = auto()


def _any_of(statuses: Status) -> tuple[Status, ...]:
    return tuple(statuses)  # `in` on a tuple runs no Python code, unlike `in` on a Flag


IN_TRAINING = _any_of(Status.TRAINING | Status.LEAVING)
ONCE_CHOSEN = _any_of(~(Status.NEW | Status.OPEN))


class Event:
    """Says where a framework's loop stands. ``during`` lists the statuses in which that can happen."""

    during: ClassVar[tuple[Status, ...]] = IN_TRAINING


class OptimizersBuilt(Event):
    """The optimizers and schedulers exist. Report it only if they did not when the session was opened."""

    during = _any_of(Status.OPEN | Status.CHOSEN)


class DataBuilt(Event):
    """``Training.data`` exists, and no start hook has run. A run that was not yet chosen is chosen now.

    The run may still be unclaimed afterwards, if the first step has to decide between a finished run and a new one. In
    that case train as for a new run: the first ``Updated`` claims one of the two.
    """

    during = _any_of(Status.OPEN | Status.CHOSEN | Status.RESUMING | Status.READY)


class StateLoaded(Event):
    """The front end has loaded the state dicts of ``Now.loaded``, if any.

    The script now runs on to the point at which the checkpoint was saved.
    """

    during = (Status.CHOSEN,)


class Extended(Event):
    """The script has turned out to ask for more training than the finished run had, so that run is claimed."""

    during = (Status.FINISHED,)


class TrainingBegins(Event):
    """The first batch comes next. It may be reported more than once."""

    during = (Status.READY, Status.FINISHED, *IN_TRAINING)


class EpochStarts(Event):
    """The code that starts an epoch runs next. On a resume, that is the saved epoch's, which runs again."""

    during = (Status.RESUMING, Status.READY, *IN_TRAINING)


class EpochEnds(Event):
    """The code that ends an epoch runs next."""


@dataclass
class Boundary(Event):
    """The first of an optimizer step's ``window`` batches comes next. The run may save or leave here."""

    window: int = 1
    may_have_scored: bool = False  # for a front end in which rank 0 alone can report `Scored`, at any step
    # Brings the front end's `Training` up to date. It is left out where short steps get no save and no snapshot.
    refresh: Callable[[], None] | None = None


class InsideWindow(Event):
    """Another batch of the same optimizer step comes next."""


class WindowGoesOn(Event):
    """Gradient accumulation continues after other code, such as a validation.

    If that gave a best score, the run saves now.
    """


@dataclass
class UpdateBegins(Event):
    """The state is about to change in a way that cannot be rolled back. Ranks need not report this together."""

    during = ONCE_CHOSEN
    why: str = "the optimizer had begun to change the weights"  # completes "Nothing is saved, because..."


class Updated(Event):
    """A batch is done, and ``Training.step`` counts its update, if it had one."""


class StepEnds(Event):
    """A batch's hooks have run, and its values are not yet logged. A proof is recorded or checked here."""


@dataclass
class ValidationBegins(Event):
    """A validation of ``batches`` batches on this rank begins. Infinity means that their number is not known."""

    batches: float
    at_boundary: bool


class ValidationBatch(Event):
    """A validation batch comes next. Ranks must report this together only in a validation that is part of training."""

    during = ONCE_CHOSEN


@dataclass
class ValidationEnds(Event):
    """A validation has ended, and its values are in ``Training.metrics``."""

    at_boundary: bool


class Scored(Event):
    """The monitored metric has been measured on the current weights. Ranks need not report this together."""

    during = ONCE_CHOSEN


@dataclass
class UnwatchedCode(Event):
    """The script's own code runs next, and cannot be interrupted. It last took ``seconds``, if that is known."""

    seconds: float | None


class NewObjects(Event):
    """``Training.audited`` may give new objects, such as another dataset. Ranks need not report this together."""

    during = _any_of(~Status.NEW)


class Alive(Event):
    """The script is making progress that no other event shows. Ranks need not report this together."""

    during = _any_of(~Status(0))
