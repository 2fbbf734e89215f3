"""The first tables. Released: never change what this makes, add a revision."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations

revision = "0001"
down_revision = None

_TEXT = sa.Text().with_variant(sa.Text(2**29), "mysql")  # MySQL makes that a LONGTEXT
_VIEW = """
{create} hpo_batch_limits AS
SELECT r.signature, r.name, e.kind, e.device, e.capacity_bytes, r.max_batch, r.bound, r.eval_batch,
       r.peak_bytes, r.budget_bytes, r.weights_bytes, r.gradients_bytes, r.optimizer_bytes,
       r.activations_bytes, r.other_bytes, r.late_oom_batch, r.message, m.model_class, m.parameter_count,
       m.optimizer, m.autocast, m.sample_shapes, a.study, a.trial, a.params, a.host, a.username, a.version,
       {time} AS created_at, r.environment, e.settings
FROM hpo_batch_results r
JOIN hpo_batch_environments e ON e.id = r.environment
JOIN hpo_batch_models m ON m.signature = r.signature AND m.environment = r.environment
JOIN hpo_batch_answers a ON a.id = r.answer_id
"""
_VIEW_PARTS = {
    "sqlite": {"create": "CREATE VIEW", "time": "datetime(r.created_us / 1000000, 'unixepoch')"},
    "postgresql": {"create": "CREATE VIEW", "time": "to_timestamp(r.created_us / 1000000)"},
    "mysql": {
        "create": "CREATE OR REPLACE SQL SECURITY INVOKER VIEW",
        "time": "TIMESTAMP('1970-01-01') + INTERVAL (r.created_us DIV 1000000) SECOND",
    },
}


def upgrade(op: Operations) -> None:
    connection = op.get_bind()
    # MySQL commits each statement, so a killed migration leaves some tables and indexes behind.
    options: dict[str, Any] = {"if_not_exists": True}
    options |= {"mysql_engine": "InnoDB", "mysql_charset": "utf8mb4", "mysql_collate": "utf8mb4_bin"}

    def index(table: sa.Table, label: str, *columns: str) -> None:
        # `op.create_index` would need IF NOT EXISTS, which MySQL lacks.
        created = sa.Index(f"{table.name}_{label}", *(table.c[name] for name in columns))
        created.create(connection, checkfirst=True)

    op.create_table(
        "hpo_batch_environments",
        sa.Column("id", _string(64), primary_key=True),
        sa.Column("kind", _string(16), nullable=False),
        sa.Column("device", _string(255), nullable=False),
        sa.Column("capacity_bytes", sa.BigInteger, nullable=False),
        sa.Column("settings", _TEXT, nullable=False),
        **options,
    )
    op.create_table(
        "hpo_batch_models",
        *_model(primary_key=True),
        sa.Column("name", _string(255)),
        sa.Column("model_class", _string(255), nullable=False),
        sa.Column("parameter_count", sa.BigInteger, nullable=False),
        sa.Column("optimizer", _string(255), nullable=False),
        sa.Column("autocast", _string(255)),
        sa.Column("sample_shapes", _TEXT, nullable=False),
        sa.Column("created_us", sa.BigInteger, nullable=False),
        **options,
    )
    op.create_table(
        "hpo_batch_curves",
        *_model(primary_key=True),
        sa.Column("mode", _string(16), primary_key=True),
        sa.Column("variant", _string(255), primary_key=True),
        *_provenance(),
        sa.Column("curve", _TEXT, nullable=False),
        **options,
    )
    observations = op.create_table(
        "hpo_batch_observations",
        *_model(primary_key=True),
        sa.Column("id", _string(32), primary_key=True),
        sa.Column("mode", _string(16), nullable=False),
        sa.Column("variant", _string(255), nullable=False),
        sa.Column("batch_size", sa.BigInteger, nullable=False),
        sa.Column("digest", _string(255), nullable=False),
        sa.Column("exact", sa.Boolean, nullable=False),
        sa.Column("outcome", _string(16), nullable=False),
        sa.Column("allowed_bytes", sa.BigInteger, nullable=False),
        sa.Column("peak_bytes", sa.BigInteger, nullable=False),
        sa.Column("tensor_bytes", sa.BigInteger, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("message", _TEXT, nullable=False),
        sa.Column("study", _string(255)),
        sa.Column("trial", sa.BigInteger),
        *_provenance(),
        **options,
    )
    answers = op.create_table(
        "hpo_batch_answers",
        sa.Column("id", _string(32), primary_key=True),
        sa.Column("result_id", _string(32), nullable=False),
        *_model(primary_key=False),
        *_limit(),
        sa.Column("hit", sa.Boolean, nullable=False),
        sa.Column("attempts", _TEXT, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("study", _string(255)),
        sa.Column("trial", sa.BigInteger),
        sa.Column("params", _TEXT, nullable=False),
        *_provenance(),
        **options,
    )
    parameters = op.create_table(
        "hpo_batch_parameters",
        sa.Column("answer_id", _string(32), primary_key=True),
        sa.Column("name", _string(255), primary_key=True),
        sa.Column("result_id", _string(32), nullable=False),
        sa.Column("value", _string(255), nullable=False),
        sa.Column("number", sa.Double),
        **options,
    )
    results = op.create_table(
        "hpo_batch_results",
        sa.Column("id", _string(32), primary_key=True),
        sa.Column("answer_id", _string(32), nullable=False),
        *_model(primary_key=False),
        *_limit(),
        sa.Column("late_oom_batch", sa.BigInteger),
        sa.Column("created_us", sa.BigInteger, nullable=False),
        **options,
    )
    op.create_table(
        "hpo_batch_leases",
        *_model(primary_key=True),
        sa.Column("token", _string(32), nullable=False),
        sa.Column("expires_ms", sa.BigInteger, nullable=False),
        **options,
    )

    index(observations, "outcome", "outcome")
    index(answers, "model", "signature", "environment")
    index(answers, "result_id", "result_id")
    for name in ("study", "host", "username", "version", "created_us"):
        index(answers, name, name, "result_id")
    for name in ("value", "number"):
        index(parameters, name, "name", name, "result_id")
    index(results, "model", "signature", "environment")
    for name in ("name", "environment"):
        index(results, name, name, "created_us")
    for name in ("created_us", "max_batch", "peak_bytes"):
        index(results, name, name)
    op.execute(_VIEW.format(**_VIEW_PARTS[connection.dialect.name]))


def _string(length: int) -> sa.String:
    """A string that compares and sorts by its bytes on every database."""
    return sa.String(length).with_variant(sa.String(length, collation="C"), "postgresql")


def _model(*, primary_key: bool) -> Iterator[sa.Column[Any]]:
    yield sa.Column("signature", _string(128), primary_key=primary_key, nullable=False)
    yield sa.Column("environment", _string(64), primary_key=primary_key, nullable=False)


def _provenance() -> Iterator[sa.Column[Any]]:
    for name in ("host", "username", "version"):
        yield sa.Column(name, _string(255), nullable=False)
    yield sa.Column("created_us", sa.BigInteger, nullable=False)


def _limit() -> Iterator[sa.Column[Any]]:
    yield sa.Column("name", _string(255))
    yield sa.Column("budget_bytes", sa.BigInteger, nullable=False)
    yield sa.Column("max_batch", sa.BigInteger, nullable=False)
    yield sa.Column("bound", _string(16), nullable=False)
    yield sa.Column("eval_batch", sa.BigInteger)
    for part in ("peak", "weights", "gradients", "optimizer", "activations", "other"):
        yield sa.Column(f"{part}_bytes", sa.BigInteger, nullable=False)
    yield sa.Column("message", _TEXT, nullable=False)
