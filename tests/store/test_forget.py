import pytest

import hpo_batch as hb
from hpo_batch.store import schema, upsert
from hpo_batch.store.cache import ProbeCache
from tests.store import lab
from tests.store.lab import RESNET, probed, save
from tests.store.reports import A100, stored


def sizes(store):
    return sorted(result.max_batch for result in store.results())


@pytest.mark.parametrize(
    ("asked", "left"),
    [
        ({"model": "resnet"}, [3, 32]),
        ({"model": RESNET[:8], "gpu": "T4"}, [3, 32, 64]),
        ({"host": "laptop"}, [12, 32, 64]),
        ({"host": "node-*"}, [3]),
        ({"user": "bob"}, [3, 12, 64]),
        ({"version": "0.1.0"}, [32]),
        ({"older_than": "30d"}, [3, 32, 64]),
        ({"older_than": "30d", "host": "node-2"}, [3, 12, 32, 64]),
        ({"host": ""}, [3, 12, 32, 64]),
        ({"gpu": ""}, [3, 12, 32, 64]),
    ],
    ids=str,
)
def test_a_dry_run_tells_exactly_what_then_goes(tmp_path, asked, left):
    path = tmp_path / "store.db"
    store = lab.fill(path)
    before, observation_count = path.read_bytes(), len(stored(path, schema.observations))
    planned = store.forget(**asked)
    assert path.read_bytes() == before
    assert store.forget(**asked, yes=True) == planned
    assert sizes(store) == left
    removed = observation_count - len(stored(path, schema.observations))
    assert removed == sum(loss.observations for loss in planned)


def test_a_hit_goes_with_the_measurement_that_it_repeated(store_url):
    store = lab.fill(store_url)
    losses = store.forget(host="node-2", yes=True)
    assert sorted((loss.name, loss.observations, loss.answers, loss.curves) for loss in losses) == [
        ("bert", 1, 1, 1),
        ("resnet", 2, 2, 1),
    ]
    assert sizes(store) == [3, 12]
    assert ProbeCache(store).lookup(RESNET, A100).observations == ()
    store.forget(host="*", yes=True)
    for table in (*upsert.DATA_TABLES[1:], schema.parameters, schema.results):
        assert stored(store_url, table) == []


def test_what_another_node_measured_stays(tmp_path):
    store = lab.fill(tmp_path / "store.db")
    save(store, probed(RESNET, A100, 16, "ceiling", name="resnet"), host="node-3")
    store.forget(host="node-2", yes=True)
    (result,) = store.results("resnet", "A100")
    assert (result.max_batch, result.bound, result.host) == (16, "ceiling", "node-3")


def test_forgetting_a_bad_nodes_late_oom_restores_the_answer(tmp_path):
    store = lab.fill(tmp_path / "store.db")
    save(store, lab.late_oom(64), host="faulty")
    assert 64 not in sizes(store)
    store.forget(host="faulty", yes=True)
    assert sizes(store) == [3, 12, 32, 64]


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"yes": True}, "Say what to forget"),
        ({"model": "", "yes": True}, "by its name"),
        ({"model": "a", "yes": True}, "No model"),
        ({"model": "abab", "yes": True}, "Several signatures"),
        ({"older_than": "", "yes": True}, "not a date"),
        ({"older_than": "-3d", "yes": True}, "not a date"),
        ({"model": "bert", "yes": "no"}, "True or False"),
    ],
    ids=str,
)
def test_an_unclear_request_removes_nothing(tmp_path, asked, cause):
    store = lab.fill(tmp_path / "store.db")
    with pytest.raises(hb.Error, match=cause):
        store.forget(**asked)
    assert sizes(store) == [3, 12, 32, 64]
