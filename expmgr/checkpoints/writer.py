"""Writes and commits a checkpoint. Every save goes through here, whatever its reason."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from expmgr.checkpoints import retries
from expmgr.checkpoints.formats.base import Format, Written
from expmgr.checkpoints.formats.incremental import Incremental
from expmgr.checkpoints.formats.whole import Whole
from expmgr.checkpoints.snapshot import AtRest, NoRoomError, Snapshot, StateMovedError
from expmgr.console import Advance, byte_progress
from expmgr.errors import ExpmgrError
from expmgr.lifecycle.group import Group
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.format.manifest import Manifest, Position
from expmgr.runs.history.cadence import CAUTION
from expmgr.state.trees import portable, size_of

log = logging.getLogger(__name__)

# No later save makes up for one of these, so it is tried again at once and not at a later step.
_LAST_SAVES = ("notice", "final")
_TICK_SECONDS = 0.05


Write = Callable[[], Written]


class _AbandonedError(Exception):  # stops a background write, to make way for the save on a notice
    pass


class CheckpointWriter:
    """Runs one save at a time on rank 0. It raises nothing: the ranks learn of a failure when they next agree."""

    def __init__(
        self, attempt: ActiveAttempt, resumed: Manifest | None, state: Path | None, save_seconds: float
    ) -> None:
        self._formats: dict[str, Format] = {each.layout: each for each in (Whole(), Incremental(resumed, state))}
        self._attempt = attempt
        self.newest = resumed
        self.seconds = save_seconds  # what the last save took
        self.last_try = time.monotonic()
        self.failures = 0  # in a row
        self.fatal: ExpmgrError | None = None
        self.in_flight: Manifest | None = None
        self.snapshot = Snapshot()
        self._pending: Future[Manifest | None] | None = None
        self._following: threading.Thread | None = None
        self._retrying: str | None = None  # the name of a last save that has been tried
        self._storage_failed = False  # in the last try: only such a fault passes with time
        self._abandon = self._said_no_room = False

    def wait(self) -> None:
        if self._pending:
            self._pending.result()
        if self._following:
            self._following.join()

    def afterwards(self, write: Callable[[], object]) -> None:
        """Call ``write`` now or, if a save is under way, in a background thread once that save has ended."""
        pending, earlier = self._pending, self._following

        def write_in_turn() -> None:
            if pending:
                pending.result()
            if earlier:
                earlier.join()
            write()

        if self.in_flight is None:
            write_in_turn()
        else:
            self._following = threading.Thread(target=write_in_turn, name="expmgr-save")
            self._following.start()

    def make_way(self, position: Position, seconds_left: float) -> None:
        """Wait for the save that is under way, or cancel it, so that a notice's save of ``position`` can begin.

        It is cancelled only if it is an older periodic save that is neither a milestone nor pinned, and
        ``seconds_left`` leaves ample time for a new one.
        """
        older = self.in_flight
        is_wanted = older and (older.reason != "periodic" or older.milestone or older.pinned)
        replaceable = older and older.position < position and not is_wanted
        self._abandon = bool(replaceable and seconds_left > CAUTION * self.seconds)
        self.wait()
        self._abandon = False

    def write(
        self, draft: Manifest, checkpoint: dict[str, Any], trained: float, at_rest: AtRest | None
    ) -> Future[Manifest | None]:
        """Write and commit a checkpoint. The future's result is its manifest, or None after a failure.

        With ``at_rest`` it writes in the background, and the caller leaves those tensors alone until the snapshot is
        filled.
        """
        size, began = size_of(checkpoint), time.monotonic()
        if at_rest is None or (copy := self._take_snapshot(checkpoint, size, at_rest)) is None:
            done: Future[Manifest | None] = Future()
            done.set_result(self._write_in_foreground(draft, checkpoint, trained, size))
            return done

        def check_wanted(_: int) -> None:
            if self._abandon:
                raise _AbandonedError

        def write() -> Written:
            self.snapshot.fill()
            return self._write(draft, copy, check_wanted)

        return self.commit_in_background(draft, trained, write, began)

    def commit_in_background(
        self, draft: Manifest, trained: float, write: Write, began: float | None = None
    ) -> Future[Manifest | None]:
        self.in_flight, thread = draft, ThreadPoolExecutor(1, "expmgr-save")
        self._pending = thread.submit(self.commit, draft, trained, write, began)
        thread.shutdown(wait=False)
        return self._pending

    def commit(self, draft: Manifest, trained: float, write: Write, began: float | None = None) -> Manifest | None:
        """Try once to write a checkpoint's files and commit it. Return its manifest, or None if that fails.

        If this retries a save on a notice or at the end, it first backs off, to give the storage time to recover.
        """
        if draft.reason in _LAST_SAVES:
            self._before_last_save(draft.name)
        began = began or time.monotonic()
        try:
            parent = self.newest.name if self.newest else None
            self._attempt.upgrade_format()
            files, packs = write()
            layout = "whole" if draft.layout == "incremental" and not packs else draft.layout
            manifest = replace(draft, files=files, packs=packs or {}, layout=layout, parent=parent, created=time.time())
            self._attempt.commit(manifest, seconds=time.monotonic() - began, trained=trained)
        except Exception as error:
            self._failed(draft, error)
            return None
        else:
            self.newest, self.failures, self.seconds = manifest, 0, time.monotonic() - began
            log.info("Saved %s (%s, %s).", draft.name, draft.reason, _amounts(manifest, self.seconds))
            return manifest
        finally:
            self.snapshot.let_training_go_on()
            self.in_flight, self.last_try = None, time.monotonic()

    def _write_in_foreground(
        self, draft: Manifest, checkpoint: dict[str, Any], trained: float, size: int
    ) -> Manifest | None:
        def write() -> Written:
            with byte_progress(f"Saving {draft.name}", size) as advance:
                return self._write(draft, checkpoint, advance)

        while True:
            manifest = self.commit(draft, trained, write)
            if manifest or self.fatal or draft.reason not in _LAST_SAVES:
                return manifest

    def _take_snapshot(self, checkpoint: dict[str, Any], size: int, at_rest: AtRest) -> dict[str, Any] | None:
        try:
            return self.snapshot.take(checkpoint, at_rest)
        except NoRoomError as error:
            if not self._said_no_room:
                self._said_no_room = True
                message = "There is no memory for a copy of the state (%s), so saves pause training: %s."
                log.warning(message, decimal(size), error)
            return None

    def _before_last_save(self, name: str) -> None:
        if name == self._retrying and self.failures:
            self._pause()
        else:  # it gets all its tries, whatever became of the periodic saves before it
            if self.failures >= retries.MOST_FAILURES:
                self.fatal = None
            self._retrying, self.failures = name, 0

    def _pause(self) -> None:
        """Wait before a retry, in short sleeps, since a notice may come meanwhile and shorten the wait."""
        while self._storage_failed:
            left = self.last_try + retries.pause_after(self.failures, self._spare_seconds()) - time.monotonic()
            if left <= 0 or self._attempt.taken_over:
                return
            time.sleep(min(left, _TICK_SECONDS))

    def _spare_seconds(self) -> float:
        return time.monotonic() - self.last_try + self._attempt.storage.seconds_left() - CAUTION * self.seconds

    def _write(self, draft: Manifest, checkpoint: dict[str, Any], advance: Advance) -> Written:
        self._attempt.check_still_owner()  # or this would begin to rebuild a deleted folder
        chosen = self._formats[draft.layout]
        return chosen.save(self._attempt.storage, draft.name, portable(checkpoint), Group(), advance)

    def _failed(self, draft: Manifest, error: Exception) -> None:
        self.last_try = time.monotonic()
        with suppress(OSError):
            self._attempt.discard(draft.name)
        try:
            if self._attempt.taken_over:  # then that is the cause, whatever the write ran into
                self._attempt.check_still_owner()
        except ExpmgrError as loss:
            error = loss
        if isinstance(error, _AbandonedError):
            return
        if isinstance(error, ExpmgrError):
            self.fatal = error
            return
        cause = str(error) or type(error).__name__
        if moved := isinstance(error, StateMovedError):
            cause = "a tensor changed outside the optimizer's step, so from now on such tensors are copied at once"
        self.failures, self._storage_failed = self.failures + 1, isinstance(error, OSError)
        message = f"Saving {draft.name} failed: {cause}. The earlier checkpoints are kept."
        self._attempt.warn(message, None if moved else error)
        may_wait = self._storage_failed and draft.reason in _LAST_SAVES
        if not retries.is_worth_another_try(self.failures, self._spare_seconds() if may_wait else 0.0):
            self.fatal = ExpmgrError(
                f"{self.failures} saves in a row have failed, the last with: {cause}. "
                f"Make room in {self._attempt.storage.url} or fix the cause, then launch the same command again."
            )


def _amounts(manifest: Manifest, seconds: float) -> str:
    new = sum(file.size for name, file in manifest.packs.items() if name.startswith(f"{manifest.name}."))
    old = sum(file.size for file in manifest.packs.values()) - new
    written = f"{decimal(manifest.size + new)} in {seconds:.2f} s"
    return f"{written}, beside {decimal(old)} stored before" if old else written
