"""Saves the settings of a trainer that a callback or a hook has changed, such as a longer fit or a lower clipping."""

from collections.abc import Collection, Iterable, Mapping
from numbers import Real

from expmgr.state.training import Loaded, Part, Saving
from expmgr.state.trees import Copy, Tree


class ChangedSettings(Part):
    """Saves each of some attributes that has become another number, flag or None. Make it before any start hook."""

    name = "settings"

    def __init__(self, owners: Mapping[str, tuple[object, Iterable[str]]], early: Collection[str] = ()) -> None:
        """Watch the attributes of each object in ``owners``. Their keys are like ``LABEL.ATTRIBUTE``.

        Those in ``early`` are restored before the start hooks too, which otherwise see the settings as they were built.
        """
        self._places = {f"{label}.{name}": (owner, name) for label, (owner, names) in owners.items() for name in names}
        self._early, self.built = early, self.read()

    def read(self) -> Tree:
        return {key: getattr(owner, name) for key, (owner, name) in self._places.items()}

    def mark(self, keep: Copy) -> Tree:
        return self.read()

    def capture(self, marked: Tree, saving: Saving) -> Tree:
        pairs = {key: (self.built[key], value) for key, value in marked.items()}
        return {key: pair for key, pair in pairs.items() if all(map(is_a_setting, pair)) and pair[0] != pair[1]}

    def prepare(self, saved: Tree | None, loaded: Loaded) -> None:
        self.restore({key: pair for key, pair in (saved or {}).items() if key in self._early}, loaded)

    def restore(self, saved: Tree | None, loaded: Loaded) -> None:
        if saved and not (loaded.forks or loaded.extends):
            for key, (built, value) in saved.items():
                if key in self.built and self.built[key] == built:  # or this launch was given another on purpose
                    setattr(*self._places[key], value)


def is_a_setting(value: object) -> bool:
    return value is None or isinstance(value, Real)
