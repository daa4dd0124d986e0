"""Extends Lightning's fit loops with a call at each point where the state can be saved, and an exact way back to it.

Lightning's own restart logic guesses from its counters where a checkpoint was taken. expmgr's checkpoints say where, so
that logic is switched off: the start hooks run again as on a first pass, and the saved state then overwrites whatever
they did.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch.utils._pytree import tree_unflatten

from expmgr.data.feed import END, BatchFeed
from expmgr.errors import ConfigError
from expmgr.frontends.lightning.compat import (
    DataFetcher,
    EpochLoop,
    EvaluationLoop,
    FitLoop,
    LoggerConnector,
    Trainer,
    fabric_of,
    is_a,
    package_of,
)
from expmgr.frontends.lightning.driver import Driver
from expmgr.frontends.lightning.versions import move_on
from expmgr.frontends.patching import extended, recast
from expmgr.platforms.signals import signals_blocked
from expmgr.session import events
from expmgr.state.randomness import derive_seed, seeded
from expmgr.state.training import Stage


@contextmanager
def driven(trainer: Trainer, driver: Driver) -> Iterator[None]:
    epoch_loop = trainer.fit_loop.epoch_loop
    with (
        recast(trainer.fit_loop, _DrivenFitLoop, driver=driver),
        recast(epoch_loop, _DrivenEpochLoop, driver=driver),
        recast(epoch_loop.val_loop, _DrivenValidationLoop, driver=driver),
        recast(trainer._logger_connector, _DrivenLogging, driver=driver),
    ):
        yield


def _own_randomness(driver: Driver, *key: int | str) -> AbstractContextManager[None]:
    return seeded(derive_seed(driver.loaders.seed, *key)) if driver.loaders else nullcontext()


class _DrivenFitLoop(FitLoop):
    driver: Driver

    def run(self) -> None:
        self.driver.run(super().run)

    @property
    def done(self) -> bool:
        # The saved epoch was under way, even if a callback had lowered the limits by then. Before a validation, that
        # and the hooks which follow it are still owed.
        is_under_way = self.driver.resuming is Stage.PREVAL or self.driver.resumes_its_settings
        is_done = not is_under_way and super().done
        if is_done and self.driver.session.now.is_leaving:  # before the hooks that end a training
            self.driver.session.close()
        return is_done

    @property
    def _data_fetcher(self) -> DataFetcher | None:
        fetcher: DataFetcher | None = vars(self)["_data_fetcher"]
        return fetcher

    @_data_fetcher.setter
    def _data_fetcher(self, fetcher: DataFetcher | None) -> None:
        """Replace Lightning's data fetcher with expmgr's.

        ``setup_data`` creates and starts its own in one call, so this setter is the only place to do it.
        """
        if self.driver.loaders and is_a(fetcher, "_PrefetchDataFetcher"):
            fetcher = extended(package_of(self).loops.fetchers._DataFetcher, _FeedFetcher)(self.driver)
        elif self.driver.loaders and fetcher is not None:
            reason = "training_step takes dataloader_iter, so it is not known which batches were used"
            self.driver.session.checks.inexact(reason, is_expected=True)
        vars(self)["_data_fetcher"] = fetcher

    def setup_data(self) -> None:
        resized, loaders, before = self.driver.resized, self.driver.loaders, self._combined_loader
        with self.driver.training.settings.building_loaders("train", self, as_before=self.driver.resumes_its_settings):
            with (
                _own_randomness(self.driver, "train_dataloader", self.trainer.current_epoch),
                signals_blocked(),
                resized.setting_up_data() if resized else nullcontext(),
            ):
                super().setup_data()
            if resized and loaders and self._combined_loader is not before:
                resized.convert_limits(loaders.feed)

    def _load_combined_loader_states(self) -> None:
        states, self._combined_loader_states_to_load = self._combined_loader_states_to_load, []
        mid_epoch = self.driver.resuming is not Stage.FINAL and self.epoch_loop.batch_progress.current.ready
        if self._combined_loader is not None and mid_epoch and not self.driver.loaders:
            self._combined_loader._load_state_dicts(states)

    def on_save_checkpoint(self) -> dict[str, Any]:
        # Asking a stateful loader that is not in use would start its workers.
        return {} if self.driver.loaders else super().on_save_checkpoint()

    def on_advance_start(self) -> None:
        if self.driver.resuming is Stage.FINAL:
            self.driver.resume()
        self.driver.epoch_starts()
        super().on_advance_start()

    def on_advance_end(self) -> None:
        self.driver.session.at(events.EpochEnds())
        super().on_advance_end()
        self.driver.epoch_ended()


class _DrivenEpochLoop(EpochLoop):
    driver: Driver
    _restarting: bool
    _is_validation_due: bool | None = None  # just worked out, and good for one more question

    def reset(self) -> None:
        if self.driver.resuming is None:
            super().reset()

    def on_run_start(self, data_fetcher: DataFetcher) -> None:
        stage = self.driver.resuming
        placed = stage is not None and self.driver.resume()
        if isinstance(data_fetcher, _FeedFetcher):
            data_fetcher.fetched = self.batch_progress.current.ready
            if not placed:
                data_fetcher.feed.begin(self.trainer.current_epoch)
            data_fetcher.length = data_fetcher.feed.length
            data_fetcher._start_profiler, data_fetcher._stop_profiler = self._on_before_fetch, self._on_after_fetch
        else:
            # A loader that has just loaded its own state must not be started a second time.
            restarting = self._restarting
            self._restarting |= stage is not None and self.batch_idx >= 0
            with signals_blocked():
                super().on_run_start(data_fetcher)
            self._restarting = restarting
        if stage is Stage.PREVAL:
            self.on_advance_end(data_fetcher)

    def advance(self, data_fetcher: DataFetcher) -> None:
        if self.driver.session.now.batches_to_skip:
            self._skip_batches(data_fetcher)
        if isinstance(data_fetcher, _FeedFetcher):
            data_fetcher.feed.next_is_due = True
        if not self.restarting:  # only ever set by a checkpoint that expmgr did not write
            self.driver.before_batch(self._accumulated_batches_reached())
        super().advance(data_fetcher)

    def on_advance_end(self, data_fetcher: DataFetcher) -> None:
        is_due = self._is_validation_due = self._should_check_val_fx(data_fetcher)  # which Lightning asks first
        if self.restarting or not is_due:
            return super().on_advance_end(data_fetcher)
        self._is_validation_due = None
        window_ended = not self._should_accumulate()
        self.driver.before_validation(window_ended)
        super().on_advance_end(data_fetcher)
        return self.driver.after_validation(window_ended)

    def _should_check_val_fx(self, data_fetcher: DataFetcher) -> bool:
        known, self._is_validation_due, resized = self._is_validation_due, None, self.driver.resized
        if known is not None:
            return known
        return super()._should_check_val_fx(data_fetcher) and not (resized and resized.only_seems_to_be_due())

    def _skip_batches(self, fetcher: DataFetcher) -> None:
        if not isinstance(fetcher, _FeedFetcher):
            raise ConfigError("resume.skip_batches", "training_step takes dataloader_iter. Skip them there instead.")
        limit = self.trainer.num_training_batches
        skipped = self.driver.session.skip(fetcher.feed, limit - self.batch_progress.current.ready)
        fetcher.fetched += skipped
        move_on(self.batch_progress.current, skipped)
        if fetcher.feed.exhausted or self.batch_progress.current.ready >= limit:
            self.batch_progress.is_last_batch = True
            self.update_lr_schedulers("epoch", update_plateau_schedulers=False)  # as after an epoch's last batch
            raise StopIteration

    def _broadcast_sigterm_tensor(self) -> None:
        """Do nothing, since expmgr's own agreement among the ranks replaces this broadcast."""


class _DrivenValidationLoop(EvaluationLoop):
    driver: Driver

    def setup_data(self) -> None:
        before = self._combined_loader
        with (
            self.driver.training.settings.building_loaders("val", self, as_before=self.driver.resumes_its_settings),
            _own_randomness(self.driver, "val_dataloader", self.trainer.current_epoch),
        ):
            super().setup_data()
        if self.driver.loaders and self._combined_loader is not None and self._combined_loader is not before:
            # `trainer.val_dataloaders` reads another attribute, and so still shows the user's own.
            batches = self.trainer.fit_loop.epoch_loop.batch_progress.total
            self._combined_loader = copy.copy(self._combined_loader)
            flattened = self.driver.loaders.for_validation(self._combined_loader.flattened, lambda: batches.ready)
            self._combined_loader._flattened = flattened

    def reset(self) -> None:
        with signals_blocked():
            super().reset()


class _DrivenLogging(LoggerConnector):
    driver: Driver

    def update_train_step_metrics(self) -> None:
        """Report ``StepEnds`` to the session before Lightning sends the step's metrics to the loggers.

        The step's hooks have run by now. It must not be logged if it fails the proof, or was taken only to record one.
        """
        self.driver.session.at(events.StepEnds())
        super().update_train_step_metrics()


class _FeedFetcher(DataFetcher):
    def __init__(self, driver: Driver) -> None:
        super().__init__()
        assert driver.loaders
        self._loaders, self._resized = driver.loaders, driver.resized
        self.feed: BatchFeed

    def setup(self, combined_loader: Any) -> None:
        super().setup(combined_loader)
        # Never started: it is there because the combined loader has no length without it.
        mode, loaders = combined_loader._mode, combined_loader.flattened
        modes = package_of(self).utilities.combined_loader._SUPPORTED_MODES
        combined_loader._iterator = modes[mode]["iterator"](loaders, combined_loader.limits)
        sized_len = fabric_of(self).utilities.data.sized_len

        def measure() -> int | None:
            return (self._resized and self._resized.batches) or sized_len(combined_loader)

        self.feed = self._loaders.for_training(loaders, mode, measure)

    def __iter__(self) -> _FeedFetcher:
        return self

    def __next__(self) -> tuple[Any, int, int]:
        self._start_profiler()
        try:
            batches = END if self.length is not None and self.fetched >= self.length else self.feed.next()
        finally:
            self._stop_profiler()
        self.fetched += batches is not END
        self.done = batches is END or self.feed.exhausted or self.fetched == self.length
        if batches is END:
            raise StopIteration
        return tree_unflatten(batches, self.combined_loader._spec), self.fetched - 1, 0
