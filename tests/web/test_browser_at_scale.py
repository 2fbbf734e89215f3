"""A study of 450 trials, packed onto two GPUs. The figures are made up."""

import json
from dataclasses import replace

import httpx
import pytest
from selenium.webdriver.common.by import By

import hpo_batch as hb
from hpo_batch.store import schema, upsert
from hpo_batch.store.exchange import Check, Grant, TrialRecord
from hpo_batch.store.rows import rows_of_trial
from hpo_batch.units import GIB
from tests.store import night
from tests.store.lab import probed, save
from tests.store.reports import A100
from tests.web.browser import boxes, follow, phone, served, submit, texts

TRIALS, START_US, SECOND_US = 450, 1_750_000_000 * 10**6, 10**6
ACTIVATIONS = ("relu", "leaky_relu", "GELU")
REASON = "The batch needs more memory than is allowed, for a reason that takes many words to give. " * 6
NAME = "an-organisation/a-model-with-a-long-name-v2.1-instruct"


def params_of(number):
    params = {
        "width": 64 * (1 + number % 16),
        "lr": (number * 37 % TRIALS + 1) / 1e4,
        "act": ACTIVATIONS[number % 3],
    }
    return params | ({"model": "deep"} if number % 100 == 0 else {})


def trial(number):
    """Each GPU starts a trial every 10 s. A trial holds 10 GiB for 30 s, and every tenth first waits 8 s."""
    answered_us, waited = START_US + number // 2 * 10 * SECOND_US, 8 * (number % 10 == 4)
    outcome, message = ("shrunk", REASON) if number % 5 == 1 else ("fits", "")
    sizes = {
        "asked_batch": 64,
        "batch_size": 32 if message else 64,
        "micro_batch_size": 32 if message else 64,
    }
    memory = {"asked_bytes": 9 * GIB, "peak_bytes": (1 + number % 9) * GIB, "budget_bytes": 40 * GIB}
    grant = Grant(signature=night.WIDE, name=NAME, device="NVIDIA A100-SXM4-80GB", **sizes, **memory)
    verdict = {"grant": grant, "outcome": outcome, "message": message}
    times = {"began_us": answered_us - (1 + waited) * SECOND_US, "answered_us": answered_us}
    check = Check(**verdict, **times, waited_seconds=waited, gpu=f"GPU-{number % 2}", reserved_bytes=10 * GIB)
    end = {"state": "complete", "ended_us": answered_us + 30 * SECOND_US, "trained_bytes": 3 * GIB}
    return TrialRecord(
        study="big", trial=number, run="", params=params_of(number), checks=[check], **verdict, **end
    )


def fill(path, records):
    with hb.Store(path).database.writing() as connection:
        upsert.merge(
            connection, schema.trials, [rows_of_trial(one)[schema.trials.name][0] for one in records]
        )


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = night.fill(tmp_path_factory.mktemp("big") / "store.db")
    save(store, probed(night.WIDE, A100, 20, name=NAME, study=None))
    fill(store, map(trial, range(TRIALS)))
    return store


@pytest.fixture(scope="module")
def root(store):
    with served(store.database.path) as url:
        yield url


@pytest.fixture
def url(root):
    return f"{root}trials?study=big"


def numbers(page):
    return list(map(int, texts(page, "#trials .trial td:first-child")))


def test_it_sorts_by_a_hyperparameter_and_pages_both_ways(page):
    by_lr = sorted(range(TRIALS), key=lambda number: -params_of(number)["lr"])
    assert (texts(page, "#total"), numbers(page)) == (["450 trials"], list(range(50)))
    follow(page, "lr")
    follow(page, css="th .ascending")
    assert numbers(page) == by_lr[:50]
    for label, number in (("Next", 2), ("Next", 3), ("Next", 4), ("Previous", 3), ("Previous", 2)):
        follow(page, label)
        assert texts(page, ".pages .quiet") == [f"Page {number} of 9"]
        assert numbers(page) == by_lr[50 * number - 50 : 50 * number]


def test_it_filters_and_says_what_it_cannot_filter_by(page):
    submit(page, "q", "act = relu width>=960")
    expected = [number for number in range(TRIALS) if number % 3 == 0 and number % 16 >= 14]
    assert (numbers(page), texts(page, "#total")) == (expected, [f"{len(expected)} of 450 trials"])
    submit(page, "q", "depth=3")
    assert texts(page, ".notice")[0].startswith(
        "Cannot filter by 'depth'. Choose from width, lr, act, model, "
    )


@pytest.mark.parametrize(
    ("query", "keeps", "key"),
    [
        ({"q": "act=gelu lr<0.001"}, lambda n: n % 3 == 2 and params_of(n)["lr"] < 0.001, None),
        ({"q": "act!=*relu", "sort": "-width"}, lambda n: n % 3 == 2, lambda n: -(n % 16)),
        ({"q": "memory > 8 GiB outcome=shrunk"}, lambda n: n % 9 == 8 and n % 5 == 1, None),
        ({"q": "memory=2.0GiB got=64 complete"}, lambda n: n % 9 == 1 and n % 5 != 1, None),
        ({"q": "model=deep", "sort": "-trial"}, lambda n: n % 100 == 0, lambda n: -n),
        ({"q": "waited>1 trial<40", "sort": "memory"}, lambda n: n % 10 == 4 and n < 40, lambda n: n % 9),
        ({"q": "outcome=too big"}, lambda n: False, None),
        ({"sort": "-act"}, lambda n: True, lambda n: n % 3),
        ({"sort": "-params.model"}, lambda n: True, lambda n: n % 100 > 0),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_the_json_route_takes_the_same_filters_and_orders(root, query, keeps, key):
    found = httpx.get(f"{root}api/trials", params={"study": "big", **query}, trust_env=False).json()
    assert [one["trial"] for one in found] == sorted(filter(keeps, range(TRIALS)), key=key)


def test_trials_that_arrive_between_two_pages_repeat_none(browser, tmp_path):
    fill(tmp_path / "store.db", map(trial, range(60)))
    with served(tmp_path / "store.db") as url:
        browser.get(f"{url}trials?study=big&sort=-trial")
        first = numbers(browser)
        fill(tmp_path / "store.db", map(trial, range(60, 65)))
        follow(browser, "Next")
        assert first + numbers(browser) == list(range(59, -1, -1))


def test_a_reason_takes_one_line_until_it_is_opened(page):
    assert max(box["height"] for box in boxes(page, "#trials .reason")) < 24
    page.find_element(By.CSS_SELECTOR, ".reason summary").click()
    assert boxes(page, "#trials .reason")[0]["height"] > 60


def test_the_timeline_stacks_each_gpus_trials_and_shows_their_waits(page):
    host = texts(page, "#trials td:nth-child(8) small")[0]
    assert texts(page, ".lane p") == [
        f"A100-SXM4-80GB GPU-0 on {host} · trials waited 6.0 min in all",
        f"A100-SXM4-80GB GPU-1 on {host}",
    ]
    lane, blocks = boxes(page, ".lane .held")[0], boxes(page, ".lane:first-of-type .held polygon")
    assert len(blocks) == TRIALS / 2
    assert lane["bottom"] - min(box["top"] for box in blocks) == pytest.approx(
        lane["height"] * 30 / 40, abs=2
    )
    waited, started = boxes(page, ".waited")[0], blocks[2]
    assert waited["right"] == pytest.approx(started["left"], abs=1)
    assert waited["width"] == pytest.approx(started["width"] * 8 / 30, abs=1)
    assert texts(page, ".waited title")[0] == "trial 4: waited for 8.0 s"


@pytest.mark.parametrize("width", [360, 768, 900, 1024])
def test_no_table_scrolls_sideways(browser, root, width):
    overflow = (
        "return [...document.querySelectorAll('html, .scroll')].map(one => one.scrollWidth - one.clientWidth)"
    )
    models = f"models/{night.WIDE}?batch_size=8"
    with phone(browser, width, 900):
        for path in (
            "",
            "studies",
            "trials?study=big&q=shrunk",
            "trials?study=monday",
            models,
            "stats",
            "ooms",
        ):
            browser.get(root + path)
            assert set(browser.execute_script(overflow)) == {0}, path


def test_checks_survive_an_export_and_a_bad_one_is_refused(tmp_path):
    fill(tmp_path / "a.db", [replace(trial(1), state="failed", error="KeyError")])
    hb.Store(tmp_path / "a.db").export(export := tmp_path / "a.jsonl")
    hb.Store(tmp_path / "b.db").import_(export)
    hb.Store(tmp_path / "b.db").export(tmp_path / "b.jsonl")
    assert (tmp_path / "b.jsonl").read_text() == export.read_text()
    row = json.loads(export.read_text())
    export.write_text(
        json.dumps(row | {"checks": row["checks"].replace('"asked_batch": 64', '"asked_batch": "x"')})
    )
    with pytest.raises(hb.Error, match=r'line 1: "checks" .* in one of them "asked_batch" is "x"'):
        hb.Store(tmp_path / "b.db").import_(export)
