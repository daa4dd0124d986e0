"""One whole file from any checkpoint, for programs that know nothing of expmgr."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from expmgr.checkpoints import shards
from expmgr.checkpoints.files import read_file
from expmgr.errors import ExpmgrError
from expmgr.state.training import KEY
from expmgr.state.trees import first_unequal_path, leaves_by_path, portable
from expmgr.storage.mounts import rename_if_absent

SAFETENSORS = ".safetensors"


def export(state: dict[str, Any], file: Path, *, force: bool, trust_pickle: bool) -> None:
    """Write ``state`` without expmgr's part to a temporary file, compare that with it, and rename it to ``file``."""
    weight_keys = state[KEY]["weight_keys"]
    state = {key: value for key, value in state.items() if key != KEY}
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".expmgr-", dir=file.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch()
        mode = draft.stat().st_mode  # as the umask gives it, which safetensors ignores
        if file.suffix == SAFETENSORS:
            from safetensors.torch import load_file, save_file

            state = _weights_of({prefix: state[key] for key, prefix in weight_keys.items() if key in state})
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


def _weights_of(modules: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Return the modules' weights for safetensors. If there are several, each one's name prefixes its weights'."""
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


def _first_difference(state: Any, written: Any) -> str | None:
    """The path of the first tensor that differs. Other objects are skipped, since they may not equal their copies."""
    theirs = leaves_by_path(written)
    for path, leaf in leaves_by_path(state).items():
        if torch.is_tensor(leaf) and first_unequal_path(leaf, theirs.get(path)) is not None:
            return shards.dotted(path)
    return None
