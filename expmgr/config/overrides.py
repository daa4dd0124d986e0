"""Reads ``EXPMGR_OVERRIDES``, which sets expmgr's own keys for any entry point, with no edit to the script."""

import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

from expmgr.config import hydra_job
from expmgr.config.schema import SETTINGS_SECTIONS
from expmgr.errors import ConfigError

VARIABLE = "EXPMGR_OVERRIDES"
_ID_LIKE_A_FLOAT = re.compile(r"\+*(run|resume)\.(id|checkpoint)=(?=.{8}$)(\d+e\d+)")
_EXAMPLE = f'as in {VARIABLE}="resume.on_mismatch=warn run.tag=2"'


def with_overrides(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the config with the variable's keys set. Values are written as on Hydra's command line."""
    merged = dict(config)
    for word in _words():
        from hydra.core.override_parser.overrides_parser import OverridesParser
        from hydra.errors import HydraException

        try:
            override = OverridesParser.create().parse_override(word)
            keys = override.key_or_group.split(".")
            is_plain = not (override.is_sweep_override() or override.is_delete())
        except HydraException:
            is_plain = False
        if not is_plain:
            raise ConfigError(
                VARIABLE, f"{word.partition('=')[0]!r} is not given one value. Write key=value, {_EXAMPLE}."
            )
        if keys[0] not in SETTINGS_SECTIONS or len(keys) == 1:
            sections = ", ".join(SETTINGS_SECTIONS)
            raise ConfigError(VARIABLE, f"{'.'.join(keys)} is not a key of expmgr's own sections: {sections}.")
        value = override.value()
        merged = _with_value(merged, keys, getattr(value, "text", value))
    return _with_ids_as_typed(merged)


def line_with(*settings: str) -> str:
    """Return a shell assignment of ``EXPMGR_OVERRIDES`` that adds these ``key=value`` settings to its present value."""
    text = text_with(*settings)
    return f'{VARIABLE}="{text}"' if set(text).isdisjoint('"$`\\!') else f"{VARIABLE}={shlex.quote(text)}"


def text_with(*settings: str) -> str:
    keys = {setting.partition("=")[0] for setting in settings}
    return shlex.join([*(word for word in _words() if word.partition("=")[0] not in keys), *settings])


def sets(key: str) -> bool:
    return any(word.partition("=")[0] == key for word in _words())


def override(key: str, text: str) -> str:
    """Write ``key=text`` so that it stays text. Hydra would read an id such as 12e45678 as a number."""
    try:
        float(text)
    except ValueError:
        return f"{key}={text}"
    return f'{key}="{text}"'


def _with_ids_as_typed(config: dict[str, Any]) -> dict[str, Any]:
    """Restore a run's id that Hydra has parsed as a float, such as 26e20785, to the text that was typed."""
    task = hydra_job.current().overrides.task if hydra_job.is_running() else ()
    for typed in filter(None, map(_ID_LIKE_A_FLOAT.fullmatch, (*task, *_words()))):
        section, key, text = typed.groups()
        if isinstance(given := config.get(section), Mapping) and str(given.get(key)) == str(float(text)):
            config = _with_value(config, [section, key], text)
    return config


def _words() -> list[str]:
    try:
        return shlex.split(os.environ.get(VARIABLE, ""))
    except ValueError as error:
        raise ConfigError(VARIABLE, f"{error}. Write key=value pairs, {_EXAMPLE}.") from None


def _with_value(section: Any, keys: list[str], value: Any) -> Any:
    if not keys:
        return value
    entries = dict(section) if isinstance(section, Mapping) else {}
    return entries | {keys[0]: _with_value(entries.get(keys[0]), keys[1:], value)}
