"""The one path from a state to a committed checkpoint, whatever the reason for it."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rich.filesize import decimal

from expmgr.console import Advance, byte_progress
from expmgr.errors import ExpmgrError
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.catalog import CHECKPOINTS
from expmgr.runs.manifest import STATE_FILE, FileDigest, Manifest, Position
from expmgr.training.snapshot import Snapshot, StateMovedError
from expmgr.training.tensor_io import size_of, write_state
from expmgr.training.trees import portable

log = logging.getLogger(__name__)

MOST_FAILURES = 3

Write = Callable[[], dict[str, FileDigest]]


class _AbandonedError(Exception):
    pass


class Saver:
    """Runs on rank 0. It raises nothing: the other ranks learn of a failure at the next agreement."""

    def __init__(self, attempt: ActiveAttempt, start: Position, parent: str | None, save_seconds: float) -> None:
        self._attempt = attempt
        self.newest, self._parent = start, parent
        self.seconds = save_seconds  # what the last save took
        self.last_try = time.monotonic()
        self.failures = 0  # in a row
        self.last_error = ""
        self.fatal: ExpmgrError | None = None
        self.in_flight: Manifest | None = None
        self._snapshot = Snapshot()
        self._writer: threading.Thread | None = None
        self._abandon = self._said_no_room = self._copy_all_at_once = False

    def needs(self, position: Position) -> bool:
        self.wait()
        return position > self.newest

    def wait(self) -> None:
        if self._writer:
            self._writer.join()
            self._writer = None

    def wait_until_copied(self) -> None:
        self._snapshot.wait_until_filled()

    def make_way(self, position: Position, seconds_left: float) -> None:
        """On a notice, drop an older save that is under way, unless it is wanted or a new one would be too late."""
        older = self.in_flight
        replaceable = older and older.position < position and older.reason == "periodic" and not older.milestone
        self._abandon = bool(replaceable and seconds_left > 1.5 * self.seconds)
        self.wait()
        self._abandon = False

    def save(self, draft: Manifest, checkpoint: dict[str, Any], trained: float) -> None:
        size = size_of(checkpoint)
        with byte_progress(f"Saving {draft.name}", size) as advance:
            self.commit(draft, trained, lambda: self._write(draft, checkpoint, size, advance))

    def save_in_background(
        self, draft: Manifest, checkpoint: dict[str, Any], trained: float, late: Collection[str]
    ) -> None:
        """The caller promises to leave the ``late`` keys' tensors alone until ``wait_until_copied``."""
        size, began = size_of(checkpoint), time.monotonic()
        if not self._snapshot.fits(size):
            if not self._said_no_room:
                log.warning("There is no memory for a copy of the state (%s), so saves pause training.", decimal(size))
            self._said_no_room = True
            return self.save(draft, checkpoint, trained)
        copy = self._snapshot.take(checkpoint, () if self._copy_all_at_once else late)

        def check_wanted(_: int) -> None:
            if self._abandon:
                raise _AbandonedError

        def write() -> dict[str, FileDigest]:
            self._snapshot.fill()
            return self._write(draft, copy, size, check_wanted)

        self.in_flight = draft
        self._writer = threading.Thread(target=self.commit, args=(draft, trained, write, began), name="expmgr-save")
        return self._writer.start()

    def commit(self, draft: Manifest, trained: float, write: Write, began: float | None = None) -> None:
        began = began or time.monotonic()
        try:
            manifest = replace(draft, files=write(), parent=self._parent, created=time.time())
            self._attempt.commit(manifest, seconds=time.monotonic() - began, trained=trained)
        except Exception as error:
            self._failed(draft, error)
        else:
            self.newest, self._parent, self.failures = draft.position, draft.name, 0
            self.seconds = time.monotonic() - began
            log.info("Saved %s (%s, %s in %.2f s).", draft.name, draft.reason, decimal(manifest.size), self.seconds)
        finally:
            self.in_flight, self.last_try = None, time.monotonic()

    def _write(self, draft: Manifest, checkpoint: dict[str, Any], size: int, advance: Advance) -> dict[str, FileDigest]:
        key = f"{CHECKPOINTS}/{draft.name}/{STATE_FILE}"
        return {STATE_FILE: write_state(self._attempt.storage, key, portable(checkpoint), size, advance)}

    def _failed(self, draft: Manifest, error: Exception) -> None:
        with suppress(OSError, ExpmgrError):
            self._attempt.check_still_owner()  # a new owner may have accepted it
            self._attempt.discard(draft.name)
        if isinstance(error, _AbandonedError):
            return
        if isinstance(error, ExpmgrError):
            self.fatal = error
            return
        if isinstance(error, StateMovedError):
            self._copy_all_at_once = True
            error = OSError("the optimizer's state changed outside its step, so from now on it is copied at once")
        self.failures, self.last_error = self.failures + 1, str(error) or type(error).__name__
        self._attempt.warn(f"Saving {draft.name} failed: {self.last_error}. The earlier checkpoints are kept.")
        if self.failures >= MOST_FAILURES:
            self.fatal = ExpmgrError(
                f"{self.failures} saves in a row have failed, the last with: {self.last_error}. "
                f"Make room in {self._attempt.storage.url} or mend the cause, then launch the same command again."
            )
