"""Records how a library's saving code turns a model's weights into files, so that an export can do the same later.

The code runs for real, but its files of weights are not written. What is kept of each is the list of torch operators
that led to its tensors: none for most, a few slices for fused experts, and a forward pass for a prompt encoder.
``expmgr.checkpoints.export`` applies them to a checkpoint's weights, and needs neither the library nor the model.
"""

import json
import os
import sys
import threading
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import safetensors.torch
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from expmgr.state.trees import Tree, address_of, map_leaves, tensors_in


class _Call(NamedTuple):
    operator: Any
    arguments: Any  # with a ``_Name`` in the place of each tensor
    inputs: list[str]
    outputs: list[str]
    changed: set[int]  # the memory that it has written to in place


class _Name(NamedTuple):
    text: str


# The names under which a module has a function, by the id and the size of its globals and the function's id.
_bound_names: dict[tuple[int, int, int], list[str]] = {}


def globals_bound_to(function: object) -> list[tuple[dict[str, Any], str]]:
    """Find the modules' globals that are this function. A module is searched again only once it has gained names."""
    places = []
    for table in [vars(module) for module in list(sys.modules.values()) if issubclass(type(module), type(sys))]:
        if (key := (id(table), len(table), id(function))) not in _bound_names:
            _bound_names[key] = [name for name, value in list(table.items()) if value is function]
        places += [(table, name) for name in _bound_names[key] if table.get(name) is function]
    return places


class Recording(TorchDispatchMode):
    """Records how tensors are derived from ``weights``.

    The weights keep their names, and other tensors get a number.
    """

    def __init__(self, weights: Mapping[str, torch.Tensor], folder: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._weights, self._folder = weights, Path(folder).resolve()
        self._names: dict[Hashable, str] = {_key(tensor): name for name, tensor in reversed([*weights.items()])}
        self._tensors = dict(weights)  # kept alive, so that no later one gets the same address
        self._given: set[str] = set()  # the tensors that come from elsewhere, such as the indices of a prompt's tokens
        self._calls: list[_Call] = []
        self._files: dict[str, dict[str, str]] = {}
        self._formats: dict[str, dict[str, str] | None] = {}  # the metadata for safetensors, or None for torch.save

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [list(args), kwargs or {}]
        inputs = [self._name_of(tensor, is_made=False) for tensor in tensors_in(given)]
        names = iter(inputs)
        arguments = map_leaves(given, lambda leaf: _Name(next(names)) if torch.is_tensor(leaf) else leaf)
        result = func(*args, **kwargs or {})
        made = tensors_in([*result] if isinstance(result, tuple) else result)
        if func._schema.is_mutable or not all(_key(tensor) in self._names for tensor in made):
            changed = set(map(_memory_of, made)) if func._schema.is_mutable else set()
            self._calls.append(_Call(func, arguments, inputs, [self._name_of(t, is_made=True) for t in made], changed))
        return result

    @contextmanager
    def running(self) -> Iterator[None]:
        """Record the block. The tensors that this thread saves in the folder are only noted, and not written."""
        save_file = safetensors.torch.save_file
        note_file = self._noting(
            save_file, lambda tensors, filename, metadata=None: (tensors, filename, metadata or {})
        )
        note_pickle = self._noting(torch.save, lambda obj, f, *_, **__: (obj, f, None))
        with ExitStack() as stack:
            for table, name in globals_bound_to(save_file):  # libraries import it by name
                table[name] = note_file
                stack.callback(table.__setitem__, name, save_file)
            stack.enter_context(mock.patch.object(torch, "save", note_pickle))
            stack.enter_context(self)
            yield

    def layout(self, parameters: Iterable[torch.Tensor]) -> Tree:
        """Describe the folder: its small files, the tensors in its weight files, and how to compute those."""
        needed, calls = {name for names in self._files.values() for name in names.values()}, []
        memory = {_memory_of(self._tensors[name]) for name in needed}
        for call in reversed(self._calls):
            if not (needed.isdisjoint(call.outputs) and memory.isdisjoint(call.changed)):
                calls.append([str(call.operator), map_leaves(call.arguments, _as_json), call.outputs])
                needed.update(call.inputs)
                memory.update(_memory_of(self._tensors[name]) for name in call.inputs)
        given = {name: self._tensors[name] for name in sorted(needed & self._given)}
        if not set(map(_memory_of, parameters)).isdisjoint(map(_memory_of, given.values())):  # it would go stale
            raise ValueError("it saves a parameter in a form that the model's state_dict does not have")
        paths = {str(path.relative_to(self._folder)): path for path in sorted(self._folder.rglob("*"))}
        small = {name: path for name, path in paths.items() if path.is_file() and name not in self._files}
        return {
            "files": {name: _packed(path.read_bytes()) for name, path in small.items()},
            "folders": [name for name, path in paths.items() if path.is_dir()],
            "weights": self._files,
            "formats": self._formats,
            "calls": _packed(json.dumps(calls[::-1]).encode()),
            "given": {name: tensor.detach().cpu().clone() for name, tensor in given.items()},
            "sources": sorted(needed & self._weights.keys()),
        }

    def _name_of(self, tensor: torch.Tensor, *, is_made: bool) -> str:
        if (key := _key(tensor)) not in self._names:
            name = self._names[key] = f"#{len(self._tensors)}"
            self._tensors[name] = tensor
            if not is_made:
                self._given.add(name)
        return self._names[key]

    def _noting(self, write: Callable[..., None], parse: Callable[..., tuple[Any, Any, Any]]) -> Callable[..., None]:
        thread = threading.get_ident()

        def note(*args: Any, **kwargs: Any) -> None:
            content, file, metadata = parse(*args, **kwargs)
            path = Path(file).resolve() if isinstance(file, str | os.PathLike) else Path()
            is_ours = threading.get_ident() == thread and path.is_relative_to(self._folder)
            if not (is_ours and (tensors_in(content) or metadata is not None)):
                return write(*args, **kwargs)
            name = str(path.relative_to(self._folder))
            if not (isinstance(content, dict) and all(map(torch.is_tensor, content.values()))):
                raise ValueError(f"{name} holds other things beside tensors")
            self._files[name] = {key: self._name_of(tensor, is_made=False) for key, tensor in content.items()}
            self._formats[name] = metadata
            return path.touch()

        return note


def _key(tensor: torch.Tensor) -> Hashable:
    return address_of(tensor) or id(tensor)


def _memory_of(tensor: torch.Tensor) -> int:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and address_of(tensor)
    return tensor.untyped_storage().data_ptr() if is_dense else id(tensor)


def _as_json(leaf: Any) -> Any:
    if isinstance(leaf, _Name):
        return {"tensor": leaf.text}
    if isinstance(leaf, torch.dtype | torch.layout | torch.memory_format):
        return {"constant": str(leaf).removeprefix("torch.")}
    if isinstance(leaf, torch.device):
        return {"constant": "cpu"}
    return list(leaf)  # a torch.Size


def _packed(content: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(zlib.compress(content, 1)), dtype=torch.uint8)
