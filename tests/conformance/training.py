"""What a case's builder returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Training:
    """An epoch must have five batches or more."""

    model: Any
    train: Any
    validation: Any = None
    callbacks: list[Any] = field(default_factory=list)
    trainer: dict[str, Any] = field(default_factory=dict)
    epoch_starts: Callable[[int], None] = lambda epoch: None
