"""An OOM in training stands beside its model's answer, whether or not it lowered that."""

import pytest

import hpo_batch as hb
from hpo_batch.store.queries.trials import trials_of
from tests.store import lab, night
from tests.store.night import NARROW, WIDE, run_trial
from tests.store.releases import restore
from tests.store.reports import T4


def sizes(ooms):
    return [(oom.batch_size, oom.study, oom.trial) for oom in ooms]


def test_the_real_ooms_that_0_2_0_stored_are_in_every_answer(store_url):
    store = hb.Store(restore("0.2.0", store_url))
    expected = [(40, "heavy", 2), (51, "heavy", 1), (64, "heavy", 0)]
    results, (shown,) = store.results(late_oom=True), store.show("mlp-512")
    (gpu,) = [gpu for gpu in store.fits("mlp-512", 8) if gpu.late_ooms]
    assert "T4" in gpu.device
    assert [sizes(one.late_ooms) for one in (*results, shown, gpu)] == [expected] * 4  # two budgets
    assert store.results(search="late OOM at 40, 51, 64") == store.results(search="OOM") == results


def test_one_that_lowered_nothing_is_found_on_its_own_gpu_only(store_url):
    store = hb.Store(store_url)
    run_trial(store, "sweep", 0, WIDE, 18, 0.1, "late_oom", host="node-2")
    run_trial(store, "sweep", 1, NARROW, 18, 0.1, "fits")
    lab.save(store, lab.probed(WIDE, T4, 4, budget_gib=13, name=None))
    (result,) = store.results(late_oom=True)
    assert (result.device, result.max_batch, result.late_oom_batch) == ("A100-80GB", 18, None)
    assert [(oom.lowered, oom.host) for oom in result.late_ooms] == [(False, "node-2")]
    assert store.results(late_oom=True, host="node-1") == store.results(search="late OOM at 17") == []
    assert [gpu.device for gpu in store.fits(WIDE, 4) if gpu.late_ooms] == ["A100-80GB"]


def test_an_answer_and_an_oom_know_their_run(store_url):
    store = hb.Store(store_url)
    run_trial(store, "sweep", 0, WIDE, 8, 0.1, "late_oom", run="first", lowers=True)
    run_trial(store, "sweep", 0, NARROW, 8, 0.2, "fits", run="second")
    with store.database.reading() as connection:
        first, second = (trial.run_id for trial in trials_of(connection, "sweep"))
    narrow, wide = store.results(sort="signature")
    assert (narrow.run_id, wide.run_id, wide.late_ooms[0].run_id) == (second, first, first)
    assert first != second


@pytest.mark.parametrize(
    "asked", [{"model": WIDE}, {"user": "ada"}, {"gpu": "A100"}, {"older_than": "0s"}], ids=str
)
def test_forgetting_keeps_each_studys_trials_and_ooms(tmp_path, asked):
    def history():
        with store.database.reading() as connection:
            trials = trials_of(connection, "monday") + trials_of(connection, "Tuesday")
        return [trial | {"model_class": None, "parameter_count": None} for trial in trials]

    store = night.fill(tmp_path / "store.db")
    before = history()
    assert store.forget(**asked, yes=True)
    assert (history(), store.stats().late_ooms) == (before, 2)
