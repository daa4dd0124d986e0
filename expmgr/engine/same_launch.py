"""Describes what a launch has built, and chooses the run that it belongs to."""

import inspect
import logging
import math
import os
import socket
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from expmgr.config.overrides import line_with
from expmgr.data.digests import data_differences, describe_data
from expmgr.errors import MismatchError
from expmgr.objects import attributes_of
from expmgr.runs.folder import RunFolder
from expmgr.runs.format.records import Owner
from expmgr.runs.identity import launches, resolution
from expmgr.runs.identity.launches import Launch
from expmgr.runs.identity.provenance import rounding_changes
from expmgr.runs.identity.spec import RunSpec
from expmgr.runs.identity.training_code import TrainingCode
from expmgr.state.training import Training

log = logging.getLogger(__name__)

_MOST_NAMED = 4
# As in the identity, these may change, since batches are seeded one by one.
_LOADER_OPTIONS = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory")
_A_MONTH = 31 * 86400


class LaunchDescriber:
    """Describes a training as it was built. Make it before anything is loaded."""

    def __init__(self, training: Training, spec: RunSpec) -> None:
        self._training, self._spec = training, spec
        self._ignored = {*_LOADER_OPTIONS, *(key.rpartition(".")[2] for key in spec.settings.run.ignore)}
        code = TrainingCode(training.sources(), training.block, training.is_training_code)
        variables = code.variables
        self._code = code.digests
        # A script's own loop reads its data through variables, and says so only once it trains.
        self._data = {name: value for name, value in variables.items() if training.block and _is_data(value)}
        owners = {**training.index.modules, **training.configured()}
        self._arguments = {name or "model": self._described(item) for name, item in owners.items()}
        numbers = {name: value for name, value in variables.items() if isinstance(value, float)}
        self._arguments |= self._settings_among({**numbers, **training.arguments()})

    def launch(self, settings: Mapping[str, Any], fit: int) -> Launch:
        """Describe all but the data. ``fit`` counts the other models that this process has trained under this name."""
        arguments = self._arguments | {"the number of earlier fits with other first weights": str(fit)}
        return Launch({key: value for key, value in settings.items() if not _is_a_time(value)}, arguments, self._code)

    def with_data(self, launch: Launch) -> Launch:
        if (given := self._training.data()) is None:
            return launch
        data = {**given, **self._data}
        datasets = {name: item.dataset for name, item in data.items() if isinstance(item, DataLoader)}
        arguments = launch.arguments | {f"{name}.dataset": self._described(item) for name, item in datasets.items()}
        return replace(launch, arguments=arguments, data={name: describe_data(item) for name, item in data.items()})

    def data_ids(self) -> list[int]:
        """Return what tells whether another fit in this process is given the very same data."""
        given = {**(self._training.data() or {}), **self._data}
        return [id(getattr(item, "dataset", item)) for item in given.values()]

    def _described(self, item: object) -> str:
        """Write an object as a call, with the constructor's arguments that it keeps under their own names."""
        kind: type = type(item)
        kept = attributes_of(item)
        arguments = self._settings_among({name: kept[name] for name in _parameters_of(kind) if name in kept})
        return f"{kind.__name__}({', '.join(f'{name}={text}' for name, text in arguments.items())})"

    def _settings_among(self, values: Mapping[str, Any]) -> dict[str, str]:
        wanted = ((name, value) for name, value in values.items() if name.rpartition(".")[2] not in self._ignored)
        return {name: repr(value) for name, value in wanted if self._is_a_setting(value)}

    def _is_a_setting(self, value: Any) -> bool:
        """Tell a number or a word from what each launch gets anew: a time, a path, a host, a device or a token."""
        if isinstance(value, list | tuple):
            return len(value) <= 16 and all(map(self._is_a_setting, value))
        if isinstance(value, str):
            is_a_place = value in ("cpu", "cuda", "mps", "xpu", socket.gethostname())
            return self._spec.secrets.is_a_word(value.lower()) and not is_a_place
        return type(value) in (bool, int, float) and not _is_a_time(value) and value != os.getpid()


def edited_settings(then: Launch, now: Launch, loaded: Mapping[str, Any] | None = None) -> dict[str, str]:
    """Describe each optimizer or scheduler setting that differs, by its name.

    A script may build a resumed optimizer with the ``loaded`` value, which is no edit.
    """
    numbers = {key: value for key, value in (loaded or {}).items() if not isinstance(value, str)}
    common = ((key, was, now.settings[key]) for key, was in then.settings.items() if key in now.settings)
    edits = (
        (key, was, new) for key, was, new in common if not (_is_close(new, was) or _is_close(new, numbers.get(key)))
    )
    return {key: f"{key}: {was} -> {new}" for key, was, new in edits}


def is_in_doubt(spec: RunSpec, run: RunFolder | None) -> bool:
    """Tell whether the run cannot be chosen until the optimizers and the data have been built."""
    may_be_left = run and (resolution.is_finished(spec, run) or spec.settings.resume.on_mismatch == "new")
    return bool((run and may_be_left and run.lineage) or launches.runs_beside(spec))


def choose_run(spec: RunSpec, named: RunFolder | None, launch: Launch, owner: Owner) -> str:
    """Return the id of the run that this launch goes on with, finds finished, or starts. ``named`` is the config's."""
    policy, beside = spec.settings.resume.on_mismatch, launches.runs_beside(spec)
    found = {run.id: _Comparison(spec, run, launch, owner) for run in filter(None, (named, *beside)) if run.lineage}
    for run_id, each in found.items():
        if not each.differences:
            return run_id
    for run_id, each in found.items():
        if not (each.is_finished or each.serious or policy == "new"):  # its proof judges the rest
            return run_id
    first = found.get(spec.id)
    if first is None or not (first.is_finished or policy == "new"):
        return spec.id
    listed = "; ".join(first.differences[:_MOST_NAMED]) + ("; and more" if first.differences[_MOST_NAMED:] else "")
    state = "has finished" if first.is_finished else "is unfinished"
    summary = f"Run {spec.label} {state}, and this launch is not the same: {listed}."
    if policy == "warn":
        log.warning("%s", summary)
        return spec.id
    load_it = f"{line_with('resume.on_mismatch=warn')}  to load that run all the same"
    if spec.settings.run.id and policy != "new":
        start_anew = f"{line_with('resume.on_mismatch=new')}   to start a new run beside it"
        ways_on = f"Choose another run.id, or put one of these before the command:\n  {load_it}\n  {start_anew}"
        raise MismatchError(f"{summary}\n{ways_on}")
    log.warning("%s So a new run starts beside it. Use %s.", summary, " ".join(load_it.split()))
    return launches.id_beside(spec, launch, beside)


class _Comparison:
    """Lists how a launch differs from the one that a run was last trained with."""

    def __init__(self, spec: RunSpec, run: RunFolder, now: Launch, owner: Owner) -> None:
        self.is_finished, then = resolution.is_finished(spec, run), launches.read_launch(run)
        self.serious: list[str] = []  # no resume would pass with these
        if spec.settings.resume.on_mismatch == "new" and not self.is_finished and launches.was_refused(run):
            self.serious.append("its resume was refused")
        self.differences = self.serious
        # A block that is given no optimizer only wants the trained model.
        if then is None or (then.settings and not now.settings) or resolution.changes_from(spec, run):
            return
        rounds = any(change for files in run.files for change in rounding_changes(files.owner, owner))
        self.serious += [*edited_settings(then, now).values(), *_data_changes(then, now, rounds=rounds)]
        edits = sorted(name for name in then.code.keys() | now.code.keys() if then.code.get(name) != now.code.get(name))
        self.differences = [*self.serious, *_argument_changes(then, now)]
        if edits:
            self.differences.append(f"the code of {', '.join(edits[:_MOST_NAMED])} has changed")


def _data_changes(then: Launch, now: Launch, *, rounds: bool) -> Iterator[str]:
    for name in sorted((then.data or {}).keys() & (now.data or {}).keys()):
        assert then.data and now.data
        with suppress(KeyError, TypeError, IndexError):  # a damaged record tells nothing
            for what in data_differences(then.data[name], now.data[name], rounds=rounds):
                yield f"{name} has other data" if what == "content" else f"{name}'s {what}"


def _argument_changes(then: Launch, now: Launch) -> Iterator[str]:
    unknown: Collection[str] = () if then.data is not None else [n for n in now.arguments if n.endswith(".dataset")]
    for name in dict.fromkeys([*then.arguments, *now.arguments]):
        was, found = then.arguments.get(name, "none"), now.arguments.get(name, "none")
        if was != found and name not in unknown:
            yield f"{name}: {was} -> {found}"


def _is_close(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_close, one, other))
    if isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-9) or (math.isnan(one) and math.isnan(other))
    return bool(one == other)


def _is_a_time(value: Any) -> bool:
    """Tell whether a number is near the reading of a clock, as a start time or a deadline is."""
    if not isinstance(value, int | float):
        return False
    is_monotonic = isinstance(value, float) and len(repr(value)) > 10 and value > time.monotonic() / 2
    return abs(value - time.time()) < _A_MONTH or is_monotonic


def _is_data(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return not value.requires_grad
    return isinstance(value, DataLoader | Dataset | np.ndarray)


@cache
def _parameters_of(kind: type) -> list[str]:
    with suppress(TypeError, ValueError):
        return list(inspect.signature(kind.__init__).parameters)  # type: ignore[misc]
    return []
