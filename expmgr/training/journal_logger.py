"""Training logs only to the journal. Everything else is made from that, elsewhere."""

from collections.abc import Mapping
from contextlib import suppress

from lightning.pytorch.loggers.logger import DummyLogger

from expmgr.runs.journal import Journal


class JournalLogger(DummyLogger):
    """Where it is the only logger, a module's ``self.logger.experiment.add_image(...)`` does nothing."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder
        self.journal: Journal | None = None  # set on rank 0 while it trains

    @property
    def save_dir(self) -> str:
        return self._folder

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.journal is None:
            return
        values = {}
        for name, value in metrics.items():
            with suppress(TypeError, ValueError, RuntimeError):  # text or a picture, meant for another logger
                values[str(name)] = float(value)
        if values:
            self.journal.metrics(values, (self.journal.step or 0) if step is None else int(step))
