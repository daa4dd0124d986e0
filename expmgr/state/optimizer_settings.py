"""Optimizer and scheduler settings that differ between a checkpoint and the config, in a fork or an extended run."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from expmgr.errors import ConfigError
from expmgr.state.rollback import group_settings


class Replaced(NamedTuple):
    """One configured setting that loading a checkpoint has overwritten."""

    owner: str  # optimizer or scheduler
    name: str
    configured: Any
    loaded: Any


class ConfiguredSettings:
    """The optimizers' settings and the schedules as the config built them. Make it before a checkpoint is loaded."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer], schedulers: Sequence[Any]) -> None:
        self.optimizers, self.schedulers = list(optimizers), list(schedulers)
        self._groups = [[copy.deepcopy(group_settings(group)) for group in o.param_groups] for o in optimizers]
        self._schedules = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]

    @property
    def has_the_same_groups(self) -> bool:
        return [len(groups) for groups in self._groups] == [len(o.param_groups) for o in self.optimizers]

    def replaced(self) -> list[Replaced]:
        """The settings that loading has changed. For a scheduler they include its progress."""
        found = [each for live, own in self._pairs() for each in _changes("optimizer", _rated(own), _rated(live))]
        for scheduler, fresh in zip(self.schedulers, self._schedules, strict=True):
            found += _changes("scheduler", fresh, scheduler.state_dict())
        return found

    def check_kind(self) -> None:
        """Raise if the checkpoint came from another kind of optimizer, which shows in a missing setting."""
        for optimizer in self.optimizers:
            if missing := optimizer.defaults.keys() - optimizer.param_groups[0].keys():
                raise ConfigError(
                    "resume.load",
                    f"the checkpoint's optimizer is no {type(optimizer).__name__}: it has no {min(missing)}. "
                    "Keep the kind of optimizer, or use resume.load=weights.",
                )

    def put_back(self, steps: Sequence[int]) -> None:
        """Return to the config's settings, and advance each fresh scheduler by its entry in ``steps``."""
        for live, own in self._pairs():
            live.pop("initial_lr", None)
            live.update(copy.deepcopy(own))
        for scheduler, fresh in zip(self.schedulers, self._schedules, strict=True):
            scheduler.load_state_dict(copy.deepcopy(fresh))
        with warnings.catch_warnings(action="ignore"):  # torch's, of a schedule that steps without its optimizer
            for scheduler, count in zip(self.schedulers, steps, strict=True):
                try:
                    for _ in range(count):
                        scheduler.step()
                except ValueError as error:
                    problem = f"the new {type(scheduler).__name__} ends before the checkpoint's step. Lengthen it."
                    raise ConfigError("resume.load", f"{problem} {error}") from None

    def _pairs(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Each live group with its configured settings. One that training has added has none."""
        for optimizer, groups in zip(self.optimizers, self._groups, strict=True):
            yield from zip(optimizer.param_groups, groups, strict=False)


def _rated(group: dict[str, Any]) -> dict[str, Any]:
    """A group's settings, with ``lr`` as it was configured and not as a scheduler has since set it."""
    settings = group_settings(group)
    rate = settings.pop("initial_lr", settings.get("lr"))
    return settings | {"lr": float(rate) if isinstance(rate, torch.Tensor) else rate}


def _changes(owner: str, configured: dict[str, Any], loaded: dict[str, Any]) -> Iterator[Replaced]:
    for name, value in configured.items():
        before, after = _plain(value), _plain(loaded.get(name))
        if None not in (before, after) and before != after:
            yield Replaced(owner, name, before, after)


def _plain(value: Any) -> Any:
    """A number, a text or a list of those, and else None."""
    if isinstance(value, list | tuple):
        return list(value) if all(isinstance(item, int | float) for item in value) else None
    return value if isinstance(value, int | float | str) else None
