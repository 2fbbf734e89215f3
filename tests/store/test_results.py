import random

from hpo_batch.store import results, schema, upsert
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.database import Database
from hpo_batch.store.exchange import Measurements
from hpo_batch.store.rows import rows_of
from hpo_batch.units import GIB, MIB
from tests.store.reports import (
    A100,
    BUDGET,
    SIGNATURE,
    curve,
    hit,
    limit,
    measured,
    observation,
    report,
    stored,
)


def after(url, *reports):
    for each in reports:
        ProbeCache(url).save(each)
    rows = sorted(stored(url, schema.results), key=lambda row: (row["name"], row["budget_bytes"]))
    return [(row["max_batch"], row["bound"], row["late_oom_batch"]) for row in rows]


def test_at_least_never_displaces_a_more_informative_answer(store_url):
    assert after(store_url, hit(16, "ceiling"), hit(32, "ceiling"), hit(8, "ceiling")) == [
        (32, "ceiling", None)
    ]
    assert after(store_url, report(), hit(48, "ceiling")) == [(64, "memory", None)]
    assert after(store_url, hit(60), hit(7, budget_bytes=8 * GIB), hit(9, "ceiling", name="alias")) == [
        (9, "ceiling", None),
        (7, "memory", None),
        (60, "memory", None),
    ]


def test_a_late_oom_lowers_the_results_that_it_contradicts(store_url):
    answers = [report(), hit(7, budget_bytes=8 * GIB), hit(75, budget_bytes=79 * GIB)]
    answers += [hit(60, budget_bytes=66 * GIB), hit(90, "ceiling", budget_bytes=140 * GIB)]
    late = measured(observation(40), observation(64, "late_oom"))
    # What is free on a GPU varies, so the rows of nearby budgets fall too.
    lowered = [(40, "memory", 64)] * 3
    assert after(store_url, *answers, late) == [(7, "memory", None), *lowered, (90, "ceiling", None)]
    (row,) = [row for row in stored(store_url, schema.results) if row["budget_bytes"] == BUDGET]
    assert row["peak_bytes"] == MIB + 40 * GIB == sum(row[name] for name in schema.BREAKDOWN_COLUMNS.values())

    # A node that has not heard of it yet cannot bring the old answer back; a new probe replaces it.
    assert after(store_url, hit(64))[2] == (40, "memory", 64)
    assert after(store_url, hit(51))[2] == (51, "memory", 64)


def test_under_a_far_larger_budget_the_size_that_failed_stands(tmp_path):
    late = measured(observation(64), observation(64, "late_oom"))
    assert after(tmp_path / "store.db", hit(690, budget_bytes=700 * GIB), late) == [(64, "memory", 64)]


def test_a_late_oom_with_nothing_measured_below_calls_no_size_safe(tmp_path):
    late = measured(observation(50, "late_oom"))
    assert after(tmp_path / "store.db", report(), late, late) == [(0, "memory", 50)]
    assert after(tmp_path / "store.db", hit(32, "ceiling")) == [(32, "memory", 50)]
    late_rows = [row for row in stored(tmp_path / "store.db", schema.observations) if row["study"]]
    assert [(row["outcome"], row["trial"]) for row in late_rows] == [("late_oom", 3)] * 2


def random_report(draw):
    size, budget_bytes = draw.choice([8, 16, 64]), draw.choice([BUDGET, 20 * GIB])
    outcome = draw.choice(["fits", "fits", "oom", "late_oom"])
    seen = observation(size, outcome, allowed_bytes=budget_bytes, seconds=draw.random())
    answer = limit(size, draw.choice(["memory", "ceiling"]), budget_bytes=budget_bytes)
    learned = Measurements(curves={("train", ""): curve(size)}, observations=(seen,))
    return report(name=draw.choice("ab"), learned=learned, limit=draw.choice([answer, answer, None]))


def contents(url):
    return {name: stored(url, table) for name, table in schema.metadata.tables.items()}


def test_neither_order_nor_repeats_nor_a_rebuild_change_a_store(store_url, tmp_path):
    draw = random.Random(0)
    reports = [rows_of(random_report(draw)) for _ in range(20)]
    with Database(tmp_path / "in-order.db").writing() as connection:
        for rows in reports:
            upsert.save(connection, rows)
    with Database(store_url).writing() as connection:
        for rows in draw.sample(reports * 2, 40):
            upsert.save(connection, rows)
    with Database(tmp_path / "in-bulk.db").writing() as connection:
        for table in upsert.DATA_TABLES:
            upsert.merge(connection, table, [row for rows in reports for row in rows[table.name]])
        results.rebuild(connection, [(SIGNATURE, A100.key)])

    assert contents(store_url) == contents(tmp_path / "in-order.db") == contents(tmp_path / "in-bulk.db")
