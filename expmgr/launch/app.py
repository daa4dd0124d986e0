"""Sets Hydra up so that the user's files win, a mistake gets one line, and no secret is written or logged."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException, ConfigCompositionException, MissingConfigException
from omegaconf import DictConfig
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

import expmgr
from expmgr.config.checks import explain, unknown_key
from expmgr.console import outliving_output, print_in_any_locale
from expmgr.errors import EXIT_FAILED, ConfigError, ExpmgrError, did_you_mean
from expmgr.launch import config_files, startup_signals
from expmgr.launch.job import run_job
from expmgr.launch.logs import report
from expmgr.tracking import publisher

_PACKAGE = Path(expmgr.__file__).parent
# Inside the package in a wheel, and beside it in a checkout.
PACKAGED_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def run_app(held: set[int]) -> None:
    command, sweeper = sys.argv.copy(), os.getpid()

    def task(config: DictConfig) -> Any:
        sys.argv[:] = command  # what is recorded, and what Lightning starts the other ranks with
        is_in_a_pool = os.getpid() != sweeper and "joblib" in HydraConfig.get().launcher._target_
        with startup_signals.in_a_worker() if is_in_a_pool else nullcontext():
            return run_job(config)

    print_in_any_locale()
    os.environ.setdefault("HYDRA_FULL_ERROR", "1")  # so that exceptions reach this function, and debuggers
    try:
        with outliving_output(), config_files.registered(), startup_signals.holding(held):
            own_folder, sys.argv[1:] = _rearranged(command[1:])
            hydra.main(config_path=own_folder or str(PACKAGED_CONF), config_name="expmgr", version_base="1.3")(task)()
    except startup_signals.JobHasLeft as left:
        raise SystemExit(*left.args) from None
    except (ExpmgrError, CompactHydraException, OmegaConfBaseException, yaml.MarkedYAMLError, RecursionError) as error:
        if getattr(error, "in_users_code", False):
            raise
        report(_explained(error))
        raise SystemExit(EXIT_FAILED) from None
    finally:
        publisher.catch_up()


def _rearranged(arguments: list[str]) -> tuple[str | None, list[str]]:
    """Return the user's config folder, if any, and the arguments to give Hydra.

    Hydra searches ``--config-dir`` last, so the user's folder and the packaged one swap places. ``+exp`` is rewritten
    so that an experiment sets top-level keys even without ``# @package _global_``.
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
    if isinstance(error, RecursionError):
        return "a defaults list includes itself, or an override is nested too deeply. Break the cycle."
    cause = error.__cause__ or error.__context__
    if isinstance(error, ConfigCompositionException) and isinstance(cause, ConfigAttributeError | ConfigKeyError):
        key = str(cause.full_key)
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
