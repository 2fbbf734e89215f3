from dataclasses import replace

import optuna
import pytest
from optuna.samplers import GPSampler, TPESampler
from optuna.trial import TrialState

import hpo_batch as hb
from hpo_batch.study import history
from hpo_batch.study.internals import HAS_CONSTRAINTS, RunningTrial
from tests.study import space
from tests.study.space import HUGE, SMALL, outcomes, suggest_width, work

pytestmark = [
    pytest.mark.usefixtures("replayed"),
    pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning", "ignore:All of the last"),
]


def checking(prober):
    """Wider is better, and `lr` is asked for only after the check."""

    def objective(trial):
        width = suggest_width(trial)
        if prober:
            hb.check(trial, work(width), 8, prober=prober)
        return space.score(width, 8, trial.suggest_float("lr", 0, 1))

    return objective


def started(sampler, objective, widths=(SMALL, 512, 768, SMALL)):
    study = optuna.create_study(sampler=sampler)
    for width in widths:
        study.enqueue_trial({"width": width})
    study.optimize(objective, n_trials=len(widths))
    return study


class TestGp:
    def test_does_not_stall_on_a_point_that_check_refused(self, prober):
        study = started(GPSampler(seed=0, n_startup_trials=4), checking(prober))
        study.optimize(checking(prober), n_trials=10)
        assert 1 <= outcomes(study).count("too_big") <= 4
        assert study.best_params["width"] == 1024

    def test_stops_proposing_what_the_sampler_had_to_redraw(self, prober):
        gp = GPSampler(seed=0, n_startup_trials=4)
        study = started(hb.MemorySampler(gp, lambda t: work(suggest_width(t)), 8, prober), checking(None))
        study.optimize(checking(None), n_trials=10)
        assert len(space.trained(study)) == len(study.trials) == 14
        # Without constraints GP takes longer to learn. Told nothing, it redraws 44 times.
        assert 1 <= hb.summary(study).redraws <= (6 if HAS_CONSTRAINTS else 20)
        assert study.best_params["width"] == 1024


class TestTpe:
    """Two studies that differ only in a refusal propose the same exactly when it teaches nothing."""

    @staticmethod
    def learns_from(refuse, objective):
        proposals = []
        for is_refused in (True, False):
            study = started(TPESampler(seed=0, n_startup_trials=4), objective)
            for _ in range(5):
                study.enqueue_trial({"width": HUGE, "lr": 0.5})
                trial = study.ask()
                if is_refused:
                    trial.suggest_float("lr", 0, 1)
                    with pytest.raises(optuna.TrialPruned):
                        refuse(trial)
                study.tell(trial, state=TrialState.PRUNED if is_refused else TrialState.FAIL)
            asked = [study.ask() for _ in range(5)]
            proposals.append([(suggest_width(trial), trial.suggest_float("lr", 0, 1)) for trial in asked])
        return proposals[0] != proposals[1]

    def test_learns_from_what_the_largest_card_refuses(self, prober):
        assert self.learns_from(checking(prober), checking(prober))

    def test_but_not_from_what_only_the_smallest_refuses(self, prober, roomy):
        assert not self.learns_from(checking(prober), checking(roomy))

    def test_until_the_larger_card_has_left_the_study(self, prober, roomy):
        def moved_to_the_small_card(trial):
            for _ in range(20):
                earlier = trial.study.ask()
                hb.check(earlier, work(SMALL), 8, prober=prober)
                trial.study.tell(earlier, state=TrialState.FAIL)
            checking(prober)(trial)

        assert self.learns_from(moved_to_the_small_card, checking(roomy))

    def test_nor_from_a_worker_that_was_killed(self, prober, monkeypatch):
        decide = hb.Prober._answer
        monkeypatch.setattr(hb.Prober, "_answer", lambda *a, **k: replace(decide(*a, **k), is_fact=False))
        assert not self.learns_from(checking(prober), checking(prober))


def test_a_sampler_that_needs_no_help_is_left_alone(prober):
    sampler = TPESampler(seed=0)
    assert started(sampler, checking(prober), [SMALL, HUGE]).sampler is sampler


def test_tpe_reads_a_redrawn_point_whose_trial_has_asked_for_nothing_yet():
    study = started(history.InformedSampler(TPESampler(seed=0, n_startup_trials=4)), checking(None))
    history.set_aside(RunningTrial.of_live(study.ask()), {"width": HUGE, "lr": 0.5}, need_bytes=2**40)
    assert SMALL <= suggest_width(study.ask()) <= HUGE
