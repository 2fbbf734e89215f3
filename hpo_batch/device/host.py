"""The host's memory, within the limits of this process's control groups (a container, a Slurm job)."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")
_V1_FILES = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_V2_FILES = ("memory.max", "memory.current", "inactive_file")


def host_memory(membership: Path = _MEMBERSHIP, root: Path = _ROOT) -> tuple[int, int]:
    """The capacity and what is available, in bytes."""
    memory = psutil.virtual_memory()
    capacity, available = int(memory.total), int(memory.available)
    for limit, used in _limits(membership, root):
        capacity, available = min(capacity, limit), min(available, max(limit - used, 0))
    return capacity, available


def _limits(membership: Path, root: Path) -> Iterator[tuple[int, int]]:
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, (limit, usage, cache) = (root / "memory", _V1_FILES) if controllers else (root, _V2_FILES)
        relative = Path(group.lstrip("/"))
        for folder in (top / part for part in (relative, *relative.parents)):
            try:
                stats = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(stats.get(cache, 0))
                yield int((folder / limit).read_text()), used
            except (OSError, ValueError):  # no such group in this namespace, or the limit is "max"
                continue
