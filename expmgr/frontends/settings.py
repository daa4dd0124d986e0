"""Saves a trainer's settings, which a callback or a hook may change to make a fit longer or its clipping lower."""

from collections.abc import Iterable, Mapping
from enum import Enum
from numbers import Real
from typing import Any

from expmgr.state.training import Loaded, Part, Saving
from expmgr.state.trees import Copy, Tree


class TrainerSettings(Part):
    """Saves some attributes, each with the value that the script built it with. Make it before any start hook.

    A resume restores those that it has built alike. Any other was changed on purpose, and keeps this launch's value.
    """

    name = "settings"

    def __init__(self, owners: Mapping[str, tuple[object, Iterable[str]]]) -> None:
        """Watch the named attributes of each object in ``owners``. Their keys have the form ``LABEL.ATTRIBUTE``."""
        self._places = {f"{label}.{name}": (owner, name) for label, (owner, names) in owners.items() for name in names}
        self.built = self.read()

    def read(self) -> Tree:
        return {key: getattr(owner, name, None) for key, (owner, name) in self._places.items()}

    def are_restored_from(self, loaded: Loaded) -> bool:
        return self.name in loaded.parts and not (loaded.forks or loaded.extends)

    def to_compare_with(self, header: Tree) -> Tree:
        """Return the values to compare a header's limits with. Before 0.4 those were as the start hooks left them."""
        return self.built if self.name in header["ranks"][0] else self.read()

    def mark(self, keep: Copy) -> Tree:
        return self.read()

    def capture(self, marked: Tree, saving: Saving) -> Tree:
        pairs = {key: (self.built[key], _like(self.built[key], value)) for key, value in marked.items()}
        return {key: tuple(map(_plain, pair)) for key, pair in pairs.items() if all(map(is_a_setting, pair))}

    def restore(self, saved: Tree | None, loaded: Loaded) -> None:
        if saved and self.are_restored_from(loaded):
            for key, (built, value) in saved.items():
                if key in self.built and _plain(self.built[key]) == built:
                    setattr(*self._places[key], _like(self.built[key], value))


def is_a_setting(value: object) -> bool:
    """Tell whether a value is None, a flag, a number or one of a fixed set of words. Other text may be a secret."""
    return value is None or isinstance(value, Real) or (isinstance(value, Enum) and isinstance(value, str))


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value


def _like(built: Any, value: Any) -> Any:
    """Convert a word to the member of the enumeration that the setting was built with, if it has such a member."""
    return next((each for each in type(built) if each == value), value) if isinstance(built, Enum) else value
