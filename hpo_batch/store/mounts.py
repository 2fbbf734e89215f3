"""The test for network file systems, on which SQLite's locks cannot be trusted."""

import re
from pathlib import Path

import psutil

from hpo_batch.errors import tolerating

_NETWORKED = re.compile(r"(fuse\.)?(nfs|cifs|smb|lustre|gpfs|beegfs|ceph|gluster|sshfs|afs|panfs|weka)")


def network_file_system(path: Path) -> str | None:
    """The kind of the network file system that holds ``path``, or ``None`` if it is local or unknown."""
    kind = ""
    with tolerating(OSError, RuntimeError, doing="listing the mounts"):
        # Of two mounts at one point, the later hides the earlier.
        kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
        real = path.resolve()
        kind = next((kinds[folder] for folder in (real, *real.parents) if folder in kinds), "")
    return kind if _NETWORKED.match(kind) else None
