"""An experiment manager for PyTorch, configured with Hydra: a resume is the same run, or it does not train.

The names below are the public API. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from expmgr.errors import Diverged, ExpmgrError, Interrupted, Preempted
from expmgr.interpreter import hydra_help as _hydra_help
from expmgr.pins import startup as _startup

if TYPE_CHECKING:
    from expmgr.frontends.lightning.callbacks import CheckpointCallback, PreemptionCallback
    from expmgr.manager import ExperimentManager
    from expmgr.runs.run import Run, open_run

__all__ = [
    "CheckpointCallback",
    "Diverged",
    "ExperimentManager",
    "ExpmgrError",
    "Interrupted",
    "Preempted",
    "PreemptionCallback",
    "Run",
    "open_run",
]

# Imported on first use: `python -m expmgr.train` cannot hold back a signal until this file has run.
_LAZY = {
    "CheckpointCallback": "expmgr.frontends.lightning.callbacks",
    "PreemptionCallback": "expmgr.frontends.lightning.callbacks",
    "ExperimentManager": "expmgr.manager",
    "Run": "expmgr.runs.run",
    "open_run": "expmgr.runs.run",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'expmgr' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


_hydra_help.accept()  # here, since an app's own @hydra.main runs before it calls anything of ours
_startup.start()
