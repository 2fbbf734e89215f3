import math
import warnings
import weakref

import optuna
import pytest
import torch
from optuna.distributions import IntDistribution
from optuna.trial import FixedTrial, TrialState

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning, UsageError
from hpo_batch.study.internals import HAS_CONSTRAINTS
from tests.study.space import (
    HUGE,
    SIZES,
    SMALL,
    TIGHT,
    batch_of,
    loss,
    outcomes,
    really_fits,
    suggest_width,
    work,
)

with_constraints = pytest.mark.skipif(not HAS_CONSTRAINTS, reason="constraints are new in Optuna 5")


def one_trial(objective, enqueued=None, **study_options):
    study = optuna.create_study(**study_options)
    if enqueued:
        study.enqueue_trial(enqueued)
    study.optimize(objective, n_trials=1)
    return study.trials[0]


@pytest.mark.parametrize(
    ("width", "too_big", "outcome"),
    [
        (SMALL, "prune", "fits"),
        (TIGHT, "prune", "too_big"),
        (TIGHT, "shrink", "shrunk"),
        (TIGHT, "split", "split"),
        (HUGE, "shrink", "too_big"),
        (HUGE, "split", "too_big"),
    ],
)
def test_each_outcome_is_written_on_the_trial(prober, width, too_big, outcome):
    plans = []
    trial = one_trial(lambda t: plans.append(hb.check(t, work(width), 256, too_big, prober)) or 0)

    assert trial.user_attrs["hpo_batch:outcome"] == outcome
    assert int(trial.user_attrs["hpo_batch:signature"], 16)
    assert (trial.state == TrialState.PRUNED) == (outcome == "too_big")
    if HAS_CONSTRAINTS:
        assert (trial.constraints["memory"] > 0) == (outcome == "too_big")
    for plan in plans:
        assert really_fits(width, plan.micro_batch_size)
        assert (plan.batch_size == 256) == (outcome != "shrunk")
        assert trial.user_attrs["hpo_batch:max_batch"] == plan.limit.max_batch


def test_a_prune_says_what_was_needed_where_it_went_and_what_fits(prober):
    trial = optuna.create_study().ask()
    with pytest.raises(
        optuna.TrialPruned, match=r"256 needs .*MiB.*weights.*activations.* \d+ fits"
    ) as pruned:
        hb.check(trial, work(TIGHT), 256, prober=prober)
    assert trial.user_attrs["hpo_batch:message"] == str(pruned.value)


def test_outside_a_study_a_refusal_is_an_error(prober):
    assert hb.check(None, work(SMALL), 8, prober=prober).batch_size == 8
    assert hb.suggest_batch(None, work(TIGHT), choices=SIZES, prober=prober).batch_size == 64
    with pytest.raises(hb.DoesNotFit, match="needs"):
        hb.check(None, work(HUGE), 8, prober=prober)


def test_a_shrunk_epoch_does_not_end_on_a_lone_sample_for_batch_norm(prober):
    model = work(TIGHT).model.append(torch.nn.BatchNorm1d(10))

    def shrunk(length):
        data = torch.utils.data.TensorDataset(*batch_of(length))
        workload = hb.Workload(model, data, loss=loss, optimizer=torch.optim.Adam)
        return hb.check(None, workload, 256, "shrink", prober).batch_size

    largest = shrunk(512)
    assert largest < 256
    assert 0 < abs(shrunk(8 * largest + 1) - largest) < largest / 10


def test_a_check_keeps_no_model_alive(prober):
    trial, workload = optuna.create_study().ask(), work(SMALL)
    model = weakref.ref(workload.model)
    hb.check(trial, workload, 8, prober=prober)
    del workload
    assert model() is None


def test_training_gives_the_same_bits_with_the_plugin_off_cold_and_warm(prober):
    def train(checked):
        torch.manual_seed(0)
        workload = work(SMALL)
        if checked:
            hb.check(optuna.create_study().ask(), workload, 8, prober=prober)
        workload.model(torch.randn(8, 64)).square().sum().backward()
        return workload.model[0].weight.grad

    off, cold, warm = train(False), train(True), train(True)
    assert torch.equal(off, cold)
    assert torch.equal(off, warm)


@pytest.mark.usefixtures("replayed")
class TestSuggestBatch:
    @pytest.mark.parametrize(
        "allowed", [{"choices": [256, 8, 64]}, {"low": 16, "high": 256, "step": 48}, {"low": 8, "high": 256}]
    )
    def test_records_the_largest_allowed_size_that_fits(self, prober, allowed, storage):
        def objective(trial):
            return hb.suggest_batch(trial, work(TIGHT), **allowed, prober=prober).batch_size

        trial = one_trial(objective, {"batch_size_request": 256}, storage=storage)
        sizes = allowed.get("choices") or range(allowed["low"], 257, allowed.get("step", 1))
        assert trial.params == {"batch_size_request": 256, "batch_size": trial.value}
        assert trial.value == max(size for size in sizes if size <= trial.user_attrs["hpo_batch:max_batch"])
        assert really_fits(TIGHT, int(trial.value))

    @pytest.mark.parametrize(("too_big", "recorded"), [("prune", None), ("split", 256)])
    def test_other_policies_never_lower(self, prober, too_big, recorded):
        def objective(trial):
            hb.suggest_batch(trial, work(TIGHT), 8, 256, name="n", too_big=too_big, prober=prober)
            return 0

        assert one_trial(objective, {"n_request": 256}).params.get("n") == recorded

    @pytest.mark.parametrize(("size", "state"), [(64, TrialState.COMPLETE), (256, TrialState.PRUNED)])
    def test_an_enqueued_size_trains_as_it_is_or_not_at_all(self, prober, size, state):
        def objective(trial):
            return hb.suggest_batch(trial, work(TIGHT), 8, 256, log=True, prober=prober).batch_size

        trial = one_trial(objective, {"batch_size": size})
        assert (trial.state, trial.params) == (state, {"batch_size_request": size, "batch_size": size})
        assert trial.value == size or "not lowered" in trial.user_attrs["hpo_batch:message"]

    @pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
    def test_a_size_that_the_sampler_fixes_trains_as_it_is(self, prober):
        def objective(trial):
            return hb.suggest_batch(trial, work(TIGHT), 8, 256, log=True, prober=prober).batch_size

        sampler = optuna.samplers.PartialFixedSampler({"batch_size": 9}, optuna.samplers.RandomSampler(0))
        assert one_trial(objective, sampler=sampler).value == 9

    def test_the_best_trial_can_be_run_again(self, prober):
        def objective(trial):
            return hb.suggest_batch(trial, work(TIGHT), choices=SIZES, prober=prober).batch_size

        best = one_trial(objective, {"batch_size_request": 256})
        with warnings.catch_warnings(action="error"):
            assert objective(best) == objective(FixedTrial(best.params)) == 64
        assert objective(FixedTrial({"batch_size": 8})) == 8
        assert objective(FixedTrial({"batch_size_request": 256})) == 64

    @pytest.mark.parametrize(
        "before",
        [
            lambda trial: trial.suggest_categorical("batch_size", SIZES),
            lambda trial: trial.suggest_int("batch_size", 8, 256, log=True),
        ],
    )
    def test_continues_a_study_that_began_without_it(self, prober, storage, before):
        def objective(trial):
            return hb.suggest_batch(trial, work(TIGHT), choices=SIZES, prober=prober).batch_size

        study = optuna.create_study(storage=storage)
        study.optimize(before, n_trials=1)
        study.enqueue_trial({"batch_size_request": 256})
        study.optimize(objective, n_trials=1)
        assert study.trials[1].params["batch_size"] == study.trials[1].value == 64

    def test_names_a_size_that_the_older_study_cannot_hold(self, prober):
        study = optuna.create_study()
        study.optimize(lambda trial: trial.suggest_categorical("batch_size", [3, 5]), n_trials=1)
        with pytest.raises(UsageError, match="another name="):
            hb.suggest_batch(study.ask(), work(SMALL), choices=[8], prober=prober)

    def test_a_study_resumed_on_a_smaller_card_keeps_its_distributions(self, prober, roomy, storage):
        for card in (roomy, prober):
            study = optuna.create_study(storage=storage, study_name="resumed", load_if_exists=True)
            study.enqueue_trial({"batch_size_request": 256})
            trial = study.ask()
            study.tell(trial, hb.suggest_batch(trial, work(TIGHT), 8, 256, prober=card).batch_size)

        large, small = study.trials
        assert large.params["batch_size"] == 256 > small.params["batch_size"]
        for trial in (large, small):
            assert trial.distributions["batch_size_request"] == IntDistribution(8, 256)
            assert trial.distributions["batch_size"] == IntDistribution(8, 256)


@with_constraints
@pytest.mark.usefixtures("replayed")
class TestConstraint:
    def test_is_the_log_of_need_over_budget(self, prober):
        trial = optuna.create_study().ask()
        limit = hb.check(trial, work(SMALL), 64, prober=prober).limit
        assert trial.constraints == {"memory": pytest.approx(math.log(limit.peak_bytes / limit.budget_bytes))}

    @pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
    def test_a_retried_trial_is_judged_afresh(self, prober, roomy, storage):
        study = optuna.create_study(storage=storage)
        first = study.ask()
        hb.suggest_batch(first, work(TIGHT), choices=[256], prober=roomy)
        optuna.storages.RetryHeartbeatStaleTrialCallback()(study, study.tell(first, state=TrialState.FAIL))

        retried = study.ask()
        with warnings.catch_warnings(action="error"), pytest.raises(optuna.TrialPruned):
            hb.suggest_batch(retried, work(TIGHT), choices=[256], prober=prober)
        assert study.trials[0].constraints["memory"] < 0 < retried.constraints["memory"]
        assert outcomes(study) == ["fits", "too_big"]


@pytest.mark.usefixtures("replayed")
class TestEveryTrialIsPruned:
    @staticmethod
    def run(prober, widths):
        study = optuna.create_study()
        for width in widths:
            study.enqueue_trial({"width": width})
        study.optimize(
            lambda t: hb.check(t, work(suggest_width(t)), 256, prober=prober).batch_size, len(widths)
        )

    def test_one_warning_says_why_and_what_would_fit(self, prober):
        with pytest.warns(HpoBatchWarning, match=r"trials were pruned.* needs .* \d+ fits") as caught:
            self.run(prober, [HUGE, TIGHT, HUGE, HUGE, HUGE])
        assert len(caught) == 1

    def test_no_warning_once_a_trial_has_trained(self, prober):
        with warnings.catch_warnings(action="error"):
            self.run(prober, [SMALL, HUGE, HUGE, HUGE, HUGE])


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda w: hb.check(None, w, 8, too_big="halve"), "too_big"),
        (lambda w: hb.check(None, w, 0), "batch_size"),
        (lambda w: hb.check(None, w, 8.5), "batch_size"),
        (lambda w: hb.check(w, None, 8), "trial"),
        (lambda w: hb.check(None, w.model, 8), "Workload"),
        (lambda w: hb.check(None, w, 8, prober="cuda"), "prober"),
        (lambda w: hb.suggest_batch(None, w), "low and high"),
        (lambda w: hb.suggest_batch(None, w, 64, 8), "above high"),
        (lambda w: hb.suggest_batch(None, w, 0, 8), "low"),
        (lambda w: hb.suggest_batch(None, w, 8, 64, choices=[8]), "not both"),
        (lambda w: hb.suggest_batch(None, w, choices=[]), "at least one"),
        (lambda w: hb.suggest_batch(None, w, choices=["8"]), "choices"),
        (lambda w: hb.suggest_batch(None, w, 8, 64, step=8, log=True), "step"),
    ],
)
def test_bad_arguments_are_named(call, named):
    with pytest.raises(UsageError, match=named):
        call(work(SMALL))


def test_a_bug_in_the_step_fails_the_trial_and_is_not_called_too_big(prober):
    broken = hb.Workload(torch.nn.Linear(3, 1), torch.ones, loss=lambda *_: 1 / 0, optimizer=torch.optim.SGD)
    trial = optuna.create_study().ask()
    with pytest.raises(hb.WorkloadError, match="ZeroDivisionError"):
        hb.check(trial, broken, 8, prober=prober)
    assert "hpo_batch:outcome" not in trial.user_attrs
