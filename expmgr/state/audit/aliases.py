"""Tensors that are different objects over the same memory, as after ``a.data = b.data``. A load would part them."""

from collections.abc import Hashable, Mapping
from contextlib import suppress

import torch

from expmgr.state.audit.walk import Entry
from expmgr.state.trees import address_of


def find_aliases(entries: Mapping[str, Entry]) -> dict[str, str]:
    """Map each alias's path to the path of the tensor that owns the memory, by preference a weight or a buffer."""
    tensors = [(path, entry) for path, entry in entries.items() if _is_plain_tensor(entry)]
    owners: dict[Hashable, str] = {}
    aliases = {}
    for path, entry in sorted(tensors, key=lambda pair: pair[1].role == "attribute"):
        owner = owners.setdefault(address, path) if (address := address_of(entry.value)) else path
        if entries[owner].value is not entry.value:
            aliases[path] = owner
    return aliases


def join_aliases(aliases: Mapping[str, str], entries: Mapping[str, Entry]) -> None:
    for path, owner in aliases.items():
        if all(name in entries and _is_plain_tensor(entries[name]) for name in (path, owner)):
            alias, tensor = entries[path].value, entries[owner].value
            if (alias.shape, alias.dtype, alias.device) == (tensor.shape, tensor.dtype, tensor.device):
                with suppress(RuntimeError):  # one that was made in inference mode
                    alias.data = tensor.data


def _is_plain_tensor(entry: Entry) -> bool:
    return type(entry.value) in (torch.Tensor, torch.nn.Parameter)
