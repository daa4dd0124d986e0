"""Agreement among ranks, over a CPU group of its own: it costs the accelerator no synchronisation."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from expmgr.errors import EXIT_FAILED

log = logging.getLogger(__name__)

T = TypeVar("T")

# Rank 0 may be checking or saving a large state. A dead rank is noticed by its closed connection, not by this.
_PATIENCE = timedelta(hours=6)
_WATCH_SECONDS = 2.0
LEAVE_SECONDS = 10.0


class Ranks:
    """With one rank, every method is a plain call."""

    def __init__(self, distributed: bool = False) -> None:
        self.rank = dist.get_rank() if distributed else 0
        self.size = dist.get_world_size() if distributed else 1
        self.group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE) if distributed else None

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def highest(self, values: Sequence[int]) -> list[int]:
        if self.size == 1:
            return list(values)
        agreed = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(agreed, dist.ReduceOp.MAX, self.group)
        return agreed.tolist()

    def share(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, self.group)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and only their own on the others."""
        values = [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values if self.is_leader else None, 0, self.group)
        return values if self.is_leader else [value]

    def close(self) -> None:
        if self.group is not None and dist.is_initialized():
            dist.destroy_process_group(self.group)
        self.group = None


class PeerWatch:
    """Ends this process soon after another rank has died or failed, where NCCL would wait for half an hour."""

    def __init__(self, last_word: Callable[[str], None]) -> None:
        self._ranks, self._last_word = Ranks(distributed=True), last_word
        self._leaving = threading.Event()
        self._failed = False
        self._thread = threading.Thread(target=self._watch, name="expmgr-peers", daemon=True)
        self._thread.start()

    def close(self, *, failed: bool) -> None:
        self._failed = failed
        self._leaving.set()
        self._thread.join(LEAVE_SECONDS if failed else None)
        if not self._thread.is_alive():
            self._ranks.close()

    def _watch(self) -> None:
        with suppress(RuntimeError):  # a closed connection
            while True:
                leaving = self._leaving.wait(_WATCH_SECONDS)
                anyone_failed, anyone_stays = self._ranks.highest([leaving and self._failed, not leaving])
                if anyone_failed:
                    break
                if not anyone_stays:
                    return
        if not self._leaving.wait(LEAVE_SECONDS):
            abandon("Another rank has died or failed.", self._last_word)


def abandon(reason: str, last_word: Callable[[str], None]) -> None:
    """From a thread, while the main one is stuck in a collective that will never complete."""
    try:
        log.error("%s Leaving; launch the same command again to resume.", reason)
        last_word(reason)
    finally:
        os._exit(EXIT_FAILED)
