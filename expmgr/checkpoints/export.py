"""One whole file from any checkpoint, for programs that know nothing of expmgr."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from expmgr.checkpoints import shards
from expmgr.checkpoints.files import read_file, read_state
from expmgr.errors import ExpmgrError
from expmgr.state.trees import first_unequal_path, leaves_by_path, portable, replace_leaves
from expmgr.storage.mounts import rename_if_absent

SAFETENSORS = ".safetensors"


def read_whole(path: Path, *, trust_pickle: bool, name: str) -> dict[str, Any]:
    """The state as one process would have saved it, also where it is incremental or sharded."""
    if not path.is_dir():
        return read_state(path, trust_pickle=trust_pickle, name=name)
    if not trust_pickle:
        shards.check_index(path)
    rest = read_state(path / shards.REST_FILE, trust_pickle=trust_pickle, name=name)
    joined = shards.join_shards(path)
    if places := rest["expmgr"].pop(shards.PLACES, None):  # a hand-written loop's
        return dict(replace_leaves(rest, {key: joined[shards.dotted(key)] for key in places}))
    optimizers = [_by_position(joined[f"optimizer_{index}"]) for index in range(len(joined) - 1)]
    return rest | {"state_dict": joined["state_dict"], "optimizer_states": optimizers}


def export(state: dict[str, Any], file: Path, *, force: bool, trust_pickle: bool) -> None:
    """Write ``state`` without expmgr's part to a temporary file, compare that with it, and rename it to ``file``."""
    state = {key: value for key, value in state.items() if key != "expmgr"}
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".expmgr-", dir=file.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch()
        mode = draft.stat().st_mode  # as the umask gives it, which safetensors ignores
        if file.suffix == SAFETENSORS:
            from safetensors.torch import load_file, save_file

            state = weights_of(state)
            save_file(state, draft, {"format": "pt"})
            written = load_file(draft)
        else:
            torch.save(portable(state), draft)
            written = read_file(draft, trust_pickle=trust_pickle, name=str(file))
        if path := _first_difference(state, written):
            raise ExpmgrError(f"{path} was not read back from {file} as it was written. Check that disk.")
        with draft.open("rb") as opened:
            os.fsync(opened.fileno())
        draft.chmod(mode)
        if force:
            draft.replace(file)
        else:  # it may have appeared during a long export
            rename_if_absent(draft, file)


def weights_of(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The model's weights, for safetensors.

    In a hand-written loop's checkpoint, any entry that holds only tensors is taken for a module. If there are several,
    each one's key is the prefix of its weights' names.
    """
    modules = {"": state["state_dict"]} if "pytorch-lightning_version" in state else _modules_in(state)
    if not modules:
        raise ExpmgrError("This checkpoint holds no module's weights. Export it to a .ckpt file instead.")
    weights, seen = {}, set()
    for owner, entries in modules.items():
        for name, value in entries.items():
            if isinstance(value, torch.Tensor):  # safetensors takes nothing else, and no two that share memory
                tensor = value.to_dense().contiguous()
                memory = tensor.untyped_storage().data_ptr()
                weights[f"{owner}.{name}" if len(modules) > 1 else name] = tensor.clone() if memory in seen else tensor
                seen.add(memory)
    return weights


def _modules_in(state: Mapping[str, Any]) -> dict[str, Any]:
    def is_module(entries: Any) -> bool:
        if not (isinstance(entries, Mapping) and entries):
            return False
        return all(torch.is_tensor(value) or str(name).endswith("_extra_state") for name, value in entries.items())

    return {name: entries for name, entries in state.items() if is_module(entries)}


def _first_difference(state: Any, written: Any) -> str | None:
    """The path of the first tensor that differs. Other objects are skipped, since they may not equal their copies."""
    theirs = leaves_by_path(written)
    for path, leaf in leaves_by_path(state).items():
        if torch.is_tensor(leaf) and first_unequal_path(leaf, theirs.get(path)) is not None:
            return shards.dotted(path)
    return None


def _by_position(optimizer: dict[str, Any]) -> dict[str, Any]:
    """Turn an optimizer state keyed by parameter names, as in shards, into one keyed by numbers, as torch loads."""
    groups = optimizer["param_groups"]
    numbers = {name: number for number, name in enumerate(name for group in groups for name in group["params"])}
    return {
        "state": {numbers[name]: entry for name, entry in optimizer.get("state", {}).items()},
        "param_groups": [group | {"params": [numbers[name] for name in group["params"]]} for group in groups],
    }
