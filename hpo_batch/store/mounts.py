"""Tells whether a file lies on a network file system, where SQLite's locks cannot be trusted."""

from pathlib import Path

import psutil

_NETWORKED = (
    "nfs",
    "cifs",
    "smb",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "gluster",
    "sshfs",
    "afs",
    "panfs",
    "weka",
)


def network_file_system(path: Path) -> str | None:
    """The kind of the network file system that holds ``path``, or ``None`` if it is local or unknown."""
    try:
        real, mounts = path.resolve(), psutil.disk_partitions(all=True)
    except (OSError, RuntimeError):
        return None
    # Of two mounts at one point, the later hides the earlier.
    kinds = {Path(mount.mountpoint): mount.fstype for mount in mounts}
    kind = next((kinds[folder] for folder in (real, *real.parents) if folder in kinds), "")
    return kind if kind.removeprefix("fuse.").startswith(_NETWORKED) else None
