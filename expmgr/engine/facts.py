"""Reads the facts that describe a launch from its source and its built objects."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from expmgr.config.tree import flatten
from expmgr.data.digests import describe_data
from expmgr.data.rows import describe_rows, is_table
from expmgr.runs.identity.script import Script
from expmgr.runs.identity.spec import Program, RunSpec
from expmgr.runs.identity.training_code import TrainingCode
from expmgr.state.training import Training

# A dict or a list of up to this many items may hold a script's splits.
_MOST_SPLITS = 16


class Facts:
    """Describes a launch's code, command and data. Make it before a checkpoint is loaded.

    The code and the command are read at once, and the data only when ``data`` is called.
    """

    def __init__(self, training: Training, spec: RunSpec, script: Script) -> None:
        self._training, config = training, flatten(spec.config)
        targets = [value for key, value in config.items() if key.endswith("_target_") and isinstance(value, str)]
        runs, block = training.is_training_code, training.block
        code = TrainingCode(script, training.sources(), targets, block=block, runs=runs, operating=spec.operating)
        self.program, self.modules = Program(code.fingerprints, script.arguments(spec)), code.modules
        # Such a block is only there to get the trained model.
        self.only_loads = bool(block) and not (training.optimizers or code.takes_steps)
        # A script's own loop reads its data through variables, and says so only once it trains.
        self._variables = dict(each for name, read in code.variables.items() for each in _data_in(name, *read))

    def data(self) -> dict[str, dict[str, Any]] | None:
        """Describe the training and validation data, or return None if the front end cannot give it as it was built."""
        if (given := self._training.data()) is None:
            return None
        return {name: _described(item) for name, item in {**given, **self._variables}.items()}


def _described(data: Any) -> dict[str, Any]:
    rows = describe_rows(data.dataset if isinstance(data, DataLoader) else data)
    # The arrays of a table say only how it is split into files.
    return describe_data(range(len(data)) if is_table(data) else data) | {"rows": rows}


def _data_in(name: str, value: object, gives_batches: bool) -> Iterator[tuple[str, object]]:
    if _is_data(value) or (gives_batches and isinstance(value, list | tuple)):
        yield name, value
    elif isinstance(value, dict | list | tuple) and len(value) <= _MOST_SPLITS:
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        yield from ((f"{name}.{key}", item) for key, item in items if isinstance(key, str | int) and _is_data(item))


def _is_data(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return not (value.requires_grad or isinstance(value, torch.nn.Parameter))
    return isinstance(value, DataLoader | Dataset | np.ndarray)
