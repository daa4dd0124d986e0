"""Repairs what a ``load_state_dict`` has not restored exactly, so that the objects are as they were at the save.

Each component here records live tensors by name. Where the checkpoint holds a tensor anyway, the record is only its
path there. A rank other than the leader stores only the entries in which it differs from the leader.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from expmgr.lifecycle.group import Group
from expmgr.state.credentials import unmasked
from expmgr.state.digests import are_same, checksum_each
from expmgr.state.optimizers import group_settings, labelled_parameters, labelled_state, own_table
from expmgr.state.rollback import CannotRollBackError
from expmgr.state.training import KEY, Loaded, Part, Saving, Training
from expmgr.state.trees import Tree, address_of, copied, is_plain, leaves_by_path, map_leaves, tensors_in

_REFERENCE = "expmgr: at"
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
Report = Callable[[str, str, str], None]  # takes a path, and what was there at the save and is now


class Weights(Part):
    """Records every parameter and buffer, which may differ among ranks, as under local SGD or batch normalization."""

    name = "weights"

    def __init__(self, training: Training, report: Report) -> None:
        self._training, self._report, self._is_unlike_the_leader = training, report, False

    def capture(self, marked: None, saving: Saving) -> Tree:
        training, index = self._training, self._training.index
        if saving.weights_have_moved and self._is_unlike_the_leader:
            raise CannotRollBackError("the weights differ among the ranks, and this rank had begun to change its own")
        tensors: Tree = index.persistent_buffers()
        if training.is_sharded:
            tensors |= training.flattening.taken_from_rank_0(index.parameters)
        elif not saving.weights_have_moved:
            tensors |= index.parameters
        stored = set(map(address_of, tensors_in(saving.shared))) - {None}  # the audit looks after any others
        return {name: each for name, each in tensors.items() if type(each) in _ORDINARY and address_of(each) in stored}

    def for_storage(self, captured: Tree, shared: Tree, group: Group) -> Tree:
        if self._training.is_sharded:  # the shards hold the buffers of whichever rank wrote them
            weights = {name: each for name, each in captured.items() if name in self._training.index.parameters}
            buffers = {name: each for name, each in captured.items() if name not in weights}
            return buffers | _unlike_the_leaders(weights, group)
        own = _unlike_the_leaders(captured, group)
        self._is_unlike_the_leader |= bool(own.keys() & self._training.index.parameters.keys())
        return _with_references(captured, shared) if group.is_leader else own

    def restore(self, saved: Tree, loaded: Loaded) -> None:
        index = self._training.index
        live: Tree = index.buffers()
        if not loaded.forks:  # whose hooks may well change the weights that it loads
            live |= index.parameters
        for name, value in _resolved(_leaders(self.name, loaded) | saved, loaded.checkpoint).items():
            if name not in live or type(tensor := live[name]) not in _ORDINARY or are_same(tensor, value):
                continue
            if _form(tensor) == _form(value):
                tensor.detach().copy_(value)
            elif not loaded.forks:
                self._report(name, _form(value), _form(tensor))


class OptimizerStates(Part):
    """Records the state of every optimizer, and of those inside wrappers, by the names of its parameters.

    torch's own load goes by position, and casts each tensor to its parameter's dtype.
    """

    name = "optimizers"

    def __init__(self, training: Training) -> None:
        self._training, self._is_unlike_the_leader = training, False
        self._as_built: dict[tuple[Any, ...], torch.Tensor] = {}

    def note_built(self) -> None:
        """Keep the tensors that an optimizer has made in its constructor, since it may hold them elsewhere too."""
        names = self._training.index.names()
        for name, optimizer in self._training.inner_optimizers().items():
            if not type(optimizer).__module__.startswith("torch."):
                leaves = leaves_by_path(labelled_state(optimizer, names), (name,))
                self._as_built |= {path: leaf for path, leaf in leaves.items() if torch.is_tensor(leaf)}

    def capture(self, marked: None, saving: Saving) -> Tree:
        if saving.weights_have_moved and self._is_unlike_the_leader:
            raise CannotRollBackError(
                "the optimizer's state differs among the ranks, and this rank had begun to change its own"
            )
        if self._training.is_sharded or saving.weights_have_moved:
            return {}
        names = self._training.index.names()
        return {
            name: {
                "groups": [_plain(group_settings(group)) for group in own_table(optimizer, "param_groups", list)],
                "state": _plain(labelled_state(optimizer, names)),
                # Those that are no model's, such as master weights.
                "parameters": {
                    label: parameter
                    for label, parameter in labelled_parameters(optimizer, names).items()
                    if id(parameter) not in names and is_plain(parameter)
                },
            }
            for name, optimizer in self._training.inner_optimizers().items()
        }

    def for_storage(self, captured: Tree, shared: Tree, group: Group) -> Tree:
        own = _unlike_the_leaders(captured, group)
        self._is_unlike_the_leader |= bool(own)
        return _with_references(captured, shared) if group.is_leader else own

    def restore(self, saved: Tree, loaded: Loaded) -> None:
        records, names = _resolved(_leaders(self.name, loaded) | saved, loaded.checkpoint), self._training.index.names()
        placed: dict[int, torch.Tensor] = {}
        for name, optimizer in self._training.inner_optimizers().items():
            record, parameters = records.get(name), labelled_parameters(optimizer, names)
            if record is None:
                continue
            for group, settings in zip(own_table(optimizer, "param_groups", list), record["groups"], strict=False):
                self._merged(group, settings, (), self._training.device, placed)
            for label, value in record["parameters"].items():
                if label in parameters and _form(value) == _form(parameters[label]):
                    parameters[label].detach().copy_(value)
            state = own_table(optimizer, "state", dict)
            if not (loaded.forks and record["state"].keys().isdisjoint(parameters)):  # a fork may rename its layers
                for label in parameters.keys() - record["state"].keys():
                    state.pop(parameters[label], None)
            for label, entry in record["state"].items():
                if label in parameters or label in state:
                    key: Any = parameters.get(label, label)
                    device = getattr(key, "device", self._training.device)
                    state[key] = self._merged(state.get(key), entry, (name, label), device, placed)
        self._as_built = {}
        self._training.borrowed.release(self._training.inner_optimizers().values())

    def _merged(
        self, live: Any, saved: Any, path: tuple[Any, ...], device: torch.device, placed: dict[int, torch.Tensor]
    ) -> Any:
        """Return the live value if it equals the saved one, or else a copy of the saved one. Tied tensors stay tied."""
        if isinstance(saved, dict):
            live = live if isinstance(live, dict) else {}
            for key, value in saved.items():
                live[key] = self._merged(live.get(key), value, (*path, key), device, placed)
            return live
        if isinstance(saved, list | tuple):
            fits = isinstance(live, list | tuple) and len(live) == len(saved)
            items = enumerate(zip(live if fits else [None] * len(saved), saved, strict=True))
            return type(saved)(self._merged(*pair, (*path, number), device, placed) for number, pair in items)
        if not torch.is_tensor(saved):
            return saved
        if id(saved) not in placed:
            if (built := self._as_built.get(path)) is not None and _form(built) == _form(saved):
                live = built
                built.detach().copy_(saved)
            elif not torch.is_tensor(live):  # torch keeps step counts on the host
                live = saved.to(device if saved.dim() else saved.device, copy=True)
            elif live in self._training.borrowed or not are_same(live, saved):  # it is copied either way
                live = saved.to(live.device, copy=True)
            placed[id(saved)] = live
        return placed[id(saved)]


class OtherStates(Part):
    """Restores each rank's own state of callbacks and other objects, and checks the tensors that they have loaded."""

    name = "objects"

    def __init__(self, training: Training, report: Report) -> None:
        self._training, self._report = training, report

    def capture(self, marked: None, saving: Saving) -> Tree:
        states = self._training.states_of_others(saving.shared) if saving.ranks > 1 else {}
        return {name: state for name, state in states.items() if not any(map(_is_shard, tensors_in(state)))}

    def for_storage(self, captured: Tree, shared: Tree, group: Group) -> Tree:
        return _unlike_the_leaders(captured, group)

    def prepare(self, saved: Tree, loaded: Loaded) -> None:
        for name, item in self._training.others().items():
            if name in saved and not (loaded.load == "state" and name in self._training.schedulers):
                item.load_state_dict(copied(unmasked(saved[name], item.state_dict())))

    def restore(self, saved: Tree, loaded: Loaded) -> None:
        self.prepare(saved, loaded)
        states = self._training.states_of_others(loaded.checkpoint) | saved
        for name, item in self._training.others().items():
            if tensors_in(states.get(name)) and not (loaded.forks or loaded.extends):
                self._compare(name, states[name], item.state_dict())

    def _compare(self, name: str, saved: Any, now: Any) -> None:
        live = leaves_by_path(now)
        for path, was in leaves_by_path(saved).items():
            if type(was) in _ORDINARY and torch.is_tensor(tensor := live.get(path)) and not are_same(was, tensor):
                found = "other values" if _form(was) == _form(tensor) else _form(tensor)
                self._report(".".join(map(str, (name, *path))), _form(was), found)


def _unlike_the_leaders(entries: Tree, group: Group) -> Tree:
    if group.size == 1:
        return {}
    own = checksum_each(entries)
    leaders = group.broadcast(own)
    return {name: entry for name, entry in entries.items() if own[name] != leaders.get(name)}


def _leaders(part: str, loaded: Loaded) -> Tree:
    return dict(loaded.header["ranks"][loaded.header["leader"]][part])


def _with_references(tree: Tree, shared: Tree) -> Tree:
    paths = {address_of(leaf): path for path, leaf in leaves_by_path(shared).items() if type(leaf) in _ORDINARY}
    paths.pop(None, None)

    def referring(leaf: Any) -> Any:
        path = paths.get(address_of(leaf)) if torch.is_tensor(leaf) else None
        return leaf if path is None else (_REFERENCE, *path)

    return dict(map_leaves(tree, referring))


def _resolved(tree: Any, checkpoint: Tree) -> Any:
    """Replace each reference by its tensor. One that leads nowhere, as in a file that was edited, is left out."""
    return _with_leaves(tree, leaves_by_path({key: checkpoint[key] for key in checkpoint if key != KEY}))


def _with_leaves(node: Any, leaves: Mapping[tuple[Any, ...], Any]) -> Any:
    # As a recursive closure this would be a reference cycle, and keep the checkpoint until the next collection.
    if isinstance(node, dict):
        kept = {key: item for key, item in node.items() if not _is_reference(item) or item[1:] in leaves}
        return {key: _with_leaves(item, leaves) for key, item in kept.items()}
    if _is_reference(node):
        return leaves.get(node[1:])
    return type(node)(_with_leaves(item, leaves) for item in node) if isinstance(node, list | tuple) else node


def _is_reference(node: Any) -> bool:
    return isinstance(node, tuple) and bool(node) and isinstance(node[0], str) and node[0] == _REFERENCE


def _plain(entries: Mapping[Any, Any]) -> dict[Any, Any]:
    """Leave out the objects in an optimizer's state. Its own ``load_state_dict`` has to put those back."""
    return {
        key: _plain(entry) if isinstance(entry, dict) else entry
        for key, entry in entries.items()
        if isinstance(key, str | int) and (isinstance(entry, dict) or is_plain(entry))
    }


def _form(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _is_shard(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "to_local")
