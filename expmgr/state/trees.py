"""Walks over, copies and compares the nested dicts, lists and tensors that checkpoints are made of."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch.nn.parameter import is_lazy

_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
_CONTAINERS = frozenset({dict, list, tuple, OrderedDict, Counter})
_LARGE = 1 << 14
_MULTIPLIED_EXACTLY = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32)

Tree = dict[str, Any]
Copy = Callable[[Any], Any]  # of one leaf


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild the containers, applying ``change`` to every leaf that is not a plain number, string or None."""
    kind = type(tree)
    if kind in _ATOMS:
        return tree
    if kind is dict:
        return {key: item if type(item) in _ATOMS else map_leaves(item, change) for key, item in tree.items()}
    if kind is list or kind is tuple:
        return kind([item if type(item) in _ATOMS else map_leaves(item, change) for item in tree])
    if kind is OrderedDict or kind is Counter:
        rebuilt: Any = kind()
        vars(rebuilt).update(vars(tree))  # a state dict carries its modules' versions as an attribute
        for key, value in tree.items():
            rebuilt[key] = map_leaves(value, change)
        return rebuilt
    return change(tree)


def leaves_by_path(tree: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """Return the leaves that ``map_leaves`` would visit, by the keys and indices that lead to them."""
    if type(tree) in _ATOMS:
        return {}
    if type(tree) not in _CONTAINERS:
        return {path: tree}
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {found: leaf for key, child in children for found, leaf in leaves_by_path(child, (*path, key)).items()}


def dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def replace_leaves(tree: Any, leaves: Mapping[tuple[Any, ...], Any]) -> Any:
    """Return a copy of the containers, with the values at these paths replaced."""
    by_first: dict[Any, dict[tuple[Any, ...], Any]] = {}
    for path, leaf in leaves.items():
        if not path:
            return leaf
        by_first.setdefault(path[0], {})[path[1:]] = leaf
    rebuilt = list(tree) if type(tree) is tuple else copy.copy(tree)
    for key, below in by_first.items():
        rebuilt[key] = below[()] if () in below else replace_leaves(tree[key], below)  # which may add an entry
    return tuple(rebuilt) if type(tree) is tuple else rebuilt


def update_in_place(live: Any, saved: Any) -> Any:
    """Make ``live`` equal to ``saved`` and return it, keeping its dicts and lists, which other code may hold too."""
    if type(live) is not type(saved) or not isinstance(live, dict | list):
        return saved
    if isinstance(live, list):
        live[:] = saved
    else:
        merged = {key: update_in_place(live.get(key), value) for key, value in saved.items()}
        live.clear()
        live.update(merged)
    return live


def copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and not is_lazy(leaf):
        return leaf.detach().clone()
    try:
        return copy.deepcopy(leaf)
    except RuntimeError:
        with _CopyingResults():
            return copy.deepcopy(leaf)


class _CopyingResults(torch.overrides.TorchFunctionMode):
    """Lets ``deepcopy`` copy non-leaf tensors, which torch refuses and an object in a state may well hold."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def copied(tree: Any) -> Any:
    return map_leaves(tree, copy_leaf)


def copy_together(tensors: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Copy the tensors in one operation per dtype and device kind, and return the copies by their originals' ids.

    On a GPU each operation is a kernel launch.
    """
    kinds = defaultdict[object, list[torch.Tensor]](list)
    copies = {}
    for key, tensor in {id(tensor): tensor for tensor in tensors}.items():
        if type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_quantized:
            kinds[tensor.dtype, tensor.is_cpu].append(tensor)
        else:
            copies[key] = copy_leaf(tensor)
    with torch.no_grad():
        for alike in kinds.values():
            copies.update(zip(map(id, alike), _clone_all(alike), strict=True))
    return copies


def _clone_all(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Clone tensors of one dtype and device, in one kernel launch where torch allows it."""
    if hasattr(torch, "_foreach_clone"):
        return list(torch._foreach_clone(tensors))
    if tensors[0].dtype in _MULTIPLIED_EXACTLY:
        return list(torch._foreach_mul(tensors, True))
    return [tensor.clone() for tensor in tensors]


class LazyCopier:
    """Keeps the last copy of each large tensor, and copies it again only once it has changed."""

    def __init__(self) -> None:
        self._last: dict[Any, tuple[torch.Tensor, int, torch.Tensor]] = {}

    def copy(self, key: Any, value: Any, copy_small: Copy) -> Any:
        if not isinstance(value, torch.Tensor) or value.is_inference() or value.numel() < _LARGE:
            return map_leaves(value, copy_small)
        last = self._last.get(key)
        if last is None or last[0] is not value or last[1] != value._version:
            last = self._last[key] = value, value._version, copy_leaf(value)
        return last[2]


def to_device(tree: Any, device: torch.device | str) -> Any:
    """Copy a tree's tensors to a device. A tensor that occurs twice is copied once."""
    copies = {id(tensor): tensor.detach().to(device, copy=True) for tensor in tensors_in(tree)}
    return map_leaves(tree, lambda leaf: copies.get(id(leaf), leaf))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    leaves: list[Any] = []
    map_leaves(tree, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not is_lazy(leaf)]


def address_of(tensor: torch.Tensor) -> Hashable | None:
    """Return a key that is equal for two views of the same values, or None if the tensor has no memory of its own."""
    try:
        values = tensor if type(tensor) in (torch.Tensor, torch.nn.Parameter) else local_part(tensor)
        return (pointer, values.dtype, values.shape, values.stride()) if (pointer := values.data_ptr()) else None
    except (RuntimeError, ValueError):
        return None


def paths_off_the_cpu(tree: Any) -> list[tuple[Any, ...]]:
    return [path for path, leaf in leaves_by_path(tree).items() if torch.is_tensor(leaf) and not leaf.is_cpu]


def back_on_device(tree: Any, paths: Collection[tuple[Any, ...]], device: torch.device) -> Any:
    """Move the tensors that ``paths_off_the_cpu`` listed at the save to this rank's device, in a copy of the tree."""
    leaves = leaves_by_path(tree) if paths else {}
    moved = {id(leaves[path]): leaves[path] for path in paths if path in leaves}
    moved = {key: tensor.to(device) for key, tensor in moved.items()}
    return replace_leaves(tree, {path: moved[id(leaves[path])] for path in paths if path in leaves})


def size_of(tree: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(tree))


def portable(tree: Any) -> Any:
    """Replace what ``weights_only=True`` refuses, wherever a plain value does the same job."""
    return map_leaves(tree, _portable_leaf)


def _portable_leaf(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf
    if isinstance(leaf, DictConfig | ListConfig):
        return portable(OmegaConf.to_container(leaf, resolve=True))
    if isinstance(leaf, np.float64 | np.integer | np.bool_):  # a schedule written with NumPy yields these
        return leaf.item()
    if isinstance(leaf, tuple) and type(leaf).__module__.startswith("expmgr."):
        return portable(tuple(leaf))
    return _SavedDeque(portable(list(leaf)), leaf.maxlen) if type(leaf) is deque else leaf


class _SavedDeque:
    """Pickles as a call of ``deque(items, maxlen)``.

    A deque pickles itself by appending its items, which a safe load refuses.
    """

    def __init__(self, items: list[Any], maxlen: int | None) -> None:
        self._arguments = items, maxlen

    def __reduce__(self) -> tuple[Any, ...]:
        return deque, self._arguments


def is_plain(tree: Any) -> bool:
    """Tell whether a tree holds nothing but ordinary tensors, numbers, text and containers of those."""
    return all(type(leaf) in (torch.Tensor, torch.nn.Parameter) for leaf in leaves_by_path(portable(tree)).values())


def first_unequal_path(left: Any, right: Any, path: str = "") -> str | None:
    """Return the first path at which two trees are not the same bit for bit, or None."""
    if isinstance(left, dict) and isinstance(right, dict):
        if odd := left.keys() ^ right.keys():
            return f"{path}.{min(map(str, odd))}".lstrip(".")
        pairs = [(key, left[key], right[key]) for key in left]
    elif isinstance(left, list | tuple) and isinstance(right, list | tuple) and len(left) == len(right):
        pairs = [(index, *pair) for index, pair in enumerate(zip(left, right, strict=True))]
    else:
        return None if _same_leaf(left, right) else path.lstrip(".") or "the value"
    return next(filter(None, (first_unequal_path(a, b, f"{path}.{key}") for key, a, b in pairs)), None)


def _same_leaf(left: Any, right: Any) -> bool:
    if isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor):
        alike = (left.shape, left.dtype) == (right.shape, right.dtype)
        return alike and torch.equal(tensor_bytes(left), tensor_bytes(right))
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return left.shape == right.shape and left.tobytes() == right.tobytes()
    return type(left) is type(right) and repr(left) == repr(right)


def tensor_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = local_part(tensor).detach().cpu().to_dense().resolve_conj().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a distributed tensor, or else the tensor itself."""
    to_local: Callable[[], torch.Tensor] | None = getattr(tensor, "to_local", None)
    return to_local() if to_local else tensor
