"""Rank 0's answer to "is a save due?". The other ranks follow it, so no two clocks can disagree."""

import logging
import time
from collections.abc import Sequence

from expmgr.config.schema import CheckpointConfig
from expmgr.runs import cadence
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.history import Attempt
from expmgr.runs.manifest import Manifest
from expmgr.runs.retention import best_rule
from expmgr.training.saver import Saver

log = logging.getLogger(__name__)

# After the first and the second failure in a row: long enough for a passing fault to pass.
RETRY_SECONDS = (5.0, 30.0)


class Schedule:
    def __init__(
        self, config: CheckpointConfig, attempt: ActiveAttempt, saver: Saver, earlier: Sequence[Attempt]
    ) -> None:
        self._config, self._attempt, self._saver, self._earlier = config, attempt, saver, earlier
        self._began = time.monotonic()
        self._chosen_for: float | None = None
        self._interval = self._announced = 0.0

    def is_due(self, previous_step: int, step: int) -> bool:
        config, saver = self._config, self._saver
        if any(cadence.crosses(n, previous_step, step) for n in (config.every_steps, config.keep.every_steps)):
            return True
        if saver.in_flight:
            return False
        waited = time.monotonic() - saver.last_try
        if saver.failures:
            return waited >= RETRY_SECONDS[min(saver.failures, len(RETRY_SECONDS)) - 1]
        # A run's first save comes at once, so that a state that cannot be saved shows in the first minute.
        return not self._attempt.kept or (config.every_seconds is not None and waited >= self._seconds_between_saves())

    def is_among_best(self, candidate: Manifest) -> bool:
        in_flight = self._saver.in_flight
        rivals = {rival.name: rival for rival in (*self._attempt.kept, in_flight) if rival}
        return any(best is candidate for best in best_rule(self._config.keep).keep([*rivals.values(), candidate]))

    def _seconds_between_saves(self) -> float:
        if self._config.every_seconds != "auto":
            return float(self._config.every_seconds)
        if self._chosen_for != self._saver.seconds:
            self._chosen_for = cost = self._saver.seconds
            between_losses = cadence.seconds_between_losses(self._earlier, time.monotonic() - self._began)
            self._interval = cadence.young_daly_interval(cost, between_losses)
            if abs(self._interval - self._announced) > self._announced / 2:
                self._announced = self._interval
                message = "Saving every %.0f s, for saves of %.2f s and an attempt lost every %.0f min."
                log.info(message, self._interval, cost, between_losses / 60)
        return self._interval
