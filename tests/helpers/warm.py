"""Imported by the process that launches are forked from: all that each would otherwise import for itself."""

import gc

import torch._dynamo  # noqa: F401
from hydra._internal.hydra import Hydra
from hydra.core.plugins import Plugins

import expmgr.frontends.lightning.building
import expmgr.frontends.lightning.callbacks
import expmgr.frontends.loop
import expmgr.launch.app  # noqa: F401
import tests.helpers.entry_points
import tests.helpers.harness
import tests.helpers.tiny  # noqa: F401
from expmgr.runs.identity import own_files

Plugins.instance()
# Hydra composes each config a first time only to read `hydra.mode`, which no test sets. New interpreters still do so.
Hydra.get_mode = lambda *_, **__: None
own_files.note_imported()
gc.freeze()  # or each launch's first full collection copies most of the inherited memory
