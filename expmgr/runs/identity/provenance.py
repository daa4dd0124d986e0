"""Who is launching, with which command and versions."""

import os
import platform
import socket
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

from expmgr.runs.format.records import Owner
from expmgr.runs.identity.code import FRAMEWORKS
from expmgr.runs.identity.spec import RunSpec
from expmgr.runs.ownership import process_mark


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
    for package in ("expmgr", *FRAMEWORKS):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def seed_in_effect() -> int:
    """The seed that the script has given torch, or 0."""
    return int(sys.modules["torch"].initial_seed()) if is_seeded() else 0


def is_seeded() -> bool:
    """Unseeded, torch draws a seed far above the range of those that people give."""
    return "torch" in sys.modules and sys.modules["torch"].initial_seed() < 2**32
