import importlib
import math

import pytest

import hpo_batch as hb
from studies import docstrings, text
from tests.integrations.conftest import quick_small_models  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::hpo_batch.errors.HpoBatchWarning")


@pytest.mark.parametrize(
    ("name", "classes"),
    [("text", docstrings.VOCABULARY), ("with_lightning", 10), ("with_transformers", docstrings.VOCABULARY)],
)
def test_the_short_form_splits_learns_and_reports(name, classes, capsys, monkeypatch):
    monkeypatch.setattr("optuna.logging.set_verbosity", lambda level: None)
    study = importlib.import_module(f"studies.{name}").main(["--short"])

    assert hb.summary(study).outcomes["split"] >= 1
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * 2
    assert study.best_value < 0.95 * math.log(classes)
    printed = capsys.readouterr().out
    assert printed.count("\ntrial ") == 2 and "Best trial:" in printed and "Probing:" in printed


def test_the_texts_are_uneven_and_none_is_in_both_sets():
    training, validation = (
        {tuple(row["input_ids"].tolist()) for row in rows} for rows in docstrings.docstrings(800)
    )
    assert len(training) > 600 and not training & validation
    assert max(map(len, training)) == docstrings.LONGEST > 8 * min(map(len, training))


@pytest.mark.parametrize(
    ("flags", "error"), [(["--budget", "12"], hb.Error), (["--trials", "0"], SystemExit)]
)
def test_a_bad_flag_is_refused(flags, error):
    with pytest.raises(error):
        text.main(flags)
