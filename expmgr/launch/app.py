"""Hydra, set up so that users' files win, mistakes get one line, and no secret is written or logged."""

import os
import re
import sys
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import CompactHydraException, ConfigCompositionException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

import expmgr
from expmgr.config.checks import did_you_mean, explain, unknown_key
from expmgr.config.schema import SETTINGS_SECTIONS, default_config
from expmgr.console import print_in_any_locale
from expmgr.errors import EXIT_FAILED, ConfigError, ExpmgrError
from expmgr.launch import startup_signals
from expmgr.launch.job import run_job
from expmgr.launch.logs import report

_PACKAGE = Path(expmgr.__file__).parent
# Inside the package in a wheel, and beside it in a checkout.
PACKAGED_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_SECTIONS = (*SETTINGS_SECTIONS, "checkpoint.keep", "trainer")


def run_app(held: set[int]) -> None:
    command, jobs = sys.argv.copy(), 0

    def task(config: DictConfig) -> Any:
        nonlocal jobs
        jobs += 1
        sys.argv[:] = command  # what is recorded, and what Lightning starts the other ranks with
        return run_job(config)

    def run(arguments: list[str]) -> None:
        own_folder, sys.argv[1:] = _rearranged(arguments)
        hydra.main(config_path=own_folder or str(PACKAGED_CONF), config_name="expmgr", version_base="1.3")(task)()

    print_in_any_locale()
    ConfigStore.instance().store(name="expmgr_schema", node=_schema())
    os.environ.setdefault("HYDRA_FULL_ERROR", "1")  # so that exceptions reach this function, and debuggers
    try:
        with startup_signals.holding(held):
            try:
                run(command[1:])
            except (ConfigCompositionException, AssertionError):
                if jobs or (filled := _with_sections_filled(command[1:])) == command[1:]:
                    raise
                run(filled)
    except (ExpmgrError, CompactHydraException, OmegaConfBaseException, yaml.MarkedYAMLError) as error:
        if getattr(error, "in_users_code", False):
            raise
        report(_explained(error))
        raise SystemExit(EXIT_FAILED) from None


def _schema() -> DictConfig:
    """Typed, but open to unknown keys: Hydra would stop at the first, and expmgr's own check names them all."""
    schema = OmegaConf.create(default_config())
    for section in _SECTIONS:
        node = OmegaConf.select(schema, section)
        OmegaConf.set_struct(node, False)
        node._metadata.optional = True  # a file may leave it empty
    return schema


def _with_sections_filled(arguments: list[str]) -> list[str]:
    """Hydra cannot set a key in a section that a file has left empty, until that is made a mapping again."""
    sections = [section for section in _SECTIONS if any(a.lstrip("+").startswith(f"{section}.") for a in arguments)]
    forced = [
        f"++{a.lstrip('+')}" if a.lstrip("+").startswith(tuple(f"{s}." for s in sections)) else a for a in arguments
    ]
    return [*(f"++{section}={{}}" for section in sections), *forced]


def _rearranged(arguments: list[str]) -> tuple[str | None, list[str]]:
    """Hydra searches ``--config-dir`` last, so the user's folder and the packaged one swap places.

    An experiment sets top-level keys whether or not its file begins with ``# @package _global_``.
    """
    folder: Path | None = None
    options: list[str] = []
    overrides: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name in ("--config-dir", "-cd"):
            folder = Path(value if equals else next(remaining, "")).expanduser().absolute()
            if not folder.is_dir():
                raise ConfigError("--config-dir", f"there is no folder {folder}. Name the one that holds exp/.")
        elif equals and name in ("exp", "+exp"):
            overrides.append(f"+exp@_global_={value}")
        else:
            # argparse takes the overrides only as one run, with no option among them.
            (overrides if (equals and not argument.startswith("-")) or argument.startswith("~") else options).append(
                argument
            )
    packaged = ["--config-dir", str(PACKAGED_CONF)] if folder else []
    return str(folder) if folder else None, [*packaged, *overrides, *options]


def _explained(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        hint = did_you_mean(choice, error.options) or f"There are: {', '.join(error.options)}."
        return f"{group}: there is no {choice}.yaml. {hint} Files of your own need --config-dir."
    cause = error.__cause__ or error.__context__
    if missing := re.match(r"Could not override '([^']+)'\.\s+To append to your config use \+", str(error)):
        key = missing[1]
        if key.partition(".")[0] in ("model", "data", "callbacks", "loggers"):
            siblings = getattr(cause, "parent_node", None) or ()
            hint = did_you_mean(key, (f"{key.rpartition('.')[0]}.{name}" for name in siblings))
            return f"{key}: the experiment does not set it. {hint or f'To add it, write +{key}=...'}"
        return str(unknown_key(key, ["seed", "model", "data", "callbacks", "loggers"]))
    for candidate in (error, cause):
        if isinstance(candidate, OmegaConfBaseException) and candidate.full_key:
            return str(explain(candidate))
    if isinstance(error, yaml.MarkedYAMLError):
        return f"a config file is not valid YAML: {' '.join(str(error).split())}"
    return str(error)
