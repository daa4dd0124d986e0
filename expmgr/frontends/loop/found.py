"""Saves the objects with a ``state_dict`` that a script keeps in its variables and has not passed to ``loop``."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from expmgr.data.feed import is_stateful
from expmgr.frontends.loop.objects import StatefulObjects, unwrapped
from expmgr.frontends.loop.variables import ROOT
from expmgr.state.rollback import checksum_each
from expmgr.state.trees import Tree, is_plain


class FoundObjects:
    """Finds the objects with a ``state_dict`` that the script holds in variables and has not passed to ``loop``.

    Those that training has changed are saved. A frozen teacher model, for example, is not.
    """

    def __init__(self, given: StatefulObjects, variables: Mapping[str, Any], is_data: Callable[[object], bool]) -> None:
        self._given, self._variables, self._is_data = given, variables, is_data
        self._parts = {id(part): part for module in given.modules.values() for part in module.modules()}
        self._is_stateful: dict[type, bool] = {}
        self.schedulers = {
            name: item
            for name, item in self.all().items()
            if any(unwrapped(getattr(item, "optimizer", None)) is each for each in given.optimizers.values())
        }
        states = {name: item.state_dict() for name, item in self.all().items() if name not in self.schedulers}
        self._as_built = checksum_each({name: state for name, state in states.items() if is_plain(state)})

    def all(self) -> dict[str, Any]:
        """Return the objects by the keys under which a checkpoint holds them."""
        found = {}
        for name, item in self._variables.items():
            if (kind := type(item)) not in self._is_stateful:
                self._is_stateful[kind] = is_stateful(kind)
            if self._is_stateful[kind] and not self._is_data(item) and id(item := unwrapped(item)) not in self._parts:
                found[f"{ROOT}.{name}"] = item
        return found | self._given.attached

    def changed_states(self) -> Tree:
        states = {name: item.state_dict() for name, item in self.all().items()}
        return {name: state for name, state in states.items() if self._is_worth_saving(name, state)}

    def small_states(self) -> Tree:
        """Return the state dicts of the found objects that may change during a batch: all but models and optimizers."""
        return {name: item.state_dict() for name, item in self.all().items() if not _is_large(item)}

    def _is_worth_saving(self, name: str, state: Any) -> bool:
        if not is_plain(state):  # a safe load would refuse it
            return False
        return name not in self._as_built or checksum_each({name: state})[name] != self._as_built[name]


def _is_large(item: object) -> bool:
    return isinstance(item, torch.nn.Module | torch.optim.Optimizer)
