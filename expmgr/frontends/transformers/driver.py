"""Tells the session where the Trainer's loop stands, and leads that loop back to a saved position.

The loop is the Trainer's own. A resume sets the local variables in which it counts the epochs and batches to skip, lets
the hooks that start the saved epoch run again, and restores the state as the loop asks the loader for that epoch.
"""

import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Self
from unittest import mock

from torch.utils.data import IterableDataset
from transformers import Trainer

from expmgr.checkpoints.reading import read_pinned
from expmgr.data.feed import VerbatimReader
from expmgr.errors import ExpmgrError
from expmgr.frontends.transformers import folders, naming, support
from expmgr.frontends.transformers.drilled import Drilled
from expmgr.frontends.transformers.loaders import EvaluationLoaders, Iterated, Regrouped, deals_by_itself, inside
from expmgr.frontends.transformers.mirrors import Mirrors
from expmgr.frontends.transformers.models import model_of, overrides, pretrained_sample
from expmgr.frontends.transformers.naming import keeps_every_save
from expmgr.frontends.transformers.progress import Place, Progress
from expmgr.frontends.transformers.reporters import Reporters, numbers_among
from expmgr.frontends.transformers.training import TrainerTraining, named_callbacks
from expmgr.interpreter.frames import assign_locals
from expmgr.session import Session, events
from expmgr.state.training import Loaded, Stage

log = logging.getLogger(__name__)

_SAVING_METHODS = ("_save_checkpoint", "save_model", "_save", "_save_optimizer_and_scheduler", "_save_rng_state")


class Driver:
    """Connects one ``trainer.train`` call to the session: it restores the run, and reports each step.

    Its ``before_X`` and ``after_X`` methods run around the callbacks' ``on_X``.
    """

    SKIP = object()  # returned by a `before_` method, to keep an event from the callbacks
    loader: Any

    def __init__(self, trainer: Any, session: Session) -> None:
        self.trainer, self._session, self._held = trainer, session, ExitStack()
        self._pretrained = pretrained_sample(model_of(trainer))
        self.has_begun = self.is_on_its_way_back = self.has_ended = False
        self._folder: str | None = None  # that the Trainer wrote, and from which a fork takes its position
        self._stop_flags: dict[str, bool] | None = None  # while a restored epoch has nothing left to train
        self._is_pass_due = self._is_inside_a_step = self._is_logging = False
        self._is_regrouped = True
        self._has_repeated_a_step = False  # and it was the first of a finished run
        self.loaded_step: int | None = None  # of the best model, once that is in place of the last
        self._drilled: Drilled | None = None
        self._writes_folders, self._has_the_best_folder = session.spec.settings.checkpoint.model_folders, False
        changed_for_the_fit = "ignore_data_skip", "gradient_accumulation_steps"
        self._given_arguments = {name: getattr(trainer.args, name) for name in changed_for_the_fit}
        self._evaluation_loaders = self._held.enter_context(closing(EvaluationLoaders(trainer, session.checks.inexact)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    @property
    def _place(self) -> Place:
        return self._progress.place

    def training_loader(self, loader: Any) -> Iterated:
        """Wrap the configured loader. On other ranks, regroup its batches and change the accumulation to match."""
        trainer, session, self.loader = self.trainer, self._session, loader
        if session.ranks.are_resized:
            inner, window = inside(self.loader), session.ranks.accumulation * trainer.args.world_size
            self._held.enter_context(
                mock.patch.object(trainer.args, "gradient_accumulation_steps", session.ranks.accumulation)
            )
            if type(self.loader).__name__ == "DataLoaderShard" and not isinstance(inner.dataset, IterableDataset):
                regrouped = Regrouped(inner.batch_sampler, session.ranks.configured, trainer.accelerator, window)
                self._is_regrouped = not deals_by_itself(inner.batch_sampler, trainer.args.world_size)
                vars(inner)["batch_sampler"] = regrouped if self._is_regrouped else inner.batch_sampler
            else:  # a dispatcher deals out one stream in turns by itself
                self._is_regrouped = type(self.loader).__name__ == "DataLoaderDispatcher"
        return Iterated(loader, self._pass_over)

    def before_train_begin(self) -> None:
        trainer, session, frame = self.trainer, self._session, support.frame_of_the_loop(self.trainer)
        self.has_begun = True
        self._steps_per_epoch = frame.f_locals["num_update_steps_per_epoch"]
        self._ignored_keys, self._trial = frame.f_locals["ignore_keys_for_eval"], frame.f_locals["trial"]
        loss = trainer._tr_loss if hasattr(trainer, "_tr_loss") else frame.f_locals["tr_loss"]  # as in 4.57
        self._mirrors = Mirrors(trainer, named_callbacks(trainer.callback_handler.callbacks))
        self._progress = Progress(trainer, loss, self._mirrors)
        parts = self._progress, self._evaluation_loaders
        training = self._training = TrainerTraining(trainer, session, parts, self._pretrained)
        makers = trainer.train_dataset, trainer.data_collator
        reader = VerbatimReader(self.loader, inside(self.loader), training.training_data, makers)
        self._reader = training.loaders = reader
        self._held.callback(reader.close)
        reader.is_indexed &= type(self.loader).__name__ != "DataLoaderDispatcher"  # which reads for all ranks
        session.open(training)
        naming.refuse_other_raised_counts(session)
        session.at(events.DataBuilt())
        if not (self._is_regrouped or session.start.is_finished):
            session.checks.refuse_resize(
                "now has another number of ranks, and its training loader cannot be split among them"
            )
        reader.report_to(session.checks.for_data(), session.ranks.group)
        self._reporters = self._held.enter_context(closing(Reporters(trainer, session)))
        if session.start.probe:
            self._drilled = Drilled(session.start.probe, trainer, training)
        self._arrange_folders()
        if loaded := session.now.loaded:
            training.load(loaded)
        session.at(events.StateLoaded())
        if loaded and loaded.load != "weights":
            assign_locals(frame, self._way_back(loaded) | {"resume_from_checkpoint": loaded.name})

    def after_train_begin(self) -> None:
        if self._session.start.is_finished:
            self._restore()
            self._end()
        elif not self.is_on_its_way_back:
            self._begin()

    def before_epoch_begin(self) -> None:
        state = self.trainer.state
        if not self.is_on_its_way_back:
            self._progress.place = Place(self._place.epoch + 1, at_start=(state.epoch, state.global_step))
        self._session.at(events.EpochStarts())

    def after_epoch_begin(self) -> None:
        self._is_pass_due = True

    @contextmanager
    def window(self) -> Iterator[Iterator[Any]]:
        """Mark a boundary, and yield the iterator from which the block fetches an optimizer step's batches."""
        reader, session = self._reader, self._session
        if self._stop_flags is not None or reader.has_ended:
            yield iter(())
            return
        if session.now.batches_to_skip:
            with reader.window():
                session.skip(reader)
        if not (self._is_inside_a_step or session.now.batches_to_skip):
            session.at(events.Boundary(self._accumulation))
        done = reader.done
        with reader.window():
            yield reader
        self._place.windows += reader.done > done

    def batch_begins(self, batch: Any) -> None:
        if not self._place.windows:
            raise support.has_its_own_loop(self.trainer)
        self._is_inside_a_step = True
        if self._drilled:
            self._drilled.batch_begins(batch)

    def after_substep_end(self) -> None:
        if self._drilled:
            self._drilled.batch_ends()
        self._session.at(events.InsideWindow())

    def before_pre_optimizer_step(self) -> None:
        self._session.at(events.UpdateBegins())
        if self._drilled:
            self._drilled.before_update()

    def after_step_end(self) -> None:
        self._is_inside_a_step = False
        session, was_claimed = self._session, self._session.start.is_claimed
        session.at(events.Updated())
        if session.start.is_finished:
            self._has_repeated_a_step = True
            return
        if not was_claimed:
            self._reporters.join_late()
        session.at(events.StepEnds())
        if self._drilled:
            self._drilled.step_ends()

    def loads_the_finished_run(self, loss: Any) -> bool:
        """Tell whether the first step has matched a finished run's. If so, load that run and end the loop."""
        if self._has_repeated_a_step and not self.has_ended:
            assert self._session.now.loaded
            self._progress.loss, self.is_on_its_way_back = loss, True
            self._training.load(self._session.now.loaded)
            self._session.at(events.StateLoaded())
            self._restore()
            self._end()
            self.trainer.control.should_training_stop = True
        return self._has_repeated_a_step

    @contextmanager
    def logging(self, loss: Any, grad_norm: Any, learning_rate: float | None) -> Iterator[Place]:
        """Wrap the Trainer's logging, evaluating and saving after a step or an epoch, and note the logged values."""
        place, self._progress.loss, self._is_logging = self._place, loss, True
        if learning_rate is not None:  # the loop has none until its first step
            place.grad_norm, place.learning_rate = grad_norm, learning_rate
        yield place
        self._is_logging = False
        is_last = self.trainer.control.should_training_stop or place.epoch + 1 >= self.trainer.state.num_train_epochs
        if place.has_ended and is_last and not (self.is_on_its_way_back or self._is_pass_due):
            self._end()

    def after_log(self, logs: dict[str, Any]) -> None:
        values, step = numbers_among(logs), self._training.step
        if not self._session.start.is_finished and not self.is_on_its_way_back:
            self._progress.latest = self._progress.latest | {name: (step, value) for name, value in values.items()}
            self._session.log(values, step)

    @contextmanager
    def evaluation(self) -> Iterator[None]:
        if not (self._is_logging and self._session.now.is_training):  # as under `eval_on_start`
            yield
            return
        # The ranks gather after each batch, so all of them have as many.
        self._session.at(events.ValidationBegins(sys.maxsize, at_boundary=not self._is_inside_a_step))
        self._training.is_validating = True
        yield
        self._training.is_validating = False
        self._session.at(events.ValidationEnds(at_boundary=not self._is_inside_a_step))

    def evaluation_loader(self, loader: Any) -> Any:
        self._evaluation_loaders.watch(loader)
        return self._drilled.shortened(loader) if self._drilled else loader

    def after_prediction_step(self) -> None:
        self._session.at(events.Alive())
        if self._training.is_validating:
            self._session.at(events.ValidationBatch())
        if self._drilled:
            self._drilled.in_validation()

    def after_evaluate(self, metrics: Any) -> None:
        self._evaluation_loaders.have_been_read()

    def save(self, write_folder: Callable[[], None]) -> None:
        """Let the Trainer write its ``checkpoint-N`` folder, and ask for an expmgr checkpoint of the same step."""
        session, state, progress = self._session, self.trainer.state, self._progress
        stored = f"{session.spec.storage.url}@{state.global_step}"
        if not self._writes_folders:
            self.trainer.store_flos()
            if is_best := state.best_global_step == state.global_step:
                state.best_model_checkpoint = stored
        elif self._passes_over_the_folder():
            return
        else:
            self._write_folder(write_folder)
            if is_best := state.best_model_checkpoint == self.folders.current:
                progress.best_folder = {"path": state.best_model_checkpoint, "stored": stored}
                self._note_best_folder()
        self._training.describe_export()
        if (is_wanted := not session.spec.settings.checkpoint.every_steps) or is_best:
            is_kept = is_wanted and keeps_every_save(session.experiment, self.trainer.args)
            session.save(pinned=is_best, milestone=is_kept)

    def before_save(self) -> object:
        has_no_folder = self._writes_folders and self._progress.last_folder.get("step") != self._training.step
        return self.SKIP if has_no_folder and self._session.now.is_leaving else None

    def after_save(self) -> None:
        self._note_best_folder()  # which a callback may have edited

    def before_epoch_end(self) -> object:
        if self._has_repeated_a_step:
            return self.SKIP
        flags, self._stop_flags, had_ended = self._stop_flags, None, self._place.has_ended
        vars(self.trainer.control).update(flags or {})  # the Trainer takes an epoch without batches for the end
        self._session.at(events.EpochEnds())
        self._place.has_ended = True
        return self.SKIP if had_ended else None

    def load_best(self, load_folder: Callable[[], None]) -> None:
        state, best = self.trainer.state, self._progress.best_folder
        wanted = state.best_model_checkpoint
        if self._has_the_best_folder and self._training.zero:  # which would ask the folder for an optimizer
            wanted = best["stored"]
        elif self._has_the_best_folder:
            self.loaded_step = int(best["stored"].rpartition("@")[2]) if best.get("path") == wanted else None
            return load_folder()
        try:
            if "@" not in os.path.basename(wanted) or not self._session.spec.settings.checkpoint.enabled:
                raise ExpmgrError(f"{best.get('path', wanted)} is gone. Put it back, and launch again.")
            spec, group = self._session.spec, self._session.ranks.group
            location, checkpoint = read_pinned(wanted, spec, self._training, group)
        except ExpmgrError as error:
            raise ExpmgrError(f"Training has finished, and its best model cannot be loaded. {error}") from None
        self._training.load_weights(checkpoint, location)
        if not self._has_the_best_folder:
            state.best_model_checkpoint = location
        self.loaded_step = int(wanted.rpartition("@")[2])
        return None

    def count_earlier_attempts(self, logs: dict[str, Any]) -> None:
        """Correct ``train_runtime`` and the per-second rates in the final logs, so that they cover all attempts.

        The Trainer has divided the whole run's samples by this attempt's time alone.
        """
        seconds = logs["train_runtime"]
        if earlier := self._progress.earlier_seconds:
            logs["train_runtime"] = round(seconds + earlier, 4)
            for name in (name for name in logs if name.endswith("_per_second")):
                logs[name] = round(logs[name] * seconds / (seconds + earlier), 3)

    @property
    def _accumulation(self) -> int:
        return int(self.trainer.args.gradient_accumulation_steps)

    def _pass_over(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Begin or resume an epoch when the Trainer's loop iterates the loader, and return an empty iterator.

        That loop gets its batches from ``window``. Any other caller gets an ordinary iterator over the loader.
        """
        if not self._is_pass_due:
            return iter(loader)
        self._is_pass_due = False
        if self.is_on_its_way_back:
            self._resume()
        else:
            self._reader.begin(self._place.epoch)
        return iter(())

    def _way_back(self, loaded: Loaded) -> dict[str, int]:
        """Return the values of the loop's local variables that make it start at the saved position."""
        state, self.is_on_its_way_back, self._folder = self.trainer.state, True, loaded.header.get("folder")
        if self._session.start.is_finished:
            return {"epochs_trained": state.num_train_epochs}
        if self._folder:
            self._progress.place = Place(*divmod(state.global_step, self._steps_per_epoch))
        self._windows = self._place.windows
        if not self._folder and loaded.replicas != self._session.ranks.replicas:
            batches = self._reader.batches_done_in(loaded.parts[self._reader.name], loaded)
            self._windows = math.ceil(batches / self._accumulation)
        return {
            "epochs_trained": self._place.epoch,
            "steps_trained_in_current_epoch": self._windows * self._accumulation,
        }

    def _resume(self) -> None:
        trainer, session, loaded = self.trainer, self._session, self._session.now.loaded
        if loaded is None:
            self._reader.move_to(self._place.epoch, self._windows * self._accumulation)
            Trainer._load_rng_state(trainer, self._folder)
        else:
            for reason in self._training.other_base_weights(loaded):
                session.checks.for_data().departs(reason)
            self._restore()
        place, control = self._place, trainer.control
        place.windows = self._windows
        self._begin()
        is_longer = bool(loaded and (loaded.extends or loaded.forks))
        if is_longer and control.should_training_stop and trainer.state.global_step < trainer.state.max_steps:
            control.should_training_stop = False
            place.has_ended &= place.windows >= self._steps_per_epoch or self._reader.has_ended
        self.is_on_its_way_back, self._is_pass_due = False, True
        if loaded and loaded.stage is Stage.PREVAL:
            arguments = self._progress.loss, None, trainer.model_wrapped, self._trial, place.epoch
            trainer._maybe_log_save_evaluate(*arguments, self._ignored_keys, time.time())
        self._is_pass_due, control = False, trainer.control
        is_stopped = bool(loaded and loaded.stage is Stage.PREVAL) and control.should_epoch_stop
        is_over = place.windows >= self._steps_per_epoch or trainer.state.global_step >= trainer.state.max_steps
        if is_over or is_stopped or place.has_ended or control.should_training_stop:
            control.should_training_stop |= trainer.state.global_step >= trainer.state.max_steps
            self._stop_flags = {name: getattr(control, name) for name in ("should_training_stop", "should_epoch_stop")}
            control.should_epoch_stop = True

    def _restore(self) -> None:
        loaded = self._session.now.loaded
        assert loaded
        saved = loaded.parts[self._progress.name]
        self._progress.restore(saved, loaded)
        self._mirrors.run_again(saved.get("mirrors"))
        self._session.restore()

    def _begin(self) -> None:
        self._training.describe_export()  # now, so that the save on a notice need not
        self._session.at(events.TrainingBegins())

    def _end(self) -> None:
        if self._progress.last_folder.get("step") != self.trainer.state.global_step:
            self._training.describe_export()
        self._session.close()
        self.has_ended = True
        self._check_best_folder()

    def _passes_over_the_folder(self) -> bool:
        """Handle any notice before the Trainer writes a ``checkpoint-N`` folder, and tell whether to skip the folder.

        A skipped folder is written by the resume. Like an evaluation, writing one may outlast the grace period, so a
        snapshot is taken that the watchdog can save.
        """
        trainer, session = self.trainer, self._session
        if self._is_logging and session.now.is_training:
            session.at(events.ValidationBegins(0, at_boundary=not self._is_inside_a_step))
        if not session.now.is_leaving:
            return False
        # The attempt goes on only for the proof's step, which must follow all that it will follow on the resume.
        hooks = overrides(trainer, *_SAVING_METHODS, but_for=("transformers", "trl"))
        hooks += [name for each in self._training.callbacks.values() for name in overrides(each, "on_save")]
        if not (hooks or self._training.saving_may_draw):
            trainer.store_flos()
            return True
        session.at(events.UnwatchedCode(math.inf))  # which leaves without a proof
        return False

    def _write_folder(self, write: Callable[[], None]) -> None:
        progress = self._progress
        is_first = progress.last_folder.get("step") != self.trainer.state.global_step
        as_given = mock.patch.multiple(self.trainer.args, **self._given_arguments)  # the folder has a copy of them
        with self.folders.writing(is_first_at_this_step=is_first), as_given:
            write()
        progress.note_folder()

    def _note_best_folder(self) -> None:
        best = self._progress.best_folder
        if best.get("path") == self.folders.current:
            fingerprint = self._session.ranks.group.broadcast(folders.fingerprint(best["path"]))
            self._progress.best_folder = best | {"fingerprint": fingerprint}

    def _check_best_folder(self) -> None:
        """Point ``best_model_checkpoint`` at expmgr's checkpoint, if the Trainer's best folder is gone or changed."""
        state, best = self.trainer.state, self._progress.best_folder
        if (path := state.best_model_checkpoint) is None:
            return
        found, is_ours = folders.fingerprint(path), best.get("path") == path
        is_lost = found is None or (is_ours and found != best.get("fingerprint", found))
        self._has_the_best_folder = not self._session.ranks.group.all_reduce_max([is_lost])[0]
        self.folders.may_delete &= self._has_the_best_folder
        if is_ours and not self._has_the_best_folder:
            log.info(
                "The best model's folder %s is missing or has changed, so best_model_checkpoint now names "
                "expmgr's checkpoint of that model, %s.",
                path,
                best["stored"],
            )
            state.best_model_checkpoint = best["stored"]

    def _arrange_folders(self) -> None:
        trainer, session = self.trainer, self._session
        if orders := session.experiment.drill:  # which must leave the user's files and the hub alone
            elsewhere = os.path.join(orders.root, ".files")
            self._held.enter_context(mock.patch.multiple(trainer.args, output_dir=elsewhere, push_to_hub=False))
        self.folders = folders.ModelFolders(trainer, session, self._trial)
        self.folders.may_delete = self._writes_folders
        self._held.enter_context(self.folders.rotating())
        if (
            not self._writes_folders
            and session.ranks.group.is_leader
            and (names := overrides(trainer, *_SAVING_METHODS))
        ):
            log.info("checkpoint.model_folders is false, so training does not call %s.", ", ".join(names))
