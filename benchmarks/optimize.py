"""How much sooner `hb.optimize` ends a study: ``python -m benchmarks.optimize ROW``.

    small   48 small trials on 8 workers, beside 8 plain processes with no plugin
    mixed   48 trials, one in eight of which needs 60% of the GPU
    lost    those on 8 plain processes that catch the OOM and prune
    ray     those on Ray Tune, with a fixed --share of the GPU for each trial; needs root
    cpu     real training on the CPU, two workers beside one
    flat    1,000 trials of RandomSampler, with no sleep
    gpu     24 small ConvNets on a real GPU, eight workers beside one

The first four run on a null GPU of 24 GiB. Their trials allocate for real and then sleep, so they show
scheduling and overhead, and not throughput. Each time is that of a whole new process with an empty store.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import optuna
import psutil
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import hpo_batch as hb
from tests import null_gpu
from tests.lab import isolated

WORKERS, GPU_MIB = 8, 24576
SMALL_BATCHES, LARGE_BATCH = (200, 300, 400, 500), 14700  # for a sample, the allocator reserves 1 MiB
DEFAULT_TRIALS = {"cpu": 24, "flat": 1000, "gpu": 24}


def points(args):
    """Four models, at four small batches. In the mixed study, large batches come at random places."""
    draw = random.Random(0)
    large = draw.sample(range(args.trials), args.trials // 8) if args.row != "small" else []
    return [
        {"outputs": draw.randint(2, 5), "size": LARGE_BATCH if index in large else draw.choice(SMALL_BATCHES)}
        for index in range(args.trials)
    ]


def squares(model, batch):
    return model(batch).square().mean()


def workload(outputs):
    model = nn.Sequential(nn.Linear(4, 1024), nn.GELU(), nn.Linear(1024, outputs))
    return hb.Workload(
        model, lambda size: torch.zeros(size, 64, 4), loss=squares, optimizer=torch.optim.AdamW
    )


def allocate_and_sleep(work, size, seconds):
    optimizer = torch.optim.AdamW(work.model.cuda().parameters())
    for _ in range(3):
        optimizer.zero_grad()
        squares(work.model, work.data(size).cuda()).backward()
        optimizer.step()
    time.sleep(seconds)
    return torch.cuda.max_memory_reserved() / 2**20 / GPU_MIB


def sleeping_trial(args, checks, trial):
    point = points(args)[trial.number]
    work, size = workload(point["outputs"]), point["size"]
    if checks:
        size = hb.check(trial, work, size, too_big="shrink").batch_size
    trial.set_user_attr("is_lowered", size < point["size"])
    return allocate_and_sleep(work, size, args.seconds)


def report(trials):
    done = [trial for trial in trials if trial.state.name == "COMPLETE"]
    return {
        "lost": len(trials) - len(done),
        "lowered": sum(trial.user_attrs["is_lowered"] for trial in done),
        "largest share of the GPU": round(max(trial.value for trial in done), 2),
    }


def ours(args):
    study = optuna.create_study()
    hb.optimize(study, partial(sleeping_trial, args, True), args.trials, workers=WORKERS)
    return report(study.trials) | {"at once": hb.summary(study).at_once}


def shared_study(args):
    journal = optuna.storages.journal.JournalFileBackend(f"{args.folder}/trials.log")
    storage = optuna.storages.JournalStorage(journal)
    return optuna.create_study(storage=storage, study_name="plain", load_if_exists=True)


def one_plain_process(args):
    def objective(trial):
        if trial.number >= args.trials:  # another process was faster
            raise optuna.TrialPruned
        try:
            return sleeping_trial(args, False, trial)
        except torch.OutOfMemoryError:
            raise optuna.TrialPruned from None

    study = shared_study(args)
    while len(study.get_trials(deepcopy=False)) < args.trials:
        study.optimize(objective, 1, gc_after_trial=True)
        torch.cuda.empty_cache()


def ray_tune(args):
    import ray
    from ray import tune

    def train(config):
        return {
            "peak": allocate_and_sleep(workload(config["at"]["outputs"]), config["at"]["size"], args.seconds)
        }

    isolated.require()
    ray.init(num_cpus=WORKERS, num_gpus=1, include_dashboard=False, _node_ip_address="127.0.0.1")
    results = tune.Tuner(
        tune.with_resources(train, {"cpu": 1, "gpu": args.share}),
        param_space={"at": tune.grid_search(points(args))},
        run_config=tune.RunConfig(storage_path=args.folder, verbose=0),
    ).fit()
    return {"lost": results.num_errors}


def conv_net_trial(data, steps, trial):
    channels = 16 + 8 * (trial.number % 4)
    layers = [nn.Conv2d(3, channels, 3), nn.ReLU(), nn.Conv2d(channels, channels, 3), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))
    make_optimizer = partial(torch.optim.AdamW, lr=trial.suggest_float("lr", 1e-4, 1e-2, log=True))
    work = hb.Workload(
        model, data, loss=lambda net, b: F.cross_entropy(net(b[0]), b[1]), optimizer=make_optimizer
    )
    plan = hb.check(trial, work, 64)
    optimizer = make_optimizer(model.to(plan.device).parameters())
    sampler = torch.utils.data.RandomSampler(data, replacement=True, num_samples=64 * steps)
    for batch in DataLoader(data, 64, sampler=sampler):
        optimizer.zero_grad()
        loss = plan.backward(model, batch)
        optimizer.step()
    return loss.item()


def conv_nets(args):
    data = TensorDataset(torch.randn(4096, 3, 32, 32), torch.randint(10, (4096,)))
    objective = partial(conv_net_trial, data, args.steps or (1500 if args.row == "gpu" else 160))
    hb.optimize(study := optuna.create_study(), objective, args.trials, workers=args.workers)
    return {"seconds in checks": round(hb.summary(study).probing_seconds, 1)}


def flat(args):
    """For each tenth of the study, and over the caller and all of its processes."""
    rows, tenth, last = [], max(args.trials // 10, 1), [time.perf_counter()]

    def objective(trial):
        work = workload(trial.suggest_int("outputs", 2, 5))
        return hb.check(trial, work, 8).batch_size

    def measure(study, trial):
        if (trial.number + 1) % tenth == 0:
            sizes, descriptors = [], []
            for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
                with suppress(psutil.Error):  # a probe's, which has just ended
                    sizes.append(process.memory_full_info().pss)
                    descriptors.append(process.num_fds())
            each_ms = (time.perf_counter() - last[0]) / tenth * 1000
            rows.append(
                f"{trial.number + 1}: {each_ms:.0f} ms, {sum(sizes) >> 20} MiB, {sum(descriptors)} open"
            )
            last[0] = time.perf_counter()

    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    hb.optimize(study, objective, args.trials, workers=2, callbacks=[measure])
    return {"trials": rows}


PARTS = {part.__name__: part for part in (ours, one_plain_process, ray_tune, conv_nets, flat)}


def measure(args, part, label, *options, copies=1):
    """Run a part in new processes, and print and return their time."""
    with tempfile.TemporaryDirectory() as args.folder:
        environ = {"HPO_BATCH_STORE": f"{args.folder}/store.db", "HPO_BATCH_LOCK_DIR": f"{args.folder}/locks"}
        if args.row in ("cpu", "flat", "gpu"):
            environ |= {"HPO_BATCH_DEVICE": "cuda" if args.row == "gpu" else "cpu"}
            environ = os.environ | environ | {"OMP_NUM_THREADS": "1"}
        else:
            environ = null_gpu.environment(Path(args.folder), mib=GPU_MIB) | environ
        command = [sys.executable, "-m", "benchmarks.optimize", *sys.argv[1:], *options]
        command += ["--part", part.__name__, "--folder", args.folder]
        study = shared_study(args)
        started = time.perf_counter()
        command = isolated.command(*command) if part is ray_tune else command
        processes = [subprocess.Popen(command, env=environ) for _ in range(copies)]
        if {process.wait() for process in processes} != {0}:
            sys.exit(f"{label} failed.")
        seconds = time.perf_counter() - started
        if part is one_plain_process:
            found = report(study.trials[: args.trials])
        else:
            found = json.loads(Path(args.folder, "found.json").read_text())
    print(f"{label}: {seconds:.1f} s; {json.dumps(found, indent=1 if part is flat else None)}", flush=True)
    return seconds


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("row", choices=["small", "mixed", "lost", "ray", "cpu", "flat", "gpu"])
    parser.add_argument("--trials", type=int)
    parser.add_argument("--seconds", type=float, default=10, help="that a trial sleeps")
    parser.add_argument("--share", type=float, default=0.5, help="of the GPU, for each of Ray's trials")
    parser.add_argument("--steps", type=int, help="for each ConvNet")
    for name, kind in (("--part", str), ("--folder", str), ("--workers", int)):
        parser.add_argument(name, type=kind, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.trials = args.trials or DEFAULT_TRIALS.get(args.row, 48)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if args.part:
        Path(args.folder, "found.json").write_text(json.dumps(PARTS[args.part](args)))
    elif args.row in ("cpu", "gpu"):
        counts = (1, WORKERS if args.row == "gpu" else 2)
        one, many = (measure(args, conv_nets, f"workers={n}", f"--workers={n}") for n in counts)
        print(f"{one / many:.2f} times as fast")
    elif args.row == "small":
        plain = measure(args, one_plain_process, "8 plain processes", copies=WORKERS)
        print(f"{measure(args, ours, 'hb.optimize') / plain:.2f} times their time")
    elif args.row == "lost":
        measure(args, one_plain_process, "8 plain processes", copies=WORKERS)
    elif args.row == "ray":
        measure(args, ray_tune, f"Ray Tune with a share of {args.share:g}")
    else:
        measure(args, flat if args.row == "flat" else ours, "hb.optimize")


if __name__ == "__main__":
    main()
