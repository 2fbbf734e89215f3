"""Each of a trial's checks, and how the trial ended. Once released, never change what this makes.

They are columns and no new table, since a login that has grants for each table can use a new column at once.
"""

import re

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.exc import DBAPIError

from hpo_batch.errors import tolerating

revision = "0003"
down_revision = "0002"

_TEXT = sa.Text().with_variant(sa.Text(2**29), "mysql")  # MySQL makes that a LONGTEXT
_MYSQL_GRANTS = """
SELECT grantee, privilege_type FROM information_schema.table_privileges
WHERE table_schema = DATABASE() AND table_name = :name
"""


def upgrade(op: Operations) -> None:
    connection = op.get_bind()
    if connection.dialect.name == "mysql":
        _share_trials_table(connection)
    # MySQL commits each statement, so a killed migration leaves some of these behind.
    present = {column["name"] for column in sa.inspect(connection).get_columns("hpo_batch_trials")}
    added = {"checks": _TEXT, "state": sa.String(16), "error": _TEXT}
    for name, kind in (added | dict.fromkeys(("first_us", "ended_us"), sa.BigInteger)).items():
        if name not in present:
            op.add_column("hpo_batch_trials", sa.Column(name, kind))
    op.execute("UPDATE hpo_batch_trials SET first_us = created_us WHERE first_us IS NULL")
    trials = sa.Table("hpo_batch_trials", sa.MetaData(), sa.Column("outcome"), sa.Column("signature"))
    sa.Index("hpo_batch_trials_outcome", *trials.c).create(connection, checkfirst=True)


def _share_trials_table(connection: sa.Connection) -> None:
    """Give each login on the trials what it has on the answers, as revision 0002 did on PostgreSQL."""
    query = sa.text(_MYSQL_GRANTS)
    served = set(connection.scalars(query, {"name": "hpo_batch_trials"}))
    for grantee, privilege in connection.execute(query, {"name": "hpo_batch_answers"}).all():
        if grantee not in served and (login := re.fullmatch(r"'(.*)'@'(.*)'", grantee, re.DOTALL)):
            # One of MariaDB's roles has no host.
            grant = f"GRANT {privilege} ON hpo_batch_trials TO :user{'@:host' if login[2] else ''}"
            # If we may not grant, that login is told which statement to ask its administrator for.
            with tolerating(DBAPIError, doing="granting the use of the trials table"):
                connection.execute(sa.text(grant), {"user": login[1], "host": login[2]})
