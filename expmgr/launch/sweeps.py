"""Supports Hydra's multirun, in which each job is its own run and all carry their sweep's label."""

import json
import math
import os
import sys
from contextlib import ExitStack, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import xxhash
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import JobReturn
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from expmgr.config import hydra_job
from expmgr.config.schema import SETTINGS_SECTIONS
from expmgr.config.secrets import Secrets
from expmgr.config.tree import is_under
from expmgr.errors import EXIT_FAILED, ConfigError
from expmgr.launch import startup_signals
from expmgr.launch.logs import report, scrubbed_logs
from expmgr.storage import open_storage


class SweepCallback(Callback):
    """Puts a sweep's label in the environment, and keeps secrets out of what Hydra writes and prints for it."""

    def __init__(self) -> None:
        self._stack = ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        return {"_stack": ExitStack()}

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        launcher = config.hydra.launcher
        is_joblibs = "joblib" in str(launcher._target_)
        is_sequential = str(launcher._target_).endswith(".BasicLauncher") or (is_joblibs and launcher.n_jobs == 1)
        if is_joblibs and not is_sequential and config.preemption.enabled:
            self._stack.enter_context(startup_signals.passing_notices_on(config))
        elif not is_sequential:
            startup_signals.release()  # this process only waits for the jobs, and a signal may end it
        swept = _swept_values(config)
        written: Any = OmegaConf.to_container(config)
        secrets = Secrets.find({k: v for k, v in written.items() if k != "hydra"}, config.run.secrets)
        secrets = Secrets(secrets.named, secrets.values + Secrets.find(swept, secrets.named).values)
        operating = [*SETTINGS_SECTIONS, "loggers"]
        masked = secrets.mask_config(swept, {}).items()
        deciding = {key: values for key, values in masked if key == "run.tag" or not is_under(key, operating)}
        os.environ[hydra_job.SWEEP_DIGEST] = xxhash.xxh32_hexdigest(json.dumps(deciding, sort_keys=True).encode())
        varied = (override.key_or_group for override in _overrides(config) if override.is_sweep_override())
        os.environ[hydra_job.SWEPT_KEYS] = " ".join(varied)
        for name in (hydra_job.SWEEP_DIGEST, hydra_job.SWEPT_KEYS):
            self._stack.callback(os.environ.pop, name, None)
        if "submitit_folder" in launcher:
            _keep_job_files_private(launcher, has_secrets=bool(secrets.values))
        if secrets.values:
            self._stack.enter_context(scrubbed_logs(secrets))
            # Every sweeper dumps the whole config here, and none can be told not to.
            dump = Path(config.hydra.sweep.dir, "multirun.yaml")
            dump.parent.mkdir(parents=True, exist_ok=True)
            dump.unlink(missing_ok=True)
            dump.symlink_to(os.devnull)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        """Mask secrets in the job's overrides, which Hydra prints if the job has failed, in a sweep or not."""
        secrets = Secrets(tuple(config.run.secrets))
        job_return.overrides = [o.replace("@_global_=", "=") for o in secrets.mask_command(job_return.overrides or [])]

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        self._stack.close()
        results = Path(config.hydra.sweep.dir, "optimization_results.yaml")
        if results.is_file() and yaml.safe_load(results.read_bytes()).get("best_value") in (math.inf, -math.inf):
            report("no trial of the search has a finite score. Narrow its ranges.")
            raise SystemExit(EXIT_FAILED)  # Hydra turns any other exception of a callback into a warning


def worst_score() -> float | None:
    """Return the score that tells a search to avoid a diverged job's values, or None outside a search.

    Optuna's sweeper ends the whole search at a job that raises or returns NaN.
    """
    hydra = HydraConfig.get()
    direction = hydra.sweeper.get("direction") if hydra.mode is RunMode.MULTIRUN else None
    return {"minimize": math.inf, "maximize": -math.inf}.get(str(getattr(direction, "name", direction)))


def refuse_shared_id(run_path: str, secrets: Secrets) -> None:
    """Raise if two different jobs of a sweep name one run: the second would report the first one's result."""
    hydra = HydraConfig.get()
    if hydra.mode is not RunMode.MULTIRUN:
        return
    mine = dict(override.lstrip("+").partition("=")[::2] for override in secrets.mask_command(hydra.overrides.task))
    command = xxhash.xxh32_hexdigest(json.dumps(secrets.mask_command(sys.argv)).encode())
    claims, key = (
        open_storage(Path(hydra.sweep.dir)),
        f"runs/{command}-{xxhash.xxh32_hexdigest(run_path.encode())}.json",
    )
    with suppress(FileExistsError):
        claims.create(key, json.dumps(mine).encode())
    first = json.loads(claims.read(key))
    if differing := sorted(name for name in first.keys() | mine.keys() if first.get(name) != mine.get(name)):
        name, label = differing[0].replace("@_global_", ""), "/".join(run_path.split("/")[-2:])
        raise ConfigError(
            name,
            f"the jobs with {first.get(differing[0])} and {mine.get(differing[0])} would share run {label}, "
            f"since this key does not change the id. To run both, add 'run.tag=${{{name}}}' and leave run.id unset.",
        )


def _keep_job_files_private(launcher: DictConfig, *, has_secrets: bool) -> None:
    """Close submitit's folder to other users, since its files hold the overrides as they were typed.

    A folder that the user has named may be shared, so with secrets the files go into one of their own inside it.
    """
    parts = Path(launcher.submitit_folder).parts
    fixed = Path(*takewhile(lambda part: "%" not in part, parts))  # the rest names each job
    if fixed.name != ".submitit" and has_secrets:
        own = fixed / f".submitit-{os.getuid()}"
        with read_write(launcher):
            launcher.submitit_folder, fixed = str(own.joinpath(*parts[len(fixed.parts) :])), own
    if fixed.name.startswith(".submitit"):
        fixed.mkdir(parents=True, exist_ok=True)
        fixed.chmod(0o700)


def _overrides(config: DictConfig) -> list[Override]:
    arguments = list(config.hydra.overrides.task)
    with suppress(OmegaConfBaseException):
        arguments += [f"{key}={values}" for key, values in (config.hydra.sweeper.get("params") or {}).items()]
    return OverridesParser.create().parse_overrides(arguments)


def _swept_values(config: DictConfig) -> dict[str, list[str]]:
    return {
        override.key_or_group: sorted(override.sweep_string_iterator())
        if override.is_choice_sweep()
        else [str(override.input_line).partition("=")[2]]
        for override in _overrides(config)
    }
