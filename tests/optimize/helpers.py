import time

import optuna
import torch
from torch import nn

import hpo_batch as hb

PATIENCE_S = 60


def until(condition):
    give_up = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.05)


def meet(trial, count):
    """Return once so many trials have come here, which they can only if they run at the same time."""
    trial.set_user_attr("has_come", True)
    until(
        lambda: sum("has_come" in each.user_attrs for each in trial.study.get_trials(deepcopy=False)) >= count
    )


def states(study):
    return [trial.state.name for trial in study.trials]


def attrs(study, name):
    return [trial.user_attrs.get(name) for trial in study.trials]


def new_study(kind="memory", folder=None, **options):
    storage = {
        "memory": lambda: None,
        "sqlite": lambda: f"sqlite:///{folder}/study.db",
        "journal": lambda: optuna.storages.JournalStorage(
            optuna.storages.journal.JournalFileBackend(f"{folder}/study.log")
        ),
    }[kind]()
    return optuna.create_study(storage=storage, **options)


def loss(model, batch):
    return model(batch).square().mean()


def workload(model=None):
    """Each sample takes about 1 MiB."""
    model = model or new_model()
    return hb.Workload(model, lambda size: torch.zeros(size, 64, 4), loss=loss, optimizer=torch.optim.AdamW)


def new_model():
    return nn.Sequential(nn.Linear(4, 1024), nn.GELU(), nn.Linear(1024, 4))
