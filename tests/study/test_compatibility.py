"""Every way in, with every sampler, storage and mode of running."""

import optuna
import pytest
from optuna import samplers
from optuna.pruners import HyperbandPruner, NopPruner
from optuna.trial import TrialState
from packaging.version import Version

import hpo_batch as hb
from tests.study import space
from tests.study.space import HUGE, SIZES, SMALL, TIGHT, all_really_fit, outcomes, trained, work, workload

pytestmark = [
    pytest.mark.usefixtures("replayed", "no_leak_watch"),
    pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning"),
    pytest.mark.filterwarnings("ignore:Constraints have been set", "ignore:All of the last"),
]

SAMPLERS = {
    "tpe": lambda: samplers.TPESampler(seed=0, n_startup_trials=4),
    "gp": lambda: samplers.GPSampler(seed=0, n_startup_trials=7),
    "nsga2": lambda: samplers.NSGAIISampler(seed=0, population_size=3),
    "cmaes": lambda: samplers.CmaEsSampler(seed=0, popsize=4, warn_independent_sampling=False),
    "qmc": lambda: samplers.QMCSampler(seed=0, warn_independent_sampling=False),
    "random": lambda: samplers.RandomSampler(seed=0),
}


class Way:
    """One way to use the plugin, on the same search space as the others."""

    def __init__(self, name, prober):
        self.name, self.prober = name, prober

    def study(self, sampler=None, pruner=None, **options):
        sampler, pruner = sampler or SAMPLERS["tpe"](), pruner or NopPruner()
        if self.name == "sampler":
            sampler = hb.MemorySampler(sampler, workload, prober=self.prober)
        if self.name == "pruner":
            pruner = hb.MemoryPruner(pruner, workload, prober=self.prober)
        return optuna.create_study(sampler=sampler, pruner=pruner, **options)

    def objective(self, trial):
        if self.name == "suggest_batch":
            lr, width = trial.suggest_float("lr", 0, 1, step=0.5), space.suggest_width(trial)
            plan = hb.suggest_batch(trial, work(width), choices=SIZES, prober=self.prober)
            return space.score(width, plan.batch_size, lr)
        value = space.objective(trial)
        if self.name == "check":
            hb.check(trial, work(trial.params["width"]), trial.params["batch_size"], prober=self.prober)
        if self.name == "pruner" and trial.should_prune():
            raise optuna.TrialPruned
        return value

    def assert_sound(self, study):
        assert all_really_fit(study)
        assert {trial.state for trial in study.trials} <= {TrialState.COMPLETE, TrialState.PRUNED}
        assert None not in outcomes(study)


@pytest.fixture(params=["sampler", "pruner", "check", "suggest_batch"])
def way(request, prober):
    return Way(request.param, prober)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_samplers(way, sampler):
    study = way.study(SAMPLERS[sampler]())
    study.optimize(way.objective, n_trials=12)
    way.assert_sound(study)
    if way.name == "sampler":
        assert len(trained(study)) == 12


def test_a_grid_is_visited_once(way):
    batch = "batch_size_request" if way.name == "suggest_batch" else "batch_size"
    study = way.study(samplers.GridSampler({"width": [SMALL, TIGHT, HUGE], batch: SIZES, "lr": [0.5]}))
    study.optimize(way.objective, n_trials=20)
    way.assert_sound(study)
    assert (
        len({(trial.params["width"], trial.params[batch]) for trial in study.trials})
        == len(study.trials)
        == 9
    )
    assert len(trained(study)) == (6 if way.name == "suggest_batch" else 5)


def test_brute_force_visits_each_point_once_and_stops(way):
    study = way.study(samplers.BruteForceSampler(seed=0))
    study.optimize(way.objective, n_trials=100)
    way.assert_sound(study)
    assert len({repr(trial.params) for trial in study.trials}) == len(study.trials) == 3 * 3 * 8


def test_storages_with_threads(way, storage):
    study = way.study(storage=storage)
    study.enqueue_trial({"width": SMALL})
    study.optimize(way.objective, n_trials=1)  # alone: on SQLite two threads can take one enqueued trial
    study.optimize(hb.guard(way.objective), n_trials=6, n_jobs=2)
    way.assert_sound(study)


def test_ask_and_tell_with_trials_side_by_side(way):
    study = way.study()
    for _ in range(3):
        for trial in reversed([study.ask() for _ in range(4)]):
            try:
                study.tell(trial, way.objective(trial))
            except optuna.TrialPruned:
                study.tell(trial, state=TrialState.PRUNED)
    way.assert_sound(study)


def test_hyperband(way):
    def reporting(trial):
        value = way.objective(trial)
        for step in range(9):
            trial.report(value, step)
            if trial.should_prune():
                trial.set_user_attr("stopped_early", True)
                raise optuna.TrialPruned
        return value

    study = way.study(pruner=HyperbandPruner(1, 9), study_name="brackets")
    study.optimize(reporting, n_trials=25)
    way.assert_sound(study)
    assert any("stopped_early" in trial.user_attrs for trial in study.trials)


# Optuna has no should_prune() for several objectives.
@pytest.mark.parametrize("way", ["sampler", "check", "suggest_batch"], indirect=True)
@pytest.mark.parametrize("sampler", ["tpe", "nsga2", "gp"])
def test_several_objectives(way, sampler):
    if sampler == "gp" and Version(optuna.__version__) < Version("4.4"):
        pytest.skip("this Optuna's GP sampler takes one objective")
    study = way.study(SAMPLERS[sampler](), directions=["minimize", "maximize"])
    study.optimize(hb.guard(lambda trial: (way.objective(trial), -trial.params["width"])), n_trials=10)
    way.assert_sound(study)
    assert study.best_trials


@pytest.mark.parametrize("sampler", ["tpe", "gp"])
def test_a_study_that_began_without_the_plugin(way, sampler):
    storage = optuna.storages.InMemoryStorage()
    before = optuna.create_study(storage=storage, study_name="old", sampler=samplers.RandomSampler(0))
    before.optimize(space.objective, n_trials=8)

    for _ in range(2):  # each is a new process, as far as the sampler can tell
        study = way.study(SAMPLERS[sampler](), storage=storage, study_name="old", load_if_exists=True)
        study.enqueue_trial({"width": SMALL})
        study.optimize(way.objective, n_trials=1)
    for trial in study.trials[8:]:
        assert (trial.state, trial.user_attrs["hpo_batch:outcome"]) == (TrialState.COMPLETE, "fits")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_trial_retried_on_a_smaller_card(way, roomy):
    storage = optuna.storages.InMemoryStorage()
    larger = Way(way.name, roomy)
    study = larger.study(storage=storage, study_name="retried")
    study.enqueue_trial({"width": HUGE})
    trial = study.ask()
    larger.objective(trial)
    optuna.storages.RetryFailedTrialCallback()(study, study.tell(trial, state=TrialState.FAIL))

    study = way.study(storage=storage, study_name="retried", load_if_exists=True)
    study.optimize(hb.guard(way.objective), n_trials=1)
    assert outcomes(study) == ["fits", "too_big"]
    assert study.trials[1].state == TrialState.PRUNED
