"""Restores a training from a checkpoint, in the one order that every front end follows.

A resume runs the script from its top, so it has three stages:

1. ``prepare`` follows the first load of the state dicts. It restores what the script needs to reach the saved position.
2. ``rewind`` comes before the code that starts the saved epoch, which runs again.
3. ``finish`` comes at the very point of the save. It restores the whole state, overwriting whatever that code did.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from expmgr.errors import ConfigError, MismatchError
from expmgr.lifecycle.group import Group
from expmgr.state.capture import TrainingState
from expmgr.state.credentials import has_masks, unmasked
from expmgr.state.training import KEY, Loaded
from expmgr.state.trees import Tree, back_on_device, copied, map_leaves


class Resume:
    """Holds a checkpoint that has been read, and restores the live objects from it."""

    def __init__(
        self,
        state: TrainingState,
        read: Callable[[], Tree],
        group: Group,
        *,
        name: str,
        load: str | None,
        finished: bool,
    ) -> None:
        """Read the checkpoint by calling ``read``.

        ``load`` is ``resume.load`` in a fork, and None where the checkpoint is the run's own.
        """
        self._state, self._read, self._name, self._group = state, read, name, group
        self._load, self._finished = load, finished
        self.loaded = self._read_anew()

    def prepare(self) -> None:
        state, loaded = self._state, self.loaded
        for part in state.objects:
            part.prepare(loaded.parts.get(part.name), loaded)
        if state.training.rebuilds_data(loaded):
            state.auditor.put_back_early()
        state.training.loaders.prepare(loaded.parts[state.training.loaders.name], loaded)

    def rewind(self) -> None:
        if self._state.training.epoch > 0:  # the code that starts the first epoch saw the attributes as they were built
            self._state.auditor.put_back_early()
        for part in self._state.objects:
            part.rewind(self.loaded.parts.get(part.name), self.loaded)

    def finish(self, check: Callable[[Loaded], None]) -> None:
        """Restore everything. ``check`` is called once the objects are back, and may refuse to go on."""
        state, training = self._state, self._state.training
        training.index.refresh()
        del self.loaded  # some of it is on the device
        loaded = self.loaded = self._read_anew()
        training.load(replace(loaded, checkpoint=map_leaves(loaded.checkpoint, lambda leaf: leaf)))  # hooks may edit it
        training.index.refresh()
        for part in state.objects:
            part.restore(loaded.parts.get(part.name), loaded)
        check(loaded)
        if not loaded.is_finished:
            training.loaders.restore(loaded.parts[training.loaders.name], loaded)
        state.generators.restore(loaded.parts[state.generators.name], loaded)  # last, since any of the above may draw

    def _read_anew(self) -> Loaded:
        """Read the checkpoint anew, since a framework may change the one that it has loaded."""
        training, checkpoint = self._state.training, self._read()
        header, parts = checkpoint[KEY], Tree()
        if self._load != "weights" and header["frontend"] != training.frontend:
            problem = f"{self._name} was saved by another front end than this launch uses ({training.frontend})."
            if self._load:
                raise ConfigError("resume.checkpoint", f"{problem} Add resume.load=weights.")
            raise ConfigError("run", f"{problem} Set a tag, so that this training names a run of its own.")
        if self._load != "weights" and (was := header.get("flattened_as")) != (now := training.flattening.layout):
            raise MismatchError(
                f"{self._name} was saved {f'under {was}' if was else f'without {now}'}, and its optimizer's state fits "
                "no other set-up. Launch as before, or start a new run from its weights: set resume.checkpoint to "
                "this run, and resume.load=weights."
            )
        ranks, group = header["ranks"], self._group
        replica_of = header.get("replica_of") or (group.replica_of if len(ranks) == group.size else range(len(ranks)))
        if ranks and self._load != "weights":
            own = ranks[_predecessor(replica_of, group)]
            parts = back_on_device(own, own["on_device"], training.device)
        # Nothing small may keep the mapped file, and so its space on disk, alive.
        copied_by_loading = {KEY, *header["weight_keys"], *training.optimizer_keys}
        checkpoint = {key: value if key in copied_by_loading else copied(value) for key, value in checkpoint.items()}
        for name, state in training.states_of_others(checkpoint).items() if parts else ():
            if isinstance(state, dict) and has_masks(state):
                own = unmasked(state, training.others()[name].state_dict())
                state.clear()
                state.update(own)
        training.borrowed.awaits_restore = bool(parts)  # without which there is no position, and no `finish`
        return Loaded(
            name=self._name,
            checkpoint=back_on_device(checkpoint, header["on_device"], training.device),
            parts=parts,
            replica_of=replica_of,
            load=self._load,
            extends=bool(parts) and not self._load and training.is_extended(header),
            is_finished=self._finished,
            has_same_seed=header.get("seed") == self._state.seed,
        )


def _predecessor(saved: Sequence[int], group: Group) -> int:
    """Choose the saved rank whose state this rank takes over. Added replicas reuse the saved ones in turn."""
    if tuple(saved) == group.replica_of:
        return group.rank
    return saved.index(group.replica_of[group.rank] % len(set(saved)))
