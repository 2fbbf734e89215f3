"""Run studies/cluster.py against a real, throwaway Slurm and PostgreSQL: ``python -m tests.lab.slurm``.

Both live in a network namespace of their own, which has loopback and nothing else, so Slurm needs no
authentication. Its one node has two placeholder GPUs: Slurm hands them out as it would real ones, and the
workers compute on the CPU. It needs root, and Debian's slurmctld, slurmd, slurm-client and postgresql.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import tenacity

from hpo_batch.store import schema
from tests import servers
from tests.store.reports import stored

PLACEHOLDERS = ("/dev/null", "/dev/zero")  # Slurm wants a character device for each GPU
GPUS, TRIALS = len(PLACEHOLDERS), 6
PROGRAMS = ("unshare", "ip", "slurmctld", "slurmd", "sbatch")
SETTINGS = """
ClusterName=throwaway
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs={gpus} Gres=gpu:{gpus}
PartitionName=main Nodes=ALL Default=YES State=UP
"""


@contextmanager
def slurm(folder: Path) -> Iterator[None]:
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(SETTINGS.format(host=host, folder=folder, gpus=GPUS))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
    for index, device in enumerate(PLACEHOLDERS):
        (folder / f"gpu{index}").symlink_to(device)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    with ExitStack() as stack:
        log = stack.enter_context(open(folder / "daemons.log", "w"))
        for name in ("slurmctld", "slurmd"):
            daemon = stack.enter_context(subprocess.Popen([name, "-D"], stdout=log, stderr=log, cwd=folder))
            stack.callback(daemon.terminate)
        try:
            wait_until_idle()
        except tenacity.RetryError:
            sys.exit(f"Slurm did not come up:\n{(folder / 'daemons.log').read_text()}")
        stack.callback(subprocess.run, ["scancel", "--partition=main"])
        yield


@tenacity.retry(stop=tenacity.stop_after_delay(60), wait=tenacity.wait_fixed(0.5))
def wait_until_idle() -> None:
    assert (
        subprocess.run(["sinfo", "-h", "-o", "%T"], capture_output=True, text=True).stdout.strip() == "idle"
    )


def run_study(folder: Path, url: str) -> None:
    options = f"--workers {GPUS} --trials {TRIALS} --epochs 1 --minutes 10".split()
    command = [sys.executable, "-m", "studies.cluster", *options, "--folder", str(folder / "logs")]
    environment = os.environ | {
        "HPO_BATCH_STORE": url,
        "HPO_BATCH_DEVICE": "cpu",
        "XDG_CACHE_HOME": str(folder),
    }
    environment["SUBMITIT_LOG_LEVEL"] = "ERROR"  # or it keeps saying that this cluster has no accounting
    print(f"Slurm is up. Running {TRIALS} trials.", flush=True)
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    print(run.stdout)
    if run.returncode:
        sys.exit(run.stderr + "".join(path.read_text() for path in (folder / "logs").glob("*.err")))
    assert "workers (slurm)" in run.stdout
    assert sorted(re.findall(r"visible GPUs: (\w+)", run.stdout)) == [str(index) for index in range(GPUS)]
    assert len({answer["trial"] for answer in stored(url, schema.answers)}) >= TRIALS
    print(f"Slurm ran {GPUS} workers, each with a GPU of its own, and the store has every trial's answer.")


def main() -> None:
    os.environ["PATH"] += f"{os.pathsep}/usr/sbin"
    missing = [name for name in PROGRAMS if not shutil.which(name)]
    missing += [name for name in servers.PostgreSQL.programs if not servers.PostgreSQL.program(name)]
    if missing or os.geteuid():
        sys.exit(f"{__doc__}\nMissing: {', '.join(missing) or 'root'}.")
    if sys.argv[1:] != ["--inside"]:
        os.execvp("unshare", ["unshare", "--net", sys.executable, "-m", "tests.lab.slurm", "--inside"])
    # A new namespace's loopback is down. Where it is up, this is somebody's real network.
    if subprocess.run(["ip", "-o", "link", "show", "up"], capture_output=True, check=True).stdout:
        sys.exit("This is no fresh network namespace. Leave out --inside.")
    # Slurm resolves no address until loopback has a second one.
    for command in ("link set lo up", "address add 127.0.0.2/8 dev lo"):
        subprocess.run(["ip", *command.split()], check=True)
    with (
        tempfile.TemporaryDirectory(prefix="hpo-batch-slurm-") as folder,
        servers.running(servers.PostgreSQL) as server,
        slurm(Path(folder)),
    ):
        run_study(Path(folder), server.new_database())


if __name__ == "__main__":
    main()
