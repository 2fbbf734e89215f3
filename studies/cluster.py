"""Run the digits study on many workers, one or several for each GPU, through Slurm or else on this machine.

The workers share one store, so a model is probed once for each kind of card. If the store is a database
server, Optuna's trials go there too; otherwise they go to a journal in --folder, which all nodes must see.
"""

import argparse
import functools
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

import optuna
import submitit
import torch
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

import hpo_batch as hb
from hpo_batch.paths import parse_path
from studies import digits, lost_trials

WORKERS_WITHOUT_GPUS = 2
POLL_S = 2
SLURM_POLL_S = 10  # each poll asks the controller, which a whole cluster shares


def open_study(args: argparse.Namespace) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    database = hb.Store().database
    if database.path:
        journal = str(args.folder / "trials.log")
        storage = optuna.storages.JournalStorage(JournalFileBackend(journal, JournalFileOpenLock(journal)))
    else:
        with database.writing():  # if the server is down, our error says so without the password
            url = database.address.url.render_as_string(hide_password=False)
        storage = optuna.storages.RDBStorage(url, engine_kwargs={"pool_pre_ping": True})
    return optuna.create_study(storage=storage, study_name=args.study, load_if_exists=True)


def work(args: argparse.Namespace, card: str | None = None) -> str:
    """Run trials until the study has enough, and say where that happened."""
    if card is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = card
    study = open_study(args)
    # With "auto", each trial is held to the bytes that it has reserved, so that it cannot crowd out another.
    device = "cpu" if args.cpu else "auto" if args.workers_per_gpu > 1 else None
    prober = digits.default_prober(device=device, budget=args.budget)
    if torch.device(prober.device).type == "cpu":
        torch.set_num_threads(args.cpus)  # part of the store's key, so it must not differ between nodes
    objective, count = hb.guard(functools.partial(digits.objective, prober=prober, epochs=args.epochs)), 0
    while lost_trials.needs_a_trial(study, args.trials):
        study.optimize(lost_trials.naming_its_worker(objective), n_trials=1, callbacks=[digits.show_progress])
        count += 1
    node = os.environ.get("SLURMD_NODENAME", socket.gethostname())
    cards = os.environ.get("CUDA_VISIBLE_DEVICES") or "none"
    return f"{count} trials on {node}, device {prober.device}, visible GPUs: {cards}"


def has_slurm() -> bool:
    """Whether a controller answers. The commands alone, which is what submitit looks for, prove nothing."""
    try:
        return subprocess.run(["scontrol", "ping"], capture_output=True, timeout=30).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def local_cards() -> list[str]:
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def submit(args: argparse.Namespace) -> list[submitit.Job]:
    cluster = args.executor or ("slurm" if has_slurm() else "local")
    executor = submitit.AutoExecutor(args.folder, cluster=cluster)
    executor.update_parameters(name=args.study, timeout_min=args.minutes, cpus_per_task=args.cpus)
    executor.update_parameters(tasks_per_node=args.workers_per_gpu)  # a job's tasks share its GPU
    jobs = args.workers and args.workers // args.workers_per_gpu
    if cluster == "slurm":
        gres = None if args.cpu else "gpu:1"
        executor.update_parameters(slurm_gres=gres, slurm_partition=args.partition, slurm_mem=args.memory)
        cards = [None] * (jobs or WORKERS_WITHOUT_GPUS)
    else:
        # The local executor hides every GPU, so each worker is told its own.
        found = [] if args.cpu else local_cards()
        jobs = jobs or len(found) or WORKERS_WITHOUT_GPUS
        cards = [found[index % len(found)] if found else "" for index in range(jobs)]
    workers = len(cards) * args.workers_per_gpu
    print(f"{args.trials} trials on {workers} workers ({cluster}); logs are in {args.folder}", flush=True)
    return executor.map_array(functools.partial(work, args), cards)


def have_ended(jobs: Sequence[submitit.Job]) -> bool:
    if not isinstance(jobs[0], submitit.SlurmJob):
        return all(job.done() for job in jobs)
    # submitit asks Slurm's accounting, and where there is none it waits for a killed job for ever.
    queue, array = lost_trials.slurm_queue(), jobs[0].job_id.partition("_")[0]
    return queue is not None and all(array not in (job["JobID"], job["ArrayJobID"]) for job in queue)


def outcome_of(job: submitit.Job) -> tuple[bool, str]:
    """Whether a job that has ended did its work, and what to say of it."""
    if not job.paths.result_pickle.exists():
        return False, f"was killed; see {job.paths.stderr}"
    return (False, f"failed; see {job.paths.stderr}") if job.exception() else (True, job.result())


def follow(study: optuna.Study, jobs: Sequence[submitit.Job]) -> None:
    """Show each trial as it ends, until the jobs have."""
    shown, is_over = set(), False
    try:
        while not is_over:
            time.sleep(SLURM_POLL_S if isinstance(jobs[0], submitit.SlurmJob) else POLL_S)
            is_over = have_ended(jobs)
            lost_trials.fail_lost_trials(study)
            for trial in study.get_trials(deepcopy=False):
                if "hpo_batch:outcome" in trial.user_attrs and trial.state.is_finished():
                    if trial.number not in shown:
                        digits.show_progress(study, trial)
                    shown.add(trial.number)
    except KeyboardInterrupt:
        for job in jobs:
            job.cancel(check=False)
        raise


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m studies.cluster", description=__doc__)
    add = parser.add_argument
    add(
        "--workers",
        type=int,
        help=f"in all; default: those of each local GPU, else of {WORKERS_WITHOUT_GPUS}",
    )
    add("--workers-per-gpu", type=int, default=1, help="how many share a GPU; default: %(default)s")
    add("--trials", type=int, default=digits.TRIALS, help="in all; a larger number resumes the study")
    add("--epochs", type=int, default=digits.EPOCHS)
    add("--budget", help="default: that of studies.digits")
    add("--store", help="URL or path; give a URL with a password in $HPO_BATCH_STORE instead")
    add("--study", default="digits-cluster", help="the study's name")
    add("--folder", default="out/cluster", help="for logs; default: %(default)s")
    add("--executor", choices=["slurm", "local"], help="default: slurm if it answers")
    add("--partition", help="Slurm's partition")
    add("--memory", help="host memory for each Slurm job, such as 8G")
    add("--minutes", type=int, default=60, help="the time limit of each worker")
    add("--cpus", type=int, default=1, help="for each worker")
    add("--cpu", action="store_true", help="ask for no GPUs")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--create", action="store_true", help="only create the study, for workers that --join")
    only.add_argument("--join", action="store_true", help="be one worker, in this process")
    args = parser.parse_args(argv)
    for name in ("workers", "workers_per_gpu", "trials", "epochs", "minutes", "cpus"):
        if getattr(args, name) is not None and getattr(args, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    if args.workers and args.workers % args.workers_per_gpu:
        parser.error("--workers must be a multiple of --workers-per-gpu")
    args.folder = parse_path(args.folder, "--folder").resolve()
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    # Jobs inherit the environment. Their arguments are pickled into the log folder, which is no place for it.
    if store := vars(args).pop("store"):
        os.environ["HPO_BATCH_STORE"] = store
    hb.Prober(budget=args.budget, device="cpu")  # a mistyped URL or budget fails here, not in every job
    args.folder.mkdir(parents=True, exist_ok=True)
    # Before any worker starts: Optuna's first creation of its tables does not survive a race.
    study = open_study(args)
    if args.join:
        print(work(args))
    if args.create or args.join:
        return 0
    jobs = submit(args)
    follow(study, jobs)
    print()
    workers = [job.task(index) for job in jobs for index in range(job.num_tasks)]
    successes, texts = zip(*map(outcome_of, workers), strict=True)
    for worker, text in zip(workers, texts, strict=True):
        print(f"Worker {worker.job_id}: {text}")
    if (count := lost_trials.count_trials(study)) < args.trials:
        print(f"Only {count} of {args.trials} trials ran to their end. Run this again for the rest.")
    digits.show_result(study)
    return int(count < args.trials or not all(successes))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except hb.Error as error:
        sys.exit(f"error: {error}")
