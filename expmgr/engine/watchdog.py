"""The way out of a process that waits for a rank which will never answer."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from expmgr.distributed.group import RankGroup
from expmgr.errors import EXIT_FAILED

log = logging.getLogger(__name__)

_WATCH_SECONDS = 2.0
LEAVE_SECONDS = 10.0


class Watchdog:
    """Ends this process soon after another rank has died or failed, where NCCL would wait for half an hour."""

    def __init__(self, on_fatal: Callable[[str], None]) -> None:
        self._group, self._on_fatal = RankGroup(), on_fatal
        self._leaving = threading.Event()
        self._failed = False
        self._thread = threading.Thread(target=self._watch, name="expmgr-watchdog", daemon=True)
        self._thread.start()

    def close(self, *, failed: bool) -> None:
        self._failed = failed
        self._leaving.set()
        self._thread.join(LEAVE_SECONDS if failed else None)
        if not self._thread.is_alive():
            self._group.close()

    def _watch(self) -> None:
        with suppress(RuntimeError):  # a closed connection
            while True:
                leaving = self._leaving.wait(_WATCH_SECONDS)
                anyone_failed, anyone_stays = self._group.all_reduce_max([leaving and self._failed, not leaving])
                if anyone_failed:
                    break
                if not anyone_stays:
                    return
        if not self._leaving.wait(LEAVE_SECONDS):
            abandon("Another rank has died or failed.", self._on_fatal)


def abandon(reason: str, on_fatal: Callable[[str], None]) -> None:
    """From a thread, while the main one is stuck in a collective that will never complete."""
    try:
        log.error("%s Leaving; launch the same command again to resume.", reason)
        on_fatal(reason)
    finally:
        os._exit(EXIT_FAILED)
