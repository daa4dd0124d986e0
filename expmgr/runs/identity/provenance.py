"""Describes who is launching, with which command and versions."""

import os
import platform
import re
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from expmgr.objects import attributes_of
from expmgr.pins import startup
from expmgr.runs.format.records import Owner
from expmgr.runs.identity.code import FRAMEWORKS, is_users_module
from expmgr.runs.identity.spec import RunSpec
from expmgr.runs.ownership import process_mark

_MOST_INPUTS = 1000

_NAMED_IF_IMPORTED = ("transformers", "accelerate", "peft", "trl")


def describe_launch(spec: RunSpec, *, code: dict[str, str], **known: Any) -> Owner:
    return Owner(
        code=code,
        inputs=describe_inputs(spec.identity),
        host=socket.gethostname(),
        pid=os.getpid(),
        process=process_mark(os.getpid()),
        command=spec.secrets.mask_command(_command()),
        git_commit=git_commit(),
        versions=_versions() | _library_versions(code),
        identity=spec.identity,
        settings=spec.operating_settings,
        **known,
    )


def describe_inputs(identity: Mapping[str, Any]) -> str:
    """Digest the sizes and dates of the files that a config names, to tell cheaply that none has changed."""
    digest = xxhash.xxh3_64()
    for name in (value for key, value in identity.items() if isinstance(value, str) and not key.startswith("run.")):
        with suppress(OSError, ValueError, RuntimeError):
            path = Path(name or os.devnull).expanduser()
            for file in sorted(islice(path.rglob("*"), _MOST_INPUTS)) if path.is_dir() else [path]:
                digest.update(f"{file.stat().st_size} {file.stat().st_mtime_ns}".encode())
    return digest.hexdigest()


def rounding_changes(then: Owner, now: Owner) -> Iterator[str]:
    """Yield each change of hardware or of a library that may round the same computation in another way."""
    for name, version in then.versions.items():
        if name not in ("expmgr", "python") and now.versions.get(name, version) != version:
            yield f"{name} has changed from {version} to {now.versions[name]}"
    if then.hardware not in ("", now.hardware):
        yield f"the hardware has changed from {then.hardware} to {now.hardware}"
    elif then.processor not in ("", now.processor):
        yield f"the processor has changed from {then.processor} to {now.processor}"


def describe_processor() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.machine()


def _library_versions(modules: Iterable[str]) -> dict[str, str]:
    """Return the versions of NumPy, and of the installed packages that the model, optimizer or data come from."""
    packages = {"numpy", *(name.partition(".")[0] for name in modules if not is_users_module(name))}
    versions = {name: attributes_of(sys.modules.get(name)).get("__version__") for name in sorted(packages)}
    return {name: version for name, version in versions.items() if isinstance(version, str)}


def _command() -> list[str]:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return ["python", "-m", spec.name, *sys.argv[1:]] if spec else ["python", *sys.argv]


def git_commit() -> str | None:
    if startup.pin and startup.changed:  # the checkout is not what runs
        return startup.pin.git_commit
    with suppress(OSError, subprocess.SubprocessError):
        described = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
        return subprocess.run(described, capture_output=True, text=True, timeout=5).stdout.strip() or None
    return None


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("expmgr", *FRAMEWORKS, *filter(sys.modules.__contains__, _NAMED_IF_IMPORTED)):
        with suppress(metadata.PackageNotFoundError):
            found[package] = _installed_version(package)
    return found


@cache
def _installed_version(package: str) -> str:
    return metadata.version(package)


def seed_in_effect() -> int:
    """Return the seed that the script has given torch, or 0."""
    return int(sys.modules["torch"].initial_seed()) if is_seeded() else 0


def has_drawn_unseeded() -> bool:
    """Tell whether torch has drawn random numbers, such as first weights, that no other launch will draw again."""
    if (torch := sys.modules.get("torch")) is None or is_seeded():
        return False
    return not torch.Generator().manual_seed(torch.initial_seed()).get_state().equal(torch.get_rng_state())


def is_seeded() -> bool:
    """Tell whether the script has seeded torch. Unseeded, torch draws a seed far above those that people give."""
    return "torch" in sys.modules and sys.modules["torch"].initial_seed() < 2**32
