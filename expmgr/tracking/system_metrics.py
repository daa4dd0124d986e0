"""Runs MLflow's own monitor of CPU, memory and GPUs for a run that is training, if MLflow has been told to."""

from contextlib import suppress
from typing import Any


class SystemMetrics:
    """Starts and stops the monitor, which MLflow itself starts only for a run that ``start_run`` has opened."""

    def __init__(self) -> None:
        self._monitor: Any = None
        self._run_id: str | None = None

    def record_for(self, run_id: str | None) -> None:
        """Have the monitor record into this run, or stop it."""
        from mlflow.environment_variables import MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING

        if run_id == self._run_id:
            return
        monitor, self._monitor, self._run_id = self._monitor, None, run_id
        with suppress(Exception):  # each kind of store has errors of its own, and the run matters more
            if monitor:
                monitor.finish()
            if run_id and MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING.get():
                from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

                self._monitor = SystemMetricsMonitor(run_id, resume_logging=True)
                self._monitor.start()
