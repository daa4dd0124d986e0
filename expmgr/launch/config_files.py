"""How the entry point's Hydra reads the schema and the users' files."""

from dataclasses import asdict
from functools import reduce
from typing import Any

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from expmgr.config.schema import SETTINGS_SECTIONS, TRAINER_DEFAULTS, Settings, default_config

_SECTIONS = (*SETTINGS_SECTIONS, "checkpoint.keep", "trainer")


def register() -> None:
    schema = OmegaConf.create(default_config())
    for section in _SECTIONS:  # typed, but open: Hydra would stop at the first unknown key, where expmgr names them all
        OmegaConf.set_struct(OmegaConf.select(schema, section), False)
    ConfigStore.instance().store(name="expmgr_schema", node=schema)
    Plugins.instance()  # which registers Hydra's own source
    SourcesRegistry.instance().types[FileConfigSource.scheme()] = FileConfigSource


# Under the name of Hydra's own: a submitit job registers that anew, and Hydra refuses a class of another name.
class FileConfigSource(file_config_source.FileConfigSource):
    """Reads an empty section as its defaults. Left as null, it could not take an override."""

    def load_config(self, config_path: str) -> ConfigResult:
        loaded = super().load_config(config_path)
        if config_path.startswith(("exp/", "expmgr")) and isinstance(loaded.config, DictConfig):
            defaults, written = (
                asdict(Settings()) | {"trainer": TRAINER_DEFAULTS},
                OmegaConf.to_container(loaded.config),
            )
            for section in _SECTIONS:
                if reduce(_inside, section.split("."), written) is None:
                    OmegaConf.update(loaded.config, section, reduce(_inside, section.split("."), defaults), merge=False)
        return loaded


def _inside(tree: Any, name: str) -> Any:
    return tree.get(name, {}) if isinstance(tree, dict) else {}
