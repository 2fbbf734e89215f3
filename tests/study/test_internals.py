"""These fail when a private part of Optuna that we rely on changes."""

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.samplers import GPSampler, PartialFixedSampler, RandomSampler, TPESampler
from optuna.trial import FixedTrial, TrialState

from hpo_batch.study import internals
from hpo_batch.study.internals import RunningTrial

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


def test_writes_reach_both_the_live_trial_and_the_storage(storage):
    study = optuna.create_study(storage=storage)
    live = study.ask()
    running = RunningTrial.of_live(live)
    running.set_user_attr("note", 1)
    running.set_system_attr("hidden", 2)
    running.set_param("size", 64, CategoricalDistribution([8, 64]))
    running.set_constraint(0.5)

    stored = study.trials[0]
    for trial in (live, stored):
        assert (trial.user_attrs, trial.params) == ({"note": 1}, {"size": 64})
        assert not internals.HAS_CONSTRAINTS or trial.constraints == {"memory": 0.5}
    assert stored.system_attrs["hidden"] == running.system_attrs["hidden"] == 2


def test_fixed_values_are_visible_before_they_are_suggested():
    inner = RandomSampler()
    study = optuna.create_study(sampler=PartialFixedSampler({"a": 1, "b": 1}, inner))
    study.enqueue_trial({"b": 2})
    trial = study.ask()
    assert internals.given_params(trial) == {"a": 1, "b": 2}
    assert internals.given_params(FixedTrial({"b": 2})) == {"b": 2}
    assert list(internals.samplers_in(study.sampler)) == [study.sampler, inner]


def test_a_hook_under_hyperband_reaches_the_whole_study():
    reached = []

    class Watching(RandomSampler):
        def before_trial(self, study, trial):
            reached.append((study, RunningTrial.of_hook(study, trial).study))

    study = optuna.create_study(sampler=Watching(), pruner=optuna.pruners.HyperbandPruner())
    study.ask()
    assert reached[0][0] is not study
    assert reached[0][1] is study


@pytest.mark.parametrize("kind", [TPESampler, GPSampler])
def test_samplers_read_the_edited_history(kind):
    sampler = kind(n_startup_trials=2, **({"multivariate": True} if kind is TPESampler else {}))
    study, space = optuna.create_study(), {"x": IntDistribution(0, 9)}
    for value in range(3):
        study.tell(study.ask(space), value)
    study.ask()

    def all_failed(trials):
        return [internals.edited(trial, state=TrialState.FAIL) for trial in trials]

    assert sampler.sample_relative(internals.study_showing(study, all_failed), study.trials[-1], space) == {}
    assert "x" in sampler.sample_relative(internals.study_showing(study, list), study.trials[-1], space)


def test_contains():
    assert internals.contains(IntDistribution(8, 64, step=8), 16)
    assert not internals.contains(IntDistribution(8, 64, step=8), 17)
    assert not internals.contains(CategoricalDistribution([8]), 16)
