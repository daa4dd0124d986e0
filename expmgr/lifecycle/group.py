"""Defines the collectives through which the ranks agree. Every rank must make the same calls in the same order."""

import copy
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

T = TypeVar("T")


class Group:
    """Implements the collectives for a process that is alone or has not met the others. ``RankGroup`` is for more."""

    rank = 0
    size = 1
    leader = 0
    replica_of: Sequence[int] = (0,)  # by rank. Ranks that read the same batches are one replica

    @property
    def replicas(self) -> int:
        return len(set(self.replica_of))

    @property
    def is_leader(self) -> bool:
        return self.rank == self.leader

    def led_by(self, rank: int) -> Self:
        group = copy.copy(self)
        group.leader = rank
        return group

    def find_replicas(self, first: int) -> None:
        """Number the data-parallel replicas. ``first`` is the lowest rank in this rank's replica."""
        firsts = self.all_gather(first)
        self.replica_of = tuple(map(sorted(set(firsts)).index, firsts))

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        return list(values)

    def start_all_reduce_max(self, values: Sequence[int]) -> Callable[[], list[int]]:
        """Start an all-reduce, and return at once with a function that waits for its result."""
        return lambda: list(values)

    def broadcast(self, value: T) -> T:
        """Return the leader's value."""
        return value

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on the leader, and only the rank's own on the others."""
        return [value]

    def all_gather(self, value: T) -> list[T]:
        return self.broadcast(self.gather(value))
