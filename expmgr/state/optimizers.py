"""Finds the optimizers inside wrappers, and loads state into them without replacing the lists that they share."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from expmgr.state.trees import address_of, map_leaves, tensors_in


def with_inner(optimizers: Mapping[str, Optimizer]) -> dict[str, Optimizer]:
    """Return these optimizers and those that they hold, by dotted name."""
    found, pending, seen = dict(optimizers), list(optimizers.items()), set(map(id, optimizers.values()))
    for name, optimizer in pending:
        for attribute, value in vars(optimizer).items():
            held_in = value.values() if type(value) is dict else value if isinstance(value, list | tuple) else ()
            items = enumerate(held_in)
            for path, held in ((attribute, value), *((f"{attribute}.{number}", item) for number, item in items)):
                if isinstance(held, Optimizer) and id(held) not in seen:
                    seen.add(id(held))
                    found[f"{name}.{path}"] = held
                    pending.append((f"{name}.{path}", held))
    return found


def own_table(optimizer: Optimizer, name: str, kind: type) -> Any:
    """Return an optimizer's own ``state`` or ``param_groups``. It is empty in a wrapper that only forwards them."""
    table = vars(optimizer).get(name)
    return table if isinstance(table, kind) else kind()


def group_settings(group: dict[str, Any]) -> dict[str, Any]:
    """Return an optimizer group without its parameters."""
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def labelled_parameters(optimizer: Optimizer, names: Mapping[int, str]) -> dict[str, torch.Tensor]:
    """Return an optimizer's parameters by their ``names`` in the model, or else by their position."""
    parameters = [p for group in own_table(optimizer, "param_groups", list) for p in group["params"]]
    # ZeRO 3 puts them into their groups only during a step.
    parameters = parameters or [p for p in own_table(optimizer, "state", dict) if id(p) in names]
    return {names.get(id(parameter), f"#{position}"): parameter for position, parameter in enumerate(parameters)}


def labelled_state(optimizer: Optimizer, names: Mapping[int, str]) -> dict[str, Any]:
    """Return an optimizer's state by its parameters' labels. Any other entry keeps its key, if that is text."""
    labels = {id(parameter): label for label, parameter in labelled_parameters(optimizer, names).items()}
    state = own_table(optimizer, "state", dict).items()
    labelled = {key if isinstance(key, str) else labels.get(id(key)): entry for key, entry in state}
    return {label: labelled[label] for label in sorted(filter(None, labelled))}


@contextmanager
def loading(optimizers: Collection[Optimizer]) -> Iterator[None]:
    """Keep the identity of the optimizers' lists and dicts while a state is loaded into them in this block.

    torch's ``load_state_dict`` makes new ones. That would disconnect a wrapper from its inner optimizer, and both from
    a scheduler or a script that holds a parameter group.
    """
    tables = [
        (vars(each), own_table(each, "param_groups", list), own_table(each, "state", dict)) for each in optimizers
    ]
    are_torchs = all(type(each).load_state_dict is Optimizer.load_state_dict for each in optimizers)
    hooks = [each.register_load_state_dict_pre_hook(_into_live_tensors) for each in optimizers if _is_capturable(each)]
    if are_torchs and not hooks:
        for *_, state in tables:  # torch builds the new state beside the old, and both may not fit on a GPU
            state.clear()
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for attributes, groups, state in tables:
            if groups and len(attributes["param_groups"]) == len(groups):
                for group, loaded in zip(groups, attributes["param_groups"], strict=True):
                    _refill(group, _in_place(group, loaded) if group.get("capturable") else loaded)
                attributes["param_groups"] = groups
            if isinstance(attributes.get("state"), dict):
                attributes["state"] = _refill(state, attributes["state"])


def _is_capturable(optimizer: Optimizer) -> bool:
    """Tell whether a CUDA graph may replay this optimizer's step, and so needs its tensors to stay where they are."""
    groups = own_table(optimizer, "param_groups", list)
    return type(optimizer).__module__.startswith("torch.optim.") and any(group.get("capturable") for group in groups)


def _into_live_tensors(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    live = {number: optimizer.state.get(p, {}) for number, p in zip(numbers, parameters, strict=False)}
    return saved | {"state": {key: _in_place(live.get(key, {}), entry) for key, entry in saved["state"].items()}}


def _in_place(live: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """Return ``saved``, with each tensor copied into its live counterpart where there is one."""

    def fits(tensor: Any, value: Any) -> bool:
        return torch.is_tensor(tensor) and torch.is_tensor(value) and tensor.shape == value.shape

    return {key: live[key].copy_(value) if fits(live.get(key), value) else value for key, value in saved.items()}


def _refill(kept: dict[Any, Any], loaded: dict[Any, Any]) -> dict[Any, Any]:
    if kept is not loaded:
        kept.clear()
        kept.update(loaded)
    return kept


class Borrowed:
    """Tracks a checkpoint's own tensors, which an optimizer on the CPU adopts as its state without copying them.

    They would keep the mapped file on disk, so they are copied before training goes on.
    """

    def __init__(self) -> None:
        self._tensors: dict[Hashable, torch.Tensor] = {}  # kept alive, so that no other tensor gets their addresses
        self.awaits_restore = False  # a resume will yet go through the whole state, and copy it then

    def add(self, states: Any) -> None:
        self._tensors |= {address: each for each in tensors_in(states) if (address := _memory_of(each))}

    def __contains__(self, leaf: object) -> bool:
        return _memory_of(leaf) in self._tensors

    def release(self, optimizers: Iterable[Optimizer]) -> None:
        """Replace each borrowed tensor that is still in these optimizers' state by a copy."""

        def own(leaf: Any) -> Any:
            return leaf.clone() if leaf in self else leaf

        for state in (own_table(each, "state", dict) for each in optimizers):
            for key, entry in state.items():
                if isinstance(entry, dict):
                    entry.update(map_leaves(entry, own))
                else:
                    state[key] = map_leaves(entry, own)
        self._tensors, self.awaits_restore = {}, False


def _memory_of(leaf: Any) -> Hashable | None:
    return address_of(leaf._values() if leaf.is_sparse else leaf) if type(leaf) is torch.Tensor else None
