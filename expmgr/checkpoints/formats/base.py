"""Defines what every format of a checkpoint does, and what those with files for each rank have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from expmgr.checkpoints.files import read_file, write_state
from expmgr.checkpoints.upgrade import upgraded
from expmgr.console import Advance
from expmgr.lifecycle.group import Group
from expmgr.runs.format.catalog import CHECKPOINTS
from expmgr.runs.format.manifest import STATE_FILE, FileDigest
from expmgr.state.training import Training
from expmgr.state.trees import Tree, size_of
from expmgr.storage import Storage

REST_FILE = "meta.pt"


class Written(NamedTuple):
    """Holds the digests of a checkpoint's own files, and of the shared tensor files (packs) that it uses."""

    files: dict[str, FileDigest]
    packs: dict[str, FileDigest] | None = None


@dataclass(frozen=True)
class Stored:
    """Locates a checkpoint's local ``state.ckpt``, which is a file or a folder of shards, and reads it."""

    path: Path
    name: str  # for messages
    trust_pickle: bool
    objects: Collection[object] = ()  # this launch's own, whose classes and functions the file may use
    fetch: Callable[[Path], None] | None = None  # downloads a shard that was left to another machine
    may_resize: bool = False  # even if ranks are dropped or added that have weights of their own

    @property
    def is_sharded(self) -> bool:
        return self.path.is_dir()

    def shard(self, name: str) -> Path:
        """Return the path of a file in the folder of shards, which is downloaded first if need be."""
        if self.fetch and not (self.path / name).exists():
            self.fetch(self.path / name)
        return self.path / name

    def read(self, path: Path) -> Tree:
        return read_file(path, trust_pickle=self.trust_pickle, name=self.name, objects=self.objects)


class Format(ABC):
    """Saves a state in one format, and reads it back. Reading needs no instance."""

    layout: ClassVar[Literal["whole", "incremental", "sharded"]]

    @abstractmethod
    def save(self, run: Storage, name: str, state: Tree, group: Group, advance: Advance) -> Written:
        """Write the checkpoint ``name`` into the run's storage, and return its files' digests.

        ``advance`` is a progress callback, which may raise to abandon the save.
        """

    @classmethod
    def read(cls, file: Stored, content: Tree) -> Tree:
        """Turn the content of the checkpoint's main file into its state, without any shards."""
        return upgraded(content, file.name)

    @classmethod
    def load(cls, file: Stored, state: Tree, training: Training, group: Group) -> Tree:
        """Add this rank's tensors, on the host, to the state that ``read`` returned. All ranks call this together."""
        return state

    @classmethod
    def export(cls, file: Stored, state: Tree) -> Tree:
        """Add all tensors, unsharded, to the state that ``read`` returned, as if one process had saved it."""
        return state


class Shards(Format):
    """Stores a folder in which every rank writes its own share. Rank 0 writes all the rest into ``meta.pt``."""

    layout = "sharded"

    @abstractmethod
    def share_of(self, checkpoint: Tree, training: Training, group: Group) -> Tree:
        """Split a checkpoint into this rank's ``files``, by name, and the ``rest``, which rank 0 writes.

        The result is the state that ``save`` takes. This is a collective.
        """

    def save(self, run: Storage, name: str, state: Tree, group: Group, advance: Advance) -> Written:
        """Write this rank's files, and return the digests of all ranks' files.

        Every rank calls this, and all raise an ``OSError`` if one fails.
        """
        folder, digests, problem = run.child(f"{CHECKPOINTS}/{name}"), self._save_together(run, name, state, group), ""
        try:
            for file, content in (state["files"] | ({REST_FILE: state["rest"]} if group.is_leader else {})).items():
                key = f"{STATE_FILE}/{file}"
                digests[key] = write_state(folder, key, content, size_of(content), advance)
        except Exception as error:  # of any kind, since the other ranks wait to hear from this one
            problem = f"rank {group.rank}: {error}"
        with among_living_ranks():
            ranks = group.all_gather((digests, problem))
        if problem := next((each for _, each in ranks if each), ""):
            raise OSError(problem)
        return Written({key: digest for theirs, _ in ranks for key, digest in theirs.items()})

    def _save_together(self, run: Storage, name: str, state: Tree, group: Group) -> dict[str, FileDigest]:
        """Write any files that the ranks must agree on, and return the digests of this rank's."""
        return {}


@contextmanager
def among_living_ranks() -> Iterator[None]:
    """Report a collective that fails because a rank has died as a failed write."""
    try:
        yield
    except RuntimeError as error:
        raise OSError(str(error)) from error
