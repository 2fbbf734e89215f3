"""Studies, their trials and their OOMs in training, on every database."""

import json

import pytest

import hpo_batch as hb
from hpo_batch import formatting
from hpo_batch.records import Origin
from hpo_batch.store.exchange import TrialRecord
from hpo_batch.store.queries import order, studies
from hpo_batch.store.queries.filters import Provenance
from hpo_batch.store.queries.late_ooms import late_oom_page
from hpo_batch.store.queries.results import Selection, find_page
from hpo_batch.store.queries.trials import trials_of
from tests.store import lab, night
from tests.store.lab import probed, save
from tests.store.night import NARROW, VIT_ON_A100, VIT_ON_T4, WIDE, run_trial
from tests.store.reports import A100, T4


@pytest.fixture
def store(tmp_path):
    return hb.Store(tmp_path / "store.db")


def ask(store, query, *args, **options):
    with store.database.reading() as connection:
        return query(connection, *args, **options)


def ooms(store, **asked):
    found = ask(store, late_oom_page, Provenance(**asked), size=50).records
    assert store.stats(**asked).late_ooms == len(found)
    return [(one.study, one.trial, one.batch_size, one.params.get("lr"), one.lowered) for one in found]


def test_each_study_keeps_its_own_trials_answers_and_ooms(store_url):
    store = night.fill(store_url)
    listed = ask(store, studies.studies, size=50).records
    assert [(one.study, one.trials, one.users) for one in listed] == [
        ("Tuesday", 2, ["bob"]),
        ("monday", 5, ["ada"]),
    ]
    assert [one.study for one in ask(store, studies.studies, "tUES bob", size=50).records] == ["Tuesday"]
    trials = ask(store, trials_of, "monday")
    assert [(one.outcome, one.asked_batch, one.micro_batch_size, one.params["lr"]) for one in trials] == [
        ("fits", 16, 16, 0.001),
        ("shrunk", 64, 20, 0.002),
        ("split", 80, 20, 0.003),
        ("too_big", 8, 0, 0.004),
        ("late_oom", 18, 18, 0.005),
    ]
    json.dumps([listed, trials])
    for study, size, lr in (("monday", 16, 0.001), ("Tuesday", 48, 0.09)):
        (result,) = store.results(study=study, search=f"width=64 at least {size}")
        assert (result.study, result.max_batch, result.params["lr"]) == (study, size, lr)
    assert ooms(store, host="node-2") == [("Tuesday", 1, 19, 0.08, True), ("monday", 4, 18, 0.005, False)]
    assert (ooms(store, host="node-1"), len(ooms(store, study="monday"))) == ([], 1)


def test_a_name_that_is_used_again_is_another_run(store):
    for run, lrs in (("first", [0.1, 0.2, 0.3]), ("second", [0.4, 0.5])):
        for number, lr in enumerate(lrs):
            is_late = number == 1
            outcome = "late_oom" if is_late else "fits"
            run_trial(
                store, "sweep", number, WIDE, 8, lr, outcome, run=run, lowers=is_late and run == "first"
            )
    trials = [(one.run, one.trial, one.params["lr"]) for one in ask(store, trials_of, "sweep")]
    assert trials == [(1, 0, 0.1), (1, 1, 0.2), (1, 2, 0.3), (2, 0, 0.4), (2, 1, 0.5)]
    (listed,) = ask(store, studies.studies, size=50).records
    assert (listed.run, listed.trials, listed.outcomes.late_oom) == (2, 2, 1)
    assert ooms(store) == [("sweep", 1, 8, 0.5, False), ("sweep", 1, 8, 0.2, True)]


def test_trials_of_an_earlier_release_are_told_from_their_answers(store):
    for number, (size, bound) in enumerate([(8, "ceiling"), (20, "memory"), (0, "memory"), (9, "ceiling")]):
        origin = Origin(study="old", trial=number, params={"lr": number / 10})
        save(store, probed(f"{number}a" * 32, A100, size, bound, origin=origin), version="0.0.9", days_ago=1)
    save(store, lab.late_oom(9, "3a" * 32, origin=origin), version="0.0.9", days_ago=1)
    outcomes = [one.outcome for one in ask(store, trials_of, "old")]
    assert outcomes == ["fits", "over_limit", "too_big", "late_oom"]
    assert ooms(store) == [("old", 3, 9, 0.3, True)]
    run_trial(store, "old", 4, NARROW, 8, 0.4, "fits")
    assert [one.run for one in ask(store, trials_of, "old")] == [1] * 5
    run_trial(store, "old", 0, NARROW, 8, 0.5, "fits", run="anew")
    assert ask(store, studies.studies, size=50).records[0].trials == 1


def test_forgetting_keeps_trials_that_are_told_from_answers(store_url, tmp_path):
    def history(store):
        return [
            (t.run, t.user, t.trial, t.outcome, t.message, t.params) for t in ask(store, trials_of, "old")
        ]

    store = hb.Store(store_url)
    for user in ("ada", "bob"):
        for number, (size, bound) in enumerate([(8, "ceiling"), (20, "memory")]):
            origin = Origin(study="old", trial=number, params={"by": user})
            save(store, probed(f"{number}a" * 32, A100, size, bound, origin=origin), user=user)
    before = history(store)
    assert [trial[:3] for trial in before] == [(1, "ada", 0), (1, "ada", 1), (2, "bob", 0), (2, "bob", 1)]
    store.forget("1a1a", yes=True)
    assert history(store) == before
    store.export(tmp_path / "export.jsonl")
    (copy := hb.Store(tmp_path / "copy.db")).import_(tmp_path / "export.jsonl")
    assert history(copy) == before


def test_two_users_studies_of_one_name_are_both_listed(store_url):
    def listed(search):
        return [(one.users, one.run, one.runs) for one in ask(store, studies.studies, search, size=9).records]

    store = hb.Store(store_url)
    for run, user, host in (("a", "ada", "gpu-1.lab"), ("b", "ada", "gpu-1.lab"), ("c", "bob", "gpu-10")):
        run_trial(store, "sweep", 0, NARROW, 8, 0.1, "fits", run=run, user=user, host=host)
    assert listed("") == [(["bob"], 3, 1), (["ada"], 2, 2)]
    assert listed("ada") == listed("GPU-1") == [(["ada"], 2, 2)]
    run_trial(store, "sweep", 1, NARROW, 8, 0.1, "fits", run="c", user="eve")
    assert listed("") == [(["bob", "eve"], 3, 1), (["ada"], 2, 2)]


def test_the_list_of_studies_skips_and_repeats_none_while_they_write(store_url):
    store, names, seen, cursor = hb.Store(store_url), [f"study-{number}" for number in range(7)], [], None
    for name in names:
        run_trial(store, name, 0, NARROW, 8, 0.1, "fits")
    for turn in range(4):
        page = ask(store, studies.studies, cursor=cursor and str(cursor), size=2)
        seen, cursor = seen + [one.study for one in page.records], page.next
        run_trial(store, names[0], turn + 1, NARROW, 8, 0.1, "fits")  # another trial
        run_trial(store, names[1], 0, NARROW, 8, 0.1, "fits", run=f"run {turn}")  # another run
        for name in (names[2], names[6]):  # a trial that ends
            run_trial(store, name, 0, NARROW, 8, 0.1, "late_oom")
    assert (seen, cursor) == (names[::-1], None)


def test_a_study_of_exactly_that_name_comes_first(store_url):
    store = hb.Store(store_url)
    for number, name in enumerate(("run-1", "run-10", "run-11")):
        save(store, probed(f"{number}a" * 32, A100, 8, study=name))
    listed = ask(store, studies.studies, "run-1", size=9).records
    for found in (listed, store.results(search="run-1")):
        assert [one.study for one in found] == ["run-1", "run-11", "run-10"]


def test_a_pair_matches_the_whole_value_and_a_word_finds_a_user_or_a_node(store_url):
    trials = [
        ({"optimizer": "Adam", "act": "relu", "width": 512, "warm up": "cos"}, "node-1.lab", "ada"),
        (
            {"optimizer": "AdamW", "act": "leaky_relu", "width": 5120, "warm up": "cos long"},
            "node-10",
            "adam",
        ),
        ({"optimizer": "<class 'torch.optim.radam.RAdam'>", "act": "relu6"}, "node-11", "bob"),
    ]
    for size, (params, host, user) in enumerate(trials, start=1):
        report = night.described(probed(f"{size}a" * 32, A100, size, params=params), optimizer="SGD")
        save(store_url, report, host=host, user=user)
    for search, expected in {
        "optimizer=Adam": [1],
        "OPTIMIZER = adam": [1],
        "optimizer=RAdam": [3],
        "optimizer=adam*": [1, 2],
        "act=relu": [1],
        "act='relu'": [1],
        "relu": [1, 2, 3],
        "width = 512": [1],
        "width =5120 act= leaky_relu": [2],
        "warm up=cos": [1],
        "warm up=cos long": [2],
        "node-1": [1],
        "Node-10": [2],
        "bob": [3],
        "user=ada": [1],
        "node=node-11 gpu=a100": [3],
        "act=rel": [],
    }.items():
        assert sorted(one.max_batch for one in hb.Store(store_url).results(search=search)) == expected, search


def test_a_study_that_never_got_an_answer_is_listed(store):
    record = TrialRecord(study="busy", trial=0, run="", params={}, grant=None, outcome="device_busy")
    night.save_trial(store, record)
    assert ask(store, studies.studies, size=50).records[0].outcomes.device_busy == 1
    assert ask(store, trials_of, "busy")[0].model_class is None


def test_show_and_fits_read_the_same_rows_by_name_and_by_either_signature(store):
    night.fill(store)
    for size in (48, 49, 64):
        by_name = store.fits("vit", size)
        assert ("T4" in [gpu.device for gpu in by_name]) == (size == 48)
        for signature in (VIT_ON_T4, VIT_ON_A100):
            assert {one.device for one in store.show(signature[:8])} == {"T4", "A100-80GB"}
            assert store.fits(signature[:8], size) == by_name


def test_a_failure_that_may_be_this_models_rules_its_gpu_out(store):
    night.fill(store)
    save(store, probed("66" * 32, A100, 3, name="vit"))  # now nothing says which of the two ran on the T4
    assert [one.device for one in store.show(VIT_ON_A100)] == ["A100-80GB"]
    assert "T4" not in [gpu.device for gpu in store.fits(VIT_ON_A100, 64)]


def test_a_nameless_model_is_not_vouched_for_by_one_with_other_hyperparameters(store):
    save(store, probed(NARROW, A100, 8, name=None, params={"checkpointing": False, "lr": 0.1}))
    save(store, probed(WIDE, T4, 12, budget_gib=13, name=None, params={"checkpointing": True}))
    assert [gpu.device for gpu in store.fits(NARROW, 8) if gpu.basis == "measured"] == ["A100-80GB"]
    save(store, probed("66" * 32, lab.LONG_GPU, 9, name=None, params={"checkpointing": False, "lr": 0.2}))
    assert {one.signature for one in store.show(NARROW)} == {NARROW, "66" * 32}


def test_namesakes_are_told_apart_by_what_may_shape_them(store):
    for number, params in enumerate(
        [{"depth": 2, "keep": 0.5}, {"depth": 4, "keep": 0.5}, {"depth": 4, "keep": 0.25}]
    ):
        save(store, probed(f"{number}a" * 32, A100, 8, name=None, params=params | {"lr": 0.1, "bs": number}))
    save(store, night.described(probed("3a" * 32, A100, 8, name="net"), optimizer="SGD"))
    save(store, probed("4a" * 32, A100, 8, name="net"))
    save(store, probed("5a" * 32, A100, 8, name="alone"))
    for signature, version in (("6a" * 32, "0.1.0"), ("7a" * 32, "0.2.0")):
        save(store, probed(signature, A100, 8, name="upgraded"), version=version)
    assert [result.signature for result in store.results(search="upgraded version 0.2.0")] == [signature]
    found = store.results(sort="signature")
    assert [" ".join(words) for words in formatting.traits(found)] == [
        "depth=2",
        "depth=4 keep=0.5",
        "depth=4 keep=0.25",
        "width=128 SGD",
        "width=128 Adam",
        "",
        "width=128 version 0.1.0",
        "width=128 version 0.2.0",
    ]


def test_the_search_finds_hyperparameters_as_the_table_writes_them(store_url):
    params = {"Width": 256, "keep": 0.123456, "act": "GeLU", "bias": True, "norm": None, "dims": [8, 16]}
    save(store_url, probed(NARROW, A100, 1, params=params))
    save(store_url, probed(WIDE, A100, 2, params={"Width": 64, "act": "relu", "bias": False, "keep": 0.5}))
    typed = [*formatting.pairs(params), "width=256", "gelu", "ACT=gelu", "256", "dims"]
    for words in typed:
        assert [result.max_batch for result in hb.Store(store_url).results(search=words)] == [1], words
    assert hb.Store(store_url).results(search="width=25") == []


def test_names_sort_whatever_their_case(store_url):
    names = ["alpha", "Beta", "gamma", "ZETA", "éa", "Éb", "éc"]
    for number, name in enumerate(names):
        save(store_url, probed(f"{9 - number}a" * 32, A100, 8, name=name))
    assert [result.name for result in hb.Store(store_url).results(sort="name")] == names


def test_no_order_repeats_or_loses_a_row_while_a_study_writes(store_url):
    store, signatures = hb.Store(store_url), [f"{number}a" * 32 for number in range(6)]
    for size, signature in enumerate(signatures, start=1):
        save(store, probed(signature, A100, size, "ceiling", name=f"net-{size}"))
    sorts = [f"{sign}{key}" for key in order.SORT_KEYS for sign in ("", "-")]
    wanted = [Selection(sort=sort, asked=Provenance(study=s)) for sort in sorts for s in (None, "search")]
    seen, cursors = [[] for _ in wanted], [None] * len(wanted)
    for turn in range(4):
        for index, selection in enumerate(wanted):
            if turn == 0 or cursors[index]:
                size = 2 if turn < 3 else 50
                page, _ = ask(store, find_page, selection, size, 0, cursors[index] and str(cursors[index]))
                seen[index] += [result.signature for result in page.records]
                cursors[index] = page.next
        save(store, probed(f"{turn}b" * 32, A100, 3, name="net-3"))
        for number in (turn, 5 - turn):  # these move, by their date and by their size
            save(store, probed(signatures[number], A100, 60 - 7 * turn - number, name=f"net-{number + 1}"))
    for selection, found in zip(wanted, seen, strict=True):
        assert len(found) == len(set(found)), selection
        assert set(signatures) <= set(found), selection


def test_a_write_during_the_first_page_repeats_no_row(postgresql_url, monkeypatch):
    store = hb.Store(postgresql_url)
    for size in (10, 20, 30):
        save(store, probed(f"{size}" * 32, A100, size))
    writes, latest_us = [probed("30" * 32, A100, 5)], order.latest_us

    def overtaken(connection):
        found = latest_us(connection)
        while writes:
            save(store, writes.pop())
        return found

    monkeypatch.setattr(order, "latest_us", overtaken)
    first, _ = ask(store, find_page, Selection(sort="max_batch"), 2)
    second, _ = ask(store, find_page, Selection(sort="max_batch"), 2, 0, str(first.next))
    assert sorted(one.signature[:2] for one in first.records + second.records) == ["10", "20", "30"]
