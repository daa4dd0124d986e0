"""Describes the Hydra job that this process may be running, and masks secrets in Hydra's files."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from expmgr.config.secrets import Secrets

# These reach jobs that a launcher runs in other processes.
SWEEP_DIGEST, SWEPT_KEYS = "EXPMGR_SWEEP", "EXPMGR_SWEPT"


def is_running() -> bool:
    module = sys.modules.get("hydra.core.hydra_config")
    return bool(module and module.HydraConfig.initialized())


def current() -> Any:
    """Return the running job's Hydra config. A script that does not use Hydra never waits for its import."""
    from hydra.core.hydra_config import HydraConfig

    return HydraConfig.get()


def _is_in_a_sweep() -> bool:
    return is_running() and getattr(current().mode, "name", None) == "MULTIRUN"


def is_expmgrs_own() -> bool:
    """Tell whether the config is that of ``python -m expmgr.train``."""
    return is_running() and current().job.config_name == "expmgr"


def job_number() -> int | None:
    """Return the number of this job in its sweep, or None."""
    return OmegaConf.select(current(), "job.num") if is_running() else None


def experiment_choice() -> str | None:
    """Return the ``+exp`` choice as one folder name: ``vision/resnet`` becomes ``vision-resnet``."""
    choices = current().runtime.choices if is_running() else {}
    choice = choices.get("exp") or choices.get("exp@_global_")
    return str(choice).removesuffix(".yaml").replace("/", "-") if choice else None


def sweep_label() -> str | None:
    """Return the label of this job's sweep, or None. The same command gives the same one, in any order of overrides."""
    if not _is_in_a_sweep() or SWEEP_DIGEST not in os.environ:
        return None
    return f"{experiment_choice() or 'sweep'}-{os.environ[SWEEP_DIGEST]}"


def runs_jobs_in_turn() -> bool:
    """Tell whether this is a job of a sweep whose jobs all run in this process, one after the other."""
    return _is_in_a_sweep() and str(current().launcher._target_).endswith(".BasicLauncher")


def swept_values(secrets: Secrets) -> dict[str, str]:
    """Return this job's values of the keys that its sweep varies, as they were typed."""
    if not sweep_label():
        return {}
    overrides = (text.lstrip("+").partition("=") for text in secrets.mask_command(current().overrides.task))
    values = {key.partition("@")[0]: value for key, _, value in overrides}
    return {key: values[key] for key in os.environ.get(SWEPT_KEYS, "").split() if key in values}


def launch_folder() -> Path:
    """Return the working folder, or the one where the command was given if ``hydra.job.chdir`` has left that."""
    here = Path.cwd()
    runtime: Any = current().runtime if is_running() else {}
    if "output_dir" not in runtime:  # a config that was only composed has none
        return here
    launched, output = Path(runtime.cwd).resolve(), Path(runtime.cwd, runtime.output_dir).resolve()
    return launched if output != launched and here.is_relative_to(output) else here


def config_files() -> Iterator[Path]:
    """Yield the YAML files in Hydra's config folders.

    If a config folder contains the working folder, only its top level and the chosen config groups are searched.
    """
    runtime: Any = current().runtime if is_running() else {}
    for source in runtime.get("config_sources") or ():
        package = sys.modules.get(source.path) if source.schema == "pkg" and source.provider != "hydra" else None
        for path in [source.path] if source.schema == "file" else getattr(package, "__path__", ()):
            folder = Path(runtime.cwd, path)
            groups = {choice.partition("@")[0] for choice in runtime.choices}
            yield from folder.glob("*.yaml")
            for group in groups if launch_folder().is_relative_to(folder.resolve()) else [""]:
                yield from (folder / group).rglob("*.yaml")


def arguments_of_a_sweeps_job() -> list[str] | None:
    """Return the arguments that would run this job alone, or None outside a sweep."""
    if not _is_in_a_sweep():
        return None
    hydra = current()
    folders = {source.provider: source.path for source in hydra.runtime.config_sources if source.schema == "file"}
    options = {"path": folders.get("main"), "dir": folders.get("command-line"), "name": hydra.job.config_name}
    return [*(f"--config-{name}={value}" for name, value in options.items() if value), *hydra.overrides.task]


def mask_dumps(secrets: Secrets, masked_config: dict[str, Any]) -> None:
    """Mask secrets in the config files that a user's own Hydra app wrote before expmgr was called."""
    if not (secrets.values and is_running()):
        return
    hydra = current()
    dumps = [Path(hydra.sweep.dir, "multirun.yaml")] if _is_in_a_sweep() else []
    if hydra.output_subdir:
        folder = Path(hydra.runtime.output_dir, hydra.output_subdir)
        dumps += [folder / "hydra.yaml", folder / "overrides.yaml"]
        (folder / "config.yaml").write_text(yaml.safe_dump(masked_config, sort_keys=False), encoding="utf-8")
    for dump in filter(Path.is_file, dumps):
        dump.write_text(secrets.scrub(dump.read_text(encoding="utf-8")), encoding="utf-8")
