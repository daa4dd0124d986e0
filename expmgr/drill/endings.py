"""Comparing what a trace does not show: the final state of the optimizer and the schedule."""

from pathlib import Path
from typing import Any

from expmgr.checkpoints.files import read_state
from expmgr.checkpoints.shards import REST_FILE
from expmgr.drill.trace import Difference
from expmgr.engine.adapter import KEY
from expmgr.runs.folder import RunFolder
from expmgr.state.trees import first_unequal_path

# Of a Trainer's checkpoint. Callbacks are left out: a path or a time in them differs with no fault of the resume.
_COMPARED = ("global_step", "state_dict", "optimizer_states", "lr_schedulers")


def difference_at_the_end(expected: RunFolder, found: RunFolder) -> Difference | None:
    path = first_unequal_path(_final_state(expected), _final_state(found))
    return Difference(None, "state", f"{path} in the final checkpoint") if path else None


def _final_state(run: RunFolder) -> dict[str, Any]:
    assert run.latest_checkpoint and run.latest_checkpoint.path
    path = Path(run.latest_checkpoint.path)
    # The drill wrote it a moment ago.
    state = read_state(path / REST_FILE if path.is_dir() else path, trust_pickle=True, name=path.name)
    keys = _COMPARED if "pytorch-lightning_version" in state else state.keys() - {KEY}
    return {key: value for key, value in state.items() if key in keys}
