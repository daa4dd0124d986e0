"""Brings the payload of any earlier checkpoint, or of another program's file, to the present version.

Payloads before version 3 do not say what wrote them, so this is the only module that goes by their keys.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from expmgr.errors import ExpmgrError
from expmgr.state.audit.fingerprint import Fingerprint
from expmgr.state.training import KEY, PAYLOAD_VERSION
from expmgr.state.trees import Tree, leaves_by_path


def upgraded(checkpoint: Tree, name: str) -> Tree:
    header = checkpoint.get(KEY, {})
    if header.get("version", 0) > PAYLOAD_VERSION:
        raise ExpmgrError(f"{name} was written by a later release of expmgr. Upgrade expmgr.")
    if header.get("version") == PAYLOAD_VERSION:
        return checkpoint
    frontend = "lightning" if "pytorch-lightning_version" in checkpoint else "loop" if header else None
    is_lightnings = frontend == "lightning" or (frontend is None and "state_dict" in checkpoint)
    modules = [key for key, entries in checkpoint.items() if _is_a_module(entries)]
    return checkpoint | {
        KEY: {"on_device": [], **header}
        | {
            "version": PAYLOAD_VERSION,
            "frontend": frontend,
            "weight_keys": {"state_dict": ""} if is_lightnings else {key: key for key in modules},
            "ranks": [_parts(own) for own in header.get("ranks", ())],
            "leader": 0,
        }
    }


def _is_a_module(entries: Any) -> bool:
    if not (isinstance(entries, Mapping) and entries):
        return False
    return all(torch.is_tensor(value) or str(name).endswith("_extra_state") for name, value in entries.items())


def _parts(own: Tree) -> Tree:
    parts = {"gradients": {}, "epoch_groups": [], "objects": {}, "optimizers": {}, **own}
    parts["weights"], parts["attributes"] = parts.pop("buffers", {}), _attributes(own)
    on_device = own.get("on_device")
    if on_device is None:  # version 1 kept all that was logged on the device, and did not record it
        logged = {key: own.get(key) for key in ("logging", "collections")}
        on_device = [path for path, leaf in leaves_by_path(logged).items() if torch.is_tensor(leaf)]
    if "logging" in own:  # a Trainer's
        parts["metrics"] = own["logging"]["metrics"]
        parts["objects"] = {f"callbacks.{key}": state for key, state in parts.pop("callbacks", {}).items()}
        if (datamodule := parts.pop("datamodule", None)) is not None:
            parts["objects"]["datamodule"] = datamodule
    return parts | {"on_device": [_moved(tuple(path)) for path in on_device]}


def _moved(path: tuple[Any, ...]) -> tuple[Any, ...]:
    match path:
        case "logging", "metrics", *rest:
            return "metrics", *rest
        case "buffers", *rest:
            return "weights", *rest
        case "callbacks", key, *rest:
            return "objects", f"callbacks.{key}", *rest
        case "datamodule", *_:
            return "objects", *path
        case "collections", name, *rest:
            return "attributes", "values", f"model.{name}", "plain", *rest
    return path


def _attributes(own: Tree) -> Tree:
    added: Tree = {"aliases": {}, "ties": {}, "set_up": {}}
    if record := own.get("attributes"):
        texts, changed, read_though_held, *_ = json.loads(zlib.decompress(record["fingerprint"]))
        # Whole arrays were digested in another way. What is left of each text is the digest of a sample.
        texts = {path: text.partition(" #")[0] for path, text in texts.items()}
        # Version 2 neither stored nor missed a large value with this in its name.
        changed = {path: (None, 0) for path in changed if "cache" not in path or path in record["values"]}
        return {**added, **record} | {"fingerprint": Fingerprint(texts, changed, read_though_held).pack()}
    # Version 1 had no fingerprint, and stored only the model's lists of outputs.
    lists = own.get("collections", {}).items()
    values = {f"model.{name}": {"key": name, "as": "attribute", "in_place": False, "plain": v} for name, v in lists}
    return added | {"fingerprint": Fingerprint({}, dict.fromkeys(values, (None, 0)), []).pack(), "values": values}
