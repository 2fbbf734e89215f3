"""What a release pickled still loads and works. Add a folder for each release, and never edit one.

The pickled store is ``/proc/self/cwd/store.db``, which is in whatever folder the test runs.
"""

import os
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import optuna
import pytest
import sqlalchemy

import hpo_batch as hb
from hpo_batch import _released_pickles
from hpo_batch.units import parse_budget
from tests.study import space

ROOT = Path(__file__).parents[1]
RELEASES = sorted((ROOT / "tests" / "pickles").iterdir())
# Optuna does not keep its own pickles loadable from one version to another.
IS_SAME_OPTUNA = optuna.__version__.startswith("5.1.")

needs_proc = pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs Linux's /proc")
needs_same_optuna = pytest.mark.skipif(not IS_SAME_OPTUNA, reason="these hold objects of Optuna 5.1")
needs_same_sqlalchemy = pytest.mark.skipif(
    sqlalchemy.__version__.startswith("2.0."), reason="these hold objects of SQLAlchemy 2.1"
)

# Each pickle is the first thing of ours that its process meets. Forking spares the import of torch.
LOAD_EACH = """
import os, pickle, sys
import optuna, torch
for path in sys.argv[1:]:
    if not os.fork():
        assert "hpo_batch" not in sys.modules
        print(type(pickle.load(open(path, "rb"))).__name__, flush=True)
        os._exit(0)
    assert os.wait()[1] == 0, path
"""


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def released(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: pickle.loads((request.param / f"{name}.pickle").read_bytes())


@needs_proc
@needs_same_optuna
def test_each_loads_in_a_fresh_process():
    paths = [path for folder in RELEASES for path in sorted(folder.iterdir())]
    loaded = subprocess.check_output([sys.executable, "-c", LOAD_EACH, *paths], cwd=ROOT, text=True).split()
    classes = {
        "checked_study": "Study",
        "limit": "Limit",
        "prober": "Prober",
        "prober_with_share": "Prober",
        "pruner": "_MemoryHyperbandPruner",
        "record": "AttrDict",
        "sampler": "MemorySampler",
        "store": "Store",
        "study": "Study",
        "summary": "Summary",
    }
    assert loaded == [*classes.values()] * len(RELEASES)


@needs_proc
@needs_same_sqlalchemy
def test_a_prober_a_store_and_a_limit(released):
    then, now = released("limit"), released("prober").probe(space.work(space.TIGHT), up_to=256)
    assert now.budget_bytes == then.budget_bytes == int(space.BUDGET * 0.9)
    assert space.really_fits(space.TIGHT, now.max_batch)
    assert str(then).startswith(f"At most {then.max_batch} in a batch")
    assert [result.max_batch for result in released("store").results()] == [now.max_batch]


@needs_same_sqlalchemy
def test_a_prober_keeps_its_arguments(released):
    state = released("prober").__getstate__()
    assert [state[name] for name in ("device", "margin", "isolation", "timeout")] == [
        "cpu",
        0.1,
        "inline",
        77,
    ]
    state = released("prober_with_share").__getstate__()
    url = state["store"].database.address.url
    assert (url.password, url.query) == ("a@b", {"options": "-c x"})
    assert parse_budget(state["budget"]).bytes_of(1000) == 800


@needs_proc
@needs_same_optuna
class TestStudies:
    def test_a_gp_study_goes_on(self, released):
        study = released("study")
        study.optimize(space.objective, n_trials=2)
        assert (len(space.trained(study)), hb.summary(study).admitted) == (7, 7)
        assert space.all_really_fit(study)

    def test_a_sampler_redraws(self, released):
        study = optuna.create_study(sampler=released("sampler"))
        study.optimize(space.objective, n_trials=2)
        assert space.all_really_fit(study)
        assert hb.summary(study).redraws

    def test_a_pruner_prunes(self, released):
        study = optuna.create_study(pruner=released("pruner"))
        for width, is_too_big in ((space.HUGE, True), (space.SMALL, False)):
            study.enqueue_trial({"width": width, "batch_size": 8})
            space.objective(trial := study.ask())
            assert trial.should_prune() == is_too_big

    def test_a_study_that_was_checked_samples_and_a_summary_prints(self, released):
        assert space.objective(released("checked_study").ask()) < 0
        assert "5 admitted trials" in str(released("summary"))


def test_new_pickles_name_only_public_classes(tmp_path):
    prober = hb.Prober(store=tmp_path / "$HOME 50%20?.db", budget="80%")
    sampler = hb.MemorySampler(optuna.samplers.RandomSampler(), space.workload, prober=prober)
    pruner = hb.MemoryPruner(optuna.pruners.NopPruner(), space.workload, 8, prober)
    names = [
        name for op, name, _ in pickletools.genops(pickle.dumps([sampler, pruner], 3)) if op.name == "GLOBAL"
    ]
    ours = {name.split()[1] for name in names if name.startswith("hpo_batch")}
    assert ours == {"MemoryPruner", "MemorySampler", "Prober", "Store"}


@pytest.mark.parametrize(
    "url",
    [
        Path("/lab/$HOME 50%20?a=b.db"),
        "sqlite:///a.db?mode=ro",
        "postgres://u:p%40%3Fx=@a:1,b:2/d?o=-c%20x+y",
        "mysql://u:%2541@[::1]:3307/a%20b",
        "postgresql:///lab",
    ],
)
def test_a_store_keeps_its_address(url):
    assert pickle.loads(pickle.dumps(hb.Store(url))).database.address == hb.Store(url).database.address


def test_a_trial_under_way_keeps_the_values_that_were_confirmed_for_it(tmp_path):
    prober = hb.Prober(budget=space.BUDGET, isolation="inline")
    sampler = hb.MemorySampler(optuna.samplers.RandomSampler(0), space.workload, prober=prober)
    trial = optuna.create_study(sampler=sampler).ask()
    trial.suggest_float("lr", 0, 1, step=0.5)
    assert space.objective(pickle.loads(pickle.dumps(trial))) == space.objective(trial)


def test_no_old_name_hides_a_module():
    paths = [ROOT.joinpath(*name.split(".")) for name in _released_pickles._MOVED]
    assert [path for path in paths if any(path.glob("*.py")) or path.with_suffix(".py").exists()] == []
