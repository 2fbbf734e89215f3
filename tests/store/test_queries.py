import json
import pickle
from datetime import UTC, date, datetime, timedelta

import pytest
import sqlalchemy as sa

import hpo_batch as hb
from hpo_batch.store import schema
from hpo_batch.store.queries import results
from hpo_batch.units import GIB, MIB
from tests.store import lab
from tests.store.lab import BERT, RESNET, TINY, probed, save
from tests.store.reports import A100, T4


@pytest.fixture
def store(tmp_path):
    return lab.fill(tmp_path / "store.db")


def sizes(records):
    """Each result of the lab has a size of its own."""
    return [record.max_batch for record in records]


def test_a_result_is_a_plain_record(store):
    (result,) = store.results("bert")
    assert tuple(result) == results.RESULT_FIELDS
    assert result == json.loads(json.dumps(result)) == pickle.loads(pickle.dumps(result))
    assert (result.signature, result["device"], result.bound) == (BERT, "NVIDIA A100-SXM4-40GB", "ceiling")
    assert (result.peak_bytes, result.budget_bytes) == (32 * GIB + MIB, 37 * GIB)
    assert (result.breakdown.activations, result.params["width"], result.user) == (32 * GIB, 256, "bob")
    assert datetime.now(UTC) - datetime.fromisoformat(result.created_at) - timedelta(2) < timedelta(hours=1)
    with pytest.raises(AttributeError, match="max_batch"):
        _ = result.maximum


def test_filters_and_orders_agree_on_every_database(store_url, monkeypatch):
    store = lab.fill(store_url)
    cases = [
        ({}, [3, 64, 32, 12]),
        ({"name": "resnet"}, [64, 12]),
        ({"name": "res"}, []),
        ({"name": "RES*"}, [64, 12]),
        ({"name": "r_snet*"}, []),
        ({"name": "%*"}, []),
        ({"gpu": "a100"}, [64, 32]),
        ({"gpu": "A100-40GB"}, [32]),
        ({"gpu": "A10"}, []),
        ({"gpu": "cpu"}, [3]),
        ({"gpu": "cuda", "name": "resnet"}, [64, 12]),
        ({"signature": "ABAB"}, [64, 32, 12]),
        ({"signature": BERT}, [32]),
        ({"signature": "%"}, []),
        ({"study": "search"}, [64, 12]),
        ({"study": "again"}, [64]),
        ({"study": "again", "host": "node-2"}, []),
        ({"host": "node-*"}, [64, 32, 12]),
        ({"user": "bob"}, [32]),
        ({"version": "0.2.0"}, [32]),
        ({"params": {"width": 256}}, [32]),
        ({"params": {"width": "64"}}, [64]),
        ({"params": {"lr": "1e-3", "bias": "True", "activation": "relu"}}, [32]),
        ({"params": {"width": 64, "lr": 0.001}}, []),
        ({"params": {"width": "nan"}}, []),
        ({"since": "36h"}, [3, 64]),
        ({"until": timedelta(days=30)}, [12]),
        ({"since": date.today() - timedelta(4), "until": "60 hours ago"}, [64]),
        ({"until": date.today().isoformat()}, [3, 64, 32, 12]),
        ({"search": "NET t4"}, [12]),
        ({"search": "f1f1"}, [3]),
        ({"search": "\0'\ud800"}, []),
        ({"late_oom": True}, []),
        ({"sort": "max_batch"}, [3, 12, 32, 64]),
        ({"sort": "-budget_bytes"}, [64, 32, 12, 3]),
        ({"sort": "device"}, [64, 32, 3, 12]),
        ({"sort": "name", "gpu": "a100"}, [32, 64]),
        ({"sort": "parameters", "name": "bert"}, [32]),
        ({"sort": "-peak", "limit": 2, "offset": 1}, [32, 12]),
        ({"offset": 10**30}, []),
    ]
    for few_matches in (1, 5000):  # walking the results, and then starting from the matches
        monkeypatch.setattr(results, "_FEW_MATCHES", few_matches)
        assert [(asked, sizes(store.results(**asked))) for asked, _ in cases] == cases


def test_a_filtered_result_names_the_call_that_matched(store):
    (result,) = store.results(study="search", gpu="A100")
    assert (result.study, result.host, result.params) == ("search", "node-2", {"width": 128})


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"sort": "size; DROP TABLE"}, "Cannot sort"),
        ({"since": "30"}, "not a date or an age"),
        ({"since": "01/02/2025"}, "not a date or an age"),
        ({"until": "99999999 years"}, "not a date or an age"),
        ({"limit": -1}, "limit must be"),
        ({"params": "width=3"}, "params must map"),
        ({"params": {"width": object()}}, "params must hold"),
    ],
)
def test_a_bad_filter_is_named(store, asked, cause):
    with pytest.raises(hb.Error, match=cause):
        store.results(**asked)


def test_a_late_oom_lowers_the_listed_answer(store):
    save(store, lab.late_oom(64), host="node-9")
    (result,) = store.results(late_oom=True)
    assert (result.device, result.late_oom_batch) == ("A100-80GB", 64)
    assert result.max_batch < 64


def test_show_has_a_model_on_every_gpu(store_url):
    store = lab.fill(store_url)
    a100, t4 = store.show("resnet")
    assert store.show(RESNET[:6].upper()) == [a100, t4]
    assert store.show("resnet", gpu="T4") == [t4]
    assert (a100.device, sizes(a100.results), t4.settings) == ("A100-80GB", [64], {"torch": "2.13.0"})
    seen = [(one.batch_size, one.outcome, one.host) for one in t4.observations]
    assert seen == [(12, "fits", "node-1"), (13, "oom", "node-1")]
    curve = {point.batch_size: point.estimated_bytes for point in t4.curve}
    assert curve[12] == pytest.approx(12 * GIB, rel=0.01)
    assert curve[128] == pytest.approx(128 * GIB, rel=0.01)
    assert store.show("Net")[0].signature == TINY
    json.dumps(a100)


def test_a_slip_gets_a_suggestion_and_an_ambiguous_prefix_its_candidates(store):
    with pytest.raises(hb.Error, match="Did you mean 'resnet'"):
        store.show("restnet")
    with pytest.raises(hb.Error, match="The store has 'bert', 'resnet'"):
        store.show("f")
    with pytest.raises(hb.Error, match=rf"(?s)Several.*{BERT[:8]}  'bert'") as caught:
        store.show("abab")
    assert RESNET[:8] in str(caught.value)


def test_a_damaged_curve_hides_nothing_else(store):
    with store.database.writing() as connection:
        connection.execute(sa.update(schema.curves).values(curve="{"))
    (shown,) = store.show("bert")
    assert (shown.curve, len(shown.observations)) == ([], 1)


def test_stats_count_hits_time_and_late_ooms(store_url):
    store = lab.fill(store_url)
    save(store, lab.late_oom(64), host="node-9")
    save(store, lab.late_oom(64), host="node-9")
    total = store.stats()
    assert (total.models, total.probes, total.hits, total.late_ooms) == (3, 4, 1, 2)
    assert (total.seconds_spent, total.seconds_saved) == (34.5, 19.5)
    nodes = [(node.host, node.probes, node.hits, node.late_ooms) for node in total.nodes]
    assert nodes == [("node-9", 0, 0, 2), ("laptop", 1, 0, 0), ("node-1", 1, 1, 0), ("node-2", 2, 0, 0)]
    again = store.stats(study="again")
    assert (again.probes, again.hits, again.seconds_saved, again.late_ooms) == (0, 1, 19.5, 0)
    json.dumps(total)


def test_no_query_creates_a_store(store_url, tmp_path):
    store = hb.Store(store_url)
    assert store.results() == []
    assert (store.stats().hits, store.stats().nodes) == (0, [])
    for ask in (
        lambda: store.show("resnet"),
        lambda: store.fits("resnet", 8),
        lambda: store.forget("resnet", yes=True),
        lambda: store.export(tmp_path / "out.jsonl"),
    ):
        with pytest.raises(hb.Error, match="no store"):
            ask()
    assert list(tmp_path.iterdir()) == []
    if not store.database.path:
        assert (
            sa.inspect(sa.create_engine(store.database.address.url, poolclass=sa.NullPool)).get_table_names()
            == []
        )


def test_a_read_only_login_can_ask_everything(server, tmp_path):
    url = server.new_database()
    owner, reader = lab.fill(url), hb.Store(lab.read_only(server, url))
    assert reader.results() == owner.results()
    assert reader.show("bert") == owner.show("bert")
    assert reader.fits("bert", 8) == owner.fits("bert", 8)
    assert reader.stats() == owner.stats()
    assert reader.export(tmp_path / "out.jsonl").answers == 5
    assert len(reader.forget("resnet")) == 2
    with pytest.raises(hb.Error, match="denied"):
        reader.forget("resnet", yes=True)


def test_a_store_pickles_and_hides_its_password(store):
    assert pickle.loads(pickle.dumps(store)).results() == store.results() == hb.Store(store).results()
    assert "s3cret" not in repr(hb.Store("postgresql://lab:s3cret@127.0.0.1/lab"))


def test_odd_names_are_found_as_they_are(store_url):
    for number, name in enumerate([*lab.HOSTILE_NAMES, "x" * 300]):
        save(store_url, probed(f"{number:064x}", (T4, A100)[number % 2], number + 1, name=name))
        assert sizes(hb.Store(store_url).results(name)) == [number + 1]
        assert sizes(hb.Store(store_url).show(name)[0].results) == [number + 1]


def test_a_search_ignores_case_beyond_ascii(store_url):
    for size, name in enumerate(["Modèle-É (v2)", "МОДЕЛЬ", "Größe", "ΟΔΟΣ", "modele-e (v2)"], start=1):
        save(store_url, probed(f"{size:064x}", T4, size, name=name))
    save(store_url, probed("6" * 64, T4, 6, params={"données": "été"}))
    cases = [
        ("DONNÉES ÉTÉ", [6]),
        ("MODÈLE-é", [1]),
        ("é (V2)", [1]),
        ("модел", [2]),
        ("GRÖßE", [3]),
        ("οδος", [4]),
        ("è.e", []),
        ("è[", []),
    ]
    assert [(typed, sizes(hb.Store(store_url).results(search=typed))) for typed, _ in cases] == cases
    assert sizes(hb.Store(store_url).results("*ÈLE")) == []
