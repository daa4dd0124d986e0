"""Lets the Trainer write its ``checkpoint-N`` folders by its own code, but atomically and without the optimizer.

The changes are made to the ``Trainer`` class and its module, which lie beneath any subclass, so every override still
runs. The Trainer writes into ``_unfinished-ID/checkpoint-N``, renamed before it pushes or deletes anything.
"""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from expmgr.errors import ConfigError
from expmgr.session import Experiment, Session

log = logging.getLogger(__name__)

_PREFIX = "checkpoint"
_OPTIMIZERS = (OPTIMIZER_NAME, "optimizer.bin", "optimizer_0", "latest")  # then FSDP's two, and DeepSpeed's
_GENERATORS = "rng_state*.pth"


class ModelFolders:
    """Governs how one fit writes and deletes its folders. Every rank makes the same calls."""

    def __init__(self, trainer: Any, session: Session, trial: Any) -> None:
        self._trainer, self._session, self._trial = trainer, session, trial
        self.may_delete = True
        self._redirection: ExitStack | None = None  # while the Trainer writes a draft

    @property
    def current(self) -> str:
        """The path of the ``checkpoint-N`` folder for the current step, in the form that the Trainer uses."""
        return os.path.join(self._parent, f"{_PREFIX}-{self._trainer.state.global_step}")

    @contextmanager
    def rotating(self) -> Iterator[None]:
        """Patch the Trainer's ``save_total_limit`` clean-up for this block.

        It then deletes folders atomically, and sees only those that it may delete.
        """
        modules = transformers.trainer, transformers.trainer_utils
        atomic_shutil = SimpleNamespace(**vars(shutil) | {"rmtree": lambda folder, **_: self._discard(folder)})
        with ExitStack() as stack:
            for owner in (Trainer, *modules):  # the listing is a method in 4.57, and later a function
                for name in vars(owner).keys() & {"_sorted_checkpoints", "sort_checkpoints"}:
                    stack.enter_context(mock.patch.object(owner, name, self._listing(getattr(owner, name))))
                if "shutil" in vars(owner):
                    stack.enter_context(mock.patch.object(owner, "shutil", atomic_shutil))
            stack.callback(self._remove_drafts)
            yield

    @contextmanager
    def writing(self, *, is_first_at_this_step: bool) -> Iterator[None]:
        """Patch ``_save_checkpoint`` for this block, so that it writes a temporary folder and renames it into place.

        The optimizer and the random states are left out. A subclass's override still runs.
        """
        session, write = self._session, Trainer._save_checkpoint
        self._remove_drafts()  # which a kill has left
        # If this step was lost, the hooks that add to its folder must not meet their own earlier files.
        may_be_lost = (
            session.start.has_earlier_attempts and is_first_at_this_step and not self._is_the_source(self.current)
        )
        if may_be_lost and self._is_first_on_its_machine:
            self._discard(self.current)
        self._wait_for_all_ranks()

        def through_a_draft(*args: Any, **kwargs: Any) -> None:
            with ExitStack() as self._redirection:
                prefix = os.path.join(self._drafts.name, _PREFIX)
                self._redirection.enter_context(mock.patch("transformers.trainer.PREFIX_CHECKPOINT_DIR", prefix))
                write(*args, **kwargs)
                self.publish()

        try:
            with mock.patch.multiple(
                Trainer,
                _save_checkpoint=through_a_draft,
                _save_optimizer_and_scheduler=_without_the_optimizer(Trainer._save_optimizer_and_scheduler),
                _save_rng_state=lambda _, output_dir: os.makedirs(output_dir, exist_ok=True),
            ):
                yield
        except Exception as error:
            error.add_note(
                f"The Trainer was writing {self.current}. checkpoint.model_folders=false trains without that."
            )
            raise
        finally:
            self._redirection = None
            self._remove_drafts()

    def publish(self) -> bool:
        """Rename the draft into place once all ranks have written their part. Return whether there was a draft."""
        if self._redirection is None:
            return False
        self._redirection.close()
        self._redirection, state = None, self._trainer.state
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = self.current
            if self._trainer.args.should_save:  # it has recorded the draft's path
                state.save_to_json(str(self._draft / TRAINER_STATE_NAME))
        self._wait_for_all_ranks()
        # Machines may share the folder or have one each, so the others look only after rank 0 has renamed its own.
        for is_our_turn in (self._session.ranks.group.is_leader, self._is_first_on_its_machine):
            if is_our_turn:
                _move_into_place(self._draft, Path(self.current))
            self._wait_for_all_ranks()
        return True

    @property
    def _parent(self) -> str:
        return str(self._trainer._get_output_dir(trial=self._trial))

    @property
    def _drafts(self) -> Path:
        # Runs may share an `output_dir`. A push to the hub leaves out the names that begin with an underscore.
        return Path(self._parent, f"_unfinished-{self._session.spec.id}")

    @property
    def _draft(self) -> Path:
        return self._drafts / os.path.basename(self.current)

    @property
    def _is_first_on_its_machine(self) -> bool:
        return bool(self._session.ranks.group.is_leader or self._trainer.args.local_process_index == 0)

    def _wait_for_all_ranks(self) -> None:
        self._session.ranks.group.all_reduce_max([0])

    def _remove_drafts(self) -> None:
        if self._is_first_on_its_machine:
            shutil.rmtree(self._drafts, ignore_errors=True)

    def _discard(self, folder: str) -> None:
        """Delete a folder under another name, so that a kill cannot leave half of it. Errors are ignored."""
        with suppress(OSError):
            if os.path.isdir(folder) and not os.path.islink(folder):
                self._drafts.mkdir(exist_ok=True)
                with tempfile.TemporaryDirectory(dir=self._drafts) as trash:
                    os.rename(folder, os.path.join(trash, "folder"))
                self._drafts.rmdir()

    def _listing(self, original: Callable[..., list[str]]) -> Callable[..., list[str]]:
        def listing(*args: Any, **kwargs: Any) -> list[str]:
            if (self._draft / TRAINER_STATE_NAME).exists() and self._trainer.args.should_save:
                self.publish()
            return [folder for folder in original(*args, **kwargs) if self._may_be_deleted(folder)]

        return listing

    def _may_be_deleted(self, folder: str) -> bool:
        """Tell whether ``save_total_limit`` may delete a ``checkpoint-N`` folder.

        The folder that this run was forked from is kept. So is one that an earlier attempt wrote at a later step than
        the current one, since an uninterrupted run would not have it yet.
        """
        is_ahead = self._session.start.has_earlier_attempts and _step_of(folder) > self._trainer.state.global_step
        return self.may_delete and not (is_ahead or self._is_the_source(folder))

    def _is_the_source(self, folder: str) -> bool:
        source = self._session.spec.settings.resume.checkpoint
        return bool(source) and os.path.realpath(str(source)) == os.path.realpath(folder)


def fingerprint(folder: str) -> str | None:
    """Fingerprint a folder, to tell it from one written later, as by another run with the same ``output_dir``."""
    with suppress(OSError):
        return hashlib.sha256(Path(folder, TRAINER_STATE_NAME).read_bytes()).hexdigest()
    return "" if os.path.isdir(folder) else None


def folder_to_fork_from(given: Any, args: Any) -> Any:
    """Return the checkpoint that ``resume_from_checkpoint`` stands for, or None.

    Scripts pass ``True`` or the last folder to mean "go on". The folders that a fit adds must not change what that
    stands for, or each launch would name another run. So it is the last folder that has an optimizer.
    """
    parent = args.output_dir
    found = (each for each in Path(parent).glob(f"{_PREFIX}-*") if each.is_dir() and _step_of(each) >= 0)
    folders = sorted(found, key=_step_of, reverse=True)
    if given is not True:
        is_the_last = bool(given and folders) and os.path.realpath(given) == os.path.realpath(folders[0])
        if not is_the_last or _has_an_optimizer(given):
            return given or None
        parent = os.path.dirname(os.fspath(given).rstrip(os.sep))  # spelled as the script spells it
    if args.process_index == 0 and folders and not _has_an_optimizer(folders[0]):
        log.info("%s has no optimizer, so resume_from_checkpoint skips it.", folders[0])
    return next((os.path.join(parent, each.name) for each in folders if _has_an_optimizer(each)), None)


def refuse_to_fork_from_a_model_folder(experiment: Experiment) -> None:
    resume = experiment.spec.settings.resume
    source = resume.checkpoint
    has_a_schedule = source and os.path.isfile(os.path.join(source, SCHEDULER_NAME))
    is_ours = has_a_schedule and not any(Path(str(source), name).exists() for name in _OPTIMIZERS)
    if is_ours and resume.load != "weights" and not experiment.stored_uid():
        raise ConfigError(
            "resume.checkpoint",
            f"{source} has no optimizer, since that is in the run's own checkpoint. Fork from there with "
            f"resume.checkpoint=RUN@{max(0, _step_of(str(source)))}, or add resume.load=weights.",
        )


def _move_into_place(draft: Path, folder: Path) -> None:
    """Rename a draft. As in the plain Trainer, the files of an existing folder are kept unless they are replaced."""
    try:
        for path in (*draft.rglob("*"), draft):  # the run's next checkpoint takes the folder for done
            _sync(path)
        draft.rename(folder)
    except FileNotFoundError:
        return  # another machine has renamed it
    except OSError:
        if not folder.is_dir():
            raise
        earlier = folder.rename(draft.with_name("earlier"))
        for path in sorted(earlier.rglob("*")):
            name = path.relative_to(earlier)
            is_stale = name.parts[0] in _OPTIMIZERS or name.match(_GENERATORS)  # they go with other weights
            if os.path.lexists(path) and not (is_stale or os.path.lexists(draft / name)):
                path.rename(draft / name)
        draft.rename(folder)
    _sync(folder.parent)


def _sync(path: Path) -> None:
    with suppress(OSError):  # some mounts cannot, and a link may lead nowhere
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _without_the_optimizer(write: Callable[..., None]) -> Callable[..., None]:
    def write_the_rest(trainer: Any, *args: Any, **kwargs: Any) -> None:
        save = torch.save

        def save_others(state: Any, f: Any, *more: Any, **options: Any) -> None:
            if not (isinstance(f, str) and os.path.basename(f) == OPTIMIZER_NAME):
                save(state, f, *more, **options)

        with (
            mock.patch.object(torch, "save", save_others),
            mock.patch("transformers.trainer.save_fsdp_optimizer"),
            mock.patch.object(trainer.deepspeed, "save_checkpoint") if trainer.is_deepspeed_enabled else nullcontext(),
        ):
            write(trainer, *args, **kwargs)

    return write_the_rest


def _has_an_optimizer(folder: str | Path) -> bool:
    """Tell whether a folder has both an optimizer and random states, as one that the plain Trainer wrote does.

    Under expmgr a subclass may write an optimizer there, but not the random states too.
    """
    return any(Path(folder, name).exists() for name in _OPTIMIZERS) and any(Path(folder).glob(_GENERATORS))


def _step_of(folder: str | Path) -> int:
    number = Path(folder).name.removeprefix(f"{_PREFIX}-")
    return int(number) if number.isdecimal() else -1
