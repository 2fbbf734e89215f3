import re
import socket
import sys

import pytest
from fastapi.testclient import TestClient

import hpo_batch as hb
from hpo_batch.cli import main
from hpo_batch.store.exchange import Measurements
from hpo_batch.web.app import create_app
from hpo_batch.web.server import Server
from tests.store import lab
from tests.store.lab import LONG_GPU, probed, save
from tests.store.reports import report


@pytest.fixture
def store(tmp_path):
    return lab.fill(tmp_path / "store.db")


@pytest.fixture
def client(store):
    return TestClient(create_app(store))


def test_json_routes_mirror_the_python_interface(client, store):
    save(store, probed("0e" * 32, LONG_GPU, 7, name="team/net?"))
    for route, expected in [
        ("results", store.results()),
        ("results?gpu=a100&sort=max_batch&limit=1&offset=1", store.results("bert")),
        ("results?param=width%3D64&study=again", store.results(study="again")),
        ("models/resnet", store.show("resnet")),
        ("models/team/net%3F", store.show("team/net?")),
        ("fits?model=resnet&batch_size=12", store.fits("resnet", 12)),
        ("stats?host=node-2", store.stats(host="node-2")),
    ]:
        assert client.get(f"/api/{route}").json() == expected


@pytest.mark.parametrize(
    ("route", "status", "cause"),
    [
        ("/api/models/restnet", 404, "Did you mean"),
        ("/models/restnet", 404, "Did you mean"),
        ("/models/abab", 409, "Several signatures"),
        ("/api/results?sort=colour", 400, "Cannot sort"),
        ("/api/results?limit=99999999", 400, "limit"),
        ("/api/fits?model=bert&batch_size=0", 400, "positive"),
        ("/models/bert?batch_size=1e-3", 400, "such as 64 or 1e3"),
        ("/trials?study=search&run=7", 404, "Its last is 1"),
        ("/trials?study=search&sort=colour", 400, "Choose from width, "),
        ("/api/trials?study=search&q=memory>lots", 400, "memory"),
        ("/?page=x", 400, "page"),
        ("/?page=" + "9" * 40, 200, "No result matches"),
        ("/?q=%00%27%3Cb%3E", 200, "&lt;b&gt;"),
        ("/docs", 404, "Not Found"),
    ],
)
def test_a_bad_request_gets_its_cause(client, route, status, cause):
    response = client.get(route)
    assert (response.status_code, cause in response.text) == (status, True)


def test_nothing_writes_and_nothing_comes_from_elsewhere(client, store):
    before = store.database.path.read_bytes()
    for route in ("/", "/stats", "/models/resnet?batch_size=8"):
        response = client.get(route)
        assert response.status_code == 200
        assert not re.search(r"https?:|<script|[\"'(]//", response.text)
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert {client.request(method, route).status_code for method in ("POST", "PUT", "DELETE")} == {405}
    assert store.database.path.read_bytes() == before


def test_a_model_with_little_to_draw_has_a_page(client, store):
    save(store, report("0e" * 32, name="bare", learned=Measurements()))
    save(store, probed("1e" * 32, LONG_GPU, 0, name="huge", budget_gib=500))
    save(store, lab.late_oom(64, "2e" * 32, name="late"))
    drawn = {name: client.get(f"/models/{name}").raise_for_status().text for name in ("bare", "huge", "late")}
    assert {name: text.count("<svg") for name, text in drawn.items()} == {"bare": 0, "huge": 2, "late": 2}


def test_a_filter_from_a_link_outlives_a_search(client):
    assert 'id="narrowed"' not in client.get("/?q=&host=").text
    assert '<input type="hidden" name="host" value="node-2">' in client.get("/?host=node-2").text


def test_health_follows_the_store_and_creates_none(tmp_path):
    client = TestClient(create_app(hb.Store(tmp_path / "store.db")))
    assert client.get("/health").json()["store"] == "missing"
    assert list(tmp_path.iterdir()) == []
    lab.fill(tmp_path / "store.db")
    assert client.get("/health").json() == {"status": "ok", "store": "ready"}


def test_a_dead_store_is_a_503_without_its_password():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"postgresql://lab:s3cret@127.0.0.1:{closed.getsockname()[1]}/lab"
        client = TestClient(create_app(hb.Store(url)))
        for route in ("/health", "/", "/api/stats"):
            response = client.get(route)
            assert (response.status_code, "s3cret" in response.text) == (503, False)


def test_a_private_dashboard_answers_only_to_its_own_names(store):
    client = TestClient(create_app(store, host_names={"localhost", "::1", "Proxy.test"}))
    names = {"localhost:8000": 200, "[::1]:8000": 200, "proxy.test": 200, "other.test": 400, "[": 400}
    assert {name: client.get("/health", headers={"host": name}).status_code for name in names} == names


def test_a_taken_port_is_named(store):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(hb.Error, match=r"in use.*--port"):
        Server(store, "127.0.0.1", taken.getsockname()[1])


def test_without_the_extra_serve_names_it(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "hpo_batch.web.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(SystemExit, match="2"):
        main(["serve"])
    assert "hpo-batch[web]" in capsys.readouterr().err
