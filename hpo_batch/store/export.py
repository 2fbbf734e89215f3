"""Copies a store to JSON Lines and merges such files into one. Each happens whole or not at all."""

import io
import os
import pickle
import tempfile
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import tenacity
from sqlalchemy import Connection, func, select

from hpo_batch.errors import StoreError, UsageError
from hpo_batch.store import jsonl, results, schema, upsert
from hpo_batch.store.database import Conflict, Database, NoStore
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.results import Model

File = str | os.PathLike[str] | IO[Any]

_ROWS_AT_ONCE = 500
_CURVES_AT_ONCE = 20  # one can be megabytes


def export(database: Database, destination: File) -> AttrDict:
    """Write every row in the order of its key, so that equal stores give equal files."""
    counts = AttrDict(dict.fromkeys(jsonl.TABLES, 0))
    with database.reading() as connection, _written_whole(destination, database) as stream:
        if database.backend != "sqlite":
            # One snapshot, or a busy store gives answers whose model is not in the file.
            connection.rollback()
            connection.execution_options(isolation_level="REPEATABLE READ")
        for name, table in jsonl.TABLES.items():
            query = select(table).order_by(*table.primary_key).execution_options(yield_per=_at_once(name))
            with connection.execute(query) as rows:
                fields = list(rows.keys())
                for row in rows:
                    stream.write(jsonl.write_line(name, dict(zip(fields, row, strict=True))))
                    counts[name] += 1
    return counts


def import_(database: Database, sources: Sequence[File]) -> AttrDict:
    """Check every line before the store is touched, and then merge them all in one transaction."""
    if not sources:
        raise UsageError("There is nothing to import. Give a file that `hpo-batch export` wrote.")
    try:
        with tempfile.TemporaryFile() as scratch:
            staged = _Staged(scratch)
            for source in sources:
                with _opened(source) as (stream, label):
                    staged.read(stream, label)
            staged.require_owners(database)
            return AttrDict(rows=staged.counts.total(), new=_merge(database, staged) if staged.counts else 0)
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise StoreError(f"Cannot import: {error.strerror or error}{where}. Nothing was imported.") from None


class _Staged:
    """Checked rows, which wait in a private file so that a pipe can be read and memory stays small."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self.counts: Counter[str] = Counter()
        self.first_use: dict[Model, tuple[str, int]] = {}
        self._scratch = scratch
        self._offsets: dict[str, list[int]] = defaultdict(list)
        self._environments: set[str] = set()
        self._models: set[Model] = set()

    def read(self, stream: IO[str], source: str) -> None:
        waiting: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for number, name, row in jsonl.read_lines(stream, source):
            if name == "environments":
                self._environments.add(row["id"])
            else:
                self.first_use.setdefault((row["signature"], row["environment"]), (source, number))
            if name == "models":
                self._models.add((row["signature"], row["environment"]))
            self.counts[name] += 1
            waiting[name].append(row)
            if len(waiting[name]) == _at_once(name):
                self._keep(name, waiting.pop(name))
        for name, rows in waiting.items():
            self._keep(name, rows)

    def require_owners(self, database: Database) -> None:
        """A row whose model or environment is nowhere would be stored, and then never be found."""
        for model, (source, number) in self.first_use.items():
            for what, is_here, conditions in (
                ("environment", model[1] in self._environments, [schema.environments.c.id == model[1]]),
                ("model", model in self._models, None),
            ):
                if not is_here and not _is_stored(
                    database, conditions or results.is_model(schema.models, model)
                ):
                    reason = f"its {what} is neither in the files nor in the store, so a line is missing"
                    raise jsonl.BadLine(source, number, reason)

    def batches(self, name: str) -> Iterator[list[dict[str, Any]]]:
        for offset in self._offsets[name]:
            self._scratch.seek(offset)
            yield pickle.load(self._scratch)

    def _keep(self, name: str, rows: list[dict[str, Any]]) -> None:
        self._offsets[name].append(self._scratch.tell())
        pickle.dump(rows, self._scratch)


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(Conflict),
    stop=tenacity.stop_after_attempt(5),
    wait=tenacity.wait_random(0, 1),
    reraise=True,
)
def _merge(database: Database, staged: _Staged) -> int:
    with database.writing() as connection:
        before = _row_count(connection)
        for name, table in jsonl.TABLES.items():
            for rows in staged.batches(name):
                upsert.merge(connection, table, rows)
        results.rebuild(connection, staged.first_use)
        # On a server, others may write meanwhile.
        return min(max(_row_count(connection) - before, 0), staged.counts.total())


def _row_count(connection: Connection) -> int:
    return sum(
        connection.scalar(select(func.count()).select_from(table)) or 0 for table in upsert.DATA_TABLES
    )


def _is_stored(database: Database, conditions: Sequence[Any]) -> bool:
    try:
        with database.reading() as connection:
            return connection.scalar(select(1).where(*conditions)) is not None
    except NoStore:
        return False


def _at_once(name: str) -> int:
    return _CURVES_AT_ONCE if name == "curves" else _ROWS_AT_ONCE


@contextmanager
def _opened(source: File) -> Iterator[tuple[IO[str], str]]:
    if isinstance(source, str | os.PathLike):
        with open(Path(source).expanduser(), "rb") as file:
            yield jsonl.decoded(file), os.fspath(source)
    elif isinstance(source, io.BufferedIOBase | io.RawIOBase):
        stream = jsonl.decoded(io.BufferedReader(source))  # type: ignore[type-var]
        try:
            yield stream, "the input"
        finally:
            stream.detach().detach()  # type: ignore[attr-defined]  # the caller's stream stays open
    elif hasattr(source, "readline"):
        yield source, "the input"
    else:
        raise UsageError(f"An import reads paths or open files, not a {type(source).__name__}.")


@contextmanager
def _written_whole(destination: File, database: Database) -> Iterator[IO[str]]:
    """A file takes its name only once it is complete, so a failure leaves the last export as it was."""
    if not isinstance(destination, str | os.PathLike):
        if isinstance(destination, io.BufferedIOBase | io.RawIOBase) or not hasattr(destination, "write"):
            raise UsageError("An export goes to a path or to a file that is open for text.")
        yield destination
        return
    path = Path(destination).expanduser()
    try:
        if database.path and path.exists() and path.samefile(database.path):
            raise UsageError(f"{path} is the store itself. Export to another file, such as store.jsonl.")
        if _is_database(path):
            raise UsageError(
                f"{path} is a database, and an export would replace it. "
                f"To export from it, run `hpo-batch export store.jsonl --store {path}`."
            )
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            with open(path, "w", encoding="ascii", newline="\n") as stream:
                yield stream
        else:
            with _replacing(path.resolve()) as stream:
                yield stream
    except OSError as error:
        raise StoreError(f"Cannot export to {path}: {error.strerror or error}.") from None


def _is_database(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(jsonl.SQLITE_HEADER)) == jsonl.SQLITE_HEADER.encode()


@contextmanager
def _replacing(path: Path) -> Iterator[IO[str]]:
    partial = path.with_name(f".hpo-batch-{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "x", encoding="ascii", newline="\n") as stream:
            if path.exists():
                partial.chmod(path.stat().st_mode)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
