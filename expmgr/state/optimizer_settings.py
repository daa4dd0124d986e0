"""Remembers the optimizers' settings and the schedules as this launch built them, since a load overwrites them."""

import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch

from expmgr.errors import ConfigError
from expmgr.state.optimizers import group_settings, own_table, with_inner
from expmgr.state.trees import copied

# These choose a kernel or a print, and follow the hardware or the version of torch.
_NOT_SETTINGS = ("foreach", "fused", "capturable", "differentiable", "verbose")


class Replaced(NamedTuple):
    """Describes one configured setting that loading a checkpoint has overwritten."""

    owner: str  # optimizer or scheduler
    name: str
    configured: Any
    loaded: Any


class ConfiguredSettings:
    """Holds the optimizers' settings and the schedules as they are now. Make it before a checkpoint is loaded."""

    def __init__(
        self, optimizers: Mapping[str, torch.optim.Optimizer], schedulers: Mapping[str, Any], *, states: bool = False
    ) -> None:
        """Copy the optimizers' settings and the schedulers' states.

        With ``states``, also copy the state that an optimizer has made in its constructor, as Adagrad does.
        """
        self.optimizers, self.schedulers = dict(optimizers), dict(schedulers)
        self._groups = {name: copied(list(map(group_settings, o.param_groups))) for name, o in optimizers.items()}
        inner = with_inner(optimizers).values() if states else ()
        self._states = {id(each): _entries_copied(own_table(each, "state", dict)) for each in inner}
        self._schedules = {name: copied(scheduler.state_dict()) for name, scheduler in schedulers.items()}

    @property
    def has_the_same_groups(self) -> bool:
        return all(len(self._groups[name]) == len(each.param_groups) for name, each in self.optimizers.items())

    def described(self) -> dict[str, Any]:
        """Return each object's class and plain settings, by dotted name."""
        found = {name: type(item).__name__ for name, item in (self.optimizers | self.schedulers).items()}
        for key, _, own in self._pairs():
            found |= _plain_entries(key, _rated(own))
        for name, state in self._schedules.items():
            found |= _plain_entries(name, _as_configured(self.schedulers[name], state))
        return found

    def replaced(self) -> list[Replaced]:
        """List the settings that loading has changed. For a scheduler they include its progress."""
        found = [each for _, live, own in self._pairs() for each in _changes("optimizer", _rated(own), _rated(live))]
        for name, scheduler in self.schedulers.items():
            found += _changes("scheduler", self._schedules[name], scheduler.state_dict())
        return found

    def is_among(self, names: Collection[str]) -> bool:
        """Tell whether one of these names is an optimizer's or a schedule's, or that of a list of them."""
        return any(own in names or own.partition(".")[0] in names for own in self.optimizers | self.schedulers)

    def check_kind(self) -> None:
        """Raise if the checkpoint came from another kind of optimizer, which shows in a missing setting."""
        for optimizer in self.optimizers.values():
            if missing := getattr(optimizer, "defaults", {}).keys() - optimizer.param_groups[0].keys():
                raise ConfigError(
                    "resume.load",
                    f"the checkpoint's optimizer is not {type(optimizer).__name__}: it has no {min(missing)}. "
                    "Keep the kind of optimizer, or use resume.load=weights.",
                )

    def start_afresh(self, names: Collection[str]) -> None:
        """Reset the named optimizers to how they were built, since what they have loaded came from another class."""
        for name in self.optimizers.keys() & names:
            for optimizer in with_inner({name: self.optimizers[name]}).values():
                own_table(optimizer, "state", dict).clear()
                own_table(optimizer, "state", dict).update(_entries_copied(self._states.get(id(optimizer), {})))
            optimizer = self.optimizers[name]
            for live, own in zip(optimizer.param_groups, chain(self._groups[name], repeat(None)), strict=False):
                for key in group_settings(live):
                    del live[key]
                live.update(copied(own or optimizer.defaults))

    def put_back(self, steps: Sequence[int]) -> None:
        """Return to the configured settings, and advance each fresh scheduler by its entry in ``steps``."""
        for _, live, own in self._pairs():
            live.pop("initial_lr", None)
            live.update(copied(own))
        for name, scheduler in self.schedulers.items():
            scheduler.load_state_dict(copied(self._schedules[name]))
        with warnings.catch_warnings(action="ignore"):  # torch's, of a schedule that steps without its optimizer
            for scheduler, count in zip(self.schedulers.values(), steps, strict=True):
                try:
                    for _ in range(count):
                        scheduler.step()
                except ValueError as error:
                    problem = f"the new {type(scheduler).__name__} ends before the checkpoint's step. Lengthen it."
                    raise ConfigError("resume.load", f"{problem} {error}") from None

    def put_back_only(self, keys: Collection[str]) -> None:
        """Return to the configured values of these optimizer settings, named as in ``described``."""
        for key, live, own in self._pairs():
            live.update({name: copied(value) for name, value in own.items() if f"{key}.{name}" in keys})

    def _pairs(self) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
        """Yield each parameter group's name, the live group, and its configured settings.

        Groups that training has added are skipped.
        """
        for name, optimizer in self.optimizers.items():
            for number, pair in enumerate(zip(optimizer.param_groups, self._groups[name], strict=False)):
                yield f"{name}.param_groups.{number}", *pair


def _entries_copied(state: dict[Any, Any]) -> dict[Any, Any]:
    return {key: copy(entry) for key, entry in state.items()}


def _as_configured(scheduler: Any, state: Any) -> Any:
    """Return the part of a scheduler's state that counts as its settings.

    For one of torch's own that is all of it. For any other it is only the constructor's arguments and ``base_lrs``,
    since the rest may hold a clock time.
    """
    if type(scheduler).__module__.startswith("torch.") or not isinstance(state, dict):
        return state
    arguments = {*inspect.signature(type(scheduler).__init__).parameters, "base_lrs"}
    return {name: value for name, value in state.items() if name in arguments}


def _rated(group: dict[str, Any]) -> dict[str, Any]:
    """Return a group's settings, with ``lr`` as it was configured and not as a scheduler has since set it."""
    settings = group_settings(group)
    rate = settings.pop("initial_lr", settings.get("lr"))
    return settings | {"lr": float(rate) if isinstance(rate, torch.Tensor) else rate}


def _changes(owner: str, configured: dict[str, Any], loaded: dict[str, Any]) -> Iterator[Replaced]:
    for name, value in configured.items():
        before, after = _as_setting(value), _as_setting(loaded.get(name))
        if None not in (before, after) and before != after:
            yield Replaced(owner, name, before, after)


def _plain_entries(prefix: str, entries: Any) -> dict[str, Any]:
    if (setting := _as_setting(entries)) is not None:
        return {prefix: setting}
    items = entries.items() if isinstance(entries, dict) else enumerate(entries) if isinstance(entries, list) else ()
    nested = (_plain_entries(f"{prefix}.{name}", value) for name, value in items if name not in _NOT_SETTINGS)
    return {key: value for found in nested for key, value in found.items()}


def _as_setting(value: Any) -> Any:
    """Return a number or a string as it is, a sequence of numbers as a list, and None for anything else."""
    if isinstance(value, list | tuple):
        return list(value) if all(isinstance(item, int | float) for item in value) else None
    return value if isinstance(value, int | float | str) else None
