"""Search for a ConvNet that reads scikit-learn's digits, with each trial on several ranks, under DDP or FSDP.

    torchrun --standalone --nproc-per-node 2 -m studies.with_torchrun [--fsdp]

Each rank takes a GPU. With no GPU, the ranks share the CPU and talk through gloo. Rank 0 has the study.
"""

import contextlib
import functools
import io
import os
import sys
from collections.abc import Sequence

import optuna
import torch
import torch.distributed as dist
from optuna_integration import TorchDistributedTrial
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import hpo_batch as hb
from studies import command, digits

LAYERS = (nn.Conv2d, nn.Linear)


def wrapped(model: nn.Module, device: torch.device, shards: bool) -> nn.Module:
    if not shards:
        return DistributedDataParallel(model.to(device))
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for layer in model.modules():
        if isinstance(layer, LAYERS):
            fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def objective(own_trial: optuna.Trial | None, prober: hb.Prober, epochs: int, shards: bool) -> float:
    """The validation loss of one ConvNet. Every rank runs it, and only rank 0 brings a trial."""
    trial, device, world_size = TorchDistributedTrial(own_trial), prober.device, dist.get_world_size()
    side = digits.IMAGE_SIDE[device.type]
    training, validation = digits.digits(side)
    torch.manual_seed(trial.number)
    channels, layers = trial.suggest_int("channels", 16, 48, step=8), trial.suggest_int("layers", 1, 2)
    model = digits.conv_net(side, channels, layers, hidden=64)
    make_optimizer = functools.partial(torch.optim.AdamW, lr=trial.suggest_float("lr", 2e-3, 1e-2, log=True))

    parallel = hb.FSDP(world_size, wrap=LAYERS) if shards else hb.DDP(world_size)
    work = hb.Workload(
        model, training, loss=digits.loss, evaluate=digits.loss, optimizer=make_optimizer, parallel=parallel
    )
    plan = hb.check(trial, work, trial.suggest_categorical("batch_size", [64, 128, 256]), "split", prober)

    model = wrapped(model, device, shards)
    optimizer, sampler = make_optimizer(model.parameters()), DistributedSampler(training)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in DataLoader(training, plan.batch_size, sampler=sampler):
            optimizer.zero_grad()
            plan.backward(model, batch)
            optimizer.step()

    total, sampler = torch.zeros((), device=device), DistributedSampler(validation, shuffle=False)
    with torch.no_grad():
        for images, labels in DataLoader(validation, plan.eval_batch_size, sampler=sampler):
            total += digits.loss(model, (images.to(device), labels.to(device))) * len(labels)
    dist.all_reduce(total)
    return total.item() / sampler.total_size


def search(argv: Sequence[str] | None = None) -> optuna.Study | None:
    argv = list(sys.argv[1:] if argv is None else argv)
    with contextlib.redirect_stdout(io.StringIO() if dist.get_rank() else sys.stdout):
        args = command.parse(
            [word for word in argv if word != "--fsdp"], "with_torchrun", __doc__, 12, digits.BUDGET
        )
    options = {"prober": args.prober, "epochs": 3 if args.short else 8, "shards": "--fsdp" in argv}
    guarded = hb.guard(functools.partial(objective, **options))
    if dist.get_rank():
        for _ in range(args.trials):
            with contextlib.suppress(optuna.TrialPruned):
                guarded(None)
        return None
    sampler = optuna.samplers.TPESampler(seed=args.seed)
    study = optuna.create_study(study_name="with_torchrun", sampler=sampler)
    study.optimize(guarded, n_trials=args.trials, callbacks=[command.show_trial])
    command.show_study(study, args.plot)
    return study


def main() -> None:
    if "RANK" not in os.environ:
        sys.exit(f"error: start this study with torchrun.\n\n{__doc__}")
    has_gpus = torch.cuda.is_available()
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    search()
    dist.destroy_process_group()


if __name__ == "__main__":
    command.run(main)
