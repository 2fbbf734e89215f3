import sys

import optuna
import pytest

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning, UsageError
from tests.study.space import HUGE, SMALL, TIGHT, suggest_width, work


def study_of(prober, widths, **options):
    study = optuna.create_study(**options)
    for width in widths:
        study.enqueue_trial({"width": width})
    study.optimize(
        lambda t: hb.check(t, work(suggest_width(t)), 256, "shrink", prober).batch_size, len(widths)
    )
    return study


def test_counts_and_plots_a_study_loaded_from_its_database(prober, tmp_path):
    storage = f"sqlite:///{tmp_path / 'optuna.db'}"
    study = study_of(prober, [SMALL, SMALL, TIGHT, HUGE], storage=storage)
    study.optimize(lambda trial: 0, n_trials=1)
    study.enqueue_trial({})

    summary = hb.summary(optuna.load_study(study_name=None, storage=storage))
    assert summary.outcomes == {
        "fits": 2,
        "shrunk": 1,
        "split": 0,
        "checkpointed": 0,
        "too_big": 1,
        "device_busy": 0,
        "late_oom": 0,
    }
    assert (summary.trials, summary.admitted, summary.hits) == (5, 3, 1)
    assert 0 < summary.probing_seconds < summary.trial_seconds
    assert "5 (2 fits, 1 shrunk, 1 too_big, 1 not probed)" in str(summary)
    assert f"trial 3: {study.trials[3].user_attrs['hpo_batch:message']}" in str(summary)

    (axes,) = summary.plot(tmp_path / "memory.png").axes
    drawn = {points.get_label(): points for points in axes.collections}
    budget = drawn["budget"].get_segments()[0][0, 1]
    heights = {outcome: drawn[outcome].get_offsets()[0, 1] for outcome in ("fits", "shrunk", "too_big")}
    assert heights["fits"] < heights["shrunk"] <= budget < heights["too_big"]
    assert (tmp_path / "memory.png").stat().st_size > 0


@pytest.mark.usefixtures("replayed")
def test_warns_when_every_trial_was_pruned(prober):
    with pytest.warns(HpoBatchWarning, match="would fit in a budget of"):
        hb.summary(study_of(prober, [HUGE]))


def test_an_empty_study():
    summary = hb.summary(optuna.create_study())
    assert str(summary).startswith("Trials:      0\n")
    assert summary.plot().axes[0].texts[0].get_text() == "No trial was probed."


def test_errors_name_the_cure(monkeypatch):
    with pytest.raises(UsageError, match="Optuna study"):
        hb.summary("study.db")
    monkeypatch.setitem(sys.modules, "hpo_batch.study.plot", None)
    with pytest.raises(UsageError, match="pip install matplotlib"):
        hb.summary(optuna.create_study()).plot()
