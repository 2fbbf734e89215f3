from dataclasses import replace

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.support.expected_conditions import url_changes
from selenium.webdriver.support.wait import WebDriverWait

from tests.store import lab
from tests.store.lab import HOSTILE_NAMES, LONG_GPU, probed, save
from tests.web.browser import chromium, served

HOSTILE_GPU = "<img src=x>$\\frac$"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    store = lab.fill(tmp_path_factory.mktemp("page") / "store.db")
    gpu = replace(LONG_GPU, device=HOSTILE_GPU)
    for number, name in enumerate(HOSTILE_NAMES):
        save(store, probed(f"{number}e" * 32, gpu, 7, name=name, study=name, params={name: name}), host=name)
    for number in range(45):
        save(
            store,
            probed(f"{number:02}" + "d" * 62, LONG_GPU, 1, name=f"old-{number}"),
            days_ago=100 + number,
        )
    with served(store.database.path) as url:
        yield url


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, url):
    browser.get(url)
    yield browser
    assert browser.get_log("browser") == []  # where a refused script or a failed load would show
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def texts(page, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(found => found.textContent.trim())"
    return page.execute_script(script, selector)


def follow(page, by, value):
    before = page.current_url
    page.find_element(by, value).click()
    WebDriverWait(page, 60, poll_frequency=0.05).until(url_changes(before))
    WebDriverWait(page, 60).until(lambda _: page.execute_script("return document.readyState") == "complete")


def test_it_listens_on_loopback(url):
    assert url.startswith("http://127.0.0.1:")


def test_the_table_pages_searches_and_sorts(page):
    assert len(texts(page, "#results tbody tr")) == 50
    follow(page, By.LINK_TEXT, "Next")
    assert texts(page, "#results .lead a") == [f"old-{number}" for number in range(39, 45)]
    page.find_element(By.NAME, "q").send_keys("RESN")
    follow(page, By.TAG_NAME, "button")
    assert texts(page, "#results .answer") == ["at most 64", "at most 12"]
    follow(page, By.LINK_TEXT, "Max batch")
    assert texts(page, "#results .answer") == ["at most 12", "at most 64"]


def test_a_model_has_its_curves_points_and_capacities(page):
    follow(page, By.LINK_TEXT, "resnet")

    def box(selector):
        return page.execute_script(
            "return document.querySelector(arguments[0]).getBoundingClientRect()", selector
        )

    at_64, at_12, failed = box("#close-fits-0 use"), box("#close-fits-1 use"), box("#close-oom-0 use")
    assert at_12["x"] < at_64["x"] < failed["x"]
    assert at_12["y"] > at_64["y"] > failed["y"] > box("svg")["y"]
    assert min(box(f"#far-curve-{index}")["width"] for index in (0, 1)) > 100
    assert {"A100-80GB", "T4, 16 GiB", "batch size"} <= set(texts(page, "svg text"))
    page.find_element(By.ID, "batch_size").send_keys("50")
    follow(page, By.TAG_NAME, "button")
    assert texts(page, "#gpus .measured td") == ["A100-80GB", "80.0 GiB", "<= 64.0 GiB", "measured at 64"]
    assert "H200" in texts(page, "#gpus .estimated td")


def test_names_stay_text(page):
    assert set(HOSTILE_NAMES) <= set(texts(page, "#results .lead a"))
    name = "<script>alert(1)</script>"
    follow(page, By.LINK_TEXT, name)
    assert (texts(page, "h1"), page.title) == ([name], f"{name} · hpo-batch")
    assert f"{HOSTILE_GPU}, 40 GiB" in texts(page, "svg text")
    assert texts(page, "script, img") == []
    follow(page, By.LINK_TEXT, "Statistics")
    assert set(HOSTILE_NAMES) <= set(texts(page, "#nodes td:first-child"))
    follow(page, By.LINK_TEXT, name)
    assert texts(page, "#results .lead a") == [name]
