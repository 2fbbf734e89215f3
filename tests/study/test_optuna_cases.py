"""Optuna's own test cases for samplers."""

import pytest
from optuna.samplers import TPESampler

import hpo_batch as hb
from tests.study.space import workload

cases = pytest.importorskip("optuna.testing.pytest_samplers", reason="older Optunas do not publish theirs")
pytestmark = [pytest.mark.usefixtures("replayed"), pytest.mark.filterwarnings("ignore")]


class TestMemorySampler(
    cases.BasicSamplerTestCase, cases.RelativeSamplerTestCase, cases.MultiObjectiveSamplerTestCase
):
    @pytest.fixture
    def sampler(self, prober):
        return lambda: hb.MemorySampler(
            TPESampler(n_startup_trials=0, multivariate=True), workload, prober=prober
        )
