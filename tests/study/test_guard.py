import gc
import warnings
import weakref

import cloudpickle
import optuna
import pytest
import torch
from optuna.pruners import NopPruner
from optuna.samplers import GridSampler, RandomSampler
from optuna.trial import FixedTrial, TrialState

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning, UsageError
from tests.study import space
from tests.study.space import SMALL, TIGHT, outcomes, work, workload


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB.")


def run(objective, n_trials, **options):
    study = optuna.create_study(**options)
    study.optimize(hb.guard(objective), n_trials=n_trials)
    return study


@pytest.mark.usefixtures("no_leak_watch")
class TestLateOom:
    @pytest.mark.parametrize("too_big", ["shrink", "split"])
    def test_prunes_and_the_same_answer_is_not_given_twice(self, prober, too_big):
        sizes = []

        def objective(trial):
            sizes.append(hb.check(trial, work(SMALL), 64, too_big, prober).micro_batch_size)
            return run_out_of_memory() if trial.number == 0 else 0

        study = run(objective, 2)
        assert [trial.state for trial in study.trials] == [TrialState.PRUNED, TrialState.COMPLETE]
        assert outcomes(study)[0] == "late_oom"
        assert sizes[0] == 64 > sizes[1]

    def test_a_chunk_that_failed_is_not_offered_as_a_whole_batch(self, prober):
        chunks = []

        def objective(trial):
            chunks.append(hb.check(trial, work(TIGHT), 256, "split", prober).micro_batch_size)
            run_out_of_memory()

        run(objective, 1)
        assert prober.probe(work(TIGHT)).max_batch < chunks[0] < 256

    @pytest.mark.parametrize("asker", ["sampler", "pruner"])
    def test_corrects_what_the_sampler_or_the_pruner_confirmed(self, prober, asker):
        def objective(trial):
            space.objective(trial)
            if trial.should_prune():
                raise optuna.TrialPruned
            run_out_of_memory()

        wrapper, wrapped = {
            "sampler": (hb.MemorySampler, RandomSampler),
            "pruner": (hb.MemoryPruner, NopPruner),
        }[asker]
        study = optuna.create_study(**{asker: wrapper(wrapped(), workload, prober=prober)})
        for _ in range(2):
            study.enqueue_trial({"width": SMALL, "batch_size": 64})
        study.optimize(hb.guard(objective), n_trials=2)
        assert outcomes(study) == ["late_oom", "too_big"]

    def test_frees_the_memory_even_if_the_error_is_kept(self):
        tensors, errors = [], []

        def forward():
            activations = torch.ones(4)
            tensors.append(weakref.ref(activations))
            run_out_of_memory()

        def objective(trial):
            try:
                forward()
            except RuntimeError as error:
                errors.append(error)
                raise RuntimeError("The framework's own error.") from error

        trial = FixedTrial({})
        with pytest.raises(optuna.TrialPruned):
            hb.guard(objective)(trial)
        assert tensors[0]() is None
        assert trial.user_attrs["hpo_batch:outcome"] == "late_oom"

    def test_a_real_failure_of_the_hosts_allocator(self):
        assert outcomes(run(lambda trial: torch.empty(2**60, dtype=torch.uint8), 1)) == ["late_oom"]

    def test_no_model_outlives_its_trial(self, prober):
        models = []

        def objective(trial):
            built = work(SMALL)
            models.append(weakref.ref(built.model))
            return hb.check(trial, built, 8, prober=prober).batch_size

        guarded = hb.guard(objective)
        optuna.create_study().optimize(guarded, n_trials=1)
        gc.collect()
        assert models[0]() is None


@pytest.mark.usefixtures("no_leak_watch")
@pytest.mark.parametrize(
    "error", [ValueError("out of memory"), RuntimeError("shapes"), optuna.TrialPruned(), KeyboardInterrupt()]
)
def test_other_errors_pass_through_untouched(error):
    def objective(trial):
        kept_for_the_debugger = 1  # noqa: F841
        raise error

    trial = optuna.create_study().ask()
    with pytest.raises(type(error)) as raised:
        hb.guard(objective)(trial)
    assert raised.value is error
    assert "kept_for_the_debugger" in raised.traceback[-1].frame.f_locals
    assert trial.user_attrs == {}


@pytest.mark.usefixtures("replayed", "no_leak_watch")
@pytest.mark.filterwarnings("ignore:Trial . did not train")
class TestBusyCard:
    @staticmethod
    def checking(prober):
        def objective(trial):
            trial.set_user_attr("mine", trial.user_attrs.get("mine", trial.number))
            value = space.objective(trial)
            hb.check(trial, work(SMALL), 8, prober=prober)
            return value

        return objective

    def test_the_trial_teaches_nothing_and_runs_once_more(self, prober, busy_card, storage):
        busy_card(times=1)
        with pytest.warns(HpoBatchWarning, match="queued once more"):
            study = run(self.checking(prober), 2, storage=storage)
        busy, again = study.trials
        assert (busy.state, again.state) == (TrialState.FAIL, TrialState.COMPLETE)
        assert outcomes(study) == ["device_busy", "fits"]
        assert (again.params, again.user_attrs["mine"]) == (busy.params, 0)

    def test_but_only_once(self, prober, busy_card):
        busy_card(times=9)
        study = run(self.checking(prober), 2)
        assert outcomes(study) == ["device_busy", "device_busy"]

    @pytest.mark.parametrize(
        "sampler", [RandomSampler(0), GridSampler({"width": [SMALL, 512], "batch_size": [8], "lr": [0.5]})]
    )
    def test_the_second_try_does_not_bypass_the_sampler(self, prober, busy_card, sampler):
        busy_card(times=1)
        study = run(space.objective, 2, sampler=hb.MemorySampler(sampler, workload, prober=prober))
        assert outcomes(study) in (["device_busy", "fits"], ["device_busy", "shrunk"])

    def test_without_a_guard_it_is_an_error(self, prober, busy_card):
        busy_card(times=1)
        study = optuna.create_study()
        with pytest.raises(hb.DeviceBusy):
            study.optimize(self.checking(prober), n_trials=1)
        assert outcomes(study) == ["device_busy"]


class TestLeaks:
    def test_a_warning_names_the_first_leaking_trial_and_the_store_is_unharmed(self, prober):
        leaked = []

        def objective(trial):
            if trial.number == 4:
                hb.check(trial, work(SMALL), 64, prober=prober)
                run_out_of_memory()
            if trial.number >= 1:
                leaked.append(torch.ones(2**16))
            return 0

        with pytest.warns(HpoBatchWarning, match="starting with trial 1: 768.0 KiB") as caught:
            study = run(objective, 5)
        assert len(caught) == 1
        assert outcomes(study)[-1] == "late_oom"
        assert hb.check(None, work(SMALL), 64, prober=prober).limit.attempts == ()

    def test_a_data_set_loaded_once_and_the_models_of_pruned_trials_are_no_leak(self):
        cache = {}

        def objective(trial):
            cache.setdefault("data", torch.ones(2**16))
            model = space.mlp(SMALL * (trial.number + 1))
            raise optuna.TrialPruned(type(model).__name__)

        with warnings.catch_warnings(action="error"):
            assert len(run(objective, 4).trials) == 4


@pytest.mark.usefixtures("no_leak_watch")
def test_a_guarded_objective_keeps_its_name_and_arguments_and_travels():
    @hb.guard
    def objective(trial, offset=0):
        return trial.number + offset

    assert objective.__name__ == "objective"
    assert cloudpickle.loads(cloudpickle.dumps(objective))(FixedTrial({}, number=2), offset=3) == 5
    with pytest.raises(UsageError, match="objective"):
        hb.guard(objective(FixedTrial({})))
