import logging
import pickle
import traceback
from pathlib import Path

import pytest
import sqlalchemy as sa

from hpo_batch.errors import StoreError, UsageError
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.database import Database
from hpo_batch.store.url import Address
from tests.store.reports import A100, SIGNATURE, report
from tests.store.troubles import dead_server


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("postgres://u:pw@db/lab", ("postgresql+psycopg", "u", "pw", "db", None, "lab")),
        (" PostgreSQL://u@db:6432/lab\n", ("postgresql+psycopg", "u", None, "db", 6432, "lab")),
        ("postgresql+psycopg2://db/lab", ("postgresql+psycopg2", None, None, "db", None, "lab")),
        ('"postgres://u:$HOME@db/lab"', ("postgresql+psycopg", "u", "$HOME", "db", None, "lab")),
        ("postgresql:///lab", ("postgresql+psycopg", None, None, None, None, "lab")),
        ("mysql://u:p@s/s?#:%z@[::1]:3307/lab", ("mysql+pymysql", "u", "p@s/s?#:%z", "::1", 3307, "lab")),
        ("mariadb+pymysql://u:p%40%25@db/lab", ("mysql+pymysql", "u", "p@%", "db", None, "lab")),
        ("postgres://db:1/lab?user=u&password=a@b+c", ("postgresql+psycopg", None, "a@b+c", "db", 1, "lab")),
    ],
)
def test_server_urls_as_people_type_them(typed, expected):
    assert Address.parse(typed).url[:6] == expected


def test_files_are_fixed_when_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LAB_URL", "sqlite:///a.db")
    typed = [
        "a.db",
        Path("a.db"),
        "~/a.db",
        "sqlite:///a.db",
        f"sqlite:///{tmp_path}/a.db",
        "sqlite:///~/a.db",
        "$HOME/a.db",
        "sqlite:///${HOME}/a.db",
        f" {tmp_path}/a.db\r",
        f'"{tmp_path}/a.db"',
        "'sqlite:///a.db'",
        "$LAB_URL",
    ]
    assert {Address.parse(location) for location in typed} == {Address.parse(tmp_path / "a.db")}


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("$NO_SUCH_FOLDER/lab.db", r"\$NO_SUCH_FOLDER, which is not set"),
        ("~no-such-user/lab.db", "no home folder"),
        ("C:\\lab\\lab.db", "Windows"),
        ("sqlite:///C:/lab/lab.db", "Windows"),
        ("stores\\lab.db", "Windows"),
        ("db.example.org:5432/lab", "scheme"),
        ("db.example.org/lab", "scheme"),
        ("db.example.org/lab?sslmode=require", "scheme"),
        ("db-1:5432,db-2:5432/lab", "scheme"),
        ("lab@db/lab", "scheme"),
        ("lab@db:5432/lab", "scheme"),
        ("file:lab.db", "scheme"),
        ("localhost/lab", "scheme"),
        ("node-1:/data/lab.db", "scheme"),
        ("host=db dbname=lab user=lab", "scheme"),
    ],
)
def test_what_would_become_a_stray_file_is_refused(typed, cause):
    with pytest.raises(UsageError, match=cause):
        Address.parse(typed)


@pytest.mark.parametrize(
    "typed", ["run-12:30.db", "lab.v1.2/store.db", "./localhost/lab", "lr=0.1/a.db", "5$.db"]
)
def test_a_name_that_only_resembles_those_is_a_file(typed):
    assert Address.parse(typed).path == Path(typed).absolute()


def test_odd_file_names_are_taken_literally(tmp_path):
    path = tmp_path / "50%20 of $HOME a@b?mode=ro#é.db"
    ProbeCache(path).save(report())
    assert [file for file in tmp_path.iterdir() if file.is_file()] == [path]


def test_the_default_is_the_variable_and_then_the_cache_folder(tmp_path, monkeypatch):
    assert Database().path == tmp_path / "default-store.db"
    monkeypatch.setenv("HPO_BATCH_STORE", "")
    assert Database().path == tmp_path / "cache" / "hpo-batch" / "store.db"
    monkeypatch.setenv("HPO_BATCH_STORE", "redis://db")
    with pytest.raises(UsageError, match=r"\$HPO_BATCH_STORE.*redis"):
        Database()


@pytest.mark.parametrize("typed", ["~/cache", '"$HOME/cache"'])
def test_the_cache_folder_is_read_as_a_shell_would(typed, tmp_path, monkeypatch):
    monkeypatch.delenv("HPO_BATCH_STORE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", typed)
    assert Database().path == tmp_path / "cache" / "hpo-batch" / "store.db"
    monkeypatch.setenv("XDG_CACHE_HOME", "$NO_SUCH_FOLDER/cache")
    with pytest.raises(UsageError, match=r"XDG_CACHE_HOME uses \$NO_SUCH_FOLDER"):
        Database()


@pytest.mark.parametrize(
    "typed",
    [
        "postgresql://lab:hunter2/lab",
        "postgresql://lab:hunter2@db:port/lab",
        "postgresql://lab:hunter2@db:99999/lab",
        "postgresql:/lab:hunter2@db/lab",
        "postgresql//lab:hunter2@db/lab",
        "postgress://lab:hunter2@db/lab",
        "postgresql+asyncpg://lab:hunter2@db/lab",
        "://lab:hunter2@db/lab",
        "lab:hunter2@db/lab",
        "host=db password=hunter2",
        "mysql://lab:hunter2@db",
        "mysql://lab:hunter2@a,b/lab",
        "mysql://lab:hunter2@db/lab?ssl-mode=VERIFY_CA",
        "mysql://lab:hunter2@db/lab?ssl-mode=on",
        "postgresql://",
        "sqlite://a.db",
        "sqlite:///:memory:",
        "",
        "a\0b",
        b"postgresql://lab:hunter2@db/lab",
        12,
    ],
)
def test_a_malformed_url_is_an_error_at_once_and_is_not_quoted(typed):
    with pytest.raises(UsageError) as caught:
        ProbeCache(typed)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is caught.value.__cause__ is None


@pytest.mark.parametrize("form", ["{user}:{password}@{place}", "{user}@{place}?password={password}"])
def test_no_password_shows_whether_it_is_right_or_wrong(server, form, caplog, tmp_path):
    url, password = sa.make_url(server.new_database()), "Zq7%x@Kw3/Jv5"
    user = f"u{url.database}"
    if server.scheme == "postgresql":
        server.execute(f"CREATE ROLE {user} LOGIN SUPERUSER PASSWORD '{password}'")
    else:
        server.execute(
            f"CREATE USER {user} IDENTIFIED BY '{password}'", f"GRANT ALL ON {url.database}.* TO {user}"
        )
    place = f"{url.host}:{url.port}/{url.database}"
    right, wrong = (
        ProbeCache(f"{server.scheme}://" + form.format(user=user, password=given, place=place))
        for given in (password, password + "!")
    )
    for name in ("", "sqlalchemy", "alembic", "psycopg"):
        caplog.set_level(logging.DEBUG, name)

    with pytest.raises(StoreError, match=r"password|denied") as error, wrong.database.reading():
        pass
    with pytest.warns(UserWarning) as warned:
        wrong.save(report())
    assert pickle.loads(pickle.dumps(right)).lookup(SIGNATURE, A100) == report().learned

    shown = [caplog.text, *traceback.format_exception(error.value), *(str(w.message) for w in warned)]
    shown += [repr(vars(thing)) + repr(thing) + str(thing) for thing in (right, right.database)]
    shown += [str(path) for path in tmp_path.rglob("*")]
    assert not [piece for piece in ("Zq7", "Kw3", "Jv5") if piece in "".join(shown)]


def test_a_driver_that_echoes_a_password_is_masked():
    address = Address.parse("postgresql://lab:a b%2F@db/lab?sslpassword=no")
    assert address.mask("'a b/', a%20b%2F, no, not") == "'***', ***, ***, not"
    assert str(address) == "postgresql://lab:***@db/lab"


@pytest.mark.parametrize(
    "form",
    [
        "{0}:{1},{0}:{2}/{3}",
        "/{3}?host={0}:{1}&host={0}:{2}",
        "/{3}?host={0}&port={1}&host={0}&port={2}",
    ],
)
def test_postgresql_tries_each_host(postgresql_server, form):
    url = sa.make_url(postgresql_server.new_database())
    with dead_server("postgresql", is_silent=False) as refusing:
        place = form.format(url.host, Address.parse(refusing).url.port, url.port, url.database)
        with Database(f"postgresql://lab:{url.password}@{place}").writing() as connection:
            assert connection.scalar(sa.select(sa.func.current_database())) == url.database


def test_a_hyphenated_option_reaches_the_driver(server):
    url = Database(f"{server.new_database()}?connect-timeout=7").address.url
    assert url.query == {"connect_timeout": "7"}
    ProbeCache(url).save(report())
    assert ProbeCache(url).lookup(SIGNATURE, A100) == report().learned


@pytest.mark.parametrize(("mode", "is_encrypted"), [("REQUIRED", True), ("disabled", False)])
def test_the_ssl_mode_of_a_hosted_mysql(mysql_server, mode, is_encrypted):
    with Database(f"{mysql_server.new_database()}?ssl-mode={mode}").writing() as connection:
        assert bool(connection.execute(sa.text("SHOW STATUS LIKE 'Ssl_cipher'")).one()[1]) == is_encrypted


def test_mysql_verifies_the_server_as_its_ssl_mode_says(mysql_server):
    url = f"{mysql_server.new_database()}?ssl-ca={mysql_server.folder}/data/ca.pem&ssl-mode="
    with Database(url + "VERIFY_CA").writing() as connection:
        assert connection.execute(sa.text("SHOW STATUS LIKE 'Ssl_cipher'")).one()[1]
    # The certificate that the server makes for itself names no host.
    with pytest.raises(StoreError, match="mismatch"), Database(url + "VERIFY_IDENTITY").reading():
        pass
