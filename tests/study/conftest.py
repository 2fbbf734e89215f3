import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

import hpo_batch as hb
from hpo_batch.study import leaks
from tests.study.space import BUDGET

_answers = {}


@pytest.fixture
def prober(tmp_path):
    return hb.Prober(store=tmp_path / "store.db", budget=BUDGET)


@pytest.fixture
def roomy(tmp_path):
    return hb.Prober(store=tmp_path / "store.db", budget=8 * BUDGET)


@pytest.fixture
def replayed(monkeypatch, tmp_path_factory):
    """Each distinct question goes to a real prober once, so that studies of many trials take no time."""
    store = tmp_path_factory.getbasetemp() / "replayed.db"

    def remembering(ask):
        def answer(prober, work, question, *more):
            budget = prober._budget.amount
            key = (ask, budget, work.name, repr(question))
            if key not in _answers:
                inline = hb.Prober(store=store, budget=budget, isolation="inline")
                _answers[key] = ask(inline, work, question, *more)
            return _answers[key]

        return answer

    monkeypatch.setattr(hb.Prober, "_answer", remembering(hb.Prober._answer))
    monkeypatch.setattr(hb.Prober, "_forecast", remembering(hb.Prober._forecast))


@pytest.fixture
def no_leak_watch(monkeypatch):
    """Counting live tensors walks the whole heap, which is large late in a test run."""
    monkeypatch.setattr(leaks.LeakWatch, "measure", lambda self: None)


@pytest.fixture
def questions(monkeypatch):
    """The sizes of every call to the prober."""
    asked, decide = [], hb.Prober._answer

    def counting(prober, work, request, *more):
        asked.append(request.sizes)
        return decide(prober, work, request, *more)

    monkeypatch.setattr(hb.Prober, "_answer", counting)
    return asked


@pytest.fixture
def busy_card(monkeypatch):
    """Call it with the number of probes that find the card taken."""

    def take_card(times):
        turns, decide = iter(range(times)), hb.Prober._answer

        def busy_at_first(*args, **options):
            if next(turns, None) is not None:
                raise hb.DeviceBusy("Others hold the card.")
            return decide(*args, **options)

        monkeypatch.setattr(hb.Prober, "_answer", busy_at_first)

    return take_card


@pytest.fixture(params=["memory", "sql", "journal"])
def storage(request, tmp_path):
    if request.param == "journal":
        return optuna.storages.JournalStorage(JournalFileBackend(str(tmp_path / "journal.log")))
    return (
        f"sqlite:///{tmp_path / 'optuna.db'}" if request.param == "sql" else optuna.storages.InMemoryStorage()
    )
