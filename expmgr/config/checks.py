"""From what the user wrote to settings that can be trusted, or to one short message."""

import difflib
import json
import re
import signal
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from expmgr.config.schema import SETTINGS_SECTIONS, TRAINER_DEFAULTS, Settings
from expmgr.config.tree import flatten
from expmgr.errors import ConfigError

MAX_NAME_BYTES = 200

_UNCATCHABLE = {signal.SIGKILL, signal.SIGSTOP}
# A handler that returns from one of these runs the faulting instruction again, or fires with every loader worker.
_NOT_NOTICES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGCHLD}


def parse_settings(config: Mapping[str, Any]) -> Settings:
    given = {name: config[name] for name in SETTINGS_SECTIONS if config.get(name) is not None}
    try:
        settings = cast(Settings, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Settings), given)))
    except OmegaConfBaseException as error:
        raise explain(error) from None
    settings.checkpoint.every_seconds = spelled_out(settings.checkpoint.every_seconds)
    settings.preemption.requeue = spelled_out(settings.preemption.requeue)
    _check_settings(settings)
    settings.preemption.signals = [number.name for number in parse_signals(settings.preemption.signals)]
    seed = spelled_out(config.get("seed", 0))
    _require(_is_number(seed) and 0 <= seed < 2**32 and seed == int(seed), "seed", seed, "an integer from 0 to 2**32-1")
    for section in ("trainer", "callbacks", "loggers"):
        _require(isinstance(config.get(section) or {}, Mapping), section, config.get(section), "a mapping of names")
    for name in config.get("trainer") or {}:
        if name not in TRAINER_DEFAULTS and name != "_target_":
            raise unknown_key(f"trainer.{name}")
    return settings


def spelled_out(value: Any) -> Any:
    """The number or boolean that a string spells, since ``${oc.env:...}`` gives nothing but strings."""
    if isinstance(value, str):
        with suppress(ValueError):
            if isinstance(decoded := json.loads(value.lower()), int | float):
                return decoded
    return value


def parse_signals(given: Any) -> list[signal.Signals]:
    """Accept ``SIGTERM``, ``TERM``, ``sigterm`` and ``15``, alone or in a list."""
    numbers = []
    for item in given if isinstance(given, list | tuple) else [given]:
        text = str(item).strip().upper()
        try:
            number = signal.Signals(int(text)) if text.isdigit() else signal.Signals["SIG" + text.removeprefix("SIG")]
        except (KeyError, ValueError):
            hint = did_you_mean("SIG" + text.removeprefix("SIG"), signal.Signals.__members__)
            raise ConfigError(
                "preemption.signals", f"{item!r} is not a signal. {hint or 'Use names such as [SIGTERM,SIGUSR1].'}"
            ) from None
        if number in _UNCATCHABLE | _NOT_NOTICES:
            problem = "cannot be caught" if number in _UNCATCHABLE else "cannot serve as a notice"
            raise ConfigError(
                "preemption.signals", f"{number.name} {problem}. List the warning that comes first, such as SIGTERM."
            )
        numbers.append(number)
    return list(dict.fromkeys(numbers))


def check_name(key: str, name: str) -> None:
    """Names and ids are single folder names, so none can lead out of the root."""
    if not name.strip() or name.startswith(".") or re.search(r"[/\\\x00-\x1f]", name):
        raise ConfigError(key, f"{name!r} is not a plain folder name. Use one with no slash and no leading dot.")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise ConfigError(key, f"is longer than {MAX_NAME_BYTES} bytes. Use a shorter one.")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.75)
    return f"Did you mean {close[0]}?" if close else ""


def unknown_key(key: str, others: Iterable[str] = ()) -> ConfigError:
    known = {*flatten(asdict(Settings()) | {"trainer": TRAINER_DEFAULTS}), *others}
    known |= {name.rpartition(".")[0] for name in known}
    section = key.rpartition(".")[0]
    siblings = sorted({n.rpartition(".")[2] for n in known if n and n.rpartition(".")[0] == section})
    guess = difflib.get_close_matches(key.rpartition(".")[2], siblings, n=1)
    hint = f"Did you mean {section}{'.' * bool(section)}{guess[0]}?" if guess else did_you_mean(key, known)
    return ConfigError(key, f"no such key. {hint or 'See docs/configuration.md for the keys.'}")


def explain(error: OmegaConfBaseException) -> ConfigError:
    """OmegaConf's own messages speak of its internals."""
    key, problem = str(error.full_key or "config"), str(error).splitlines()[0]
    if re.match(r"Key '.*' (is )?not in ", problem):
        return unknown_key(key)
    if problem.startswith("Missing mandatory value"):
        return ConfigError(key, f"has no value. Add {key}=... to the command.")
    if problem.endswith("is not Optional"):
        return ConfigError(key, "is empty. Give it a value, or remove it to get the default.")
    if "is not a subclass of" in problem or "Cannot merge" in problem or "Invalid value assigned" in problem:
        return ConfigError(key, f"{problem}. Write a list as [a,b], and set a section's keys one by one.")
    return ConfigError(key, f"{problem.rstrip('.')}. Correct the value.")


def _check_settings(settings: Settings) -> None:
    preemption, checkpoint, keep = settings.preemption, settings.checkpoint, settings.checkpoint.keep
    for key, name in (("run.name", settings.run.name), ("run.id", settings.run.id)):
        if name is not None:
            check_name(key, name)
    _require(settings.run.root != "", "run.root", "", "a folder or s3://bucket/prefix")
    choices: list[tuple[str, Any, tuple[Any, ...]]] = [
        ("resume.mode", settings.resume.mode, ("auto", "require", "never")),
        ("resume.load", settings.resume.load, ("all", "weights")),
        ("preemption.requeue", preemption.requeue, ("auto", True, False)),
        ("preemption.cloud", preemption.cloud, (None, "aws", "gcp", "azure")),
        ("checkpoint.keep.mode", keep.mode, ("min", "max")),
    ]
    for key, value, allowed in choices:
        spelled = ", ".join("null" if choice is None else str(choice).lower() for choice in allowed)
        _require(value in allowed, key, value, f"one of {spelled}")
    for key, amount in (
        ("preemption.grace_seconds", preemption.grace_seconds),
        ("preemption.max_seconds", preemption.max_seconds),
        ("checkpoint.every_steps", checkpoint.every_steps),
        ("checkpoint.keep.every_steps", keep.every_steps),
    ):
        _require(amount is None or amount > 0, key, amount, "a number above 0, or null")
    seconds = checkpoint.every_seconds
    valid = seconds in ("auto", None) or (_is_number(seconds) and seconds > 0)
    _require(valid, "checkpoint.every_seconds", seconds, "a number above 0, auto or null")
    _require(keep.last >= 1, "checkpoint.keep.last", keep.last, "1 or more: the newest checkpoint is the resume point")
    _require(keep.best >= 0, "checkpoint.keep.best", keep.best, "0 or more")
    if settings.resume.load == "weights" and settings.resume.checkpoint is None:
        raise ConfigError("resume.load", "'weights' needs a checkpoint to take them from. Set resume.checkpoint.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _require(holds: bool, key: str, value: Any, wanted: str) -> None:
    if not holds:
        raise ConfigError(key, f"{value!r} is not allowed. Use {wanted}.")
