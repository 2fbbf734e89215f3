import sqlalchemy as sa

from hpo_batch.store import migrations, schema
from hpo_batch.store.database import Database


def test_the_migrations_make_the_tables_that_the_code_expects(store_url):
    with Database(store_url).writing() as connection:
        inspector = sa.inspect(connection)
        assert set(inspector.get_table_names()) == {*schema.metadata.tables, schema.VERSION_TABLE}
        for name, table in schema.metadata.tables.items():
            columns = inspector.get_columns(name)
            assert {c["name"]: c["nullable"] for c in columns} == {c.name: c.nullable for c in table.c}
            assert inspector.get_pk_constraint(name)["constrained_columns"] == table.primary_key.c.keys()
            indexes = {index["name"]: index["column_names"] for index in inspector.get_indexes(name)}
            assert indexes == {index.name: index.columns.keys() for index in table.indexes}
        assert connection.scalar(sa.text(f"SELECT count(*) FROM {schema.VIEW}")) == 0


def test_the_known_revisions_are_those_of_the_scripts():
    shipped = [script.revision for script in migrations.scripts().walk_revisions()]
    assert shipped[::-1] == list(schema.REVISIONS)
