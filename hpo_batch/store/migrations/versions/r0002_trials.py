"""A row for each trial. Released: never change what this makes, add a revision."""

import sqlalchemy as sa
from alembic.operations import Operations

revision = "0002"
down_revision = "0001"

_TEXT = sa.Text().with_variant(sa.Text(2**29), "mysql")  # MySQL makes that a LONGTEXT
_LOGINS_OF_ANSWERS = """
SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE CAST(CAST(grantee AS regrole) AS text) END
FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
WHERE oid = CAST('hpo_batch_answers' AS regclass)
"""


def upgrade(op: Operations) -> None:
    connection = op.get_bind()
    if sa.inspect(connection).has_table("hpo_batch_trials"):
        return  # release 0.2.0 made the table, and left the store's revision at 0001
    # One statement, so that on MySQL too the table is whole or absent. Its key is its only index.
    op.create_table(
        "hpo_batch_trials",
        sa.Column("study", _string(255), primary_key=True),
        sa.Column("trial", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("id", _string(32), primary_key=True),
        sa.Column("params", _TEXT, nullable=False),
        sa.Column("outcome", _string(16), nullable=False),
        sa.Column("message", _TEXT, nullable=False),
        sa.Column("signature", _string(128)),
        *(sa.Column(name, _string(255)) for name in ("name", "device")),
        *(sa.Column(name, sa.BigInteger) for name in ("asked_batch", "batch_size", "micro_batch_size")),
        *(sa.Column(f"{name}_bytes", sa.BigInteger) for name in ("asked", "peak", "trained", "budget")),
        sa.Column("retry_of", sa.BigInteger),
        *(sa.Column(name, _string(255), nullable=False) for name in ("host", "username", "version")),
        sa.Column("created_us", sa.BigInteger, nullable=False),
        mysql_engine="InnoDB",
        mysql_charset="utf8mb4",
        mysql_collate="utf8mb4_bin",
    )
    if connection.dialect.name == "postgresql":
        # A new table is closed to all but its owner, such as the dashboard's read-only login.
        for privilege, login in connection.execute(sa.text(_LOGINS_OF_ANSWERS)).all():
            op.execute(sa.DDL(f"GRANT {privilege} ON hpo_batch_trials TO {login.replace('%', '%%')}"))


def _string(length: int) -> sa.String:
    return sa.String(length).with_variant(sa.String(length, collation="C"), "postgresql")
