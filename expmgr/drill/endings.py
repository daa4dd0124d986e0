"""Compares what a trace does not show: the final state of the optimizer and the schedule."""

from pathlib import Path
from typing import Any

from expmgr.checkpoints.reading import CheckpointFile
from expmgr.drill.trace import Difference
from expmgr.runs.folder import RunFolder
from expmgr.state.training import KEY
from expmgr.state.trees import first_unequal_path

# A Trainer's callbacks are left out, since a path or a time in them differs with no fault of the resume.
_COMPARED = {"lightning": ("global_step", "state_dict", "optimizer_states", "lr_schedulers")}


def difference_at_the_end(expected: RunFolder, found: RunFolder) -> Difference | None:
    path = first_unequal_path(_final_state(expected), _final_state(found))
    return Difference(None, "state", f"{path} in the final checkpoint") if path else None


def _final_state(run: RunFolder) -> dict[str, Any]:
    assert run.latest_checkpoint and run.latest_checkpoint.path
    path = Path(run.latest_checkpoint.path)
    state = CheckpointFile(path, path.name, trust_pickle=True).read_without_shards()  # the drill has just written it
    keys = _COMPARED.get(state[KEY]["frontend"], state.keys() - {KEY})
    return {key: value for key, value in state.items() if key in keys}
