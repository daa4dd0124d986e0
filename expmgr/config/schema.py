"""Defines every key and its default. docs/reference/configuration.md explains them, and a test checks that it does."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, get_args, get_origin


class Rule(NamedTuple):
    """Says which values a key allows, beyond its type. ``wanted`` completes the message "Use ..."."""

    allows: Callable[[Any], bool]
    wanted: str


def one_of(*choices: object) -> Rule:
    spelled = ", ".join("null" if choice is None else str(choice).lower() for choice in choices)
    return Rule(choices.__contains__, f"one of {spelled}")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def above_zero(wanted: str, *others: object) -> Rule:
    return Rule(lambda value: value is None or value in others or (is_number(value) and value > 0), wanted)


_A_DURATION = "a number above 0 or a duration, as in 90, 10m or 04:00:00"
Count = Annotated[int, Rule(lambda count: count >= 0, "0 or more")]
Steps = Annotated[int | None, above_zero("a number above 0, or null")]
if TYPE_CHECKING:
    Duration = float | None
else:  # Hydra must let "10m" through, which `parse_settings` then turns into seconds
    Duration = Annotated[Any, above_zero(f"{_A_DURATION}, or null")]

# Lightning's defaults as of 2.6. Ids hash what differs from this table, so an entry must never change.
HASHED_TRAINER_DEFAULTS: dict[str, Any] = {
    "precision": None,
    "fast_dev_run": False,
    "max_epochs": None,
    "min_epochs": None,
    "max_steps": -1,
    "min_steps": None,
    "max_time": None,
    "limit_train_batches": None,
    "limit_val_batches": None,
    "overfit_batches": 0.0,
    "val_check_interval": None,
    "check_val_every_n_epoch": 1,
    "accumulate_grad_batches": 1,
    "gradient_clip_val": None,
    "gradient_clip_algorithm": None,
    "deterministic": None,
    "benchmark": None,
    "use_distributed_sampler": True,
    "plugins": None,
    "sync_batchnorm": False,
    "reload_dataloaders_every_n_epochs": 0,
    "callbacks": None,
}

# Hardware, display, logging, profiling, and what applies only outside fit.
UNHASHED_TRAINER_DEFAULTS: dict[str, Any] = {
    "accelerator": "auto",
    "strategy": "auto",
    "devices": "auto",
    "num_nodes": 1,
    "logger": False,
    "limit_test_batches": None,
    "limit_predict_batches": None,
    "num_sanity_val_steps": None,
    "log_every_n_steps": None,
    "enable_checkpointing": None,
    "enable_progress_bar": None,
    "enable_model_summary": None,
    "inference_mode": True,
    "profiler": None,
    "detect_anomaly": False,
    "barebones": False,
    "default_root_dir": None,
    "enable_autolog_hparams": True,
    "model_registry": None,
}

TRAINER_DEFAULTS = HASHED_TRAINER_DEFAULTS | UNHASHED_TRAINER_DEFAULTS

# These arguments of a DataLoader decide how quickly batches arrive, and not what is in them.
LOADER_OPTIONS = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory", "pin_memory_device")


@dataclass
class RunConfig:
    # By default "runs", or the platform's checkpoint folder.
    root: Annotated[str | None, Rule(lambda root: root != "", "a folder or a bucket, as in s3://bucket/prefix")] = None
    name: str | None = None  # the +exp choice, or "default"
    id: str | None = None
    tag: str | None = None
    ignore: list[str] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)
    test: Annotated[str | None, one_of(None, "best", "last")] = None
    save_diff: bool = False
    deterministic: bool = False
    pin_code: bool = True


@dataclass
class ResumeConfig:
    mode: Annotated[str, one_of("auto", "require", "never")] = "auto"
    checkpoint: str | None = None
    load: Annotated[str, one_of("all", "state", "weights")] = "all"
    skip_batches: Count = 0
    allow_resize: bool = False
    trust_pickle: bool = False
    exact: bool = True
    on_mismatch: Annotated[str, one_of("refuse", "warn", "new")] = "refuse"
    unchecked: list[str] = field(default_factory=list)
    streams: Annotated[str, one_of("auto", "state", "replay")] = "auto"

    @property
    def may_resize(self) -> bool:
        return self.allow_resize or self.on_mismatch == "warn"


@dataclass
class PreemptionConfig:
    enabled: bool = True
    signals: Any = field(default_factory=lambda: ["SIGTERM", "SIGUSR1"])
    grace_seconds: Duration = None
    max_seconds: Duration = None
    requeue: Annotated[Any, one_of("auto", True, False)] = "auto"
    cloud: Annotated[str | None, one_of(None, "aws", "gcp", "azure")] = None
    stall_seconds: Duration = None
    max_restarts: Count = 0


@dataclass
class KeepConfig:
    last: Annotated[int, Rule(lambda count: count >= 1, "1 or more: the newest checkpoint is the resume point")] = 2
    best: Count = 1
    monitor: str | None = None
    mode: Annotated[str, one_of("min", "max")] = "min"
    every_steps: Steps = None


@dataclass
class CheckpointConfig:
    enabled: bool = True
    on_crash: bool = True
    on_nan: Annotated[str, one_of("warn", "stop")] = "stop"
    background: bool = True
    incremental: bool = False
    keep_objects: bool = True
    model_folders: bool = True
    every_steps: Steps = None
    every_seconds: Annotated[Any, above_zero(f"{_A_DURATION}, or auto or null", "auto")] = "auto"
    keep: KeepConfig = field(default_factory=KeepConfig)


@dataclass
class MlflowConfig:
    enabled: bool = True
    tracking_uri: str | None = None
    experiment: Annotated[str | None, Rule(lambda name: name != "", "a name, or null")] = None  # the run's name


@dataclass
class Settings:
    """Holds the sections that say how expmgr operates. The rest of a config says what is trained."""

    run: RunConfig = field(default_factory=RunConfig)
    resume: ResumeConfig = field(default_factory=ResumeConfig)
    preemption: PreemptionConfig = field(default_factory=PreemptionConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    mlflow: MlflowConfig = field(default_factory=MlflowConfig)


SETTINGS_SECTIONS = tuple(vars(Settings()))


def _keys(section: Any, prefix: str = "") -> Iterator[tuple[Any, ...]]:
    """Yield each dotted key with its type, and its rule if it has one."""
    for each in fields(section):
        if is_dataclass(each.type):
            yield from _keys(each.type, f"{prefix}{each.name}.")
        else:
            yield prefix + each.name, *(get_args(each.type) if get_origin(each.type) is Annotated else [each.type])


RULES: dict[str, Rule] = {key: rule for key, _, *rules in _keys(Settings) for rule in rules}
KEYS_THAT_ARE_NOT_TEXT = {
    "seed",
    *(key for key, kind, *_ in _keys(Settings) if kind not in (str, str | None)),
    *(f"trainer.{name}" for name in TRAINER_DEFAULTS if name not in ("default_root_dir", "model_registry")),
}


def default_config() -> dict[str, Any]:
    """Return the default config. Its root is open, so that an experiment can add values for its keys to interpolate."""
    experiment = {"seed": 0, "model": {}, "data": {}, "callbacks": {}, "loggers": {}, "trainer": dict(TRAINER_DEFAULTS)}
    return experiment | vars(Settings())
