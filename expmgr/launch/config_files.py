"""Tells the entry point's Hydra how to read the schema and the user's files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any
from unittest import mock

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from expmgr.config.limits import MOST_FILE_BYTES, check_yaml, too_deep
from expmgr.config.schema import SETTINGS_SECTIONS, TRAINER_DEFAULTS, Settings, default_config
from expmgr.config.tree import flatten
from expmgr.errors import ConfigError, ExpmgrError

_HEADER_CHARACTERS = 512  # as many as Hydra reads
_SECTIONS = (*SETTINGS_SECTIONS, "checkpoint.keep", "trainer")


@contextmanager
def registered() -> Iterator[None]:
    """Give Hydra the schema and the bounded file reader for the length of the block."""
    schema = OmegaConf.create(default_config())
    for section in _SECTIONS:  # typed, but open: Hydra would stop at the first unknown key, where expmgr names them all
        OmegaConf.set_struct(OmegaConf.select(schema, section), False)
    Plugins.instance()  # which registers Hydra's own source
    store, sources = ConfigStore.instance(), SourcesRegistry.instance().types
    with mock.patch.dict(store.repo), mock.patch.dict(sources, {FileConfigSource.scheme(): FileConfigSource}):
        store.store(name="expmgr_schema", node=schema)
        yield


# Under the name of Hydra's own: a submitit job registers that anew, and Hydra refuses a class of another name.
class FileConfigSource(file_config_source.FileConfigSource):
    """Loads config files within the size limits. An empty section gets its defaults, since null takes no override."""

    def load_config(self, config_path: str) -> ConfigResult:
        loaded = self._load_within_limits(config_path)
        if config_path.startswith(("exp/", "expmgr")) and isinstance(loaded.config, DictConfig):
            defaults = asdict(Settings()) | {"trainer": TRAINER_DEFAULTS}
            written: Any = OmegaConf.to_container(loaded.config)
            for key, value in flatten(written).items():
                if key in _SECTIONS and value is None:
                    OmegaConf.update(loaded.config, key, reduce(getitem, key.split("."), defaults), merge=False)
        return loaded

    def _load_within_limits(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.is_file():
            return super().load_config(config_path)  # which says so
        if path.stat().st_size > MOST_FILE_BYTES:
            problem = (
                f"is larger than {MOST_FILE_BYTES >> 20} MiB. Keep large data in a file of its own, and give its path."
            )
            raise ConfigError(str(path), problem)
        try:
            text = path.read_text(encoding="utf-8-sig")
            check_yaml(text, str(path))
            loaded = super().load_config(config_path)
        except UnicodeDecodeError:
            raise ConfigError(str(path), "is not UTF-8 text. Save it in that encoding.") from None
        except OmegaConfBaseException:
            raise
        except RecursionError:  # in the grammar of an interpolation
            raise too_deep(str(path)) from None
        # PyYAML lets the errors of a value that does not fit its tag through.
        except (yaml.YAMLError, OSError, ValueError, TypeError, LookupError, AttributeError) as error:
            problem = " ".join(str(error).replace('"<file>"', f'"{path}"').split())
            where = "" if path.name in problem else f" in {path}"
            raise ExpmgrError(f"a config file is not valid YAML: {problem}{where}") from None
        loaded.header = self._get_header_dict(text[:_HEADER_CHARACTERS])  # Hydra misses one after a byte order mark
        return loaded
