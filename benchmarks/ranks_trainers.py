"""Both trainers on two ranks with a GPU each: `python -m benchmarks.ranks_trainers [CASE...]`.

The ranks talk through gloo on loopback, and have unequal budgets. Each case asks for too large a batch, and
then trains with each rank's budget as its cap.
"""

import sys
import tempfile
import warnings
from contextlib import closing
from functools import partial

import lightning.pytorch as pl
import optuna
import torch
from accelerate.state import AcceleratorState
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader

import hpo_batch as hb
from hpo_batch.integrations import lightning, transformers
from hpo_batch.units import MIB
from tests.gpu import truth
from tests.integrations import lightning_models as lit
from tests.integrations import transformers_models as hf
from tests.parallel.ranks import RealRanks, outcome_of

BUDGETS = (768 * MIB, 512 * MIB)
FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}


def with_lightning(too_big, prober, folder):
    environment = TorchElasticEnvironment()
    strategy = pl.strategies.DDPStrategy(cluster_environment=environment, process_group_backend="gloo")
    trainer = lit.trainer(accelerator="gpu", devices=2, strategy=strategy)
    model, batches = lit.Tagger(2048), DataLoader(lit.samples(10_000), 2048)
    plan = lightning.check(None, trainer, model, batches, too_big=too_big, prober=prober)
    return plan.micro_batch_size, lambda: trainer.fit(model, batches)


def make_trainer(arguments, folder, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    common = {"use_cpu": False, "per_device_train_batch_size": 256, "ddp_find_unused_parameters": False}
    return hf.trainer(folder, arguments=common | arguments, train_dataset=hf.texts(2048, 31), **options)


def with_transformers(arguments, too_big, prober, folder):
    trainer = make_trainer(arguments, folder, model=hf.gpt(768))
    return transformers.check(None, trainer, too_big=too_big, prober=prober).micro_batch_size, trainer.train


def with_search(arguments, too_big, prober, folder):
    """The first and the last trial fit, and the one between them fits on rank 0 alone."""

    def space(trial):
        size = (16, 100, 32)[trial.number]
        return {"per_device_train_batch_size": trial.suggest_int("size", size, size)}

    arguments = arguments | {"max_steps": 3}
    trainer = make_trainer(arguments, folder, model_init=lambda: hf.gpt(768), eval_dataset=hf.texts(16))
    study = {"storage": optuna.storages.InMemoryStorage(), "study_name": "search"}
    transformers.hyperparameter_search(trainer, space, lambda _: 1.0, 3, prober=prober, **study)
    trials = [] if trainer.args.process_index else optuna.load_study(**study).trials
    return " ".join(trial.user_attrs["hpo_batch:outcome"] for trial in trials), lambda: None


CASES = {
    "lightning-shrink": partial(with_lightning, "shrink"),
    "lightning-split": partial(with_lightning, "split"),
    "lightning-prune": partial(with_lightning, "prune"),
    "ddp-shrink": partial(with_transformers, {}, "shrink"),
    "ddp-split": partial(with_transformers, {"bf16": True}, "split"),
    "fsdp-shrink": partial(with_transformers, FSDP | {"gradient_accumulation_steps": 2}, "shrink"),
    "fsdp-split": partial(with_transformers, FSDP | {"bf16": True}, "split"),
    "fsdp-prune": partial(with_transformers, FSDP, "prune"),
    "fsdp-search": partial(with_search, FSDP, "prune"),
}


def run(rank, case, folder):
    warnings.simplefilter("ignore", pl.utilities.warnings.PossibleUserWarning)
    torch.cuda.set_device(rank)
    prober = hb.Prober(store=f"{folder}/store.db", budget=BUDGETS[rank])
    answer, train = outcome_of(partial(CASES[case], prober, folder), hb.DoesNotFit)
    if answer is hb.DoesNotFit:
        return "refused", 0
    with truth.capped(BUDGETS[rank] - torch.cuda.memory_allocated()):
        train()
        return answer, torch.cuda.max_memory_reserved()


def main(cases):
    with tempfile.TemporaryDirectory() as folder, closing(RealRanks()) as ranks:
        for case in cases or CASES:
            answers, peaks = zip(*ranks(run, case, folder), strict=True)
            print(f"| {case} | {answers} | {peaks[1] / BUDGETS[1]:.1%} of rank 1's budget |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
