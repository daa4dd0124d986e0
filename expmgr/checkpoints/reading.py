"""Reads a checkpoint of any format and version from its verified local copy."""

from collections.abc import Callable
from contextlib import ExitStack

from expmgr.checkpoints.files import loading
from expmgr.checkpoints.formats.base import REST_FILE, Format, Stored
from expmgr.checkpoints.formats.incremental import INCREMENTAL, Incremental
from expmgr.checkpoints.formats.lightning_shards import LightningShards
from expmgr.checkpoints.formats.torch_shards import PLACES, TorchShards, split_as_now
from expmgr.checkpoints.formats.whole import Whole
from expmgr.checkpoints.formats.zero_shards import PARTITIONS, ZeroShards
from expmgr.checkpoints.upgrade import upgraded
from expmgr.errors import ExpmgrError
from expmgr.lifecycle.group import Group
from expmgr.runs.finding import pinned_in
from expmgr.runs.format.manifest import STATE_FILE
from expmgr.runs.identity.forks import open_origin
from expmgr.runs.identity.spec import RunSpec
from expmgr.state.training import KEY, Training
from expmgr.state.trees import Tree

__all__ = ["CheckpointFile", "LightningShards", "loading", "read_from_a_run", "read_pinned"]


class CheckpointFile(Stored):
    """Reads a ``state.ckpt`` through the class of its format."""

    def read_without_shards(self) -> Tree:
        return self._open()[1]

    def read_whole(self) -> Tree:
        """Return the state as one process would have saved it."""
        kind, state = self._open()
        return kind.export(self, state)

    def read_for(self, training: Training, group: Group) -> Tree:
        """Return the state with this rank's shards, on the host and split like the live tensors. It is a collective."""
        if self.is_sharded and self.path.name != STATE_FILE:  # the framework has written it, and will read it
            return {KEY: upgraded({}, self.name)[KEY] | {"frontend": training.frontend, "folder": str(self.path)}}
        kind, state = self._open()
        if self.is_sharded and state[KEY]["frontend"] != training.frontend:
            raise ExpmgrError(
                f"{self.name} is sharded, and was saved by another front end (Lightning, the transformers Trainer or "
                "manager.loop). Merge its shards into one file with `expmgr export`, and load that file."
            )
        return split_as_now(kind.load(self, state, training, group), training)

    def _open(self) -> tuple[type[Format], Tree]:
        content = self.read(self.path / REST_FILE if self.is_sharded else self.path)
        kind: type[Format] = Incremental if INCREMENTAL in content else Whole
        if self.is_sharded:
            header = content.get(KEY, ())
            kind = TorchShards if PLACES in header else ZeroShards if PARTITIONS in header else LightningShards
        return kind, kind.read(self, content)


def read_from_a_run(
    location: str, spec: RunSpec, read: Callable[[CheckpointFile], Tree] = CheckpointFile.read_whole
) -> Tree:
    """Read a run's checkpoint as a resume does: verified, and from any storage."""
    with ExitStack() as copies:
        path = open_origin(location, "weights", spec, copies)[1]
        resume = spec.settings.resume
        return read(CheckpointFile(path, location, resume.trust_pickle, may_resize=resume.may_resize))


def read_pinned(wanted: str, spec: RunSpec, training: Training, group: Group) -> tuple[str, Tree]:
    """Locate and read a pinned checkpoint, named as ``RUN@STEP``. The run may have moved, or be a fork's source."""
    step = int(wanted.rpartition("@")[2])
    location = group.broadcast(group.is_leader and pinned_in(spec.storage, step)) or wanted
    return location, read_from_a_run(location, spec, lambda file: file.read_for(training, group))
