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
        values = {name: _scalar(name, value) for name, value in metrics.items()}
        self._unread.append((step, values))
        if all(type(value) is float for value in values.values()) or time.monotonic() - self._read_at > _READ_SECONDS:
            self.flush()

    def flush(self) -> None:
        unread, self._unread, self._read_at = self._unread, [], time.monotonic()
        for step, values in unread:
            numbers = {name: float(value) for name, value in values.items()}
            self._latest |= {name: (step, number) for name, number in numbers.items()}
            self._record(numbers, step)

    def state(self) -> dict[str, tuple[int, float]]:
        """Return each metric's last step, and its value there."""
        self.flush()
        return dict(self._latest)

    def load(self, state: Mapping[str, tuple[int, float]]) -> None:
        self._latest, self._unread = dict(state), []


def as_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(_scalar(name, value)) for name, value in metrics.items()}


def _scalar(name: str, value: Any) -> Any:
    """Return the value as a float or, if it is on a GPU, a copy of it to be read later."""
    try:
        if not isinstance(value, torch.Tensor):
            return float(value)
        return value.detach().clone() if not value.is_cpu and value.numel() == 1 else float(value.item())
    except (TypeError, ValueError, RuntimeError):
        kind = f"{type(value).__name__} of shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise ExpmgrError(f"The metric {name} is {kind}. Log one number, such as its mean.") from None
