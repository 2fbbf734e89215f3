"""A store in trouble shows as such on every screen and route."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import sqlalchemy as sa
from fastapi.testclient import TestClient

import hpo_batch as hb
from hpo_batch.web import reader
from hpo_batch.web.app import create_app
from tests.store import lab, troubles
from tests.web.browser import follow, served, texts

PAGES = ("", "studies", "trials?study=search", "models/resnet", "stats", "ooms")
ROUTES = (
    "health",
    *(f"api/{route}" for route in ("results", "stats", "studies", "trials?study=search", "ooms")),
    *("api/models/resnet", "api/fits?model=resnet&batch_size=8"),
)


def states(client, routes=ROUTES):
    return {(answer.status_code, answer.json().get("store")) for answer in map(client.get, routes)}


def headlines(browser, url):
    found = set()
    for path in PAGES:
        browser.get(url + path)
        assert texts(browser, "[role=alert] b") == ["What to do:"]
        assert texts(browser, "table, .tiles") == []
        found.update(texts(browser, "h1"))
    return found


@contextmanager
def frozen(server):
    """The server's processes stand still, and their connections stay open."""
    main = psutil.Process(server.process.pid)
    main.suspend()
    processes = main.children()
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in (*processes, main):
            process.resume()


def test_a_file_that_is_missing_and_one_that_has_vanished(browser, tmp_path):
    path = tmp_path / "store.db"
    with served(path) as url, httpx.Client(base_url=url, trust_env=False) as client:
        assert (headlines(browser, url), states(client)) == ({"The store is missing"}, {(503, "missing")})
        lab.fill(path)
        follow(browser, "Results")
        assert len(texts(browser, "#results tbody tr")) == 4
        path.rename(tmp_path / "moved.db")
        assert (headlines(browser, url), states(client)) == ({"The store has vanished"}, {(503, "vanished")})
        assert not path.exists()


def test_the_advice_for_a_corrupt_file_is_about_a_file_and_sets_commands_as_code(browser, tmp_path):
    (path := tmp_path / "store.db").write_text("not a database" * 100)
    with served(path) as url:
        browser.get(url)
        (notice,) = texts(browser, "[role=alert]")
        assert ("corrupt" in notice, "server" in notice, "`" in notice) == (True, False, False)
        path.unlink()
        lab.fill(path).forget(host="*", yes=True)
        for address, command in (("", "hpo-batch probe"), ("models/a`b`", "hpo-batch list")):
            browser.get(url + address)
            assert texts(browser, ".notice code") == [command]
        assert "'a`b`'" in texts(browser, ".notice")[0]
    browser.get_log("browser")


def test_a_database_that_is_missing_empty_or_dropped(server):
    url = server.new_database()
    assert states(TestClient(create_app(hb.Store(f"{url}_typo")))) == {(503, "missing")}
    client = TestClient(create_app(hb.Store(url)))
    assert (states(client, ROUTES[:1]), states(client, ROUTES[1:])) == ({(200, "empty")}, {(503, "empty")})
    lab.fill(url)
    assert states(client, ROUTES[:1]) == {(200, "ready")}
    force = " WITH (FORCE)" if server.scheme == "postgresql" else ""
    server.execute(f"DROP DATABASE {sa.make_url(url).database}{force}")
    assert states(client) == {(503, "vanished")}


def test_a_lock_that_is_held_fails_the_health_check(store_url, monkeypatch):
    client = TestClient(create_app(lab.fill(store_url)))
    with troubles.locked(store_url, against_readers=True), monkeypatch.context() as patch:
        patch.setattr(reader, "DEADLINE_S", 0.3)
        assert states(client, ["health", "api/stats"]) == {(503, "frozen")}
    assert states(client, ["health"]) == {(200, "ready")}


def test_a_frozen_postgresql_is_named_within_15_s_to_all_who_ask(browser, postgresql_server, postgresql_url):
    lab.fill(postgresql_url)
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)  # the server ends idle ones
    with (
        served(postgresql_url) as url,
        httpx.Client(base_url=url, timeout=15, limits=limits, trust_env=False) as client,
    ):
        assert states(client, ["health"]) == {(200, "ready")}
        paths = (*PAGES, *ROUTES) * 8  # more than the server has threads
        with frozen(postgresql_server), ThreadPoolExecutor(len(paths)) as pool:
            answers = pool.map(client.get, paths)
            began = time.monotonic()
            browser.get(f"{url}stats")
            assert (texts(browser, "h1"), time.monotonic() - began < 15) == (["The store is frozen"], True)
            assert {(one.status_code, "frozen" in one.text) for one in answers} == {(503, True)}
        assert states(client, ["health"]) == {(200, "ready")}
