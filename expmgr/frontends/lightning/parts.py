"""Defines the components of a Trainer's state that Lightning does not save, or does not restore exactly."""

import torch

from expmgr.data.feed import Loaders
from expmgr.frontends.lightning import progress, versions
from expmgr.frontends.lightning.compat import Trainer, reloads_loaders
from expmgr.session import Session
from expmgr.state.training import Loaded, Part, Saving, Stage, Training
from expmgr.state.trees import Copy, Tree, copied


class LoopCounters(Part):
    """Saves whether training was told to stop, and restores the loops' counters without Lightning's restart logic."""

    name = "should_stop"

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def mark(self, keep: Copy) -> bool:
        return self._trainer.should_stop

    def prepare(self, saved: bool, loaded: Loaded) -> None:
        versions.switch_off_restart(self._trainer.fit_loop)

    def restore(self, saved: bool, loaded: Loaded) -> None:
        progress.restore_loop(self._trainer, loaded.checkpoint["loops"]["fit_loop"])
        self._trainer.should_stop = saved and loaded.stage is not Stage.FINAL


class LoggedValues(Part):
    """Saves what ``self.log`` has summed so far in the epoch, and the latest value of each metric."""

    name = "logging"

    def __init__(self, trainer: Trainer, training: Training) -> None:
        self._trainer, self._index = trainer, training.index
        self.validation_metrics: set[str] = set()

    def mark(self, keep: Copy) -> Tree:
        return progress.capture_logging(self._trainer, keep)

    def restore(self, saved: Tree, loaded: Loaded) -> None:
        self.validation_metrics = set(loaded.header["validation_metrics"])
        progress.restore_logging(self._trainer, self._index.metrics, copied(saved))


class DataPlace(Part):
    """Saves the loaders' position. Under ``resume.exact=false``, ``loaders`` is None and the user's are not wrapped."""

    name = "loaders"

    def __init__(self, trainer: Trainer, session: Session) -> None:
        self._trainer, self._session, self._seed = trainer, session, torch.initial_seed()
        self.loaders: Loaders | None = None
        self.is_restored = False

    def open(self) -> None:
        self.close()
        self.loaders = self._session.loaders(self._seed) if self._session.spec.settings.resume.exact else None

    def close(self) -> None:
        if self.loaders:
            self.loaders.close()

    def mark(self, keep: Copy) -> Tree | None:
        return self.loaders.state() if self.loaders else None

    def capture(self, marked: Tree | None, saving: Saving) -> Tree | None:
        return self.loaders.with_next_batches(marked) if self.loaders and marked else None

    def prepare(self, saved: Tree | None, loaded: Loaded) -> None:
        if self.loaders and saved and loaded.has_same_seed:
            self.loaders.adopt_seeds(saved)
        if not loaded.is_finished:
            progress.ask_for_loaders_as_before(self._trainer, *loaded.parts["loader_epochs"])

    def restore(self, saved: Tree | None, loaded: Loaded) -> None:
        if self.loaders and self.loaders.feed and saved and saved["feed"]:
            self.loaders.feed.load(copied(saved["feed"]), loaded.replicas, loaded.configured_ranks)
            self.loaders.load_validation(
                copied(saved.get("validation", [])), may_wait=not reloads_loaders(self._trainer)
            )
            self.is_restored = True
            if loaded.replicas != self._session.ranks.replicas:
                progress.move_to_batch(self._trainer, self.loaders.feed, loaded.replicas, self._session.ranks.replicas)
        elif self.loaders:
            self._session.checks.inexact("the checkpoint does not record the loaders' place", is_expected=True)
