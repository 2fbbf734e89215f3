"""Runs a command in a network namespace that has loopback alone: ``python -m tests.lab.isolated COMMAND``.

Ray asks cloud metadata addresses when it starts, so it is only ever started in here. It needs root.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

BOOTSTRAP = "max_workers: 0\nprovider: {type: local}\n"


def command(*arguments):
    """Its processes also end with it, since it has its own process ids."""
    namespaces = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
    return [*namespaces, sys.executable, "-m", "tests.lab.isolated", "--inside", *map(str, arguments)]


def is_possible():
    try:
        return not subprocess.run(command("true"), capture_output=True).returncode
    except OSError:
        return False


def require():
    """Call it before Ray starts."""
    links = subprocess.run([_ip(), "-o", "link", "show", "up"], capture_output=True, text=True, check=True)
    assert [line.split(": ")[1] for line in links.stdout.splitlines()] == ["lo"], "This is a real network."
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    assert (Path.home() / "ray_bootstrap_config.yaml").read_text() == BOOTSTRAP


def _ip():
    return shutil.which("ip", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin") or "ip"


def main(arguments):
    if arguments[0] != "--inside":
        os.execvp("unshare", command(*arguments))
    # A new namespace's loopback is down. Where it is up, this is somebody's real network.
    if subprocess.run([_ip(), "-o", "link", "show", "up"], capture_output=True, check=True).stdout:
        sys.exit("This is no fresh network namespace. Leave out --inside.")
    subprocess.run([_ip(), "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory(prefix="hb-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text(BOOTSTRAP)
        private = {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        return subprocess.run(arguments[1:], env=os.environ | private).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
