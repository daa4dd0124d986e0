"""Builds objects from configs, and gives a short message where a config is wrong."""

import inspect
import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from omegaconf import DictConfig, OmegaConf

from expmgr.config.schema import TRAINER_DEFAULTS
from expmgr.config.targets import check_targets
from expmgr.config.tree import change_leaves, flatten
from expmgr.errors import ConfigError
from expmgr.frontends.lightning import compat
from expmgr.frontends.lightning.compat import LightningModule, RichProgressBar, Trainer, is_a
from expmgr.frontends.lightning.support import refuse_unsupported
from expmgr.frontends.lightning.versions import rich_bar_works
from expmgr.frontends.patching import extended

_SHOWN_ON_A_TERMINAL = {"enable_progress_bar": "ProgressBar", "enable_model_summary": "ModelSummary"}


def build(key: str, config: Any, kind: str, **defaults: Any) -> Any:
    """Build an instance of Lightning's class ``kind`` from its config.

    ``defaults`` fill in the arguments that the target takes and the config does not give.
    """
    if not isinstance(config, DictConfig) or "_target_" not in config:
        raise ConfigError(f"{key}._target_", f"is not set. Name a {kind} class there.")
    takes = check_targets(key, OmegaConf.to_container(config, resolve=True), supplied=defaults)
    built = _instantiate(config, **{k: v for k, v in defaults.items() if k in takes and config.get(k) is None})
    if not is_a(built, kind):
        raise ConfigError(f"{key}._target_", f"{config._target_} does not give a lightning {kind}. Name one.")
    return built


class TrainerBuilder:
    """Builds a trainer from the config's ``trainer``, ``callbacks`` and ``loggers``, and the script's arguments."""

    def __init__(self, config: Mapping[str, Any], arguments: Mapping[str, Any], files: str | None) -> None:
        """``files`` is the run's folder for loggers and callbacks, where the run is on this machine."""
        self._config, self._arguments, self._files = config, arguments, files
        self.trainer: Trainer = object.__new__(import_module(package := self._likely_package()).Trainer)
        self._build(package)

    def suit(self, model: object) -> None:
        """Rebuild the trainer in place from the model's Lightning package, if it was built from the other one.

        ``lightning.pytorch`` and ``pytorch_lightning`` refuse each other's models.
        """
        if (package := compat.package_name_of(model)) not in (None, compat.package_name_of(self.trainer)):
            vars(self.trainer).clear()
            self.trainer.__class__ = import_module(package).Trainer
            self._build(package)

    def _likely_package(self) -> str:
        given = (compat.package_name_of(item) for value in self._arguments.values() for item in _listed(value))
        only_the_old = compat.OLD in sys.modules and compat.NEW not in sys.modules
        return (
            next(filter(None, given), None)
            or compat.package_name(map(str, flatten(self._config.get("trainer") or {}).values()))
            or (compat.OLD if only_the_old else compat.NEW)
        )

    def _build(self, package: str) -> None:
        pl, options = import_module(package), self._options(package) | dict(self._arguments)
        root = options.setdefault("default_root_dir", self._files) or "."
        callbacks = _joined(_listed(options.get("callbacks")), self._build_each("callbacks", "Callback", package))
        loggers = _joined(_listed(options.get("logger")), self._build_each("loggers", "Logger", package, save_dir=root))
        options |= {"callbacks": callbacks, "logger": loggers or options.get("logger") is True}
        if not options.get("barebones"):
            options.setdefault("enable_checkpointing", any(is_a(callback, "Checkpoint") for callback in callbacks))
            for name, kind in _SHOWN_ON_A_TERMINAL.items():  # a log file gets expmgr's plain lines
                options.setdefault(name, sys.stdout.isatty() or any(is_a(callback, kind) for callback in callbacks))
            if options["enable_progress_bar"] and not any(is_a(callback, "ProgressBar") for callback in callbacks):
                rich = extended(pl.callbacks.RichProgressBar, DefaultBar)
                callbacks.append(rich() if rich_bar_works(pl) else pl.callbacks.TQDMProgressBar())
        try:
            pl.Trainer.__init__(self.trainer, **options)
        except (pl.utilities.exceptions.MisconfigurationException, ValueError, TypeError) as error:
            raise ConfigError("trainer", str(error)) from None
        refuse_unsupported(self.trainer)

    def _options(self, package: str) -> dict[str, Any]:
        options = {}
        for name, value in self._section("trainer", package).items():
            if name != "_target_" and repr(value) != repr(TRAINER_DEFAULTS[name]):
                if isinstance(value, dict | list):
                    check_targets(f"trainer.{name}", value)
                    value = _instantiate(_literal(value), _convert_="all")
                options[name] = value
        return options

    def _build_each(self, section: str, kind: str, package: str, **defaults: Any) -> list[Any]:
        entries = ((name, entry) for name, entry in self._section(section, package).items() if entry is not None)
        return [build(f"{section}.{name}", _literal(entry), kind, **defaults) for name, entry in entries]

    def _section(self, name: str, package: str) -> dict[str, Any]:
        """Return a section of the config, with Lightning's classes renamed to those of the trainer's package."""

        def translate(key: str, value: Any) -> Any:
            return compat.in_package(value, package) if key.endswith("_target_") and isinstance(value, str) else value

        return change_leaves(self._config.get(name) or {}, translate)


class DefaultBar(RichProgressBar):
    """Corrects Lightning's bar, which under ``max_steps`` alone takes steps for batches: "Epoch 1/-2, 424/212"."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if trainer.max_epochs == -1 and self.progress is not None and self.train_progress_bar_id is not None:
            total, window = trainer.num_training_batches, trainer.accumulate_grad_batches
            if trainer.max_steps > 0:
                total = min(total, (batch_idx // window + trainer.max_steps - trainer.global_step) * window)
            self.progress.update(self.train_progress_bar_id, total=total, description=f"Epoch {trainer.current_epoch}")


def _joined(given: list[Any], configured: list[Any]) -> list[Any]:
    """Return the ``given`` callbacks or loggers, followed by the ``configured`` ones that do not duplicate them."""
    unmatched, joined = list(given), list(given)
    for item in configured:
        twin = next((index for index, other in enumerate(unmatched) if _is_twin(item, other)), None)
        if twin is None:
            joined.append(item)
        else:
            del unmatched[twin]
    return joined


def _is_twin(one: Any, other: Any) -> bool:
    """Tell whether two objects have the same class, and the same plain values for their constructor's arguments."""
    if type(one) is not type(other):
        return False
    if is_a(one, "Callback") and compat.overrides(one, "state_dict"):  # a trainer takes only one with each key
        return bool(one.state_key == other.state_key)
    names = [spelled for name in inspect.signature(type(one)).parameters for spelled in (name, f"_{name}")]
    pairs = ((vars(one).get(name), vars(other).get(name)) for name in names)
    return all(a == b for a, b in pairs if isinstance(a, str | int | float | None))


def _listed(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _literal(value: Any) -> Any:
    """Turn resolved values into a config again, escaping anything that looks like an interpolation."""
    if not isinstance(value, dict | list):
        return value
    escaped = change_leaves({"": value}, lambda _, leaf: leaf.replace("${", r"\${") if isinstance(leaf, str) else leaf)
    return OmegaConf.create(escaped[""], flags={"allow_objects": True})


def _instantiate(config: Any, **arguments: Any) -> Any:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    try:
        return instantiate(config, **arguments)
    except InstantiationException as error:  # the constructor's own traceback is the one that helps
        raise error.__cause__ or error from None
