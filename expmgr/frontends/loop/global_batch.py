"""Counts the samples in a script's optimizer steps, to tell whether other ranks keep its global batch."""

from collections.abc import Sequence
from typing import Any

from expmgr.session import Session
from expmgr.state.training import Loaded, Training
from expmgr.state.trees import first_unequal_path


class GlobalBatch:
    """Records the samples in a step, and refuses a resume on other ranks whose first whole step has another number."""

    def __init__(self, training: Training, session: Session) -> None:
        self._training, self._session = training, session
        self._samples: int | None = 0  # in this step, on this rank. None if a loader has no batch size
        self._expected: int | None = None  # until a whole step has been compared with it

    def load(self, loaded: Loaded) -> None:
        if tuple(loaded.replica_of) != self._session.ranks.group.replica_of and self._replicas_disagreed(loaded):
            self._session.checks.refuse_resize(
                "now has another layout of ranks, and the ranks that shared its weights had read different batches"
            )
        if loaded.replicas != self._session.ranks.replicas and not loaded.forks:
            self._expected = loaded.header.get("global_batch")
        elif not loaded.forks:
            self._training.global_batch = loaded.header.get("global_batch")

    def batch_begins(self, loaders: Sequence[Any]) -> None:
        sizes = [getattr(loader, "batch_size", None) for loader in loaders]
        self._samples = None if self._samples is None or None in sizes else self._samples + sum(filter(None, sizes))

    def step_ends(self, *, may_be_short: bool) -> None:
        """Check and record the size of the step just taken. Set ``may_be_short`` for the last step of an epoch."""
        size, self._samples = (self._samples or 0) * self._session.ranks.replicas, 0
        if (expected := self._expected) and not (may_be_short and size < expected):
            self._expected = None
            if size != expected:
                self._session.checks.refuse_resize(f"had {expected} samples in a step, and on these ranks has {size}")
        self._training.global_batch = self._expected or max(size, self._training.global_batch or 0) or None

    def _replicas_disagreed(self, loaded: Loaded) -> bool:
        """Tell whether ranks that shared a weight's shards read different batches, as under expert parallelism."""
        places = [parts.get(self._training.loaders.name) for parts in loaded.header["ranks"]]
        firsts = (places[loaded.replica_of.index(replica)] for replica in loaded.replica_of)
        return any(map(first_unequal_path, places, firsts))
