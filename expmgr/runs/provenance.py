"""Who is launching, with which command, code and versions."""

import os
import platform
import socket
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import xxhash

# Their releases are recorded as versions; their files say nothing about this experiment.
_FRAMEWORKS = ("torch", "lightning", "torchmetrics")


def host_and_pid() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def command() -> list[str]:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return ["python", "-m", spec.name, *sys.argv[1:]] if spec else ["python", *sys.argv]


def git_commit() -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        described = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
        return subprocess.run(described, capture_output=True, text=True, timeout=5).stdout.strip() or None
    return None


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("expmgr", *_FRAMEWORKS):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def code_digests(objects: Iterable[object]) -> dict[str, str]:
    """By module name, the files that define these objects' classes and their bases."""
    digests = {}
    for name in sorted({base.__module__ for item in objects for base in type(item).__mro__}):
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and name.partition(".")[0] not in _FRAMEWORKS and name.partition(".")[0] not in sys.stdlib_module_names:
            with suppress(OSError):
                digests[name] = digest_source(Path(file))
    return digests


def digest_source(path: Path) -> str:
    """Line endings differ between checkouts of the same code."""
    return xxhash.xxh3_64_hexdigest(b"\n".join(path.read_bytes().splitlines()))
