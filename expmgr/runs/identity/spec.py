"""Describes what one launch asks for: a checked config, and the run that it names."""

import uuid
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from expmgr.config.checks import check_name, parse_settings
from expmgr.config.schema import SETTINGS_SECTIONS, UNHASHED_TRAINER_DEFAULTS, Settings
from expmgr.config.secrets import Secrets
from expmgr.config.tree import flatten, is_under
from expmgr.errors import ConfigError, ExpmgrError, did_you_mean
from expmgr.runs.identity.ids import Identity, identity_of, refuse_volatile, run_id, without
from expmgr.storage import Storage, open_storage

# Of Lightning's Trainer, the arguments that have no say in the result, and the limits, which an extension raises.
_OPERATING = dict.fromkeys(("Trainer", "trainer"), (*UNHASHED_TRAINER_DEFAULTS, "max_steps", "max_epochs"))


@dataclass(frozen=True)
class Program:
    """Describes the code and the command of a launch."""

    code: dict[str, str]  # a fingerprint of each function, class and file's top level that counts, by name
    arguments: list[str] | None  # None where a config takes their place


@dataclass(frozen=True)
class RunSpec:
    root: Storage
    name: str
    id: str
    settings: Settings
    config: dict[str, Any]  # resolved, with its secrets masked
    unresolved: dict[str, Any]  # by dotted key, as written; never stored
    secrets: Secrets
    identity: Identity
    counts_may_rise: bool = False  # any whole number in the identity may be the run's length, as in a script's loop
    accumulation: int | None = None  # as configured, where the front end can change it to keep the global batch
    ranks_per_replica: int = 1  # those that read the same batches, as under tensor parallelism
    folder_marker: str | None = None  # the file by which a checkpoint folder that the framework wrote is known
    is_extended: bool = False  # the script asks for more training than the finished run had
    program: Program | None = None  # known once the objects are built
    # By the name of a trainer's class, the arguments that may change without that being an edit.
    operating: Mapping[str, Collection[str]] = field(default_factory=lambda: _OPERATING)
    deciding: Mapping[str, Any] = field(default_factory=dict)  # its arguments that count, and that the identity lacks
    # For the run if it turns out to be new. Loggers that go by the uid are opened before the run is made.
    fresh_uid: str = field(default_factory=lambda: uuid.uuid4().hex, compare=False)

    @classmethod
    def of(
        cls,
        resolved: Mapping[str, Any],
        unresolved: Mapping[str, Any],
        *,
        default_root: str,
        default_name: str,
        variables: Iterable[str] = (),
    ) -> "RunSpec":
        """Check a config and compute its run's id.

        The keys in ``variables`` and in ``run.ignore`` do not affect the id.
        """
        settings = parse_settings(resolved)
        _check_keys_exist("run.secrets", settings.run.secrets, resolved)
        complete = dict(resolved) | asdict(settings) | {"seed": resolved.get("seed", 0)}
        secrets = Secrets.find(complete, settings.run.secrets)
        config = secrets.mask_config(complete, unresolved)
        identity = identity_of(config, [*settings.run.ignore, *variables])
        templates = flatten(unresolved)
        refuse_volatile(identity, templates)
        name = settings.run.name or default_name
        if mistake := check_name("run.name", name):
            raise mistake
        try:
            root = open_storage(settings.run.root or default_root)
        except ExpmgrError as error:
            raise ConfigError("run.root", str(error)) from None
        return cls(root, name, settings.run.id or run_id(identity), settings, config, templates, secrets, identity)

    @property
    def storage(self) -> Storage:
        return self.root.child(self.label)

    @property
    def label(self) -> str:
        return f"{self.name}/{self.id}"

    @property
    def ignored_flags(self) -> list[str]:
        """The command's flags whose change is not an edit, as a script or LightningCLI spells them."""
        names = {name for each in self.operating.values() for name in each}
        return [*self.settings.run.ignore, *names, *(f"trainer.{name}" for name in names), "local_rank"]

    @property
    def operating_settings(self) -> dict[str, Any]:
        """Every key that is not in the identity."""
        return {key: value for key, value in flatten(self.config).items() if key not in self.identity and value != {}}

    def with_trainer(self, arguments: Mapping[str, Any]) -> "RunSpec":
        """Return the spec with a script's own Trainer arguments added, which decide the result like any others."""
        trainer = (self.config.get("trainer") or {}) | self.secrets.mask_config(arguments, {})
        merged = without(self.identity, ["trainer"]) | identity_of({"trainer": trainer}, self.settings.run.ignore)
        identity = dict(sorted(merged.items()))
        config = self.config | {"trainer": trainer}
        return replace(self, id=self.settings.run.id or run_id(identity), config=config, identity=identity)


def _check_keys_exist(setting: str, keys: Iterable[str], config: Mapping[str, Any]) -> None:
    """Refuse a key that the config lacks, since a misspelt name would leave a secret unmasked."""
    known = [*flatten(config), *SETTINGS_SECTIONS]
    for key in keys:
        if not any(is_under(other, [key]) for other in known):
            hint = did_you_mean(key, known) or "Give its full dotted name, such as data.login."
            raise ConfigError(setting, f"the config has no key {key}. {hint}")
