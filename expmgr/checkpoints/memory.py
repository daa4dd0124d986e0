"""How much memory this process may still take, also inside a container or a Slurm job."""

from contextlib import suppress
from pathlib import Path

import psutil


def available_memory() -> int:
    """The machine's free bytes, or fewer under the cgroup limit of a container or a Slurm job."""
    available = psutil.virtual_memory().available
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                top = Path("/sys/fs/cgroup", controllers)
                group = top / path.lstrip("/")
                for folder in (group, *(parent for parent in group.parents if parent.is_relative_to(top))):
                    available = min(available, _room_in_cgroup(folder, available))
    return available


def _room_in_cgroup(folder: Path, default: int) -> int:
    for limit_file, used_key in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
        with suppress(OSError, ValueError, KeyError):
            used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            return int((folder / limit_file).read_text()) - int(used[used_key])
    return default
