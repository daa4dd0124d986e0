"""Computes a run's identity and id from its config. Later releases must find stored ids, so none of it may change."""

import fnmatch
import glob
import hashlib
import json
import math
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from expmgr.config.references import sources
from expmgr.config.schema import HASHED_TRAINER_DEFAULTS, LOADER_OPTIONS, SETTINGS_SECTIONS, UNHASHED_TRAINER_DEFAULTS
from expmgr.config.secret_forms import MASK
from expmgr.config.tree import flatten, is_under
from expmgr.errors import ConfigError

ID_LENGTH = 8
LIMITS = ("trainer.max_steps", "trainer.max_epochs")

_UNHASHED = (*SETTINGS_SECTIONS, "loggers", "hydra")
_UNHASHED_TRAINER = {f"trainer.{name}" for name in (*UNHASHED_TRAINER_DEFAULTS, "_target_")}
# To Lightning 1.0 means all batches, the default, and 1 means one batch.
_FRACTION_OR_COUNT = {"limit_train_batches", "limit_val_batches", "val_check_interval"}
_CHECKPOINT_PATH = re.compile(r"(?:^|/)([^/]+/[^/]+/checkpoints/step-[^/]+)(?:/state\.ckpt|/manifest\.json)?$")

Identity = dict[str, Any]


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {_show(self.old)} -> {_show(self.new)}"


def identity_of(config: Mapping[str, Any], ignore: Iterable[str] = ()) -> Identity:
    """Return the settings that decide the result, by dotted key, from a resolved config whose secrets are masked."""
    trainer = {name: value for name, value in (config.get("trainer") or {}).items() if not _is_default(name, value)}
    callbacks = {name: value for name, value in (config.get("callbacks") or {}).items() if value is not None}
    sections = {name: value for name, value in config.items() if name not in ("trainer", "callbacks") and value != {}}
    flat = flatten(sections) | flatten(trainer, "trainer.") | flatten(callbacks, "callbacks.")
    identity = without(flat, [*_UNHASHED, *_UNHASHED_TRAINER, *filter(_is_a_loaders_option, flat)])
    if repr(trainer.get("overfit_batches")) == "1.0":  # as above, but here all batches are not the default
        identity["trainer.overfit_batches"] = "100%"
    if flat.get("run.tag") is not None:
        identity["run.tag"] = str(flat["run.tag"])
    if flat.get("resume.checkpoint") is not None:
        identity["resume.checkpoint"] = _starting_point(flat["resume.checkpoint"])
        identity["resume.load"] = flat.get("resume.load", "all")
        if flat.get("resume.skip_batches"):
            identity["resume.skip_batches"] = flat["resume.skip_batches"]
    return {key: _canonical(value) for key, value in sorted(without(identity, ignore).items())}


def in_current_form(stored: Identity) -> Identity:
    """Return a stored identity as this release would write it. A trainer's setting may have been stored as text."""
    from expmgr.config import plain  # which imports OmegaConf, and reading a run's history does not need that

    texts = {key: value for key, value in stored.items() if isinstance(value, str) and key.startswith("trainer.")}
    trainer = {key.removeprefix("trainer."): value for key, value in plain.decoded(texts).items()}
    return without(stored, [*texts, *filter(_is_a_loaders_option, stored)]) | identity_of({"trainer": trainer})


def run_id(identity: Identity) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:ID_LENGTH]


def without(identity: Identity, ignore: Iterable[str]) -> Identity:
    ignored = list(ignore)
    return {key: value for key, value in identity.items() if not is_under(key, ignored)}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    """List the keys that differ. A secret that an earlier release stored in the clear matches its mask."""
    changed = [key for key, value in old.items() if key in new and not (value is new[key] or _is_same(value, new[key]))]
    return [Change(key, old.get(key), new.get(key)) for key in sorted([*changed, *old.keys() ^ new.keys()])]


def refuse_volatile(identity: Identity, unresolved: Mapping[str, Any]) -> None:
    """Refuse a key that changes with every launch, such as ``${now:...}``, since each would start a new run."""
    for key in identity:
        if volatile := sorted(sources(unresolved, key) & {"now:", "hydra:"}):
            raise ConfigError(
                key,
                f"uses ${{{volatile[0]}...}}, which can differ on the next launch, so the run would not be found "
                f"again. Give it a fixed value, or add 'run.ignore=[{key}]' if it does not affect the result.",
            )


def is_extension(changes: list[Change], unresolved: Mapping[str, Any]) -> bool:
    """Tell whether the changes only raise a limit, along with the keys that interpolate the same value."""
    limits = [change for change in changes if change.key in LIMITS]
    if not limits or not all(_limit(change.new) >= _limit(change.old) for change in limits):
        return False
    shared = {source for change in limits for source in (change.key, *sources(unresolved, change.key))}
    shared = {source for source in shared if not source.endswith(":")}
    return all(shared & {change.key, *sources(unresolved, change.key)} for change in changes)


def raises_counts(changes: list[Change]) -> bool:
    """Tell whether each change is from a whole number to a higher one."""
    return all(type(change.old) is type(change.new) is int and change.new > change.old for change in changes)


def _is_a_loaders_option(key: str) -> bool:
    """Tell whether a key only tunes a loader. Outside ``data``, ``num_workers`` may count environments or the like."""
    name = key.rpartition(".")[2]
    return name in LOADER_OPTIONS and (name != "num_workers" or key.startswith("data."))


def _limit(value: Any) -> float:
    try:
        return math.inf if value in (None, -1) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _is_same(old: Any, new: Any) -> bool:
    if old is new or (type(old) is type(new) and type(new) in (str, int) and old == new):
        return True
    if isinstance(new, str) and MASK in new:
        return old is not None and (new == MASK or (isinstance(old, str) and _is_masked(old, new)))
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_is_same, old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return not differences(old, new)
    return json.dumps(old) == json.dumps(new)


def _is_masked(text: str, masked: str) -> bool:
    return fnmatch.fnmatchcase(text, "?*".join(map(glob.escape, masked.split(MASK))))


def _is_default(name: str, value: Any) -> bool:
    if name in _FRACTION_OR_COUNT:
        return value is None or (isinstance(value, float) and value == 1.0)
    return name in HASHED_TRAINER_DEFAULTS and bool(value == HASHED_TRAINER_DEFAULTS[name])


def _starting_point(path: str) -> str:
    """Identify a fork's source by its name, so that the fork is found after the source is pruned or its root moved."""
    normal = posixpath.normpath(path)
    ours = _CHECKPOINT_PATH.search(normal)
    return ours[1] if ours else normal


def _canonical(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _canonical(value[name]) for name in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def _show(value: Any) -> str:
    return "(unset)" if value is None else json.dumps(value, ensure_ascii=False)
