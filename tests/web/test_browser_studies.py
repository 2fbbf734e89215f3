"""A researcher and a lab's admin, the morning after two studies."""

from urllib.parse import urlencode

import pytest

from tests.store import night
from tests.store.lab import probed, save
from tests.store.night import NARROW, VIT_ON_A100, WIDE
from tests.store.reports import A100, T4
from tests.web.browser import boxes, follow, phone, served, submit, texts

LONG_NAME = "an-organisation/a-model-with-a-very-long-name-and-no-space-in-it-v2.1-instruct"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("night") / "store.db"
    for depth in range(1, 26):
        report = probed(f"{depth:02}ee" * 16, T4, depth, name=LONG_NAME, study=None, params={"depth": depth})
        save(path, night.described(report, parameter_count=10**6 * depth), days_ago=2)
    for run, lr in (("first", 0.1), ("second", 0.2)):
        night.run_trial(path, "nightly", 0, NARROW, 8, lr, "fits", run=run)
    return night.fill(path)


@pytest.fixture(scope="module")
def url(store):
    with served(store.database.path) as url:
        yield url


def column(page, table, number):
    return texts(page, f"#{table} td:nth-child({number})")


def test_a_study_is_found_by_its_name_and_has_a_row_for_each_trial(page):
    submit(page, "q", "MONDAY")
    follow(page, css="#named a")
    assert texts(page, "h1") == ["monday"]
    assert column(page, "trials", 2) == ["fits", "shrunk", "split", "too big", "OOM in training"]
    assert column(page, "trials", 3) == ["16", "64", "80", "8", "18"]
    assert column(page, "trials", 4) == ["16", "20", "80 as 4 x 20", "nothing", "18"]
    assert column(page, "trials", 5)[:2] == [
        "width=64 batch_size=16 lr=0.001",
        "width=512 batch_size=64 lr=0.002 The reason of monday 1.",
    ]
    follow(page, "Studies")
    assert column(page, "studies", 1) == ["Tuesday", "monday", "nightly the last of 2 runs"]
    follow(page, "Tuesday")
    assert column(page, "trials", 5)[0] == "width=64 batch_size=48 lr=0.09"


def test_the_plot_has_each_trial_on_its_side_of_the_limit(page, url):
    page.get(f"{url}trials?study=monday")
    (limit,) = boxes(page, "#budget")
    outcomes = ("fits", "shrunk", "split", "too_big", "late_oom")
    marks = [box for outcome in outcomes for box in boxes(page, f"#memory-{outcome} use")]
    assert [box["x"] for box in marks] == sorted(box["x"] for box in marks)
    is_above = [box["y"] + box["height"] / 2 < limit["y"] for box in marks]
    assert is_above == [False, False, False, True, False]


def test_runs_of_one_name_are_not_mixed(page, url):
    page.get(f"{url}trials?study=nightly")
    assert column(page, "trials", 5) == ["width=64 batch_size=8 lr=0.2"]
    follow(page, css="#runs a:last-child")
    assert column(page, "trials", 5) == ["width=64 batch_size=8 lr=0.1"]


def test_links_keep_their_user_their_run_and_their_name(browser, tmp_path):
    store = tmp_path / "store.db"
    night.run_trial(store, "sweep", 0, WIDE, 8, 0.1, "late_oom", run="first", user="ada")
    night.run_trial(store, "sweep", 0, NARROW, 8, 0.2, "fits", run="second", user="ada")
    night.run_trial(store, "sweep", 0, NARROW, 8, 0.3, "fits", run="third", user="bob")
    for name in ("teacher", "student"):
        save(store, probed(NARROW, A100, 8, name=name, study=None))
    with served(store) as url:
        for path, link, lr in [
            ("studies?q=ada", "#studies a", 0.2),
            ("?q=ada", "#named a", 0.2),
            ("?q=bob", "#named a", 0.3),
            ("?q=width=512", "#results td:nth-child(8) a", 0.1),
            ("?late_oom=true", "#results a.warning", 0.1),
            ("ooms", "#ooms .why a", 0.1),
            (f"models/{WIDE}", "#met a", 0.1),
            (f"models/{WIDE}", "dd a", 0.1),
        ]:
            browser.get(url + path)
            follow(browser, css=link)
            assert texts(browser, "#trials .why .word:nth-child(3)") == [f"lr={lr}"], path
        for name in ("teacher", "student", "(Net)"):
            browser.get(f"{url}?signature={NARROW}")
            follow(browser, name)
            submit(browser, "batch_size", "4")
            assert texts(browser, "h1") == [name]


def test_after_back_nothing_claims_a_filter_that_is_not_applied(page):
    everything = column(page, "results", 7)
    follow(page, "Only those that ran out of memory in training")
    assert (column(page, "results", 7), texts(page, "#narrowed .chip")) == ([WIDE[:8]], ["late OOM: true"])
    page.back()
    assert (column(page, "results", 7), texts(page, "#narrowed, :checked")) == (everything, [])


def test_a_batch_may_be_typed_with_an_exponent(page, url, store):
    page.get(f"{url}models/vit")
    submit(page, "batch_size", "1e2")
    assert column(page, "gpus", 1) == [gpu.device for gpu in store.fits("vit", 100)]


def test_a_filter_is_visible_and_can_be_dropped(page, url):
    page.get(f"{url}trials?study=monday")
    follow(page, css=".tiles [href*=too_big]")
    assert (texts(page, "#narrowed .chip"), column(page, "trials", 1)) == (["outcome: too big"], ["3"])
    follow(page, "its models")
    submit(page, "q", "width=64")
    assert texts(page, "#narrowed .chip") == ["search: width=64", "study: monday"]
    assert texts(page, "#results .answer") == ["at least 16"]
    follow(page, "study: monday")
    assert texts(page, "#results .answer") == ["at least 48"]
    assert column(page, "results", 8) == ["Tuesday, monday, nightly"]


def test_nameless_models_show_what_tells_them_apart(page):
    assert texts(page, "#results .lead")[:3] == ["(Net) width=64", "(Net) width=4096", "(Net) width=512"]
    assert texts(page, "#results th")[5] == "Weights"
    assert column(page, "results", 6)[:3] == ["64,000", "4,096,000", "512,000"]


def test_the_search_finds_a_row_by_any_of_its_cells(page, url, store):
    rows = [texts(page, f"#results tr:nth-child({row}) td") for row in range(1, 7)]
    for cell in rows[2]:
        page.get(f"{url}?{urlencode({'q': cell})}")
        assert rows[2][6] in column(page, "results", 7), cell
    for cells in rows:
        assert [result.signature[:8] for result in store.results(search=" ".join(cells))] == [cells[6]], cells


def test_a_models_page_agrees_with_show_and_fits(page, store):
    follow(page, css=f"#results [href*='{VIT_ON_A100}']")
    assert column(page, "limits", 1) == [one.device for one in store.show("vit")] == ["A100-80GB", "T4"]
    assert column(page, "limits", 2) == ["at most 500", "at most 48"]
    for size in (48, 64):
        submit(page, "batch_size", str(size))
        assert column(page, "gpus", 1) == [gpu.device for gpu in store.fits("vit", size)]
        assert ("T4" in column(page, "gpus", 1)) == (size == 48)


def test_a_name_with_many_architectures_lists_them_all_as_links(page):
    follow(page, LONG_NAME)
    follow(page, "all architectures of this name")
    assert texts(page, "#architectures a") == [f"{LONG_NAME} depth={depth}" for depth in range(1, 26)]
    follow(page, css="#architectures tr:last-child a")
    assert column(page, "limits", 2) == ["at most 25"]


def test_a_nodes_count_of_ooms_leads_to_just_those(page):
    follow(page, "Statistics")
    assert (column(page, "nodes", 1), column(page, "nodes", 2)) == (["node-2", "node-1"], ["2", "0"])
    follow(page, css="#nodes .answer a")
    assert texts(page, "#narrowed .chip") == ["node: node-2"]
    assert texts(page, "#ooms .why a") == ["Tuesday, trial 1", "monday, trial 4"]
    follow(page, "monday, trial 4")
    assert column(page, "trials", 5) == ["width=512 batch_size=18 lr=0.005 The reason of monday 4."]


@pytest.mark.parametrize(
    ("path", "answer"),
    [
        ("", "#results .answer"),
        ("?q=instruct", "#results .answer"),
        ("studies", "#studies .legend"),
        ("trials?study=monday", ".tiles > :last-child"),
        (f"models/{WIDE}", "#limits .answer"),
        (f"models/{VIT_ON_A100}?batch_size=64#fits", "#gpus .lead"),
        (f"models/{LONG_NAME}", "#architectures .whole"),
        ("stats", "#nodes .answer"),
        ("ooms", "#ooms .answer"),
    ],
    ids=lambda value: value[:16],
)
def test_on_a_phone_the_answer_is_on_the_screen(page, url, path, answer):
    with phone(page, 360, 640):
        page.get(url + path)
        box = boxes(page, answer)[0]
        assert 0 <= box["top"] < box["bottom"] <= 640
        assert max(box["right"] for box in boxes(page, "td, h1, p, svg, .tiles > *")) <= 360
