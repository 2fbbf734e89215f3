"""A small lab's store, for tests of the queries. The GPUs and their figures are made up."""

import secrets
import time
from dataclasses import replace

from hpo_batch import Store
from hpo_batch.records import Breakdown, Environment
from hpo_batch.store import schema, text, upsert
from hpo_batch.store.exchange import Measurements
from hpo_batch.store.rows import rows_of
from hpo_batch.units import GIB
from tests.servers import PostgreSQL
from tests.store import reports
from tests.store.reports import A100, CPU, T4, observation

RESNET, BERT, TINY = "ab" * 32, "abab" + "c" * 60, "f1" * 32
LONG_GPU = Environment(kind="cuda", device="NVIDIA A100-SXM4-40GB", capacity_bytes=40 * GIB, settings={})
HOSTILE_NAMES = [
    "=1+1",
    "<script>alert(1)</script>",
    "[bold]",
    "[/red]",
    "100%_'; --",
    ":smile:",
    "modèle 模型",
]


def save(store, report, *, host="node-1", user="ada", version="0.1.0", days_ago=0):
    """Store a report as if another node had, at another time."""
    stamp = {"host": host, "username": user, "version": version}
    stamp["created_us"] = time.time_ns() // 1000 - days_ago * 86_400 * 10**6
    rows = {
        name: [row | {key: value for key, value in stamp.items() if key in row} for row in table]
        for name, table in rows_of(report).items()
    }
    for row in rows[schema.observations.name]:
        if row["outcome"] != "late_oom":
            row["id"] = text.digest(row["id"], host, user, version)
    with Store(store).database.writing() as connection:
        upsert.save(connection, rows)


def probed(signature, environment, size, bound="memory", *, budget_gib=70, exact=True, **changes):
    """A probe that found ``size``, for a model that takes 1 GiB a sample."""
    allowed = {"allowed_bytes": budget_gib * GIB, "exact": exact}
    seen = [observation(size, **allowed)] if size else []
    if bound != "ceiling":
        seen.append(
            observation(size + 1, "oom" if bound == "memory" else "kernel", tensor_bytes=0, **allowed)
        )
    curve = replace(reports.curve(), caching=environment.kind == "cuda")
    limit = reports.limit(
        size, bound, signature=signature, budget_bytes=budget_gib * GIB, attempts=(size or 1,)
    )
    if not size:
        limit = replace(limit, peak_bytes=(budget_gib + 1) * GIB, breakdown=Breakdown(weights=GIB))
    learned = Measurements(curves={("train", ""): curve}, observations=tuple(seen))
    return reports.report(signature, environment, learned=learned, limit=limit, **changes)


def late_oom(size, signature=RESNET, environment=A100, budget_gib=70, **changes):
    seen = observation(size, "late_oom", allowed_bytes=budget_gib * GIB, tensor_bytes=0)
    return reports.measured(
        seen, signature=signature, environment=environment, **{"name": "resnet"} | changes
    )


def fill(url):
    """resnet on two GPUs, and asked for again in another study; bert on one; a nameless one on the CPU."""
    wide = {"width": 256, "lr": 0.001, "bias": True, "activation": "relu"}
    save(url, probed(RESNET, T4, 12, budget_gib=13, name="resnet", seconds=10.0), days_ago=40)
    save(url, probed(RESNET, A100, 64, name="resnet", seconds=20.0), host="node-2", days_ago=3)
    bert = probed(BERT, LONG_GPU, 32, "ceiling", budget_gib=37, name="bert", study="text", params=wide)
    save(url, bert, host="node-2", user="bob", version="0.2.0", days_ago=2)
    save(url, reports.hit(name="resnet", study="again", params={"width": 64}, seconds=0.5), days_ago=1)
    save(url, probed(TINY, CPU, 3, budget_gib=4, name=None, study=None), host="laptop")
    return Store(url)


def read_only(server, url):
    """The URL of a new login that may only read this store."""
    database, user = url.rpartition("/")[2], f"reader_{secrets.token_hex(4)}"
    if isinstance(server, PostgreSQL):
        grants = [
            f"CREATE USER {user} PASSWORD 'only'",
            f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {user}",
        ]
    else:
        grants = [f"CREATE USER {user} IDENTIFIED BY 'only'", f"GRANT SELECT ON {database}.* TO {user}"]
    server.execute(*grants, database=database)
    return server.url(database, user, "only")
