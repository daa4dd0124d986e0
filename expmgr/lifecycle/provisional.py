"""Keeps what a script writes out of a finished run, while it is not yet known which run the launch belongs to.

``manager.path`` is then a link, which is later pointed at the chosen run. What was written before that is moved there,
and the files that it replaced are put back.
"""

import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from expmgr.runs.folder import RESERVED_NAMES
from expmgr.runs.format.artifacts import REPLACED_FILE

log = logging.getLogger(__name__)

LINKS = ".launches"
_MOST_COPIED_BYTES = 256 << 20
_NEVER_MOVED = set(RESERVED_NAMES) - {REPLACED_FILE}  # which goes with the artifacts that the script has logged


class WatchedFiles:
    """Remembers the script's own files in a run folder, with a copy of the smaller ones."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._copies = folder, tempfile.TemporaryDirectory(prefix="expmgr-")
        self._stamps, self._copied = dict(_stamps(folder)), dict[Path, str]()
        bytes_left = _MOST_COPIED_BYTES
        for name, (size, *_) in sorted(self._stamps.items(), key=lambda item: item[1]):
            if (bytes_left := bytes_left - size) >= 0 and os.access(folder / name, os.R_OK | os.W_OK):
                self._copied[name] = shutil.copy2(folder / name, f"{self._copies.name}/{len(self._copied)}")

    def move_changes(self, target: Path) -> None:
        """Move each file written since the start to ``target``, and put back what it replaced. Open files stay open."""
        with self._copies:
            if target.resolve() == self._folder.resolve():
                return
            now = dict(_stamps(self._folder))
            for folder, _ in _walk(self._folder):  # the script may count on one that it has made sure of
                (target / folder).mkdir(parents=True, exist_ok=True)
            for name in (name for name in {**self._stamps, **now} if now.get(name) != self._stamps.get(name)):
                if name in now:
                    shutil.move(self._folder / name, target / name)
                if name in self._copied:
                    (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(self._copied[name], self._folder / name)
                elif name in self._stamps:
                    log.warning(
                        "The script changed or removed %s, a file of another run, before expmgr had chosen this "
                        "launch's run. It cannot be put back. Write under manager.path only once training has begun.",
                        self._folder / name,
                    )


def point(link: Path, folder: Path) -> None:
    """Create or repoint a link atomically, since every rank does so."""
    link.parent.mkdir(parents=True, exist_ok=True)
    new = link.with_name(f".{uuid.uuid4().hex}")
    new.symlink_to(os.path.relpath(folder, link.parent))
    new.replace(link)


def _walk(run: Path) -> Iterator[tuple[Path, list[str]]]:
    for folder, inner, files in os.walk(run):
        if (name := Path(folder).relative_to(run)) == Path():
            inner[:], files = ([each for each in names if each not in _NEVER_MOVED] for names in (inner, files))
        yield name, files


def _stamps(run: Path) -> Iterator[tuple[Path, tuple[int, int, int]]]:
    for name in (folder / file for folder, files in _walk(run) for file in files):
        if not (run / name).is_symlink():
            status = (run / name).stat()
            yield name, (status.st_size, status.st_mtime_ns, status.st_ino)
