"""Finds every value that can be reached from some objects, by path, without calling any code of theirs."""

import fnmatch
import io
import re
import sys
from collections import Counter, UserDict, UserList
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch.nn.utils.prune import BasePruningMethod
from torch.utils.data import DataLoader, IterableDataset

from expmgr.config.secrets import Secrets
from expmgr.interpreter.iterators import place_of
from expmgr.objects import Slots, attributes_of, slot_names
from expmgr.state.audit import code_state
from expmgr.state.audit.code_state import CodeState
from expmgr.state.audit.describe import INCIDENTAL, SEQUENCES, Describer, is_a_table, is_plain_key, keys_text
from expmgr.state.credentials import is_secret
from expmgr.state.optimizers import with_inner
from expmgr.state.trees import address_of, is_plain

MOST_PATHS = 50_000  # in one layer or other root, so that neither a large model nor one large object hides the rest
DEEPEST = 40
_LONGEST_KEY = 200

# Begins the fingerprint of a tensor that the checkpoint holds, and that is therefore not read.
HELD = "saved"
# Begins the fingerprint of a thing that is no state of training, such as an open file.
RESOURCE = INCIDENTAL + "a "
SECRET = RESOURCE + "secret"
LOADED = RESOURCE + "part of the data"
CLASS = INCIDENTAL + "class "
# Ends the path at which the hooks of a module and of its parameters are counted.
HOOKS = ".(hooks)"
ABSENT = INCIDENTAL + "absent"
# A front end gives the roots that hold data these names, or names below them.
DATA_ROOTS = ("datasets", "datamodule")

# What torch, torchmetrics and ZeRO 3 note for themselves, and set anew in each process.
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) | {
    *("_opt_called", "_step_count", "_get_lr_called_within_step", "_is_initial", "_zero_grad_profile_name"),
    *("_warned_capturable_if_run_uncaptured", "_flat_weights", "_flat_weight_refs", "_compiled_call_impl"),
    *("_device", "_dtype", "_forward_cache", "_computed", "_to_sync"),
    *("_external_params", "_original_parameters", "ds_grads_remaining", "applied_pre_backward_ref_cnt"),
    *("ds_recompute_parameters", "ds_inflight_param_registry"),
}
# The objects of these modules are services or handles, or have caches that come and go.
_SERVICES = (
    r"torch\.(distributed(?!\.(algorithms|optim))|_\w+|cuda|jit|fx|profiler|utils\.(hooks|tensorboard))"
    r"|expmgr\.(?!examples)|mlflow|wandb|tensorboard\w*|rich|tqdm|matplotlib|pandas|pyarrow|fsspec|jsonargparse|psutil"
)


@dataclass(frozen=True)
class Rules:
    """Says what the audit leaves out."""

    secrets: Secrets
    unchecked: tuple[str, ...] = ()  # patterns of paths
    bookkeeping: frozenset[str] = frozenset()  # attributes that the framework keeps for itself
    services: str | None = None  # a pattern of the framework's modules whose objects are no state of training
    loaded: Collection[tuple[type, str]] = ()  # attributes that datasets have been seen to fill as they are read
    saves_itself: Callable[[object], bool] = lambda _: False
    variables: str | None = None  # the root that holds a script's variables, where a missing one raises when it is used
    is_data: Callable[[object], bool] = lambda _: False  # among those variables
    is_a_variable: Callable[[FunctionType, str], bool] = lambda *_: False  # of those, as a function sees it
    block: CodeType | None = None  # the code that they belong to
    trusts_pickles: bool = False

    def variable_of(self, path: str) -> str | None:
        """Return the path of the script's variable in which this path lies, if it lies in one."""
        root, _, rest = path.partition(".")
        return f"{root}.{rest.partition('.')[0]}" if rest and root == self.variables else None

    def is_unchecked(self, path: str) -> bool:
        return bool(self.unchecked and self._unchecked_pattern.match(path))

    @cached_property
    def _unchecked_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(fnmatch.translate, self.unchecked)))


class Slot(NamedTuple):
    """Locates an attribute by a table, such as an object's ``vars`` or a module's buffers, and a name in it."""

    table: MutableMapping[str, Any]
    name: str


class Entry(NamedTuple):
    """Describes one value that a walk has found: its fingerprint, and where it can be assigned."""

    text: str
    value: Any
    holder: Any  # the dict or list that it can be assigned in, or None
    key: Any
    slot: Slot | None  # the attribute that it is, or lies within
    role: str  # attribute, module, parameter, buffer, or non-persistent buffer
    unit: str  # the path of the module or root that it belongs to, which is restored whole or not at all


# A dict or list, the keys to visit, and whether it holds attributes (True), items (False) or copies of either (None).
Table = tuple[Any, list[Any], bool | None]


class _Objects:
    """Presents the objects in one parameter's optimizer state as attributes. Its tensors are saved separately."""

    def __init__(self, entry: dict[str, Any]) -> None:
        self.__dict__ = entry


class Walk:
    """Collects the ``entries`` found in one pass over the roots, by path, with parents before their children."""

    def __init__(
        self,
        roots: Mapping[str, object],
        rules: Rules,
        *,
        held: Collection[str] = (),
        saved: Collection[Hashable] = (),
        metrics: Collection[int] = (),
        samples_weights: bool = False,
        samples_arrays: bool = False,
    ) -> None:
        """Walk the roots, without reading what a checkpoint has anyway.

        That is: the tensors at ``held`` paths, the parameters and buffers at ``saved`` addresses, and the sums of the
        metrics whose ids are in ``metrics``.
        """
        self.entries: dict[str, Entry] = {}
        self.cut_at: str | None = None  # the first path that was past the bounds
        self._visits = Counter[str]()  # by layer or root
        self._rules, self._held, self._saved, self._metrics = rules, held, saved, metrics
        self._describer, self._samples_weights = Describer(samples=samples_arrays), samples_weights
        self.too_large: list[str] = []  # the paths of arrays that were only sampled
        self._seen: dict[int, object] = {}
        self._first_paths: dict[Hashable, str] = {}  # by address
        optimizers = {name: root for name, root in roots.items() if isinstance(root, torch.optim.Optimizer)}
        self._saved_optimizers = set(map(id, with_inner(optimizers).values()))
        self._outer_optimizers = set(map(id, optimizers.values()))
        self._code = CodeState(rules.is_a_variable, rules.block)
        for name, root in roots.items():
            self._visit(name, root, None, name, None, name, 0)
        for path, variable in self._code.variables() if code_state.ROOT in roots else ():
            name, slot = variable.name, Slot(variable, variable.name)
            if name in variable:
                self._visit(path, variable[name], variable, name, slot, path, 1)
            elif not rules.is_unchecked(path):
                self.entries[path] = Entry(ABSENT, None, variable, name, slot, "attribute", path)

    @property
    def cut_short(self) -> bool:
        return self.cut_at is not None

    def _visit(self, path: str, value: Any, holder: Any, key: Any, slot: Slot | None, unit: str, depth: int) -> None:
        self._visits[unit] += 1
        if self._visits[unit] > MOST_PATHS or depth > DEEPEST:
            self.cut_at = self.cut_at or path
            return
        # DDP under Lightning leaves a module's own `forward` behind as an attribute.
        if self._rules.is_unchecked(path) or (isinstance(value, MethodType) and getattr(value, "__name__", "") == key):
            return
        role, text, tables = self._role(holder, key, unit), None, list[Table]()
        if is_secret(key.rpartition(":")[2] if isinstance(key, str) else key, value, self._rules.secrets):
            text = SECRET
        elif self._rules.variable_of(path) and self._rules.is_data(value):
            text = LOADED
        elif isinstance(value, torch.nn.Module):
            value, unit = _inside_wrappers(value), path
        else:
            too_large, text = self._describer.too_large, self._text(path, value, role)
            if self._describer.too_large > too_large and not (is_a_table(value) and path.startswith(DATA_ROOTS)):
                self.too_large.append(path)
        if text is None:
            if not path.startswith(DATA_ROOTS[0]):
                self._code.note(value)
            # An object's `__dict__` that code holds by itself has been read as that object.
            is_read = type(value) is dict and id(value) in self._seen
            text, tables = (f"{INCIDENTAL}attributes", []) if is_read else self._open(value)
        self.entries[path] = Entry(text, value, holder, key, slot, role, unit)
        if not tables or id(value) in self._seen:
            return
        if not isinstance(value, (dict, *SEQUENCES)):
            self._seen[id(value)] = value
            self._seen |= {id(table): table for table, _, is_attributes in tables if is_attributes}
        for table, names, is_attributes in tables:
            is_live = is_attributes or (is_attributes is False and (holder is not None or depth == 0))
            assignable = table if is_live and isinstance(table, dict | list | Slots) else None
            for position, name in enumerate(names):
                inner = Slot(table, name) if is_attributes else slot
                label = name if is_attributes else self._label(name, position)
                if is_attributes and (type(value), name) in self._rules.loaded:
                    self.entries[f"{path}.{label}"] = Entry(LOADED, None, None, name, None, "attribute", unit)
                else:
                    self._visit(f"{path}.{label}", table[name], assignable, name, inner, unit, depth + 1)

    def _text(self, path: str, value: Any, role: str) -> str | None:
        if role == "parameter" and (hasattr(value, "_fsdp_flattened") or hasattr(value, "ds_id")):
            return HELD  # a checkpoint has the shards of FSDP1 and DeepSpeed in another form
        if isinstance(value, torch.Tensor) and (role != "attribute" or path in self._held):
            address = address_of(value)
            if path in self._held or address in self._saved:
                # A checkpoint has the values, but loading does not make two tensors share their memory again.
                first = self._first_paths.setdefault(address, path) if address else path
                return HELD if first == path else f"{HELD} with the memory of {first}"
            if self._samples_weights and role in ("parameter", "buffer"):
                return self._describer.tensor(value, whole=False)
        if isinstance(value, str) and self._rules.secrets.is_credential(value):
            return SECRET
        return self._describer.text(value)

    def _open(self, value: Any) -> tuple[str, list[Table]]:
        """Return the fingerprint of an object or a container, and the tables of its contents that are to be visited."""
        kind: type = getattr(type(value), "cls_to_become", None) or type(value)  # a lazy layer changes its class
        if isinstance(value, torch.nn.Module) and _holds_state(kind, self._rules.services):
            return kind.__name__, self._tables_of_module(value)
        if isinstance(value, dict):
            return keys_text(value), [(value, [*value], False)]
        if isinstance(value, SEQUENCES):
            return f"{INCIDENTAL}list of {len(value)}", [(value, [*range(len(value))], False)]
        if isinstance(value, DictConfig | ListConfig):
            return kind.__name__, [_copied({"config": OmegaConf.to_container(value)})]
        if isinstance(value, ModuleType):
            return f"{RESOURCE}module", []
        if isinstance(value, type):
            return CLASS + value.__name__, []
        if isinstance(value, FunctionType | BuiltinFunctionType | MethodType):
            return f"{INCIDENTAL}{getattr(value, '__name__', 'function')}", []
        if isinstance(value, partial):
            return f"{INCIDENTAL}partial", [_copied({"func": value.func, "args": value.args, **value.keywords})]
        if isinstance(value, DataLoader):  # loaders and streams restore their own position, checked by their batches
            return f"{INCIDENTAL}loader", [_copied({"dataset": value.dataset})]
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase | IterableDataset):
            return kind.__name__, [_copied(place_of(value))]
        if isinstance(value, _Objects):
            return f"{INCIDENTAL}state", [(vars(value), [k for k, v in vars(value).items() if not is_plain(v)], True)]
        if isinstance(value, IterableDataset) or not _holds_state(kind, self._rules.services):
            return RESOURCE + kind.__name__, []
        attributes = attributes_of(value)
        names = self._own_names(attributes)
        tables: list[Table] = [(attributes, names, True)]
        if isinstance(value, torch.optim.Optimizer):
            torchs = ("state", "defaults", "param_groups", "step")
            names[:] = [name for name in names if name not in torchs and not name.startswith("_optimizer_")]
            if (state := attributes.get("state")) and id(value) not in self._saved_optimizers:
                moments = [state.get(p) for group in value.param_groups for p in group["params"]]
                tables.append(_copied({"state": moments}))
            elif state and id(value) not in self._outer_optimizers:  # whose `state_dict` has their objects
                entries = enumerate(state.get(p) for group in value.param_groups for p in group["params"])
                tables.append(_copied({f"state#{n}": _Objects(each) for n, each in entries if type(each) is dict}))
        if slot_names(kind):
            tables.append((slots := Slots(value), list(slots), True))
        return kind.__name__, tables

    def _tables_of_module(self, module: torch.nn.Module) -> list[Table]:
        # A weight that a hook derives anew in each forward pass, as that of spectral_norm does, is no state.
        elsewhere = {getattr(hook, "name", None) for hook in module._forward_pre_hooks.values()}
        views = ((name, each._base) for name, each in vars(module).items() if isinstance(each, torch.Tensor))
        elsewhere |= {name for name, base in views if hasattr(base, "_is_flat_param")}  # as FSDP1 does
        if id(module) in self._metrics:
            elsewhere |= {*vars(module)["_defaults"], "_update_count"}
        for hook in (hooks := _hooks_of(module)):
            self._code.note(hook)
        for parameter in module._parameters.values():
            for hook in (getattr(parameter, "_post_accumulate_grad_hooks", None) or {}).values():
                if _holds_state_in(_module_of(hook), self._rules.services):
                    self._code.note_stepping_hook(hook)
        tables: list[Table] = [(vars(module), [n for n in self._own_names(vars(module)) if n not in elsewhere], True)]
        tables += [(each, list(each), True) for each in (module._parameters, module._buffers, module._modules) if each]
        # Not counted: pruning's hooks, which a resume puts back, and the framework's, which it may add in every step.
        count = len(hooks) - sum(isinstance(hook, BasePruningMethod) for hook in module._forward_pre_hooks.values())
        if services := self._rules.services:
            count -= sum(bool(re.match(services, _module_of(hook))) for hook in module._forward_hooks.values())
        return [*tables, _copied({HOOKS[1:]: count})] if count else tables

    def _own_names(self, attributes: Mapping[str, Any]) -> list[str]:
        theirs = self._rules.bookkeeping
        return [name for name in attributes if not (name in _BOOKKEEPING or name in theirs or name.startswith("__"))]

    def _role(self, holder: Any, key: Any, unit: str) -> str:
        owner = self.entries[unit].value if unit in self.entries else None
        if not isinstance(owner, torch.nn.Module):
            return "attribute"
        if holder is owner._buffers:
            return "non-persistent buffer" if key in owner._non_persistent_buffers_set else "buffer"
        return "parameter" if holder is owner._parameters else "module" if holder is owner._modules else "attribute"

    def _label(self, key: Any, position: int) -> str:
        # Another process would not know an object, such as a parameter, or an object's id.
        if not is_plain_key(key) or (isinstance(key, int) and key >= 1 << 40) or len(text := str(key)) > _LONGEST_KEY:
            return f"#{position}"
        return f"#{position}" if isinstance(key, str) and self._rules.secrets.is_credential(text) else text.lstrip(".")


def is_a_service(item: object, rules: Rules) -> bool:
    """Tell whether an object is a handle of this process, such as a logger, by the package of its class."""
    kind: type = type(item)
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return not (is_standard or kind.__module__.startswith(("pandas", "pyarrow")) or _holds_state(kind, rules.services))


def _inside_wrappers(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module inside the wrappers of torch.compile and FSDP1, whose own attributes are not training state."""
    children = dict(module._modules.items())
    inner = children.get("_orig_mod", children.get("_fsdp_wrapped_module"))
    return module if inner is None else _inside_wrappers(inner)


def _hooks_of(module: torch.nn.Module) -> list[object]:
    tables = [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks]
    for parameter in module._parameters.values():
        if type(parameter) is torch.nn.Parameter:
            tables += (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)  # type: ignore[arg-type]
    return [hook for table in tables if table for hook in table.values()]


def _module_of(hook: object) -> str:
    return str(getattr(hook, "__module__", ""))


def _copied(table: dict[str, Any]) -> Table:
    return table, list(table), None


@cache
def _holds_state(kind: type, services: str | None) -> bool:
    if issubclass(kind, torch.nn.Module | torch.optim.Optimizer):
        return not issubclass(kind, torch.jit.ScriptModule | torch.nn.parallel.DistributedDataParallel)
    if kind.__name__ in ("SimpleNamespace", "Namespace") and "jsonargparse" not in kind.__module__:
        return True
    if kind in (UserDict, UserList):
        return True
    standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return not standard and all(_holds_state_in(base.__module__, services) for base in kind.__mro__)


@cache
def _holds_state_in(module: str, services: str | None) -> bool:
    return not re.match(rf"({'|'.join(filter(None, (_SERVICES, services)))})(\W|$|(?<=\.))", module)
