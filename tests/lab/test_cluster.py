import re

import pytest

from hpo_batch.store import schema
from studies import cluster
from tests.store.reports import stored


def test_without_slurm_the_study_runs_on_local_workers(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(cluster, "POLL_S", 0.2)
    store = tmp_path / "store.db"
    options = ["--workers=1", "--trials=2", "--epochs=1", "--cpu", f"--folder={tmp_path}", f"--store={store}"]
    assert cluster.main(options) == 0

    output = capsys.readouterr().out
    assert "(local)" in output
    assert re.search(r"Worker \d+: 2 trials", output)
    assert re.findall(r"^trial +(\d)", output, re.M) == ["0", "1"]
    assert {answer["trial"] for answer in stored(store, schema.answers)} == {0, 1}


@pytest.mark.parametrize(
    ("visible", "options", "expected"),
    [
        ("GPU-b,GPU-a", [], ["GPU-b", "GPU-a"]),
        ("", ["--workers=3"], ["0", "1", "0"]),
        ("3,4", ["--cpu"], ["", ""]),
    ],
)
def test_each_local_worker_is_given_a_card(tmp_path, monkeypatch, visible, options, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("submitit.AutoExecutor.map_array", lambda self, work, cards: cards)
    assert (
        cluster.submit(cluster.parse_arguments([*options, "--executor=local", f"--folder={tmp_path}"]))
        == expected
    )
