"""The dashboard, the command and Python, after studies that ran on the null GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

import hpo_batch as hb
from tests import null_gpu
from tests.web.browser import boxes, follow, served, submit, texts


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    if reason := null_gpu.missing():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("real")
    variables = null_gpu.environment(folder, gpu="T4", mib=4096)
    command = [sys.executable, "-m", "tests.web.real_studies"]
    subprocess.run(command, env=variables, cwd=Path(__file__).parents[2], check=True, timeout=300)
    return hb.Store(variables["HPO_BATCH_STORE"])


@pytest.fixture(scope="module")
def url(store):
    with served(store.database.path) as url:
        yield url


def test_each_oom_stands_beside_its_answer_and_leads_to_its_trial(page, store):
    (shown,) = store.show("hungry")
    assert [(oom.batch_size, oom.trial, oom.lowered) for oom in shown.late_ooms][-1] == (64, 0, False)
    follow(page, "Only those that ran out of memory in training")
    names = [result.name for result in store.results(late_oom=True)]
    assert (texts(page, "#results .lead a"), set(names)) == (names, {"hungry", "student"})
    follow(page, "hungry")
    submit(page, "batch_size", "64")
    assert texts(page, "#gpus .measured td")[-1].startswith("measured at 64, but late OOM at ")
    follow(page, "guarded, trial 0")
    (row,) = texts(page, "#trials .trial")
    assert ("OOM in training" in row, "stopped at" in row, "trained in" in row) == (True, True, False)


def test_a_trial_shows_each_check_and_how_it_ended(page, url):
    page.get(f"{url}trials?study=bare")
    ends = ["shrunk complete", "failed KeyError", "OOM in training"]
    assert texts(page, "#trials .trial td:nth-child(2)") == ends
    assert texts(page, "#trials .check td:nth-child(2)") == ["shrunk", "fits"] * 3
    assert texts(page, "#trials .check td:nth-child(7)") == ["teacher", "student"] * 3


def test_the_timeline_shows_that_one_trial_waited_for_the_other(page, url):
    page.get(f"{url}trials?study=packed")
    first, second = sorted(boxes(page, ".held polygon"), key=lambda box: box["left"])
    (waited,) = boxes(page, ".waited")
    assert waited["left"] < first["right"] <= second["left"] + 1
    assert waited["right"] == pytest.approx(second["left"], abs=1)


def test_a_forgotten_model_stays_in_its_study(browser, store, tmp_path):
    store.export(tmp_path / "export.jsonl")
    (copy := hb.Store(tmp_path / "copy.db")).import_(tmp_path / "export.jsonl")
    with served(copy.database.path) as url:
        browser.get(f"{url}trials?study=bare")
        before = texts(browser, "#trials tr")
        copy.forget("student", yes=True)
        browser.refresh()
        assert (texts(browser, "#trials tr"), texts(browser, "#trials td a")) == (before, ["teacher"] * 3)
