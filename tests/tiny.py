"""The run stored in tests/released/format-1 names this class here, and its id depends on the name."""

from tests.helpers.tiny import Troubled

__all__ = ["Troubled"]
