"""The tables as this release reads and writes them. Only the migrations create them.

Times are microseconds since 1970 in UTC, by the writer's clock. No key is a serial number, so the rows of
two stores merge. ``results`` and ``parameters`` are derived from the other tables.
"""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, MetaData, String, Table, Text

PREFIX = "hpo_batch_"
VERSION_TABLE = f"{PREFIX}version"
VIEW = f"{PREFIX}limits"
# Oldest first. A store at any other revision was written by a later release, which earlier ones leave alone.
REVISIONS = ("0001", "0002", "0003")
LABEL_LENGTH = 255
# Release 0.1.0 stored answers and no trials. A trial that is told from them has an id that starts so, and
# this outcome if they do not say whether it was shrunk, split or pruned.
NO_RUN, OVER_LIMIT = "-", "over_limit"
BREAKDOWN_COLUMNS = {
    part: f"{part}_bytes" for part in ("weights", "gradients", "optimizer", "activations", "other")
}

metadata = MetaData()


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _model(*, primary_key: bool) -> list[Column[Any]]:
    return [
        Column("signature", String(128), primary_key=primary_key, nullable=False),
        Column("environment", String(64), primary_key=primary_key, nullable=False),
    ]


def _provenance() -> list[Column[Any]]:
    labels = [_required(name, String(LABEL_LENGTH)) for name in ("host", "username", "version")]
    return [*labels, _required("created_us", BigInteger)]


def _limit() -> list[Column[Any]]:
    return [
        Column("name", String(LABEL_LENGTH)),
        _required("budget_bytes", BigInteger),
        _required("max_batch", BigInteger),
        _required("bound", String(16)),
        Column("eval_batch", BigInteger),
        _required("peak_bytes", BigInteger),
        *(_required(name, BigInteger) for name in BREAKDOWN_COLUMNS.values()),
        _required("message", Text),
    ]


environments = Table(
    f"{PREFIX}environments",
    metadata,
    Column("id", String(64), primary_key=True),  # Environment.key
    _required("kind", String(16)),
    _required("device", String(LABEL_LENGTH)),
    _required("capacity_bytes", BigInteger),
    _required("settings", Text),  # a JSON object
)

# The earliest description stays. A model's names are in `answers` and `results`.
models = Table(
    f"{PREFIX}models",
    metadata,
    *_model(primary_key=True),
    Column("name", String(LABEL_LENGTH)),
    _required("model_class", String(LABEL_LENGTH)),
    _required("parameter_count", BigInteger),
    _required("optimizer", String(LABEL_LENGTH)),
    Column("autocast", String(LABEL_LENGTH)),
    _required("sample_shapes", Text),
    _required("created_us", BigInteger),
)

# The latest curve stays.
curves = Table(
    f"{PREFIX}curves",
    metadata,
    *_model(primary_key=True),
    Column("mode", String(16), primary_key=True),
    Column("variant", String(LABEL_LENGTH), primary_key=True),
    *_provenance(),
    _required("curve", Text),  # as curve_format.py writes it
)

# `id` digests what was tried and by whom, so a node's rows can be forgotten alone. A repeat keeps the
# maximum of each measurement. Every late OOM has a row of its own, and only those name a study and a trial.
observations = Table(
    f"{PREFIX}observations",
    metadata,
    *_model(primary_key=True),
    Column("id", String(32), primary_key=True),
    _required("mode", String(16)),
    _required("variant", String(LABEL_LENGTH)),
    _required("batch_size", BigInteger),
    _required("digest", String(LABEL_LENGTH)),
    _required("exact", Boolean),
    _required("outcome", String(16)),
    _required("allowed_bytes", BigInteger),
    _required("peak_bytes", BigInteger),
    _required("tensor_bytes", BigInteger),
    _required("seconds", Double),
    _required("message", Text),
    Column("study", String(LABEL_LENGTH)),
    Column("trial", BigInteger),
    *_provenance(),
    Index(f"{PREFIX}observations_outcome", "outcome"),
)

# One row for each answer given, under a random id. A row never changes.
answers = Table(
    f"{PREFIX}answers",
    metadata,
    Column("id", String(32), primary_key=True),
    _required("result_id", String(32)),
    *_model(primary_key=False),
    *_limit(),
    _required("hit", Boolean),
    _required("attempts", Text),  # a JSON array
    _required("seconds", Double),
    Column("study", String(LABEL_LENGTH)),
    Column("trial", BigInteger),
    _required("params", Text),  # a JSON object
    *_provenance(),
    Index(f"{PREFIX}answers_model", "signature", "environment"),
    Index(f"{PREFIX}answers_result_id", "result_id"),
    *(
        Index(f"{PREFIX}answers_{name}", name, "result_id")
        for name in ("study", "host", "username", "version", "created_us")
    ),
)

# `answers.params`, a row to a parameter, for filters. `value` is a string as it is and anything else as
# JSON; `number` is set for numbers, so that 0.001 finds 1e-3.
parameters = Table(
    f"{PREFIX}parameters",
    metadata,
    Column("answer_id", String(32), primary_key=True),
    Column("name", String(LABEL_LENGTH), primary_key=True),
    _required("result_id", String(32)),
    _required("value", String(LABEL_LENGTH)),
    Column("number", Double),
    Index(f"{PREFIX}parameters_value", "name", "value", "result_id"),
    Index(f"{PREFIX}parameters_number", "name", "number", "result_id"),
)

# The most informative answer for each signature, environment, name and budget; `id` digests those four.
# `late_oom_batch` is a size that was called safe, ran out of memory, and so belies an answer of this row.
# Until the next probe, `max_batch` is then the largest measured size that still stands, or 0.
results = Table(
    f"{PREFIX}results",
    metadata,
    Column("id", String(32), primary_key=True),
    _required("answer_id", String(32)),
    *_model(primary_key=False),
    *_limit(),
    Column("late_oom_batch", BigInteger),
    _required("created_us", BigInteger),
    Index(f"{PREFIX}results_model", "signature", "environment"),
    *(Index(f"{PREFIX}results_{name}", name, "created_us") for name in ("name", "environment")),
    *(Index(f"{PREFIX}results_{name}", name) for name in ("created_us", "max_batch", "peak_bytes")),
)


def _check() -> list[Column[Any]]:
    """A check that got no answer, as on a busy GPU, has no signature, sizes or bytes."""
    return [
        _required("outcome", String(16)),
        _required("message", Text),
        Column("signature", String(128)),
        *(Column(name, String(LABEL_LENGTH)) for name in ("name", "device")),
        *(Column(name, BigInteger) for name in ("asked_batch", "batch_size", "micro_batch_size")),
        *(Column(f"{name}_bytes", BigInteger) for name in ("asked", "peak", "budget")),
    ]


# One row for each trial, in its latest state, with the check that decided its outcome. `id` is its study's,
# since a study's name can be used again. `created_us` is its latest write, and `first_us` its first.
trials = Table(
    f"{PREFIX}trials",
    metadata,
    Column("study", String(LABEL_LENGTH), primary_key=True),
    Column("trial", BigInteger, primary_key=True),
    Column("id", String(32), primary_key=True),
    _required("params", Text),  # a JSON object
    *_check(),
    Column("trained_bytes", BigInteger),
    Column("retry_of", BigInteger),
    *_provenance(),
    Column("checks", Text),  # a JSON array of objects with CHECK_COLUMNS
    Column("state", String(16)),
    Column("error", Text),
    Column("first_us", BigInteger),
    Column("ended_us", BigInteger),
    Index(f"{PREFIX}trials_outcome", "outcome", "signature"),
)
CHECK_COLUMNS = {
    column.name: column
    for column in (
        *_check(),
        Column("gpu", String(LABEL_LENGTH)),
        Column("reserved_bytes", BigInteger),
        Column("waited_seconds", Double),
        *(_required(f"{name}_us", BigInteger) for name in ("began", "answered")),
    )
}

# Who is probing what. `expires_ms` is by the database's clock. Rows stay after release, and are no data.
leases = Table(
    f"{PREFIX}leases",
    metadata,
    *_model(primary_key=True),
    _required("token", String(32)),
    _required("expires_ms", BigInteger),
)
