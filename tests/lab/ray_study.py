"""An experiment on real Ray, which `test_ray.py` runs. Its driver sees no GPU. It prints what happened."""

import json
import os
import sys

import optuna
import ray
import torch
from ray import tune
from ray.tune.search.optuna import OptunaSearch

import hpo_batch as hb
from hpo_batch.integrations.ray import resources
from tests.lab import isolated
from tests.optimize.helpers import loss, workload

SIZES = [1500, 64, 16384]


def make_work(config):
    return workload()


def train(config):
    work = make_work(config)
    with hb.check(None, work, config["batch_size"], prober=hb.Prober(isolation="inline")) as plan:
        loss(work.model.to(plan.device), work.data(plan.batch_size).to(plan.device)).backward()
    share = tune.get_context().get_trial_resources().required_resources["GPU"]
    return {"loss": 1.0, "share": share, "peak_bytes": torch.cuda.max_memory_reserved()}


def for_sampler(trial):
    trial.suggest_categorical("batch_size", SIZES)
    return workload()


def main(folder):
    isolated.require()
    ray.init(
        num_cpus=3,
        num_gpus=1,
        include_dashboard=False,
        object_store_memory=2**27,
        _node_ip_address="127.0.0.1",
    )
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Within this budget nothing fits, so the sampler's redraws run out.
    prober = hb.Prober(device="cpu", budget="1MiB")
    storage = optuna.storages.InMemoryStorage()
    search = OptunaSearch(
        sampler=hb.MemorySampler(optuna.samplers.RandomSampler(0), for_sampler, prober=prober),
        points_to_evaluate=[{"batch_size": size} for size in SIZES],
        storage=storage,
    )
    results = tune.Tuner(
        tune.with_resources(train, resources(make_work)),
        param_space={"batch_size": tune.choice(SIZES)},
        tune_config=tune.TuneConfig(search_alg=search, metric="loss", mode="min", num_samples=4),
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    ).fit()
    trials = optuna.load_study(study_name=None, storage=storage).trials
    found = {
        "driver_has_a_gpu": torch.cuda.is_available(),
        "errors": [repr(error) for error in results.errors],
        "states": [trial.state.name for trial in trials],
        "outcomes": [trial.user_attrs.get("hpo_batch:outcome") for trial in trials],
        "trained": {
            each.config["batch_size"]: [each.metrics["share"], each.metrics["peak_bytes"]]
            for each in results
            if "loss" in each.metrics
        },
    }
    ray.shutdown()
    with open(f"{folder}/found.json", "w") as file:
        json.dump(found, file)


if __name__ == "__main__":
    main(sys.argv[1])
