"""Provides the Lightning logger that writes to the run's journal, from which MLflow and the reports are filled."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from expmgr.frontends.lightning.compat import DummyLogger, Trainer, package_of
from expmgr.frontends.lightning.logged_files import LoggedFiles
from expmgr.frontends.patching import extended
from expmgr.session import Outputs


class MuteLogger(DummyLogger):
    """Discards everything that is logged, but has a ``save_dir`` for the callbacks that need one."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder

    @property
    def save_dir(self) -> str:
        return self._folder


class JournalLogger(MuteLogger):
    """Logs to the journal. As the only logger it is a module's ``self.logger``, and takes figures and files too."""

    def __init__(self, trainer: Trainer, outputs: Outputs) -> None:
        super().__init__(trainer.default_root_dir)
        self._outputs = outputs
        self.record: Callable[[Mapping[str, float], int | None], None] | None = None  # set once the run is claimed
        if trainer.is_global_zero:
            self._experiment = LoggedFiles(outputs, self.log_metrics)  # type: ignore[assignment]

    @property
    def run_id(self) -> str | None:
        """The run's id in MLflow, as ``MLFlowLogger`` gives it."""
        found = self._outputs.locate_in_mlflow()
        return found and found[1]

    def log_image(self, key: str, images: list[Any], step: int | None = None, **_: Any) -> None:
        """Store images, taking the same arguments as ``WandbLogger.log_image``."""
        for index, image in enumerate(images):
            name, files = key + f"-{index}" * (len(images) > 1), self.experiment
            if isinstance(image, str | Path):
                files.log_artifact(None, image, key)
            elif hasattr(image, "savefig"):
                files.add_figure(name, image, step, close=False)
            else:
                files.add_image(name, image, step, dataformats="CHW" if hasattr(image, "detach") else "HWC")

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("log_"):
            return lambda *_, **__: self.experiment.refuse(name)
        return super().__getattr__(name)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        values = {}
        for name, value in metrics.items():
            with suppress(TypeError, ValueError, RuntimeError):  # text or a picture, meant for another logger
                values[str(name)] = float(value)
        if self.record:
            self.record(values, None if step is None else int(step))


@contextmanager
def journaled(trainer: Trainer, outputs: Outputs) -> Iterator[JournalLogger]:
    """For the block, add the journal to the trainer's loggers: last, so that ``self.logger`` is still the user's."""
    journal = extended(package_of(trainer).loggers.logger.DummyLogger, JournalLogger)(trainer, outputs)
    trainer.loggers = [*trainer.loggers, journal]
    try:
        yield journal
    finally:
        journal.record = None
        trainer.loggers = [logger for logger in trainer.loggers if logger is not journal]
