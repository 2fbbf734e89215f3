"""Test ``hpo-batch run`` on a real, throwaway Slurm and PostgreSQL: ``python -m tests.lab.slurm``.

Both live in a network namespace of their own, which has loopback and nothing else, so Slurm needs no
authentication. Its one node has two placeholder GPUs: Slurm hands them out as it would real ones, and the
workers compute on the CPU. It needs root, and Debian's slurmctld, slurmd, slurm-client and postgresql.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import optuna
import tenacity

from hpo_batch import Store
from hpo_batch.store import schema
from tests import servers
from tests.store.reports import stored

PLACEHOLDERS = ("/dev/null", "/dev/zero")  # Slurm wants a character device for each GPU
GPUS, TRIALS = len(PLACEHOLDERS), 6
ONE_LONG_TRIAL = "--trials 1"
TRAIN = """
import os, time
from studies import digits

def objective(trial):
    value = digits.objective(trial, epochs=1)
    trial.set_user_attr("job", os.environ["SLURM_JOB_ID"])
    trial.set_user_attr("gpus", os.environ["CUDA_VISIBLE_DEVICES"])
    # A study's first trial goes on until it is ended, or another job has taken part.
    while not trial.number and len({each.user_attrs.get("job") for each in trial.study.trials} - {None}) < 2:
        time.sleep(1)
    return value
"""
QUICK_MODEL = {"channels": 8, "layers": 1, "hidden": 32}
PROGRAMS = ("unshare", "ip", "slurmctld", "slurmd", "sbatch")
SETTINGS = """
ClusterName=throwaway
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=cred_expire=5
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
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=1
SchedulerParameters=sched_interval=2
PartitionName=main Nodes=ALL Default=YES State=UP
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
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
        stack.callback(subprocess.run, ["scancel", "--user=root"])
        yield


@tenacity.retry(stop=tenacity.stop_after_delay(60), wait=tenacity.wait_fixed(0.5))
def wait_until_idle() -> None:
    assert (
        subprocess.run(["sinfo", "-h", "-o", "%T"], capture_output=True, text=True).stdout.strip() == "idle"
    )


@contextmanager
def launcher(folder: Path, url: str, study: str, options: str) -> Iterator[subprocess.Popen[str]]:
    """As on a login node, it cannot see the workers' processes, and has only Slurm to ask."""
    command = ["unshare", "--pid", "--kill-child", "--mount-proc", sys.executable, "-m", "hpo_batch", "run"]
    (folder / "train.py").write_text(TRAIN)
    command += [f"{folder}/train.py:objective", "--study", study, "--folder", str(folder / "logs")]
    command += ["--workers", "1", *options.split(), "--slurm", "gres=gpu:1", "cpus_per_task=1"]
    environment = os.environ | {
        "HPO_BATCH_STORE": url,
        "HPO_BATCH_DEVICE": "cpu",
        "XDG_CACHE_HOME": str(folder),
    }
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            yield process
        except BaseException:
            print(*(path.read_text() for path in (folder / "logs").glob("*.err")), file=sys.stderr)
            raise
        finally:
            process.kill()


def output_of(process: subprocess.Popen[str], code: int) -> str:
    output = process.communicate(timeout=600)[0]
    print(output)
    assert process.returncode == code
    return output


def study_of(url: str, name: str, *models: dict[str, int]) -> optuna.Study:
    study = optuna.create_study(
        storage=Store(url).database.address.url.render_as_string(False), study_name=name
    )
    for model in models:
        study.enqueue_trial(model)
    return study


@tenacity.retry(stop=tenacity.stop_after_delay(300), wait=tenacity.wait_fixed(0.5), reraise=True)
def wait_for_training(study: optuna.Study) -> str:
    """The job of the first trial, once that has trained."""
    trial = study.trials[0]
    assert "job" in trial.user_attrs and trial.state.name == "RUNNING"
    return trial.user_attrs["job"]


def run_study(folder: Path, url: str) -> None:
    study = study_of(url, "whole", *[QUICK_MODEL] * TRIALS)
    with launcher(folder, url, "whole", f"--trials {TRIALS} --slurm nodes={GPUS}") as process:
        output_of(process, 0)
    assert {trial.user_attrs["gpus"] for trial in study.trials} == {str(index) for index in range(GPUS)}
    assert len({answer["trial"] for answer in stored(url, schema.answers)}) >= TRIALS
    print(f"Slurm ran {GPUS} jobs, each with a GPU of its own, and the store has every trial's answer.\n")


def preempt_a_job(folder: Path, url: str) -> None:
    study = study_of(url, "preempted", QUICK_MODEL)
    with launcher(folder, url, study.study_name, ONE_LONG_TRIAL) as process:
        wait_for_training(study)
        urgent = ["--partition=urgent", f"--cpus-per-task={GPUS}", f"--output={os.devnull}", "--wrap=true"]
        subprocess.run(["sbatch", "--quiet", *urgent], check=True)
        output_of(process, 0)
    assert [trial.state.name for trial in study.trials] == ["FAIL", "COMPLETE"]
    assert study.trials[0].params == study.trials[1].params
    print("A pre-empted trial was failed, and the requeued job ran its point again.\n")


def kill_a_job(folder: Path, url: str) -> None:
    assert subprocess.run(["sacct"], capture_output=True).returncode, "this cluster has accounting"
    study = study_of(url, "killed", QUICK_MODEL)
    with launcher(folder, url, study.study_name, ONE_LONG_TRIAL) as process:
        subprocess.run(["scancel", "--signal=KILL", wait_for_training(study)], check=True)
        output = output_of(process, 1)
    assert "was killed" in output and "Only 0 of 1 trials" in output
    assert [trial.state.name for trial in study.trials] == ["FAIL", "WAITING"]
    print("With no accounting, the launcher ended when its job was killed, and no trial stayed running.")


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
        for check in (run_study, preempt_a_job, kill_a_job):
            check(Path(folder), server.new_database())


if __name__ == "__main__":
    main()
