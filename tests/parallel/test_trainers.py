"""Both trainers on real ranks with unequal budgets."""

import lightning.pytorch as pl
import optuna
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader

import hpo_batch as hb
from hpo_batch.integrations import lightning, transformers
from tests.integrations import lightning_models as lit
from tests.integrations import transformers_models as hf
from tests.integrations.comparisons import assert_same_training
from tests.models import MIB
from tests.parallel.ranks import outcome_of
from tests.parallel.workloads import peak_on_rank


def prober(budget):
    return hb.Prober(budget=budget, isolation="inline")


def under_ddp(*callbacks):
    strategy = pl.strategies.DDPStrategy(cluster_environment=TorchElasticEnvironment())
    return lit.trainer(accelerator="cpu", strategy=strategy, devices=2, callbacks=list(callbacks))


def test_lightning_agrees_prunes_and_splits_to_the_same_updates(ranks):
    def run(rank):
        budget, batches = (5 * MIB, 3 * MIB)[rank], DataLoader(lit.samples(420), 70)

        def check(trainer, too_big):
            return lightning.check(
                None, trainer, lit.Tagger(), batches, too_big=too_big, prober=prober(budget)
            )

        split, whole = lit.Recorder(), lit.Recorder()
        size = check(trainer := under_ddp(split), "split").micro_batch_size
        trainer.fit(lit.Tagger(), batches)
        under_ddp(whole).fit(lit.Tagger(), batches)
        assert_same_training(split, whole)

        def fit():
            trainer.fit(lit.Tagger(), batches)

        shrunk = check(trainer := under_ddp(), "shrink")
        return size, shrunk.batch_size, outcome_of(lambda: check(under_ddp(), "prune"))[0], peak_on_rank(fit)

    first, second = ranks(run)

    assert first[:3] == second[:3] and first[0] < 70 and first[2] is hb.DoesNotFit
    assert 0.85 * 3 * MIB < second[3] <= 3 * MIB


def test_the_trainer_agrees_prunes_and_splits_to_the_same_updates(ranks, tmp_path):
    def run(rank):
        def make(*callbacks):
            arguments = {"per_device_train_batch_size": 13, "ddp_find_unused_parameters": False}
            return hf.trainer(tmp_path, hf.gpt(), arguments=arguments, callbacks=list(callbacks))

        ours, split, whole = prober((8 * MIB, 2 * MIB)[rank]), hf.Recorder(), hf.Recorder()
        plan = transformers.check(None, trainer := make(split), too_big="split", prober=ours)
        trainer.train()
        make(whole).train()
        assert_same_training(split, whole)
        return plan.micro_batch_size, outcome_of(lambda: transformers.check(None, make(), prober=ours))[0]

    first, second = ranks(run)

    assert first == second and first[0] < 13 and first[1] is hb.DoesNotFit


def test_the_trainers_search_prunes_on_all_ranks_for_memory_and_for_the_pruner(ranks, tmp_path):
    def run(rank):
        class OnlyTheLast(optuna.pruners.BasePruner):
            def prune(self, study, trial):
                return trial.number == 2

        def space(trial):
            size = (4, 32, 4)[trial.number]
            return {"per_device_train_batch_size": trial.suggest_int("size", size, size)}

        arguments = {
            "max_steps": 2,
            "eval_strategy": "steps",
            "eval_steps": 1,
            "per_device_eval_batch_size": 4,
        }
        trainer = hf.trainer(
            tmp_path,
            arguments=arguments,
            model_init=lambda: hf.gpt(),
            eval_dataset=hf.texts(8),
            callbacks=[recorder := hf.Recorder()],
        )
        storage = optuna.storages.InMemoryStorage()
        options = {"storage": storage, "study_name": "search", "pruner": OnlyTheLast()}
        ours = prober((16 * MIB, 2 * MIB)[rank])
        transformers.hyperparameter_search(trainer, space, n_trials=3, prober=ours, **options)
        trials = [] if rank else optuna.load_study(study_name="search", storage=storage).trials
        return len(recorder.updates), [(t.state.name, t.user_attrs["hpo_batch:outcome"]) for t in trials]

    (updates, trials), (others, _) = ranks(run)

    assert trials == [("COMPLETE", "fits"), ("PRUNED", "too_big"), ("PRUNED", "fits")]
    assert updates == others == 3
