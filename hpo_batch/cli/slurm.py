"""Submits the ``run`` command's job once for each node, through submitit, and follows it."""

import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpo_batch.cli import output
from hpo_batch.cli.targets import Target
from hpo_batch.errors import Error, UsageError
from hpo_batch.study.optimize import lost_trials

try:
    import submitit
except ModuleNotFoundError:
    raise UsageError("--slurm needs submitit. Run `pip install 'hpo-batch[slurm]'`.") from None

if TYPE_CHECKING:
    from hpo_batch.cli.run import Job

_POLL_S, _SLURM_POLL_S = 1, 10  # each poll asks the controller, which a whole cluster shares
_DEFAULT_MINUTES = 60
_SUBMITITS_NUMBERS = ("timeout_min", "mem_gb", "gpus_per_node", "cpus_per_task")


@dataclass(frozen=True)
class _OnANode:
    job: "Job"

    def __call__(self) -> None:
        # submitit ignores the signal, but a pre-empted job has only seconds to queue its trials again.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.job()

    def checkpoint(self) -> Any:
        """submitit calls this shortly before the time limit, and queues the job again."""
        return submitit.helpers.DelayedSubmission(self)


def run_jobs(job: "Job", typed: Sequence[str], logs: Path) -> bool:
    """Returns whether every job did its work."""
    executor, nodes = _executor(typed, job.study, logs)
    Target(job.target).objective()  # a mistake shows here, and not in every job
    study = job.open_study()  # Optuna's first creation of its tables does not survive a race
    try:
        jobs = executor.submit_array([_OnANode(job)] * nodes)
    except submitit.core.utils.FailedJobError as error:
        raise Error(f"Slurm refused the job: {error}") from None
    output.hint(f"Submitted {', '.join(each.job_id for each in jobs)}. The logs are in {logs}.")
    shown, is_over = None, False
    try:
        while not is_over:
            time.sleep(_SLURM_POLL_S if isinstance(jobs[0], submitit.SlurmJob) else _POLL_S)
            is_over = _have_ended(jobs)
            lost_trials.queue_lost_trials(study)
            if shown != (shown := lost_trials.count_trials(study, running=False)):
                output.hint(f"Trials: {shown} of {job.trials} done")
    except KeyboardInterrupt:
        for each in jobs:
            each.cancel(check=False)
        raise
    failed = [each for each in jobs if not each.paths.result_pickle.exists() or each.exception()]
    for each in failed:
        ending = "failed" if each.paths.result_pickle.exists() else "was killed"
        output.hint(f"Job {each.job_id} {ending}; see {each.paths.stderr}")
    return not failed


def _executor(typed: Sequence[str], name: str, logs: Path) -> tuple[Any, int]:
    """submitit's own names for options are understood too, and `cluster=local` needs no Slurm."""
    given: dict[str, Any] = {}
    for item in typed:
        key, equals, value = item.partition("=")
        if not (key and equals):
            raise UsageError(f"--slurm takes KEY=VALUE, such as nodes=4 or partition=gpu, not {item!r}.")
        key = key.lstrip("-").replace("-", "_").removeprefix("slurm_")
        if key in ("nodes", *_SUBMITITS_NUMBERS) and not value.isdecimal():
            raise UsageError(f"--slurm {key} takes a whole number, not {value!r}.")
        given[key] = int(value) if key in ("nodes", *_SUBMITITS_NUMBERS) else value
    if not (nodes := given.pop("nodes", 1)):
        raise UsageError("--slurm nodes must be at least 1.")
    cluster = given.pop("cluster", "slurm")
    try:
        executor = submitit.AutoExecutor(logs, cluster=cluster)
    except (RuntimeError, ValueError) as error:
        raise UsageError(f"--slurm cannot submit from this machine: {error}") from None
    numbers = {key: given.pop(key) for key in _SUBMITITS_NUMBERS if key in given}
    executor.update_parameters(**{"name": name, "timeout_min": _DEFAULT_MINUTES, **numbers})
    if cluster == "slurm":
        if setup := given.pop("setup", None):
            executor.update_parameters(slurm_setup=[setup])
        executor.update_parameters(slurm_additional_parameters=given)
    return executor, nodes


def _have_ended(jobs: Sequence[Any]) -> bool:
    if not isinstance(jobs[0], submitit.SlurmJob):
        return all(job.done() for job in jobs)
    # submitit asks Slurm's accounting, and where there is none it waits for a killed job for ever.
    queue, array = lost_trials.slurm_queue(), jobs[0].job_id.partition("_")[0]
    return queue is not None and all(array not in (job["JobID"], job["ArrayJobID"]) for job in queue)
