"""The first tables. Released: never edit this file, add a revision."""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations

revision = "0001"
down_revision = None

_MODEL = "signature:128 environment:64"
_LIMIT = (
    "name:255? budget_bytes:int max_batch:int bound:16 eval_batch:int? peak_bytes:int weights_bytes:int "
    "gradients_bytes:int optimizer_bytes:int activations_bytes:int other_bytes:int message:text"
)
_PROVENANCE = "host:255 username:255 version:255 created_us:int"

# For each table: the primary key, then the other columns. A number is a string's length; `?` allows NULL.
_TABLES = {
    "environments": ("id:64", "kind:16 device:255 capacity_bytes:int settings:text"),
    "models": (
        _MODEL,
        "name:255? model_class:255 parameter_count:int optimizer:255 autocast:255? sample_shapes:text "
        "created_us:int",
    ),
    "curves": (f"{_MODEL} mode:16 variant:255", f"{_PROVENANCE} curve:text"),
    "observations": (
        f"{_MODEL} id:32",
        "mode:16 variant:255 batch_size:int digest:255 exact:bool outcome:16 allowed_bytes:int "
        f"peak_bytes:int tensor_bytes:int seconds:float message:text study:255? trial:int? {_PROVENANCE}",
    ),
    "answers": (
        "id:32",
        f"result_id:32 {_MODEL} {_LIMIT} hit:bool attempts:text seconds:float study:255? trial:int? "
        f"params:text {_PROVENANCE}",
    ),
    "parameters": ("answer_id:32 name:255", "result_id:32 value:255 number:float?"),
    "results": ("id:32", f"answer_id:32 {_MODEL} {_LIMIT} late_oom_batch:int? created_us:int"),
    "leases": (_MODEL, "token:32 expires_ms:int"),
}

_INDEXES = {
    "observations": {"outcome": "outcome"},
    "answers": {
        "model": "signature environment",
        "result_id": "result_id",
        "study": "study result_id",
        "host": "host result_id",
        "username": "username result_id",
        "version": "version result_id",
        "created_us": "created_us result_id",
    },
    "parameters": {"value": "name value result_id", "number": "name number result_id"},
    "results": {
        "model": "signature environment",
        "name": "name created_us",
        "environment": "environment created_us",
        "created_us": "created_us",
        "max_batch": "max_batch",
        "peak_bytes": "peak_bytes",
    },
}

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
    dialect = connection.dialect.name
    options: dict[str, Any] = {}
    if dialect == "mysql":
        options = {"mysql_engine": "InnoDB", "mysql_charset": "utf8mb4", "mysql_collate": "utf8mb4_bin"}
    for name, (key, rest) in _TABLES.items():
        columns = [_column(spec, dialect, spec in key.split()) for spec in f"{key} {rest}".split()]
        table = sa.Table(f"hpo_batch_{name}", sa.MetaData(), *columns, **options)
        # MySQL commits each statement, so a killed migration leaves some of these behind.
        table.create(connection, checkfirst=True)
        for label, parts in _INDEXES.get(name, {}).items():
            index = sa.Index(f"{table.name}_{label}", *(table.c[part] for part in parts.split()))
            index.create(connection, checkfirst=True)
    op.execute(_VIEW.format(**_VIEW_PARTS[dialect]))


def _column(spec: str, dialect: str, is_key: bool) -> sa.Column[Any]:
    name, kind = spec.removesuffix("?").split(":")
    types: dict[str, Any] = {
        "int": sa.BigInteger(),
        "float": sa.Double(),
        "bool": sa.Boolean(),
        "text": sa.Text(2**29 if dialect == "mysql" else None),  # MySQL makes that a LONGTEXT
    }
    # Strings compare and sort by their bytes on every database.
    column_type = types.get(kind) or sa.String(int(kind), "C" if dialect == "postgresql" else None)
    return sa.Column(name, column_type, primary_key=is_key, nullable=spec.endswith("?"))
