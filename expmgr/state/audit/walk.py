"""Every value that can be reached from some objects, by path, without calling any code of theirs."""

import fnmatch
import io
import os
import re
import sys
import time
import warnings
from collections import UserDict, UserList
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from types import BuiltinFunctionType, FunctionType, GeneratorType, MethodType
from typing import Any, NamedTuple

import psutil
import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch.utils.data import DataLoader, IterableDataset

from expmgr.config.secrets import Secrets
from expmgr.state.audit.describe import INCIDENTAL, SEQUENCES, Describer, is_plain_key, keys_text
from expmgr.state.trees import address_of

MOST_PATHS = 50_000
_DEEPEST = 40
_LONGEST_KEY = 200

# Begins the text of a tensor that the checkpoint holds, and that is therefore not read.
HELD = "saved"
# Begins the text of a thing that is no state of training, such as an open file.
RESOURCE = INCIDENTAL + "a "
CLASS = INCIDENTAL + "class "

# What torch, Lightning and torchmetrics note for themselves, and set anew in each process.
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) | {
    *("_opt_called", "_step_count", "_get_lr_called_within_step", "_is_initial", "_zero_grad_profile_name"),
    *("_warned_capturable_if_run_uncaptured", "_flat_weights", "_flat_weight_refs", "_compiled_call_impl"),
    *(
        "_trainer",
        "trainer",
        "_current_fx_name",
        "_metric_attributes",
        "_param_requires_grad_state",
        "_hparams_initial",
    ),
    *("_device", "_dtype", "_device_mesh", "_compiler_ctx", "_restarting", "_forward_cache", "_computed", "_to_sync"),
}
# Their objects are services or handles, or have caches that come and go.
_NOT_STATE = re.compile(
    r"(torch\.(distributed|_\w+|cuda|jit|fx|profiler|utils\.(hooks|tensorboard))|expmgr\.(?!examples)"
    r"|(pytorch_)?lightning\w*\.(\w+\.)?(trainer|loggers|strategies|plugins|profilers|fabric$|core\.optimizer)"
    r"|mlflow|wandb|tensorboard\w*|rich|tqdm|matplotlib|pandas|pyarrow|fsspec|jsonargparse|psutil)(\W|$|(?<=\.))"
)
_CLOCK_NAME = re.compile(r"time|start|clock|tic|t0|last|beg[ia]n|stamp|since", re.IGNORECASE)
_PROCESS_AGE = time.time() - psutil.Process().create_time() + 1
_WALL_CLOCK_AT_START, _MONOTONIC_AT_START = time.time() - _PROCESS_AGE, time.monotonic() - _PROCESS_AGE


@dataclass(frozen=True)
class Rules:
    """What the audit leaves out: secrets, ``resume.unchecked`` paths, and settings that may change."""

    secrets: Secrets
    unchecked: tuple[str, ...] = ()  # patterns of paths
    settings: frozenset[str] = frozenset()  # names that the config says do not decide the result

    @cached_property
    def unchecked_pattern(self) -> re.Pattern[str] | None:
        return re.compile("|".join(map(fnmatch.translate, self.unchecked))) if self.unchecked else None


class Slot(NamedTuple):
    """An attribute: an object's ``vars``, or a module's table of buffers, and a name in it."""

    table: dict[str, Any]
    name: str


class Entry(NamedTuple):
    """One value that a walk has found: its text, and where it can be assigned."""

    text: str
    value: Any
    holder: Any  # the dict or list that it can be assigned in, or None
    key: Any
    slot: Slot | None  # the attribute that it is, or lies within
    role: str  # attribute, parameter, buffer, or non-persistent buffer
    unit: str  # the path of the module or root that it belongs to, which is restored whole or not at all


# A dict or list, the keys to visit, and whether it holds attributes (True), items (False) or copies of either (None).
Table = tuple[Any, list[Any], bool | None]


class Walk:
    """Owns the ``entries`` found in one pass over the roots, by path, with parents before their children."""

    def __init__(
        self,
        roots: Mapping[str, object],
        rules: Rules,
        *,
        held: Collection[str] = (),
        saved: Collection[Hashable] = (),
        metrics: Collection[int] = (),
    ) -> None:
        """Walk the roots, without reading what a checkpoint has anyway.

        That is: the tensors at ``held`` paths, the parameters and buffers at ``saved`` addresses, and the sums of the
        metrics whose ids are in ``metrics``.
        """
        self.entries: dict[str, Entry] = {}
        self.cut_short = False
        self._rules, self._held, self._saved, self._metrics = rules, held, saved, metrics
        self._describer, self._unchecked = Describer(), rules.unchecked_pattern
        self._seen: dict[int, object] = {}
        self._first_paths: dict[Hashable, str] = {}  # by address
        self._root_states = {id(root.state) for root in roots.values() if isinstance(root, torch.optim.Optimizer)}
        for name, root in roots.items():
            self._visit(name, root, None, name, None, name, 0)
        self.sampled = self._describer.sampled

    def _visit(self, path: str, value: Any, holder: Any, key: Any, slot: Slot | None, unit: str, depth: int) -> None:
        if len(self.entries) >= MOST_PATHS or depth > _DEEPEST:
            self.cut_short = True
            return
        if self._is_passed_over(path, key, value):
            return
        role, text = self._role(holder, key, unit), None
        if isinstance(value, torch.nn.Module):
            value, unit = dict(value._modules.items()).get("_orig_mod", value), path  # inside torch.compile's wrapper
        else:
            text = self._text(path, value, role)
        if text is not None:
            self.entries[path] = Entry(text, value, holder, key, slot, role, unit)
            return
        text, tables = self._open(value)
        self.entries[path] = Entry(text, value, holder, key, slot, role, unit)
        if tables and not isinstance(value, (dict, *SEQUENCES)):
            if id(value) in self._seen:
                return
            self._seen[id(value)] = value
        for table, names, is_attributes in tables:
            is_live = is_attributes or (is_attributes is False and (holder is not None or depth == 0))
            assignable = table if is_live and isinstance(table, dict | list) else None
            for position, name in enumerate(names):
                inner = Slot(table, name) if is_attributes else slot
                label = name if is_attributes else self._label(name, position)
                self._visit(f"{path}.{label}", table[name], assignable, name, inner, unit, depth + 1)

    def _text(self, path: str, value: Any, role: str) -> str | None:
        if isinstance(value, torch.Tensor) and (role != "attribute" or path in self._held):
            address = address_of(value)
            if path in self._held or address in self._saved:
                # A checkpoint has the values, but loading does not make two tensors share their memory again.
                first = self._first_paths.setdefault(address, path) if address else path
                return HELD if first == path else f"{HELD} with the memory of {first}"
        return self._describer.text(value)

    def _open(self, value: Any) -> tuple[str, list[Table]]:
        """The text of an object or container, and the tables of its contents to visit."""
        kind: type = getattr(type(value), "cls_to_become", None) or type(value)  # a lazy layer changes its class
        if isinstance(value, torch.nn.Module) and _holds_state(kind):
            return kind.__name__, self._tables_of_module(value)
        if isinstance(value, dict):
            return keys_text(value), [(value, [*value], False)]
        if isinstance(value, SEQUENCES):
            return f"{INCIDENTAL}list of {len(value)}", [(value, [*range(len(value))], False)]
        if isinstance(value, DictConfig | ListConfig):
            return kind.__name__, [_copied({"config": OmegaConf.to_container(value)})]
        if isinstance(value, type):
            return CLASS + value.__name__, []
        if isinstance(value, FunctionType | BuiltinFunctionType | MethodType):
            return f"{INCIDENTAL}{getattr(value, '__name__', 'function')}", []
        if isinstance(value, partial):
            return f"{INCIDENTAL}partial", [_copied({"func": value.func, "args": value.args, **value.keywords})]
        if isinstance(value, DataLoader):  # loaders and streams find their own place, and are checked by their batches
            return f"{INCIDENTAL}loader", [_copied({"dataset": value.dataset})]
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase | IterableDataset):
            return kind.__name__, [_copied(_place_of(value))]
        if isinstance(value, IterableDataset) or not _holds_state(kind):
            return RESOURCE + kind.__name__, []
        attributes = getattr(value, "__dict__", {})
        names = _own_names(attributes)
        tables: list[Table] = [(attributes, names, True)]
        if isinstance(value, torch.optim.Optimizer):
            names[:] = [n for n in names if n not in ("state", "defaults", "param_groups", "step") and "hooks" not in n]
            # One inside another, or on the model, is saved only if its owner sees to that.
            if (state := attributes.get("state")) and id(state) not in self._root_states:
                moments = [state.get(p) for group in value.param_groups for p in group["params"]]
                tables.append(_copied({"state": moments}))
        if slots := _slots(kind):
            tables.append(_copied({name: getattr(value, name) for name in slots if hasattr(value, name)}))
        return kind.__name__, tables

    def _tables_of_module(self, module: torch.nn.Module) -> list[Table]:
        # A weight that a hook derives anew in each forward pass, as that of spectral_norm does, is no state.
        elsewhere = {getattr(hook, "name", None) for hook in module._forward_pre_hooks.values()}
        if id(module) in self._metrics:
            elsewhere |= {*vars(module)["_defaults"], "_update_count"}
        registered = [
            (table, list(table), True) for table in (module._parameters, module._buffers, module._modules) if table
        ]
        return [(vars(module), [name for name in _own_names(vars(module)) if name not in elsewhere], True), *registered]

    def _is_passed_over(self, path: str, key: Any, value: Any) -> bool:
        if self._unchecked and self._unchecked.match(path):
            return True
        if isinstance(value, float) and value > _MONOTONIC_AT_START:  # a reading of a clock, in this process
            monotonic = value <= time.monotonic() and not value.is_integer() and _CLOCK_NAME.search(str(key))
            return bool(monotonic) or _WALL_CLOCK_AT_START <= value <= time.time()
        if isinstance(value, MethodType):  # Lightning's DDP leaves the module's own `forward` behind as an attribute
            return bool(getattr(value, "__name__", None) == key)
        if type(value) is int and "pid" in str(key).lower():
            return value == os.getpid()
        # A layer may be called `token`, and is no secret.
        may_be_secret = isinstance(key, str) and not isinstance(value, torch.Tensor | torch.nn.Module)
        return may_be_secret and _is_secret(self._rules.secrets, key, isinstance(value, str))

    def _role(self, holder: Any, key: Any, unit: str) -> str:
        owner = self.entries[unit].value if unit in self.entries else None
        if not isinstance(owner, torch.nn.Module):
            return "attribute"
        if holder is owner._buffers:
            return "non-persistent buffer" if key in owner._non_persistent_buffers_set else "buffer"
        return "parameter" if holder is owner._parameters else "attribute"

    def _label(self, key: Any, position: int) -> str:
        # Another process would not know an object, such as a parameter, or an object's id.
        if not is_plain_key(key) or (isinstance(key, int) and key >= 1 << 40) or len(text := str(key)) > _LONGEST_KEY:
            return f"#{position}"
        return text if isinstance(key, int) or text.isidentifier() else self._rules.secrets.mask_value(text)


def _own_names(attributes: Mapping[str, Any]) -> list[str]:
    return [name for name in attributes if name not in _BOOKKEEPING and not name.startswith("__")]


def _copied(table: dict[str, Any]) -> Table:
    return table, list(table), None


def _place_of(iterator: Any) -> dict[str, Any]:
    if isinstance(iterator, GeneratorType):
        return dict(iterator.gi_frame.f_locals) if iterator.gi_frame else {}
    if hasattr(iterator, "__dict__"):
        return dict(vars(iterator))
    with suppress(TypeError), warnings.catch_warnings(action="ignore"):  # built-ins show their position to pickle
        return {"place": list(iterator.__reduce__()[1:])}
    return {}


@cache
def _holds_state(kind: type) -> bool:
    if issubclass(kind, torch.nn.Module | torch.optim.Optimizer):
        return not issubclass(kind, torch.jit.ScriptModule | torch.nn.parallel.DistributedDataParallel)
    if kind.__name__ in ("SimpleNamespace", "Namespace") and "jsonargparse" not in kind.__module__:
        return True
    if kind in (UserDict, UserList):
        return True
    standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return not standard and not any(_NOT_STATE.match(base.__module__) for base in kind.__mro__)


@cache
def _slots(kind: type) -> list[str]:
    declared = (vars(base).get("__slots__", ()) for base in kind.__mro__)
    return [name for names in declared for name in ([names] if isinstance(names, str) else names) if name[:2] != "__"]


@cache
def _is_secret(secrets: Secrets, name: str, is_text: bool) -> bool:
    return secrets.hides_attribute(name, is_text=is_text)
