"""The ``run`` command: ``hb.optimize`` from the shell, on this machine or on Slurm's nodes."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from hpo_batch.cli import options, output
from hpo_batch.errors import Error, UsageError
from hpo_batch.paths import parse_path
from hpo_batch.store.store import Store
from hpo_batch.store.url import Address

if TYPE_CHECKING:
    from optuna import Study

# A job's arguments are pickled into the log folder, which is no place for a password. Its environment is not.
_STORAGE = "HPO_BATCH_STORAGE"
_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")


class Direction(StrEnum):
    MINIMIZE = "minimize"
    MAXIMIZE = "maximize"


@dataclass(frozen=True)
class Job:
    """What each machine does: it runs trials until the study has enough."""

    target: str
    study: str
    directions: list[str]
    trials: int
    workers: int | None

    def __call__(self) -> None:
        from hpo_batch.cli.targets import Target
        from hpo_batch.study.optimize import lost_trials, run_trials

        objective, study = Target(self.target).objective(), self.open_study()
        lost_trials.queue_lost_trials(study)
        ours, sys.argv = sys.argv, [self.target]  # the user's own parser must not see our arguments
        try:
            run_trials(
                study,
                objective,
                max(self.trials - lost_trials.count_trials(study), 0),
                lambda _: lost_trials.needs_a_trial(study, self.trials),
                workers=self.workers or "auto",
                on_start=lost_trials.name_this_process,
                on_interrupt=lost_trials.queue_again,
            )
        finally:
            sys.argv = ours

    def open_study(self) -> "Study":
        import optuna
        from optuna.storages import JournalStorage, RDBStorage
        from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

        address = Address.parse(place := os.environ[_STORAGE])
        try:
            if address.path:
                address.path.parent.mkdir(parents=True, exist_ok=True)
            if (path := address.path) and path.suffix not in _SQLITE_SUFFIXES and "://" not in place:
                backend = JournalFileBackend(str(path), JournalFileOpenLock(str(path)))  # which works on NFS
                storage: JournalStorage | RDBStorage = JournalStorage(backend)
            else:
                url = f"sqlite:///{path}" if path else address.url.render_as_string(hide_password=False)
                storage = RDBStorage(url, engine_kwargs={"pool_pre_ping": True})
            study = optuna.create_study(
                storage=storage,
                study_name=self.study,
                directions=[optuna.study.StudyDirection[name.upper()] for name in self.directions] or None,
                sampler=optuna.samplers.TPESampler(constant_liar=True),  # it keeps away from running trials
                load_if_exists=True,
            )
        except Exception as error:  # each storage has errors of its own
            cause = address.mask(str(error).partition("\n")[0])
            raise Error(f"The study cannot be opened in {address}: {cause}") from None
        stored = [direction.name.lower() for direction in study.directions]
        if self.directions and self.directions != stored:  # Optuna keeps the stored ones, and says nothing
            raise UsageError(
                f"Study {self.study!r} was created to {' and '.join(stored)}, which cannot change. "
                "Leave out --direction to resume it, or give --study a new name."
            )
        return study


def run(
    target: options.Function,
    study: Annotated[str, Option(metavar="NAME", help="It is created, or resumed.")],
    trials: Annotated[
        int, Option("--trials", "--n-trials", "-n", min=0, help="In all. A larger number resumes the study.")
    ],
    workers: Annotated[
        str, Option(metavar="N", help="The most trials at once on each machine, or as many as it can feed.")
    ] = "auto",
    direction: Annotated[
        list[Direction] | None, Option(help="Repeat it for several objectives. The default is minimize.")
    ] = None,
    storage: Annotated[
        str | None,
        Option(
            metavar="URL",
            help=f"Optuna's: a URL, or a journal's path. Else ${_STORAGE}, else the store's database server, "
            "else trials.log in --folder.",
        ),
    ] = None,
    store: options.StoreUrl = None,
    slurm: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE ...", help="Run on Slurm, with sbatch's options: nodes=4 gres=gpu:2."),
    ] = None,
    folder: Annotated[
        str, Option(help="For logs and the journal. All nodes must see it.")
    ] = "hpo-batch-runs",
    more: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
) -> None:
    """Run an objective's trials, as many at once as their memory allows."""
    if more and not slurm:
        raise UsageError(
            f"run takes one target, so {more[0]!r} is too much. Options for Slurm follow --slurm."
        )
    if workers != "auto" and not (workers.isdecimal() and int(workers)):
        raise UsageError(f'--workers takes a positive whole number or "auto", not {workers!r}.')
    logs, address = parse_path(folder, "--folder").resolve(), Store(store).database.address
    place = storage or os.environ.get(_STORAGE)
    place = place or (str(logs / "trials.log") if address.path else address.with_password())
    Address.parse(place)
    os.environ.update({"HPO_BATCH_STORE": address.with_password(), _STORAGE: place})
    directions = [each.value for each in direction or ()]
    job = Job(target, study, directions, trials, None if workers == "auto" else int(workers))
    _run(job, [*slurm, *(more or ())] if slurm else [], logs)


def _run(job: Job, slurm_options: list[str], logs: Path) -> None:
    from hpo_batch.study.optimize import lost_trials
    from hpo_batch.study.summary import summary

    if slurm_options:
        from hpo_batch.cli import slurm

        has_failed = not slurm.run_jobs(job, slurm_options, logs)
    else:
        job()
        has_failed = False
    study = job.open_study()
    output.say(f"Study {job.study!r} is in {Address.parse(os.environ[_STORAGE])}.", *_best(study))
    print(summary(study))
    if slurm_options and (count := lost_trials.count_trials(study, running=False)) < job.trials:
        raise Error(f"Only {count} of {job.trials} trials ran to their end. Run this again for the rest.")
    if has_failed:
        raise Exit(1)


def _best(study: "Study") -> Iterator[str]:
    for trial in study.best_trials[: 1 if len(study.directions) == 1 else None]:
        values = ", ".join(f"{value:.6g}" for value in trial.values)
        yield f"Best trial:  {trial.number}, with {values} at {trial.params}"
