"""Describes a rank's progress for the watchdog, and the reasons for which it ends an attempt."""

import math
import time
from enum import Enum, auto
from typing import NamedTuple

from expmgr.engine.activity import Activity, Phase
from expmgr.engine.checkpointer import Checkpointer
from expmgr.platforms.monitor import PreemptionMonitor
from expmgr.runs.history.cadence import CAUTION

_LEAST_WARNING_SECONDS = 60.0
_STUCK_SECONDS = 1.0  # a training thread that has moved more recently is left to act on a notice itself
_MOST_SPARE_SECONDS = 5.0  # of the grace, for the journal, the requeue and the exit


def spare_seconds(monitor: PreemptionMonitor) -> float:
    return min(_MOST_SPARE_SECONDS, monitor.grace_seconds / 4)


class Trouble(Enum):
    """Names why the watchdog ends an attempt."""

    FAILURE = auto()
    LATE = auto()  # after a notice, the next boundary will not come in time
    STALL = auto()


class Health(NamedTuple):
    """Describes one rank's condition. The maximum of each field over all ranks is the condition of the job."""

    stays: int = True  # has not left the attempt's block
    failed: int = False
    may_fail_too: int = False  # still runs, and has not known of another's failure for long
    moves: int = True  # has made progress too recently for a warning
    in_time: int = True  # has made progress within preemption.stall_seconds
    noticed: int = False
    busy: int = False  # is saving, or has only just moved
    writes: int = False
    marked: int = False  # can still save the last boundary
    must_save: int = False
    must_leave: int = False

    @property
    def trouble(self) -> Trouble | None:
        if self.failed and not (self.may_fail_too or self.writes):
            return Trouble.FAILURE
        if not self.busy and (self.must_leave or (self.must_save and self.marked)):
            return Trouble.LATE
        return None if self.in_time else Trouble.STALL


class HealthCheck:
    """Works out this rank's ``Health`` from its recent progress and from any notice."""

    def __init__(self, activity: Activity, monitor: PreemptionMonitor, stall_seconds: float | None) -> None:
        self._activity, self._monitor, self._limit = activity, monitor, stall_seconds or math.inf
        self.checkpointer: Checkpointer | None = None  # once the run is chosen
        self._compiled = -math.inf

    @property
    def idle_seconds(self) -> float:
        return min(self._activity.idle_seconds, time.monotonic() - self._compiled)

    def examine(self) -> Health:
        activity, monitor, saver = self._activity, self._monitor, self.checkpointer
        batch, save = (saver.timer.batch_seconds, CAUTION * saver.save_seconds) if saver else (0.0, 0.0)
        monitor.poll()
        busy = activity.is_saving or activity.phase is Phase.OVER or activity.idle_seconds < _STUCK_SECONDS
        if not busy:
            monitor.check_deadline(save)
        if not busy and activity.is_compiling():
            self._compiled = time.monotonic()
        validating, idle = bool(saver and saver.state.training.is_validating), self.idle_seconds
        worth_a_warning = min(max(_LEAST_WARNING_SECONDS, 10 * batch), self._limit)
        moves = idle < activity.allowance(worth_a_warning, validating=validating)
        notice, left = monitor.inbox.notice, monitor.seconds_left()
        spare = spare_seconds(monitor)
        if notice and notice.deliberate:  # no kill follows, so work is given up only for a stall
            must_save = time.time() - notice.received > max(monitor.grace_seconds, 3 * batch)
            must_leave = must_save and not moves
        else:
            must_save, must_leave = left <= spare + save, left <= spare / 2
        return Health(
            moves=moves,
            in_time=idle < activity.allowance(self._limit, validating=validating),
            noticed=notice is not None,
            busy=busy,
            writes=activity.phase is Phase.WRITING,
            marked=bool(saver and saver.state.marked),
            must_save=must_save,
            must_leave=must_leave,
        )
