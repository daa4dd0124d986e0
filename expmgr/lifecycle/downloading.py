"""Downloads a checkpoint from a bucket once for each machine. Of shards, it fetches only what its own ranks read."""

import re
import shutil
import socket
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from expmgr.errors import DamagedCheckpointError, ExpmgrError, RankError
from expmgr.lifecycle.group import Group
from expmgr.runs.format.catalog import CHECKPOINTS
from expmgr.runs.format.digests import verified_copy
from expmgr.runs.format.manifest import STATE_FILE, Manifest
from expmgr.runs.identity.spec import RunSpec
from expmgr.storage.downloads import linked_download

# The rank for which a file is meant. Rank 0's shards also hold what is not sharded, so every rank reads those.
_READER = re.compile(r"/(?:__(?!0_)|rank_)([0-9]+)[_.]")


def is_fetched_together(spec: RunSpec, manifest: Manifest, group: Group) -> bool:
    """Tell whether a checkpoint lies in a bucket, and each of these ranks needs the shards that it wrote."""
    has_same_ranks = (manifest.world_size, manifest.replicas) == (group.size, group.replicas)
    return manifest.layout == "sharded" and group.size > 1 and has_same_ranks and spec.storage.local_path is None


def fetch_shards(spec: RunSpec, manifest: Manifest, group: Group, copies: ExitStack) -> Path:
    """Have each machine's first rank download the shards of that machine's ranks, and the files that all ranks read.

    Some machine checks every file, so that damage shows while an earlier checkpoint can still be chosen.
    """

    def download(neighbours: Collection[int]) -> Path:
        readers = {name: _READER.search(name) for name in manifest.files}
        return _download(
            spec, manifest, [name for name, at in readers.items() if not at or int(at[1]) in neighbours], copies
        )

    return once_per_machine(download, group, copies)


def once_per_machine(download: Callable[[Collection[int]], Path], group: Group, copies: ExitStack) -> Path:
    """Have each machine's first rank call ``download`` with that machine's ranks, and return this rank's copy.

    The others link to its files, so each can delete its copy at any time. All ranks call this together, and all raise
    if one fails.
    """
    hosts = group.all_gather(socket.gethostname())
    neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[group.rank]]

    def tried() -> Path | Exception:
        try:
            return download(neighbours)
        except (ExpmgrError, OSError) as error:
            return error

    own = tried() if group.rank == neighbours[0] else None
    if isinstance(theirs := group.all_gather(own)[neighbours[0]], Path) and own is None:
        with suppress(OSError):  # containers may share a host's name and not its TMPDIR
            own = copies.enter_context(linked_download(theirs))
        own = own or tried()
    # After this exchange all have made their links, and a copy may go.
    if error := next((each for each in group.all_gather(own) if isinstance(each, Exception)), None):
        raise error
    assert isinstance(own, Path)
    return own


def fetch_shard(spec: RunSpec, manifest: Manifest, path: Path) -> None:
    """Download one more file into this rank's copy, as when another rank has written a shard that both hold."""
    if (name := f"{STATE_FILE}/{path.name}") in manifest.files and spec.storage.local_path is None:
        try:
            with ExitStack() as copies:
                shutil.move(_download(spec, manifest, [name], copies) / path.name, path)
        except DamagedCheckpointError as error:
            raise RankError(f"A rank fetched a part of {manifest.name}, and {error}. Launch again.") from None


def _download(spec: RunSpec, manifest: Manifest, names: Collection[str], copies: ExitStack) -> Path:
    wanted = replace(manifest, files={name: manifest.files[name] for name in names})
    checkpoint = spec.storage.child(f"{CHECKPOINTS}/{manifest.name}")
    return copies.enter_context(verified_copy(checkpoint, wanted)) / STATE_FILE
