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
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import xxhash

from expmgr.runs.ownership import process_mark
from expmgr.runs.records import Owner
from expmgr.runs.spec import RunSpec

# Their releases are recorded as versions; their files say nothing about this experiment.
_FRAMEWORKS = ("torch", "lightning", "torchmetrics")


def describe_launch(spec: RunSpec, **known: Any) -> Owner:
    return Owner(
        host=socket.gethostname(),
        pid=os.getpid(),
        process=process_mark(os.getpid()),
        command=spec.secrets.mask_command(_command()),
        git_commit=_git_commit(),
        versions=_versions(),
        identity=spec.identity,
        settings=spec.operating_settings,
        **known,
    )


def _command() -> list[str]:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return ["python", "-m", spec.name, *sys.argv[1:]] if spec else ["python", *sys.argv]


def _git_commit() -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        described = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
        return subprocess.run(described, capture_output=True, text=True, timeout=5).stdout.strip() or None
    return None


@cache
def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("expmgr", *_FRAMEWORKS):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def seed_in_effect() -> int:
    """The seed that the script has given torch, or 0."""
    return int(sys.modules["torch"].initial_seed()) if is_seeded() else 0


def is_seeded() -> bool:
    """Unseeded, torch draws a seed far above the range of those that people give."""
    return "torch" in sys.modules and sys.modules["torch"].initial_seed() < 2**32


def code_digests(objects: Iterable[object]) -> dict[str, str]:
    """By module name, the files that define these objects' classes and their bases."""
    modules = {base.__module__ for item in objects for base in type(item).__mro__}
    libraries = {*_FRAMEWORKS, "pytorch_lightning", "lightning_fabric", *sys.stdlib_module_names}
    theirs = (name for name in modules if name.partition(".")[0] not in libraries)
    return module_digests(name for name in theirs if not name.startswith("expmgr.frontends."))


def module_digests(names: Iterable[str]) -> dict[str, str]:
    digests = {}
    for name in sorted(names):
        with suppress(OSError, ImportError, ValueError, AttributeError, TypeError):  # no source, as in a notebook
            file = sys.modules[name].__file__ if name in sys.modules else getattr(find_spec(name), "origin", None)
            if file:
                # Line endings differ between checkouts of the same code.
                digests[name] = xxhash.xxh3_64_hexdigest(b"\n".join(Path(file).read_bytes().splitlines()))
    return digests
