"""Training logs only to the journal. Everything else is made from that, elsewhere."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning.pytorch.loggers import Logger

from expmgr.runs.journal import Journal


class JournalLogger(Logger):
    def __init__(self) -> None:
        super().__init__()
        self.journal: Journal | None = None  # set on rank 0 while it trains

    # Empty, so that what a callback files under the first logger's name and version lands in the trainer's root.
    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The attempt's folder has the whole config."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.journal is None:
            return
        values = {}
        for name, value in metrics.items():
            with suppress(TypeError, ValueError, RuntimeError):  # text or a picture, meant for another logger
                values[str(name)] = float(value)
        if values:
            self.journal.metrics(values, (self.journal.step or 0) if step is None else int(step))
