import inspect
import math

import optuna
import pytest

import hpo_batch as hb
from studies import digits, own_loop
from tests.oracle import peak_of

pytestmark = pytest.mark.filterwarnings("error::hpo_batch.errors.HpoBatchWarning")


def test_the_short_form_learns_and_its_second_run_hits(monkeypatch):
    monkeypatch.setattr("optuna.logging.set_verbosity", lambda level: None)
    first, second = (own_loop.main(["--short"]) for _ in range(2))

    assert [trial.state.name for trial in first.trials] == ["COMPLETE"] * 2
    assert first.best_value == second.best_value < 0.95 * math.log(10)
    assert (hb.summary(first).hits, hb.summary(second).hits) == (0, 2)


def test_a_shrunk_trial_fills_the_budget():
    budget = 8 * 2**20
    trial = optuna.trial.FixedTrial({"channels": 16, "layers": 2, "lr": 0.005, "batch_size": 512})
    digits.digits(digits.IMAGE_SIDE["cpu"])  # the data set is no part of the budget
    assert 0.8 * budget < peak_of(lambda: own_loop.objective(trial, hb.Prober(budget=budget), 2)) <= budget


def test_three_lines_know_of_the_plugin():
    body = inspect.getsourcelines(own_loop.objective)[0][1:]
    assert len([line for line in body if "hb." in line or "plan" in line]) == 3
