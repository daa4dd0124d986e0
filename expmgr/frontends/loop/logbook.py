"""Keeps the values that a script logs, and passes them on to the journal."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from expmgr.errors import ExpmgrError

_READ_SECONDS = 1.0


class Logbook:
    """Keeps the latest value of each metric. Reading one off a GPU waits for it, so those are read once a second."""

    def __init__(self, record: Callable[[Mapping[str, float], int], None]) -> None:
        self._record = record
        self._latest: dict[str, tuple[int, float]] = {}
        self._unread: list[tuple[int, dict[str, Any]]] = []
        self._read_at = time.monotonic()

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        values = dict(zip(metrics, map(_scalar, metrics, metrics.values()), strict=True))
        self._unread.append((step, values))
        if set(map(type, values.values())) == {float} or time.monotonic() - self._read_at > _READ_SECONDS:
            self.flush()

    def flush(self) -> None:
        unread, self._unread, self._read_at = self._unread, [], time.monotonic()
        for step, values in unread:
            for name, value in values.items():
                values[name] = float(value)
                self._latest[name] = step, values[name]
            self._record(values, step)

    def state(self) -> dict[str, tuple[int, float]]:
        """Return each metric's last step, and its value there."""
        self.flush()
        return dict(self._latest)

    def load(self, state: Mapping[str, tuple[int, float]]) -> None:
        self._latest, self._unread = dict(state), []


def as_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(_scalar(name, value)) for name, value in metrics.items()}


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.detach()
        if value.numel() == 1 and not value.is_cpu:
            return value.clone()
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        kind = f"{type(value).__name__} of shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise ExpmgrError(f"The metric {name} is {kind}. Log one number, such as its mean.") from None
