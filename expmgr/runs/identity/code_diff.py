"""Records how the user's code differs from its last commit.

By default that is only the names and digests of the changed files, since no pattern finds every secret in code.
"""

import logging
import os
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from expmgr.runs.format.records import attempt_folder, encode, read_object
from expmgr.runs.identity.code import file_of
from expmgr.storage import Storage

log = logging.getLogger(__name__)

CHANGES_FILE, DIFF_FILE = "changes.json", "code.diff"

_MOST_DIFF_BYTES = 16 << 20
_MOST_FILES, _MOST_HASHED_BYTES = 10_000, 256 << 20
_SECONDS = 10
# Whatever the user's git config says, so that `git apply` takes the result.
_PATCH = ("diff", "--binary", "--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/")


def record_uncommitted_changes(run: Storage, attempt: int, modules: Iterable[str], *, save_diff: bool) -> None:
    """Record the changed files that git tracks, and those of the run's ``modules`` that it does not track yet."""
    folder = attempt_folder(attempt)
    try:
        top = Path(os.fsdecode(_git(Path(), "rev-parse", "--show-toplevel").removesuffix(b"\n")))
        files = [path for name in modules if (file := file_of(name)) and (path := file.resolve()).is_relative_to(top)]
        new = _names(top, "ls-files", "-z", "--others", "--exclude-standard", "--", *map(str, files)) if files else []
        changed = _names(top, "diff", "-z", "--name-only", "--no-renames", "HEAD", "--") + new
        if changed:
            run.write(f"{folder}/{CHANGES_FILE}", encode(_digests(top, changed)))
        if changed and save_diff:
            run.write(f"{folder}/{DIFF_FILE}", _patch(top, new))
    except (OSError, subprocess.SubprocessError) as error:  # training does not depend on it
        log.warning("The uncommitted changes are not recorded in full: %s", error)


def read_changes(run: Storage, attempt: int) -> dict[str, object]:
    """Return the digest of each changed file, by its path in the repository."""
    return read_object(run, f"{attempt_folder(attempt)}/{CHANGES_FILE}") or {}


def read_diff(run: Storage, attempt: int) -> str:
    try:
        return run.read(f"{attempt_folder(attempt)}/{DIFF_FILE}").decode(errors="replace")
    except FileNotFoundError:
        return ""


def _digests(top: Path, names: list[str]) -> dict[str, str]:
    """Hash the files, smallest first. Those past the budget, which are data, are described by their size."""
    described = {name: "deleted" if not os.path.lexists(top / name) else "changed" for name in names[:_MOST_FILES]}
    sizes = {name: (top / name).stat().st_size for name in described if (top / name).is_file()}
    bytes_left = _MOST_HASHED_BYTES
    for name in sorted(sizes, key=sizes.__getitem__):
        described[name] = f"{sizes[name]} bytes"
        if (bytes_left := bytes_left - sizes[name]) >= 0:
            with suppress(PermissionError):
                described[name] = xxhash.xxh3_64_hexdigest((top / name).read_bytes())
    return described


def _patch(top: Path, new: list[str]) -> bytes:
    patch = b""
    for sides in (("HEAD", "--"), *(("--no-index", "--", os.devnull, name) for name in new)):
        patch += _git(top, *_PATCH, *sides)
        if len(patch) > _MOST_DIFF_BYTES:  # a part of a diff would pass for the whole
            raise OSError(f"the diff is over {_MOST_DIFF_BYTES >> 20} MiB, so it is not stored. Commit large changes.")
    return patch


def _names(top: Path, *arguments: str) -> list[str]:
    return os.fsdecode(_git(top, *arguments)).split("\0")[:-1]


def _git(folder: Path, *arguments: str) -> bytes:
    """Run git, and return its output up to just past the largest diff that is stored."""
    with tempfile.TemporaryFile() as output:
        command = ["git", "--no-optional-locks", "--literal-pathspecs", *arguments]
        done = subprocess.run(command, cwd=folder, stdout=output, stderr=subprocess.DEVNULL, timeout=_SECONDS)
        if done.returncode not in (0, 1):  # 1 tells that two files differ
            done.check_returncode()
        output.seek(0)
        return output.read(_MOST_DIFF_BYTES + 1)
