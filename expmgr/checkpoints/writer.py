"""The one path from a state to a committed checkpoint, whatever the reason for it."""

import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rich.filesize import decimal

from expmgr.checkpoints.files import write_state
from expmgr.checkpoints.snapshot import Snapshot, StateMovedError
from expmgr.console import Advance, byte_progress
from expmgr.errors import ExpmgrError
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.catalog import CHECKPOINTS
from expmgr.runs.manifest import STATE_FILE, FileDigest, Manifest, Position
from expmgr.state.trees import portable, size_of

log = logging.getLogger(__name__)

MOST_FAILURES = 3

Write = Callable[[], dict[str, FileDigest]]


class _AbandonedError(Exception):
    pass


class CheckpointWriter:
    """Owns the save that is under way on rank 0. It raises nothing: all ranks learn of a failure as they next agree."""

    def __init__(self, attempt: ActiveAttempt, resumed: Manifest | None, save_seconds: float) -> None:
        self._attempt = attempt
        self.newest = resumed
        self.seconds = save_seconds  # what the last save took
        self.last_try = time.monotonic()
        self.failures = 0  # in a row
        self.fatal: ExpmgrError | None = None
        self.in_flight: Manifest | None = None
        self._snapshot = Snapshot()
        self._pending: Future[Manifest | None] | None = None
        self._abandon = self._said_no_room = self._copy_all_at_once = False

    def wait(self) -> None:
        if self._pending:
            self._pending.result()

    def wait_until_copied(self) -> None:
        self._snapshot.wait_until_filled()

    def make_way(self, position: Position, seconds_left: float) -> None:
        """On a notice, drop an older save that is under way, unless it is wanted or a new one would be too late."""
        older = self.in_flight
        replaceable = older and older.position < position and older.reason == "periodic" and not older.milestone
        self._abandon = bool(replaceable and seconds_left > 1.5 * self.seconds)
        self.wait()
        self._abandon = False

    def write(
        self, draft: Manifest, checkpoint: dict[str, Any], trained: float, late: Collection[str] | None
    ) -> Future[Manifest | None]:
        """The future's result is the committed manifest, or None after a failure.

        With ``late`` it writes in the background, and the caller promises to leave those keys' tensors alone until
        ``wait_until_copied``.
        """
        size, began = size_of(checkpoint), time.monotonic()
        if late is None or not self._has_room_for_a_copy(size):
            done: Future[Manifest | None] = Future()
            with byte_progress(f"Saving {draft.name}", size) as advance:
                done.set_result(self.commit(draft, trained, lambda: self._write(draft, checkpoint, size, advance)))
            return done
        copy = self._snapshot.take(checkpoint, () if self._copy_all_at_once else late)

        def check_wanted(_: int) -> None:
            if self._abandon:
                raise _AbandonedError

        def write() -> dict[str, FileDigest]:
            self._snapshot.fill()
            return self._write(draft, copy, size, check_wanted)

        self.in_flight, thread = draft, ThreadPoolExecutor(1, "expmgr-save")
        self._pending = thread.submit(self.commit, draft, trained, write, began)
        thread.shutdown(wait=False)
        return self._pending

    def commit(self, draft: Manifest, trained: float, write: Write, began: float | None = None) -> Manifest | None:
        began = began or time.monotonic()
        try:
            parent = self.newest.name if self.newest else None
            manifest = replace(draft, files=write(), parent=parent, created=time.time())
            self._attempt.commit(manifest, seconds=time.monotonic() - began, trained=trained)
        except Exception as error:
            self._failed(draft, error)
            return None
        else:
            self.newest, self.failures, self.seconds = manifest, 0, time.monotonic() - began
            log.info("Saved %s (%s, %s in %.2f s).", draft.name, draft.reason, decimal(manifest.size), self.seconds)
            return manifest
        finally:
            self.in_flight, self.last_try = None, time.monotonic()

    def _has_room_for_a_copy(self, size: int) -> bool:
        if not (fits := self._snapshot.fits(size)) and not self._said_no_room:
            self._said_no_room = True
            log.warning("There is no memory for a copy of the state (%s), so saves pause training.", decimal(size))
        return fits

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
        self.failures, cause = self.failures + 1, str(error) or type(error).__name__
        self._attempt.warn(f"Saving {draft.name} failed: {cause}. The earlier checkpoints are kept.")
        if self.failures >= MOST_FAILURES:
            self.fatal = ExpmgrError(
                f"{self.failures} saves in a row have failed, the last with: {cause}. "
                f"Make room in {self._attempt.storage.url} or mend the cause, then launch the same command again."
            )
