"""One ``trainer.fit`` under expmgr: from the ranks' first agreement to their last."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer

from expmgr.errors import ExpmgrError
from expmgr.platforms.lookout import Lookout
from expmgr.platforms.notices import Notice, NoticeReceived
from expmgr.runs.manifest import Position, Stage
from expmgr.runs.opening import Opening, Plan
from expmgr.runs.spec import RunSpec
from expmgr.training import support
from expmgr.training.boundaries import Boundaries
from expmgr.training.checkpointer import Checkpointer, Leader
from expmgr.training.hyperparameters import without_secrets
from expmgr.training.internals import connectors, loops
from expmgr.training.internals.connectors import callbacks_of
from expmgr.training.joining import open_together
from expmgr.training.journal_logger import JournalLogger
from expmgr.training.loaders.feed import Loaders
from expmgr.training.ranks import PeerWatch, Ranks
from expmgr.training.restoring import Restorer
from expmgr.training.saver import Saver
from expmgr.training.schedule import Schedule
from expmgr.training.state import TrainingState

log = logging.getLogger(__name__)


class Session:
    """Implements ``loops.Driver``."""

    def __init__(self, trainer: Trainer, spec: RunSpec, lookout: Lookout, opening: Opening) -> None:
        self._trainer, self._spec, self._lookout = trainer, spec, lookout
        self._opening = opening
        self.ranks = Ranks()
        self.loaders: Loaders | None = None
        self.resuming: Stage | None = None
        self.boundaries: Boundaries | None = None  # there once training has begun
        self.restorer: Restorer | None = None
        self.finished = False
        self._peers: PeerWatch | None = None
        self._leader: Leader | None = None
        self._copies = ExitStack()
        self._logger = JournalLogger(trainer.default_root_dir)
        self._plan: Plan
        self._state: TrainingState

    def fit(self, model: LightningModule, datamodule: LightningDataModule | None, train: Any, validation: Any) -> None:
        trainer, hooks = self._trainer, _Hooks(self)
        mask = partial(without_secrets, secrets=self._spec.secrets)
        with ExitStack() as stack:
            stack.enter_context(self._copies)
            stack.enter_context(connectors.connected(trainer, self._load, mask, self._last_word))
            stack.enter_context(loops.driven(trainer, self))
            for owner in (model, datamodule):
                stack.enter_context(connectors.logged_hyperparameters(owner, mask))
            for logger in trainer.loggers if trainer.is_global_zero else ():
                connectors.continue_logger(logger, self._spec.id)
            # First among the callbacks, to hear of an update before any other acts. Last among the loggers, so that
            # `self.logger` is still the user's own.
            callbacks_of(trainer).insert(0, hooks)
            trainer.loggers = [*trainer.loggers, self._logger]
            stack.callback(setattr, trainer, "num_sanity_val_steps", trainer.num_sanity_val_steps)
            stack.callback(self._release, hooks)
            try:
                trainer.fit(model, train, validation, datamodule)
            except SystemExit:
                if not hooks.saw_keyboard_interrupt:
                    raise
                # With preemption off Ctrl-C reaches Lightning, which turns it into status 1.
                self._lookout.inbox.post(Notice("Ctrl-C", deliberate=True))
                raise NoticeReceived from None

    def part(self, *, failed: bool) -> None:
        if self._peers:
            self._peers.close(failed=failed)
            self._peers = None
        if not failed:
            self.ranks.close()

    def run(self, loop: Callable[[], None]) -> None:
        if self._plan.attempt is None:
            assert self.restorer
            self.restorer.restore_metrics(self._state)
            return
        if not self.loaders:
            self.inexact("resume.exact is false, so the loaders do not keep their place")
        for key in support.settings_by_the_clock(self._trainer):
            self.inexact(f"{key} goes by the clock")
        if not connectors.settle_gradient_buckets(self._trainer):
            self.inexact("DDP with static_graph sums the first step of three or more ranks in another order")
        if self.restorer:
            self.restorer.prepare(self._state)
        try:
            loop()
        except ExpmgrError:
            raise
        except Exception:
            if self.boundaries:
                self.boundaries.crashed()
            raise
        self._begin_training().training_ended()
        self.finished = True

    def epoch_starts(self) -> None:
        if self.resuming is None:
            self._begin_training()
        elif self.restorer:
            self.restorer.rewind_to_epoch_start(self._state)
        self._state.note_epoch_start()
        self._state.survey()

    def resume(self) -> bool:
        assert self.restorer
        placed = self.restorer.finish(self._state)
        self.resuming = None
        self._begin_training()
        if self.loaders and not placed:
            self.inexact("the checkpoint does not record the loaders' place")
        return placed

    def before_batch(self, window_starts: bool) -> None:
        self._begin_training().before_batch(window_starts)

    def before_validation(self, window_ended: bool) -> None:
        self._begin_training().before_validation(window_ended)

    def after_validation(self, window_ended: bool) -> None:
        self._begin_training().after_validation(window_ended)

    def epoch_ends(self) -> None:
        self._begin_training().epoch_ends()

    def epoch_ended(self) -> None:
        self._begin_training().epoch_ended()

    def inexact(self, reason: str) -> None:
        if self._opening.attempt:
            self._opening.attempt.inexact(reason)

    def _last_word(self, reason: str) -> None:
        if self._opening.attempt:
            self._opening.attempt.end("failed", reason)

    def _load(self) -> dict[str, Any]:
        """The ranks have met and the model is whole: open the run, and give Lightning what it is to restore."""
        trainer, spec = self._trainer, self._spec
        support.refuse_unsupported(trainer)
        self.ranks = ranks = Ranks(distributed=trainer.world_size > 1)
        if ranks.size > 1:
            self._peers = PeerWatch(self._last_word)
        self._plan, path = open_together(spec, ranks, self._lookout, self._opening, self._copies)
        if spec.settings.resume.exact:
            self.loaders = Loaders(torch.initial_seed(), ranks.rank, ranks.size, self.inexact)
        self._state = TrainingState(trainer, ranks, self.loaders, spec.config["seed"], spec.secrets)
        if path is None:
            return {}
        name = self._plan.checkpoint.name if self._plan.checkpoint else str(spec.settings.resume.checkpoint)
        self.restorer = Restorer(trainer, path, spec.settings.resume, name=name, forks=self._plan.forks)
        checkpoint = self.restorer.load()
        self.resuming = self.restorer.stage
        if checkpoint:
            trainer.num_sanity_val_steps = 0
        return checkpoint

    def _begin_training(self) -> Boundaries:
        """From here on there is work to lose."""
        if self.boundaries:
            return self.boundaries
        self._lookout.stop_reacting()
        self._copies.close()
        self._state.survey()
        attempt, settings, resumed = self._opening.attempt, self._spec.settings, self._plan.checkpoint
        step = self._trainer.global_step
        if attempt:
            start, parent = (resumed.position, resumed.name) if resumed else (Position(step), None)
            saver = Saver(attempt, start, parent, self._opening.last_save_seconds)
            self._leader = Leader(attempt, saver, Schedule(settings.checkpoint, attempt, saver, self._opening.earlier))
            attempt.journal.event("training", step=step)
            attempt.journal.progress(step, 0.0)
            self._logger.journal = attempt.journal
        checkpointer = Checkpointer(self._state, self.ranks, self._plan, self._spec.storage, settings, self._leader)
        self.boundaries = Boundaries(self._state, checkpointer, self.ranks, self._lookout, settings, self._leader)
        return self.boundaries

    def _release(self, hooks: Callback) -> None:
        if self._leader:
            self._leader.saver.wait()
        if self.loaders:
            self.loaders.close()
        self._logger.journal = None
        callbacks = callbacks_of(self._trainer)
        callbacks[:] = [callback for callback in callbacks if callback is not hooks]
        self._trainer.loggers = [logger for logger in self._trainer.loggers if logger is not self._logger]


class _Hooks(Callback):
    """The points that Lightning's public hooks reach."""

    belongs_to_expmgr = True

    def __init__(self, session: Session) -> None:
        self._session = session
        self.saw_keyboard_interrupt = False

    def on_fit_start(self, *_: Any) -> None:
        if self._session.restorer:
            self._session.restorer.note_configuration()

    def on_train_batch_start(self, *_: Any) -> None:
        if self._session.boundaries:
            self._session.boundaries.batch_begins()

    def on_before_optimizer_step(self, *_: Any) -> None:
        if self._session.boundaries:
            self._session.boundaries.before_update()

    def on_train_batch_end(self, *_: Any) -> None:
        if self._session.boundaries:
            self._session.boundaries.count_step()

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        if self._session.boundaries:
            self._session.boundaries.before_validation_batch()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.saw_keyboard_interrupt = isinstance(exception, KeyboardInterrupt)
