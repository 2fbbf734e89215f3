from dataclasses import replace

import pytest

from tests.store import lab
from tests.store.lab import HOSTILE_NAMES, LONG_GPU, probed, save
from tests.web.browser import boxes, follow, served, submit, texts

HOSTILE_GPU = "<img src=x>$\\frac$"
CONTROLLING, SPELLED_OUT = "Net\u202egpj\x1b[31m\n\u200b", r"Net\u202egpj\x1b[31m\n\u200b"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    store = lab.fill(tmp_path_factory.mktemp("page") / "store.db")
    gpu = replace(LONG_GPU, device=HOSTILE_GPU)
    for number, name in enumerate(HOSTILE_NAMES):
        save(store, probed(f"{number}e" * 32, gpu, 7, name=name, study=name, params={name: name}), host=name)
    labels = {"name": CONTROLLING, "study": CONTROLLING, "params": {CONTROLLING: CONTROLLING}}
    gpu, who = replace(LONG_GPU, device=CONTROLLING), {"host": CONTROLLING, "user": CONTROLLING}
    for report in (probed("9e" * 32, gpu, 7, **labels), lab.late_oom(7, "9e" * 32, gpu, **labels)):
        save(store, report, **who)
    for number in range(45):
        save(
            store,
            probed(f"{number:02}" + "d" * 62, LONG_GPU, 1, name=f"old-{number}"),
            days_ago=100 + number,
        )
    with served(store.database.path) as url:
        yield url


def test_it_listens_on_loopback(url):
    assert url.startswith("http://127.0.0.1:")


def test_the_table_pages_searches_and_sorts(page):
    assert len(texts(page, "#results tbody tr")) == 50
    follow(page, "Next")
    assert texts(page, "#results .lead a") == [f"old-{number}" for number in range(38, 45)]
    submit(page, "q", "RESN")
    assert texts(page, "#results .answer") == ["at most 64", "at most 12"]
    follow(page, "Max batch")
    assert texts(page, "#results .answer") == ["at most 12", "at most 64"]
    follow(page, "show all")
    follow(page, "Model")
    names = texts(page, "#results .lead a")
    assert names == sorted(names, key=str.casefold)
    assert names.index("bert") < names.index(SPELLED_OUT) < names.index("old-0")


def test_a_study_that_writes_between_two_pages_repeats_no_row(browser, tmp_path):
    store = tmp_path / "store.db"
    for number in range(52):
        save(store, probed(f"{number:02}" * 32, LONG_GPU, 1, name=f"net-{number}"))
    with served(store) as url:
        browser.get(url)
        first = texts(browser, "#results .lead a")
        for number in (60, 61, 62, 0, 30):  # new models, and new answers for one on either page
            save(store, probed(f"{number:02}" * 32, LONG_GPU, 2, name=f"net-{number}"))
        follow(browser, "Next")
        assert first + texts(browser, "#results .lead a") == [f"net-{number}" for number in range(51, -1, -1)]


def test_a_model_has_its_curves_points_and_capacities(page):
    follow(page, "resnet")
    at_64, at_12, failed = (boxes(page, f"#close-{kind} use")[0] for kind in ("fits-0", "fits-1", "oom-0"))
    assert at_12["x"] < at_64["x"] < failed["x"]
    assert at_12["y"] > at_64["y"] > failed["y"] > boxes(page, "svg")[0]["y"]
    assert min(box["width"] for box in boxes(page, "#far-curve-0, #far-curve-1")) > 100
    assert {"A100-80GB", "T4, 16 GiB", "batch size"} <= set(texts(page, "svg text"))
    assert texts(page, "#met a") == ["again", "search"]
    submit(page, "batch_size", "50")
    assert texts(page, "#gpus .measured td") == ["A100-80GB", "80.0 GiB", "<= 64.0 GiB", "measured at 64"]
    assert "H200" in texts(page, "#gpus .estimated td")


def test_names_stay_text(page):
    assert set(HOSTILE_NAMES) <= set(texts(page, "#results .lead a"))
    name = "<script>alert(1)</script>"
    follow(page, name)
    assert (texts(page, "h1"), page.title) == ([name], f"{name} · hpo-batch")
    assert f"{HOSTILE_GPU}, 40 GiB" in texts(page, "svg text")
    assert texts(page, "script, img") == []
    follow(page, "Statistics")
    assert set(HOSTILE_NAMES) <= set(texts(page, "#nodes td:first-child"))
    follow(page, name)
    assert texts(page, "#results .lead a") == [name]


def test_control_and_direction_characters_are_shown_on_every_page(page):
    submit(page, "q", SPELLED_OUT)
    assert texts(page, "#results .lead a") == [SPELLED_OUT]
    for link in ("#results .lead a", "#met a", "nav [href$=studies]", "nav [href$=stats]", "[href*=ooms]"):
        follow(page, css=link)
        shown = page.execute_script("return document.title + document.body.innerText")
        assert SPELLED_OUT in shown
        assert not set(shown) & set("\u202e\x1b\u200b")
