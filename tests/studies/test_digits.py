import pytest
import torch

import hpo_batch as hb
from studies import digits


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("one_thread")
def test_the_short_form_fits_shrinks_prunes_and_reports(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("optuna.logging.set_verbosity", lambda level: None)
    study = digits.main(["--short", "--workers=1", "--plot", str(tmp_path / "memory.png")])

    outcomes = hb.summary(study).outcomes
    assert min(outcomes["fits"], outcomes["shrunk"], outcomes["too_big"]) >= 1
    assert study.best_trial.user_attrs["accuracy"] > 0.7
    printed = capsys.readouterr().out
    assert printed.count("\ntrial ") == digits.SHORT_TRIALS
    assert all(heading in printed for heading in ("Best trial:", "Cache hits:", "Probing:"))
    assert (tmp_path / "memory.png").exists()


@pytest.mark.parametrize(
    ("flags", "error"), [(["--budget", "12"], hb.Error), (["--trials", "0"], SystemExit)]
)
def test_bad_flags_are_refused(flags, error):
    with pytest.raises(error):
        digits.main(flags)
