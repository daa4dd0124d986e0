"""Turns what the user wrote into checked settings, or into one short error message."""

import copy
import difflib
import pickle
import re
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache
from operator import attrgetter
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    ConfigTypeError,
    MissingMandatoryValue,
    OmegaConfBaseException,
    ValidationError,
)

from expmgr.config.schema import RULES, SETTINGS_SECTIONS, TRAINER_DEFAULTS, Settings, is_number
from expmgr.config.tree import flatten
from expmgr.errors import ConfigError, ConfigErrors, did_you_mean

MAX_NAME_BYTES = 200

_UNITS = (86400, 3600, 60, 1)
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_WORDS = ("d(?:ays?)?", "h(?:ours?|rs?)?", "m(?:in(?:ute)?s?)?", "s(?:ec(?:ond)?s?)?")
_DURATIONS = (
    re.compile("".join(rf"(?:{_NUMBER} ?{word} ?)?" for word in _WORDS), re.IGNORECASE),
    re.compile(r"(?:(?:(\d+)-)?(\d+):(?=[0-5]\d:))?(\d+):([0-5]\d)"),
)

_UNCATCHABLE = {signal.SIGKILL, signal.SIGSTOP}
# A handler that returns from one of these runs the faulting instruction again, or fires with every loader worker.
_NOT_NOTICES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGCHLD}


def parse_settings(config: Mapping[str, Any], found: Iterable[ConfigError] = ()) -> Settings:
    """Check a config and return its settings. One error lists all its mistakes, and those in ``found``."""
    assignments = _assignments({name: config.get(name) for name in SETTINGS_SECTIONS}, asdict(Settings()))
    typed, mistakes = _typed(pickle.dumps(list(assignments)))
    settings, mistakes = copy.deepcopy(typed), [*found, *mistakes]
    for name, value in vars(settings.preemption).items():
        if name.endswith("_seconds") and is_number(value):  # 30 and 30.0 are the same setting
            setattr(settings.preemption, name, float(value))
    try:
        settings.preemption.signals = [number.name for number in parse_signals(settings.preemption.signals)]
    except ConfigError as error:
        mistakes.append(error)
    mistakes += filter(None, (*_check_settings(settings), *_check_experiment(config)))
    if mistakes:
        raise mistakes[0] if len(mistakes) == 1 else ConfigErrors(*mistakes)
    return settings


@lru_cache(maxsize=8)  # a launch names its run several times, and OmegaConf takes 30 ms for this
def _typed(pickled_assignments: bytes) -> tuple[Settings, list[ConfigError]]:
    typed, mistakes = OmegaConf.structured(Settings), []
    for key, value in pickle.loads(pickled_assignments):
        try:
            OmegaConf.update(typed, key, seconds_in(value) if key.endswith("_seconds") else value, merge=False)
        except OmegaConfBaseException as error:
            mistakes.append(explain(error))
    return cast(Settings, OmegaConf.to_object(typed)), mistakes


def _assignments(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each dotted key with its value, to be checked one by one so that all mistakes are found.

    An empty section yields nothing.
    """
    for name, value in given.items():
        if isinstance(defaults.get(name), dict) and isinstance(value, Mapping | None):
            yield from ((f"{name}.{key}", inner) for key, inner in _assignments(value or {}, defaults[name]))
        else:
            yield name, value


def seconds_in(value: Any) -> Any:
    """Return the seconds in ``90``, ``10m``, ``1h30m``, ``04:00:00`` or Slurm's ``2-12:00:00``.

    Any other value is returned as it is, for the caller to accept or refuse.
    """
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return float(value)
    for form in _DURATIONS:
        if (match := form.fullmatch(value.strip())) and any(match.groups()):
            return sum(float(amount or 0) * unit for amount, unit in zip(match.groups(), _UNITS, strict=True))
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


def check_name(key: str, name: str) -> ConfigError | None:
    """Return an error unless ``name`` is a single folder name, which cannot lead out of the run root."""
    if not name.strip() or name.startswith(".") or re.search(r"[/\\\x00-\x1f]", name):
        return ConfigError(key, f"{name!r} is not a plain folder name. Use one with no slash and no leading dot.")
    if len(name.encode()) > MAX_NAME_BYTES:
        return ConfigError(key, f"is longer than {MAX_NAME_BYTES} bytes. Use a shorter one.")
    return None


def unknown_key(key: str, others: Iterable[str] = ()) -> ConfigError:
    known = {*flatten(asdict(Settings()) | {"trainer": TRAINER_DEFAULTS}), *others}
    known |= {name.rpartition(".")[0] for name in known}
    section = key.rpartition(".")[0]
    siblings = sorted({n.rpartition(".")[2] for n in known if n and n.rpartition(".")[0] == section})
    guess = difflib.get_close_matches(key.rpartition(".")[2], siblings, n=1)
    hint = f"Did you mean {section}{'.' * bool(section)}{guess[0]}?" if guess else did_you_mean(key, known)
    return ConfigError(key, f"no such key. {hint or 'See docs/reference/configuration.md for the keys.'}")


def explain(error: OmegaConfBaseException) -> ConfigError:
    """Reword an OmegaConf error for users, since its own message speaks of its internals."""
    key, problem = str(error.full_key or "config"), str(error).splitlines()[0]
    if isinstance(error, ConfigKeyError | ConfigAttributeError):
        return unknown_key(key)
    if isinstance(error, MissingMandatoryValue):
        return ConfigError(key, f"has no value. Add {key}=... to the command.")
    if isinstance(error, ValidationError) and error.value is None:
        return ConfigError(key, "is empty. Give it a value, or remove it to get the default.")
    if isinstance(error, ValidationError | ConfigTypeError) and (
        _is_container(error.value) or _is_container(error.child_node)
    ):
        return ConfigError(key, f"{problem}. Write a list as [a,b], and set a section's keys one by one.")
    return ConfigError(key, f"{problem.rstrip('.')}. Correct the value.")


def _is_container(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple) or OmegaConf.is_config(value)


def _check_experiment(config: Mapping[str, Any]) -> Iterator[ConfigError | None]:
    seed = config.get("seed")
    valid = seed is None or (is_number(seed) and 0 <= seed < 2**32 and seed == int(seed))
    yield _require(valid, "seed", seed, "an integer from 0 to 2**32-1")
    for name in ("trainer", "callbacks", "loggers"):
        yield _require(isinstance(config.get(name) or {}, Mapping), name, config.get(name), "a mapping of names")


def unknown_trainer_keys(config: Mapping[str, Any]) -> list[ConfigError]:
    """List the keys of the ``trainer`` section that a Lightning trainer cannot be built from."""
    names = config["trainer"] if isinstance(config.get("trainer"), Mapping) else ()
    return [unknown_key(f"trainer.{name}") for name in names if name not in TRAINER_DEFAULTS and name != "_target_"]


def _check_settings(settings: Settings) -> Iterator[ConfigError | None]:
    """Check each key by its rule in the schema, and then the keys that depend on each other."""
    for key, name in (("run.name", settings.run.name), ("run.id", settings.run.id)):
        if name is not None:
            yield check_name(key, name)
    for key, rule in RULES.items():
        yield _require(rule.allows(value := attrgetter(key)(settings)), key, value, rule.wanted)
    resume, checkpoint = settings.resume, settings.checkpoint
    if resume.load in ("weights", "state") and resume.checkpoint is None:
        yield ConfigError("resume.load", f"{resume.load!r} needs a checkpoint to start from. Set resume.checkpoint.")
    if resume.skip_batches > 0 and resume.checkpoint is None:
        yield ConfigError("resume.skip_batches", "only a fork skips batches. Set resume.checkpoint, as in RUN@1000.")
    if resume.skip_batches > 0 and not resume.exact:
        yield ConfigError("resume.skip_batches", "needs the loaders to keep their place. Remove resume.exact=false.")
    if settings.run.test == "best" and not (checkpoint.enabled and checkpoint.keep.monitor and checkpoint.keep.best):
        problem = "'best' needs a best checkpoint to be kept. Set checkpoint.keep.monitor, or use run.test=last."
        yield ConfigError("run.test", problem)


def _require(holds: bool, key: str, value: Any, wanted: str) -> ConfigError | None:
    return None if holds else ConfigError(key, f"{value!r} is not allowed. Use {wanted}.")
