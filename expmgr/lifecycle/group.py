"""The collectives that the ranks agree through. Every rank must make the same calls in the same order."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


class Group:
    """A process that is alone, or has not met the others yet. ``RankGroup`` does the same among several."""

    rank = 0
    size = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        return list(values)

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return value

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and only their own on the others."""
        return [value]
