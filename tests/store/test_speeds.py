"""Stored times, in the queries, the commands, the model's page and an export."""

import pytest
from fastapi.testclient import TestClient

import hpo_batch as hb
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.exchange import Measurements
from hpo_batch.web.app import create_app
from tests.cli.conftest import cli  # noqa: F401
from tests.store.reports import A100, T4, curve, observation, report


@pytest.fixture
def store():
    for gpu, seconds in ((A100, {2: 0.1, 4: 0.105, 8: 0.2}), (T4, {8: 0.8})):
        times = [observation(size, variant="timed", seconds=each) for size, each in seconds.items()]
        learned = Measurements(curves={("train", ""): curve()}, observations=(observation(8), *times))
        ProbeCache().save(report(environment=gpu, learned=learned))
    return hb.Store()


def test_show_prints_them_and_the_page_draws_them(store, cli):  # noqa: F811
    (shown,) = store.show("net", gpu="A100")
    assert [(row.batch_size, round(row.samples_per_second)) for row in shown.speeds] == [
        (2, 20),
        (4, 38),
        (8, 40),
    ]
    assert (shown.efficient_batch, len(shown.observations)) == (4, 1)
    assert "105.00 ms" in (out := cli("show", "net").out) and "4 is the smallest batch within 10%" in out
    assert ",0.105\n" in cli("show", "net", "--format", "csv").out
    page = TestClient(create_app(store)).get(f"/models/{shown.signature}?batch_size=8").text
    assert 'id="speed-1"' in page and "~40.0" in page and "4 is the smallest batch" in page


def test_fits_orders_gpus_by_speed(store, cli):  # noqa: F811
    def order(*options):
        gpus = cli("fits", "net", 8, "--format", "json", *options).json
        return [(gpu["device"], gpu["samples_per_second"]) for gpu in gpus]

    assert [gpu for gpu in order() if gpu[1]] == [("T4", 10), ("A100-80GB", 40)]
    fastest, second, *untimed = order("--fastest")
    assert (fastest, second) == (("A100-80GB", 40), ("T4", 10)) and untimed
    assert "~40.0" in cli("fits", "net", 8).out


def test_an_export_carries_them(store, tmp_path):
    store.export(tmp_path / "export.jsonl")
    (other := hb.Store(tmp_path / "other.db")).import_(tmp_path / "export.jsonl")
    assert other.show("net", gpu="A100")[0].speeds == store.show("net", gpu="A100")[0].speeds != []
