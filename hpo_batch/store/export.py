"""Export to JSON Lines, and import from it. Each happens whole or not at all."""

import io
import json
import os
import pickle
import tempfile
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from sqlalchemy import Connection, FromClause, func, select

from hpo_batch.errors import StoreError, UsageError
from hpo_batch.paths import parse_path
from hpo_batch.store import jsonl, results, schema, upsert
from hpo_batch.store.database import Database, NoStore, require_migrated
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.stored_trials import stored_trials, why_trials_are_missing
from hpo_batch.store.results import Model, is_model
from hpo_batch.units import MIB

File = str | os.PathLike[str] | IO[Any]

_ROWS_AT_ONCE = 500
_CURVES_AT_ONCE = 20  # one can be megabytes
_TEXT_AT_ONCE = 4 * MIB
_SQLITE_HEADER = b"SQLite format 3"
_NOWHERE = "is neither in the files nor in the store, so a line is missing"


def export(database: Database, destination: File) -> AttrDict:
    """Write every row in the order of its key, so that equal stores give equal files."""
    counts = AttrDict(dict.fromkeys(jsonl.TABLES, 0))
    with database.reading() as connection, _written_whole(destination) as stream:
        if database.backend != "sqlite":
            # One snapshot, or a busy store gives answers whose model is not in the file.
            connection.rollback()
            connection.execution_options(isolation_level="REPEATABLE READ")
        tables = _tables_in(connection)
        if reason := why_trials_are_missing(connection):
            raise StoreError(f"Nothing was exported, since the file would not be whole. {reason}")
        for name, table in tables.items():
            at_once = _CURVES_AT_ONCE if name == "curves" else _ROWS_AT_ONCE
            key = [table.c[column.name] for column in jsonl.TABLES[name].primary_key]
            query = select(table).order_by(*key).execution_options(yield_per=at_once)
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
        with tempfile.TemporaryFile(buffering=0) as scratch:  # a buffer would fail again as it closes
            staged = _Staged(scratch)
            for source in sources:
                with _opened(source) as stream:
                    staged.read(stream, str(source) if isinstance(source, str | os.PathLike) else "the input")
            staged.require_owners(database)
            new = database.transact(lambda connection: _merge(connection, staged)) if staged.counts else 0
            return AttrDict(rows=staged.counts.total(), new=new)
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise StoreError(f"Cannot import: {error.strerror or error}{where}. Nothing was imported.") from None
    except MemoryError:
        raise StoreError("Cannot import: there is too little memory. Nothing was imported.") from None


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
        lengths: Counter[str] = Counter()
        for number, name, row in jsonl.read_lines(stream, source):
            if name == "environments":
                self._environments.add(row["id"])
            elif name != "trials":  # a trial's row stands alone
                self.first_use.setdefault((row["signature"], row["environment"]), (source, number))
            if name == "models":
                self._models.add((row["signature"], row["environment"]))
            self.counts[name] += 1
            waiting[name].append(row)
            lengths[name] += sum(len(value) for value in row.values() if isinstance(value, str))
            if len(waiting[name]) == _ROWS_AT_ONCE or lengths[name] > _TEXT_AT_ONCE:
                self._keep(name, waiting.pop(name))
                del lengths[name]
        for name, rows in waiting.items():
            self._keep(name, rows)

    def require_owners(self, database: Database) -> None:
        """Refuse a row whose model or environment is nowhere: it would be stored, and never found."""
        for model, (source, number) in self.first_use.items():
            is_environment = schema.environments.c.id == model[1]
            if model[1] not in self._environments and not _is_stored(database, is_environment):
                raise jsonl.bad_line(source, number, f"its environment {_NOWHERE}")
            if model not in self._models and not _is_stored(database, *is_model(schema.models, model)):
                raise jsonl.bad_line(source, number, f"its model {_NOWHERE}")

    def batches(self, name: str) -> Iterator[list[dict[str, Any]]]:
        for offset in self._offsets[name]:
            self._scratch.seek(offset)
            yield pickle.load(self._scratch)

    def _keep(self, name: str, rows: list[dict[str, Any]]) -> None:
        self._offsets[name].append(self._scratch.tell())
        pickled = memoryview(pickle.dumps(rows))
        try:
            while pickled:
                pickled = pickled[self._scratch.write(pickled) :]
        except OSError as error:
            raise StoreError(
                f"Cannot import: checked rows wait in {tempfile.gettempdir()}, which cannot take them "
                f"({error.strerror}). Make room there, or set TMPDIR. Nothing was imported."
            ) from None


def _merge(connection: Connection, staged: _Staged) -> int:
    if staged.counts["trials"]:
        require_migrated(connection)
    before = _row_count(connection)
    for name, table in jsonl.TABLES.items():
        for rows in staged.batches(name):
            upsert.merge(connection, table, rows)
    results.rebuild(connection, staged.first_use)
    # On a server, others may write meanwhile.
    return min(max(_row_count(connection) - before, 0), staged.counts.total())


def _row_count(connection: Connection) -> int:
    counts = (select(func.count()).select_from(table) for table in _tables_in(connection).values())
    return sum(connection.scalar(count) or 0 for count in counts)


def _tables_in(connection: Connection) -> dict[str, FromClause]:
    return {**jsonl.TABLES, "trials": stored_trials(connection)}


def _is_stored(database: Database, *conditions: Any) -> bool:
    try:
        with database.reading() as connection:
            return connection.scalar(select(1).where(*conditions)) is not None
    except NoStore:
        return False


@contextmanager
def _opened(source: File) -> Iterator[IO[str]]:
    if isinstance(source, str | os.PathLike):
        with open(parse_path(source), "rb") as file, _opened(file) as stream:
            yield stream
    elif isinstance(source, io.BufferedIOBase | io.RawIOBase):
        buffer = io.BufferedReader(source)  # type: ignore[type-var]
        # A bad byte becomes a lone surrogate, which is refused with its line's number.
        stream = io.TextIOWrapper(buffer, json.detect_encoding(buffer.peek(4)), errors="surrogateescape")
        try:
            yield stream
        finally:
            stream.detach().detach()  # the caller's stream stays open
    elif hasattr(source, "readline"):
        yield source
    else:
        raise UsageError(f"An import reads paths or open files, not a {type(source).__name__}.")


@contextmanager
def _written_whole(destination: File) -> Iterator[IO[str]]:
    """Open an export. A file takes its name only once complete, so a failure leaves the last one intact."""
    if not isinstance(destination, str | os.PathLike):
        if isinstance(destination, io.BufferedIOBase | io.RawIOBase) or not hasattr(destination, "write"):
            raise UsageError("An export goes to a path or to a file that is open for text.")
        yield destination
        return
    path = parse_path(destination)
    try:
        if _is_database(path):
            raise UsageError(
                f"{path} is a database, or the store itself, and an export would replace it. "
                f"To export from it, run `hpo-batch export store.jsonl --store {path}`."
            )
        is_device = path.exists() and not path.is_file()  # or a pipe: it must not be replaced
        with open(path, "w", newline="\n") if is_device else _replacing(path.resolve()) as stream:
            yield stream
    except OSError as error:
        raise StoreError(f"Cannot export to {path}: {error.strerror or error}.") from None


def _is_database(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


@contextmanager
def _replacing(path: Path) -> Iterator[IO[str]]:
    partial = path.with_name(f".hpo-batch-{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "x", newline="\n") as stream:
            if path.exists():
                partial.chmod(path.stat().st_mode)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
