"""Defines what ``expmgr drill`` tells a launch, through the environment, which reaches every script and rank."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

VARIABLE = "EXPMGR_DRILL"
# The source of the notice that ends a launch once it has trained enough.
END_NOTICE = "the end of the drill"


@dataclass(frozen=True)
class Strike:
    """Tells the last rank of a drill to send itself ``signal``, at the first ``moment`` at or after ``step``."""

    signal: str
    moment: str  # batch, validation or update
    step: int
    receipt: str  # a file that gets the attempt's number, so that a launcher's own restart is not struck again

    def __str__(self) -> str:
        when = {"batch": "in a batch", "validation": "in a validation", "update": "just before an update"}
        return f"{self.signal} {when[self.moment]}"


@dataclass(frozen=True)
class DrillOrders:
    root: str  # takes the place of run.root
    steps: int
    last_step: int | None = None  # where the first launch ended, and so where all others do
    save_step: int | None = None
    strike: Strike | None = None
    given: list[str] = field(default_factory=list)  # keys that the user has set for this drill, and that stand
    validation_batches: int = 3

    @classmethod
    def from_environment(cls) -> "DrillOrders | None":
        if not (text := os.environ.get(VARIABLE)):
            return None
        content = json.loads(text)
        return cls(**content | {"strike": content["strike"] and Strike(**content["strike"])})

    def to_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    def epoch_steps(self, epochs: int | None) -> int:
        """Return the steps that an epoch is cut to: a third of the drill, or more if the run has too few ``epochs``."""
        return math.ceil(self.steps / (epochs if epochs in (1, 2) else 3))

    def confine(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the config for a drill's run, which has its own root and leaves MLflow and the scheduler alone."""
        fixed: dict[str, dict[str, Any]] = {
            "run": {"root": self.root},
            "resume": {"mode": "auto", "on_mismatch": "warn"},
            "mlflow": {"enabled": False},
            "preemption": {"enabled": True, "requeue": False, "max_seconds": None, "cloud": None},
            "checkpoint": {"enabled": True, "every_steps": self.save_step, "every_seconds": None},
        }
        # A section that is no mapping is left for the checks to name.
        valid = (name for name in fixed if isinstance(config.get(name), Mapping | None))
        return {**config, **{name: {**(config.get(name) or {}), **fixed[name]} for name in valid}}
