"""Keeps the user's private store of pins, in ``$XDG_STATE_HOME/expmgr/code``.

``objects/`` has each file and each pin once, under the digest of its content. A file in ``refs/`` holds a pin's digest,
and its name says which attempt or job needs that pin. Writers take no lock: they write a ref before what it leads to,
and the clean-up lists the objects before it reads the refs.
"""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

MOST_STORE_BYTES = 1 << 30
_DAY = 86400.0
_JOB_SECONDS = 60 * _DAY
_MISSING_RUN_SECONDS = 7 * _DAY  # a run that this machine does not see may be in use on another


@dataclass(frozen=True)
class Pin:
    """Describes one launch well enough to make it again. It may hold secrets."""

    label: str
    location: str
    python: str
    folder: str
    files: dict[str, str]  # digests, by absolute path
    command: list[str] | None  # what follows `python`, or None if no command would launch this run alone
    torchrun: list[str] | None = None  # the same for its agent, or empty if there were several machines
    variables: dict[str, str | None] = field(default_factory=dict)  # None for one that was not set
    secrets: list[str] = field(default_factory=list)  # the keys in run.secrets
    git_commit: str | None = None
    slurm_start: str = ""
    seed: int | None = None  # only of a script's first run, since a later one has no fixed place in it


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def job_ref(*facts: object) -> str:
    return f"job-{digest_of(ascii(facts).encode())}"


def run_ref(location: str, uid: str, attempt: int | str) -> str:
    """Return the name of the file in ``refs/`` that points to an attempt's stored code.

    It depends on the run's location too, since anyone can copy a uid into another run folder.
    """
    place = location if "://" in location else os.path.realpath(location)
    return f"run-{digest_of(ascii((place, uid)).encode())}-{attempt}"


class Store:
    """Reads and writes the store. Its methods raise ``OSError``, also where it is damaged or is not private."""

    def __init__(self) -> None:
        state = os.environ.get("XDG_STATE_HOME", "")
        self.folder = Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "expmgr", "code")
        self.objects, self._refs = self.folder / "objects", self.folder / "refs"

    def keep(self, pin: Pin, contents: Iterable[bytes], refs: Iterable[str]) -> None:
        record = json.dumps(asdict(pin)).encode()
        self.point(refs, digest_of(record))
        for content in (record, *contents):
            path = self.objects / digest_of(content)
            if not (path.exists() and path.stat().st_size == len(content)):
                _write(path, content)

    def point(self, refs: Iterable[str], digest: str = "") -> None:
        """Write files in ``refs/`` that point to ``digest``.

        Without a digest they are empty, and serve only as flags.
        """
        if not self.folder.is_absolute():
            raise OSError("this user has no home folder")
        for folder in (self.folder, self.objects, self._refs):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._check_private()
        for ref in refs:
            _write(self._refs / ref, digest.encode())

    def find(self, ref: str) -> str | None:
        """Return the digest in the file ``refs/<ref>``, which identifies a stored launch, or None if it is absent."""
        path = self._refs / ref
        return path.read_text(errors="replace") if os.path.exists(path) else None

    def attempts(self, location: str, uid: str) -> list[int]:
        """Return the numbers of the attempts of a run that have a pin."""
        return sorted(int(ref.name.rpartition("-")[2]) for ref in self._refs.glob(run_ref(location, uid, "*")))

    def load(self, digest: str) -> Pin:
        try:
            return Pin(**json.loads(self.read(digest)))
        except TypeError:
            raise OSError("another release of expmgr has written it") from None

    def read(self, digest: str) -> bytes:
        self._check_private()
        path = self.objects / digest
        if digest_of(content := path.read_bytes()) != digest:
            path.unlink()  # so that the next launch writes it again
            raise OSError(f"{path} is damaged")
        return content

    def forget(self, location: str, uid: str, *, before: float = float("inf")) -> None:
        """Delete the refs of a run's attempts numbered below ``before``, so that ``clean`` can remove their files."""
        for attempt in self.attempts(location, uid):
            if attempt < before:
                self.drop(run_ref(location, uid, attempt))

    def drop(self, ref: str) -> None:
        (self._refs / ref).unlink(missing_ok=True)

    def clean_daily(self) -> None:
        stamp = self.folder / "cleaned"
        if not stamp.exists() or _age(stamp) > _DAY:
            stamp.touch(0o600)
            self.clean()

    def clean(self, deleted: str | None = None) -> None:
        """Remove the stored code that no run needs, and then the oldest beyond the size limit.

        ``deleted`` is the location of a run that has just been deleted.
        """
        sizes = {path.name: path.stat().st_size for path in self.objects.glob("[!.]*")}
        needed, total = set[str](), 0
        for ref in sorted(self._refs.glob("[!.]*"), key=_age):
            digests, pin = {digest := self.find(ref.name) or ""}, None
            with suppress(OSError):  # it may not be written yet
                digests.update((pin := self.load(digest)).files.values())
            size = sum(sizes.get(each, 0) for each in digests - needed)
            if _has_expired(ref, pin, deleted) or total + size > MOST_STORE_BYTES:
                self.drop(ref.name)
            else:
                needed, total = needed | digests, total + size
        unfinished = (path for path in self.folder.glob("*/.*") if _age(path) > _DAY)
        for path in (*(self.objects / name for name in sizes.keys() - needed), *unfinished):
            path.unlink(missing_ok=True)

    def _check_private(self) -> None:
        status = self.folder.stat()
        if status.st_uid != os.getuid() or status.st_mode & 0o077:
            raise OSError(f"{self.folder} must belong to this user, and have mode 700")


def _has_expired(ref: Path, pin: Pin | None, deleted: str | None) -> bool:
    if pin is None or ref.name.startswith("job-"):
        is_deleted = bool(pin and deleted and os.path.realpath(pin.location) == os.path.realpath(deleted))
        return is_deleted or _age(ref) > _JOB_SECONDS
    return "://" not in pin.location and not os.path.exists(pin.location) and _age(ref) > _MISSING_RUN_SECONDS


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def _write(path: Path, content: bytes) -> None:
    """Replace a file in one step, with one that only this user can read."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")
    with open(descriptor, "wb") as file:
        file.write(content)
    os.replace(name, path)
