"""Trials whose worker is gone. Optuna leaves those running for ever, unless it has a database's heartbeat.

A running trial names its worker, and Slurm or the worker's own host says whether that lives. A trial is
never failed on a guess: where neither can be asked, it stays as it is.
"""

import functools
import getpass
import os
import re
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import optuna
import psutil
from optuna.trial import FrozenTrial, TrialState

Objective = Callable[[optuna.Trial], Any]
WORKER = "worker"  # a user attribute, which is None once the objective has returned


def naming_its_worker(objective: Objective) -> Objective:
    def run(trial: optuna.Trial) -> Any:
        trial.set_user_attr(WORKER, _this_worker())
        value = objective(trial)
        trial.set_user_attr(WORKER, None)
        return value

    return run


def is_lost(trial: FrozenTrial) -> bool:
    return trial.state == TrialState.FAIL and trial.user_attrs.get(WORKER) is not None


def count_trials(study: optuna.Study) -> int:
    """Those that have ended or are running. One that was cut short leaves its place to another."""
    trials = study.get_trials(deepcopy=False)
    return sum(trial.state != TrialState.WAITING and not is_lost(trial) for trial in trials)


def needs_a_trial(study: optuna.Study, wanted: int) -> bool:
    if count_trials(study) >= wanted:
        fail_lost_trials(study)  # only now, to spare Slurm's controller
    return count_trials(study) < wanted


def fail_lost_trials(study: optuna.Study) -> None:
    # The trials are read first, so that Slurm's answer is the newer of the two.
    running = study.get_trials(states=[TrialState.RUNNING])
    queue = functools.cache(slurm_queue)
    for trial in running:
        if (worker := trial.user_attrs.get(WORKER)) and _is_gone(worker, queue):
            with suppress(RuntimeError, ValueError):  # another process was faster
                study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)


def slurm_queue() -> list[dict[str, str]] | None:
    """This user's jobs that have not ended, or None with no answer. Unlike sacct, it needs no accounting."""
    fields = ("JobID", "ArrayJobID", "RestartCnt", "State")
    columns = ",".join(f"{field}:30" for field in fields)
    text = _slurm("squeue", "--all", "--noheader", f"--user={getpass.getuser()}", f"--Format={columns}")
    return (
        None if text is None else [dict(zip(fields, line.split(), strict=True)) for line in text.splitlines()]
    )


def _this_worker() -> dict[str, Any]:
    worker = {"host": socket.gethostname(), "pid": os.getpid(), "pids": _pid_namespace()}
    if job := os.environ.get("SLURM_JOB_ID"):
        owner = [os.environ.get("SLURM_CLUSTER_NAME"), getpass.getuser()]
        worker |= {"owner": owner, "job": job, "restarts": os.environ.get("SLURM_RESTART_COUNT", "0")}
    return worker


def _is_gone(worker: dict[str, Any], queue: Callable[[], list[dict[str, str]] | None]) -> bool:
    if (worker["host"], worker["pids"]) == (socket.gethostname(), _pid_namespace()):
        try:
            if psutil.Process(worker["pid"]).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
    if "job" not in worker or worker["owner"] != [_cluster(), getpass.getuser()] or (jobs := queue()) is None:
        return False
    # A requeued job keeps its id. While it is completing, its last process may still end the trial.
    return not any(
        job["JobID"] == worker["job"]
        and (job["RestartCnt"] == worker["restarts"] or job["State"] == "COMPLETING")
        for job in jobs
    )


def _pid_namespace() -> int | None:
    """Containers can share a host's name and still not see each other's processes."""
    with suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino
    return None


@functools.cache
def _cluster() -> str:
    found = re.search(r"^ClusterName\s*= (\S+)", _slurm("scontrol", "show", "config") or "", re.M)
    return found[1] if found else ""


def _slurm(*command: str) -> str | None:
    # A user's own SQUEUE_STATES or SQUEUE_PARTITION would hide live jobs.
    environ = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        return subprocess.run(
            command, env=environ, capture_output=True, text=True, timeout=30, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
