import pickle
import warnings

import optuna
import pytest
from optuna.pruners import HyperbandPruner, NopPruner, ThresholdPruner
from optuna.samplers import RandomSampler

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning, UsageError
from tests.study.space import HUGE, SMALL, TIGHT, objective, outcomes, suggest_width, work, workload


def asked(prober, width, batch_size=256, pruner=None, **options):
    pruner = hb.MemoryPruner(pruner or NopPruner(), workload, prober=prober)
    study = optuna.create_study(pruner=pruner, **options)
    study.enqueue_trial({"width": width, "batch_size": batch_size, "lr": 0.5})
    return study.ask()


def test_says_yes_before_the_first_report_and_gives_the_reason(prober, caplog, monkeypatch):
    monkeypatch.setattr(optuna.logging.get_logger("optuna"), "propagate", True)
    caplog.set_level("INFO", "optuna")
    trial = asked(prober, TIGHT)
    objective(trial)
    assert trial.should_prune()
    assert trial.user_attrs["hpo_batch:outcome"] == "too_big"
    assert "256 needs" in caplog.text


@pytest.mark.usefixtures("replayed")
class TestPruner:
    def test_asks_the_wrapped_pruner_while_parameters_are_missing(self, prober):
        trial = asked(prober, HUGE)
        assert not trial.should_prune()
        suggest_width(trial)
        assert not trial.should_prune()
        objective(trial)
        assert trial.should_prune()

    def test_a_trial_that_fits_is_probed_once_and_left_to_the_wrapped_pruner(
        self, prober, storage, questions
    ):
        trial = asked(prober, SMALL, pruner=ThresholdPruner(upper=1), storage=storage)
        objective(trial)
        answers = [trial.report(value, step) or trial.should_prune() for step, value in enumerate([0, 1, 2])]
        assert answers == [False, False, True]
        assert questions == [[256]]

    def test_does_not_undo_a_split_that_check_granted(self, prober):
        trial = asked(prober, TIGHT)
        objective(trial)
        hb.check(trial, work(TIGHT), 256, too_big="split", prober=prober)
        assert not trial.should_prune()

    def test_trusts_a_sampler_only_if_it_asked_the_same(self, prober, roomy, questions):
        for samplers_prober, is_pruned, probes in ((prober, False, 1), (roomy, True, 2)):
            study = optuna.create_study(
                sampler=hb.MemorySampler(RandomSampler(0), workload, prober=samplers_prober),
                pruner=hb.MemoryPruner(NopPruner(), workload, prober=prober),
            )
            study.enqueue_trial({"width": HUGE if is_pruned else SMALL})
            trial = study.ask()
            questions.clear()
            objective(trial)
            assert (trial.should_prune(), len(questions)) == (is_pruned, probes)

    def test_catches_the_fully_enqueued_trial_that_the_sampler_never_sees(self, prober):
        trial = asked(prober, HUGE, sampler=hb.MemorySampler(RandomSampler(), workload, prober=prober))
        objective(trial)
        assert outcomes(trial.study) == [None]
        assert trial.should_prune()

    def test_a_busy_card_stops_a_trial_only_before_it_trains(self, prober, busy_card):
        busy_card(times=9)
        waiting, training = asked(prober, SMALL), asked(prober, SMALL)
        objective(waiting)
        with pytest.raises(hb.DeviceBusy):
            waiting.should_prune()
        training.report(objective(training), 0)
        assert not training.should_prune()
        assert outcomes(waiting.study) + outcomes(training.study) == ["device_busy", None]


def test_samplers_still_see_one_bracket_of_hyperband(prober):
    def trials_seen(pruner):
        seen = []

        class Watching(RandomSampler):
            def before_trial(self, study, trial):
                seen.append([each.number for each in study.get_trials()])

        study = optuna.create_study(study_name="brackets", sampler=Watching(), pruner=pruner)
        study.optimize(lambda trial: trial.report(0, 0) or trial.should_prune(), n_trials=12)
        return seen

    wrapped = pickle.loads(pickle.dumps(hb.MemoryPruner(HyperbandPruner(1, 27), lambda t: workload(t))))
    assert trials_seen(wrapped) == trials_seen(HyperbandPruner(1, 27)) != trials_seen(NopPruner())


def test_a_batch_size_that_is_never_suggested_gets_a_warning_once_training_has_begun(prober):
    study = optuna.create_study(pruner=hb.MemoryPruner(NopPruner(), workload, "batch", prober))
    trial = study.ask()
    value = objective(trial)
    with warnings.catch_warnings(action="error"):
        assert not trial.should_prune()
    trial.report(value, 0)
    with pytest.warns(HpoBatchWarning, match="not the batch size 'batch'"):
        assert not trial.should_prune()


def test_what_is_no_pruner_is_named():
    with pytest.raises(UsageError, match="MedianPruner"):
        hb.MemoryPruner(None, workload)
