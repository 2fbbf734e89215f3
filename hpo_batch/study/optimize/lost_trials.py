"""Trials whose job is gone. Optuna leaves those running for ever, unless it has a database's heartbeat.

A running trial names its process, and Slurm or that process's own host says whether that lives. A trial is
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
from optuna.trial import TrialState

from hpo_batch.study import retry
from hpo_batch.study.attrs import INTERRUPTED
from hpo_batch.study.internals import RunningTrial
from hpo_batch.study.optimize import remote

_PROCESS = "hpo_batch:process"
# A point that outlasts the time limit of a job would else be run for ever.
_MOST_INTERRUPTIONS = 5


def name_this_process(trial: optuna.Trial) -> None:
    RunningTrial.of_live(trial).set_system_attr(_PROCESS, _this_process())


def count_trials(study: optuna.Study, *, running: bool = True) -> int:
    """Those that have ended or, unless told not to, run. One that was cut short does not count."""
    return sum(
        (trial.state.is_finished() or (running and trial.state == TrialState.RUNNING))
        and INTERRUPTED not in trial.system_attrs
        for trial in study.get_trials(deepcopy=False)
    )


def needs_a_trial(study: optuna.Study, wanted: int) -> bool:
    if count_trials(study) >= wanted:
        queue_lost_trials(study)  # only now, to spare Slurm's controller
    return count_trials(study) < wanted


def queue_lost_trials(study: optuna.Study) -> None:
    """Fail each, and queue its point again."""
    # The trials are read first, so that Slurm's answer is the newer of the two.
    running = study.get_trials(states=[TrialState.RUNNING])
    queue = functools.cache(slurm_queue)
    for frozen in running:
        if (process := frozen.system_attrs.get(_PROCESS)) and _is_gone(process, queue):
            with suppress(RuntimeError, ValueError):  # another process was faster
                trial = remote.live_trial(study, frozen)
                RunningTrial.of_live(trial).set_system_attr(INTERRUPTED, True)
                study.tell(trial, state=TrialState.FAIL)
                queue_again(trial)


def queue_again(trial: optuna.Trial) -> None:
    retry.queue_again(trial, "interrupted", _MOST_INTERRUPTIONS)


def slurm_queue() -> list[dict[str, str]] | None:
    """This user's jobs that have not ended, or None with no answer. Unlike sacct, it needs no accounting."""
    fields = ("JobID", "ArrayJobID", "RestartCnt", "State")
    columns = ",".join(f"{field}:30" for field in fields)
    text = _slurm("squeue", "--all", "--noheader", f"--user={getpass.getuser()}", f"--Format={columns}")
    return (
        None if text is None else [dict(zip(fields, line.split(), strict=True)) for line in text.splitlines()]
    )


def _this_process() -> dict[str, Any]:
    process = {"host": socket.gethostname(), "pid": os.getpid(), "pids": _pid_namespace()}
    if job := os.environ.get("SLURM_JOB_ID"):
        owner = [os.environ.get("SLURM_CLUSTER_NAME"), getpass.getuser()]
        process |= {"owner": owner, "job": job, "restarts": os.environ.get("SLURM_RESTART_COUNT", "0")}
    return process


def _is_gone(process: dict[str, Any], queue: Callable[[], list[dict[str, str]] | None]) -> bool:
    if (process["host"], process["pids"]) == (socket.gethostname(), _pid_namespace()):
        try:
            if psutil.Process(process["pid"]).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
    if (
        "job" not in process
        or process["owner"] != [_cluster(), getpass.getuser()]
        or (jobs := queue()) is None
    ):
        return False
    # A requeued job keeps its id. While it is completing, its last process may still end the trial.
    return not any(
        job["JobID"] == process["job"]
        and (job["RestartCnt"] == process["restarts"] or job["State"] == "COMPLETING")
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
