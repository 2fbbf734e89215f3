"""Throwaway PostgreSQL, MariaDB and MySQL servers on loopback, and fixtures for a fresh database on each."""

import glob
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import sqlalchemy as sa
import tenacity

from hpo_batch.store import engines
from hpo_batch.units import GIB


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _memory_folder():
    """Each test makes a database of hundreds of files, which a busy disk is slow to write and remove."""
    folder = "/dev/shm"
    return folder if os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > 6 * GIB else None


class Server:
    """A server with a folder, a port and a password of its own."""

    advice = ""

    def __init__(self):
        # Not under pytest's folder, which only its owner may enter: neither server runs as root.
        self.folder = Path(tempfile.mkdtemp(prefix="hpo-batch-test-", dir=_memory_folder()))
        self.port = free_port()
        self.password = secrets.token_hex(12)
        self.process = None
        self._as_user = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    @classmethod
    def program(cls, name):
        return shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), *cls.folders]))

    def url(self, database, user="lab", password=None):
        return f"{self.scheme}://{user}:{password or self.password}@127.0.0.1:{self.port}/{database}"

    def execute(self, *statements, database=None):
        """Run statements as the administrator."""
        url = sa.make_url(self.url(database or self.first_database)).set(drivername=self.driver)
        with sa.create_engine(
            url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool
        ).connect() as connection:
            for statement in statements:
                connection.execute(sa.text(statement))

    def new_database(self):
        name = f"test_{secrets.token_hex(6)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        self.process = self._launch(self.command())
        for attempt in tenacity.Retrying(
            stop=tenacity.stop_after_delay(90), wait=tenacity.wait_fixed(0.05), reraise=True
        ):
            if self.process.poll() is not None:
                raise RuntimeError((self.folder / "log").read_text())
            with attempt:
                self.execute("SELECT 1")

    def stop(self):
        """Stop with no orderly shutdown, as in a crash."""
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait()
            self.process = None

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def _launch(self, command):
        with open(self.folder / "log", "a") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder, **self._as_user)

    def _run(self, command):
        if self._launch(command).wait():
            raise RuntimeError((self.folder / "log").read_text())


class PostgreSQL(Server):
    scheme, driver, first_database = "postgresql", "postgresql+psycopg", "postgres"
    programs, folders = ("initdb", "postgres"), sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
    stop_signal = signal.SIGQUIT

    def install(self):
        (self.folder / "password").write_text(self.password)
        options = "-D data -U lab -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
        self._run([self.program("initdb"), *options.split()])

    def command(self):
        options = f"-D data -h 127.0.0.1 -p {self.port} -F -N 200 -c unix_socket_directories="
        return [self.program("postgres"), *options.split()]


class MariaDB(Server):
    scheme, driver, first_database = "mysql", "mysql+pymysql", "mysql"
    programs, folders = ("mariadb-install-db", "mariadbd"), ("/usr/sbin",)
    stop_signal = signal.SIGKILL

    def _options(self):
        small = "--innodb-log-file-size=16M --innodb-flush-log-at-trx-commit=2 --innodb-flush-method=nosync"
        return ["--no-defaults", f"--datadir={self.folder}/data", f"--tmpdir={self.folder}", *small.split()]

    def _write_login(self):
        (self.folder / "init.sql").write_text(
            f"CREATE USER IF NOT EXISTS lab@'127.0.0.1' IDENTIFIED BY '{self.password}';\n"
            "GRANT ALL ON *.* TO lab@'127.0.0.1' WITH GRANT OPTION;\n"
        )

    def install(self):
        self._write_login()
        self._run([self.program("mariadb-install-db"), *self._options(), "--skip-test-db"])

    def command(self):
        network = f"--bind-address=127.0.0.1 --port={self.port} --skip-name-resolve --max-connections=200"
        files = [f"--socket={self.folder}/socket", f"--init-file={self.folder}/init.sql"]
        return [self.program(self.programs[-1]), *self._options(), *network.split(), *files]


class MySQL(MariaDB):
    """MySQL itself, from the folder ``$HPO_BATCH_TEST_MYSQL``: on the path, ``mysqld`` is often MariaDB's."""

    programs, advice = ("mysqld",), ". Set HPO_BATCH_TEST_MYSQL to its folder"

    @classmethod
    def program(cls, name):
        return shutil.which(name, path=os.environ.get("HPO_BATCH_TEST_MYSQL", ""))

    def _options(self):
        small = "--mysqlx=OFF --skip-log-bin --performance-schema=OFF --innodb-redo-log-capacity=16M"
        return [*(option for option in super()._options() if "log-file-size" not in option), *small.split()]

    def install(self):
        self._write_login()
        self._run([self.program("mysqld"), *self._options(), "--initialize-insecure"])


@contextmanager
def running(kind):
    """A started server of this class, which is removed afterwards."""
    server = kind()
    try:
        server.install()
        server.start()
        yield server
    finally:
        engines.dispose()
        server.stop()
        shutil.rmtree(server.folder, ignore_errors=True)


def _serve(kind):
    if not all(map(kind.program, kind.programs)):
        leave = pytest.fail if os.environ.get("CI") else pytest.skip
        leave(f"{kind.__name__} is left out: {' and '.join(kind.programs)} not found{kind.advice}")
    with running(kind) as server:
        yield server


@pytest.fixture(scope="session")
def postgresql_server():
    yield from _serve(PostgreSQL)


@pytest.fixture(scope="session")
def mariadb_server():
    yield from _serve(MariaDB)


@pytest.fixture(scope="session")
def mysql_server():
    yield from _serve(MySQL)


@pytest.fixture(params=["postgresql", "mariadb", "mysql"])
def server(request):
    """Each server in turn."""
    yield request.getfixturevalue(f"{request.param}_server")
    engines.dispose()


@pytest.fixture
def postgresql_url(postgresql_server):
    """A fresh, empty PostgreSQL database."""
    yield postgresql_server.new_database()
    engines.dispose()


@pytest.fixture(params=["sqlite", "postgresql", "mariadb", "mysql"])
def store_url(request, tmp_path):
    """A fresh, empty database of each kind in turn."""
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path / 'store.db'}"
    else:
        yield request.getfixturevalue(f"{request.param}_server").new_database()
        engines.dispose()
