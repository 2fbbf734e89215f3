"""The spool, where reports that a store could not take wait until they are sent."""

import json
import os
import stat
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from hpo_batch.errors import tolerating
from hpo_batch.store import schema, text
from hpo_batch.store.rows import Rows, todays_trial
from hpo_batch.store.upsert import DATA_TABLES

# The suffix names the revision that the rows are shaped for. A release leaves alone those it cannot read.
_REPORT_SUFFIX, _TRIAL_SUFFIX, _ANY_SUFFIX = ".0001.json", ".0003.json", ".000[123].json"
# Hits and trials teach nothing, so look-ups need not read them.
_HITS = "hits"


class Spool:
    """One file for each report. Threads and processes share it with no lock, since a resend is harmless.

    Args:
        store: The store's name, without its password.
        roots: The folders to try, best first. When none can be written, memory serves.
    """

    def __init__(self, store: str, roots: Sequence[Path]) -> None:
        self._folders = [root / f"spool-{text.digest(store)[:16]}" for root in roots]
        self._memory: dict[str, Rows] = {}

    def add(self, rows: Rows) -> None:
        has_learned = rows.get(schema.curves.name) or rows.get(schema.observations.name)
        group = text.digest(rows[schema.models.name][0]["signature"]) if has_learned else _HITS
        suffix = _TRIAL_SUFFIX if schema.trials.name in rows else _REPORT_SUFFIX
        name = f"{group}/{time.time_ns()}-{uuid.uuid4().hex}{suffix}"
        for folder in self._folders:
            with tolerating(OSError, doing="spooling a report"):
                _write(folder, name, json.dumps(rows))
                return
        self._memory[name] = rows

    def names(self, signature: str | None = None) -> Iterator[str]:
        """The reports that wait: all, or those that learned something about one signature."""
        group = "*" if signature is None else text.digest(signature)
        yield from (name for name in list(self._memory) if signature is None or name.startswith(group))
        for folder in filter(_is_ours, self._folders):
            with tolerating(OSError, doing="listing the spool"):
                paths = folder.glob(f"{group}/*{_ANY_SUFFIX}")
                yield from (f"{path.parent.name}/{path.name}" for path in paths)

    def read(self, name: str) -> Rows | None:
        """A report's rows, or ``None`` if another process has sent it, or if it is damaged."""
        for path in (folder / name for folder in filter(_is_ours, self._folders)):
            with tolerating(OSError, doing="reading a spooled report"):
                if rows := _parse(path.read_bytes()):
                    return rows
                path.rename(path.with_suffix(".damaged"))
        return self._memory.get(name)

    def remove(self, name: str) -> None:
        self._memory.pop(name, None)
        for folder in filter(_is_ours, self._folders):
            with tolerating(OSError, doing="removing a spooled report"):
                (folder / name).unlink()
                (folder / name).parent.rmdir()


def _write(folder: Path, name: str, content: str, tries: int = 3) -> None:
    path, partial = folder / name, (folder / name).with_suffix(".partial")
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    if not _is_ours(folder):
        raise PermissionError(folder)
    try:
        path.parent.mkdir(exist_ok=True)
        partial.write_text(content)
        partial.rename(path)
    except FileNotFoundError:  # a sender removed the group's folder, which was empty
        if not tries:
            raise
        _write(folder, name, content, tries - 1)
    finally:
        partial.unlink(missing_ok=True)


def _is_ours(folder: Path) -> bool:
    """Whether it is a real folder of this user's. Among temporary files, anyone may have made it."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and (not hasattr(os, "geteuid") or status.st_uid == os.geteuid())


def _parse(content: bytes) -> Rows | None:
    with tolerating(
        ValueError, LookupError, TypeError, AttributeError, RecursionError, doing="parsing a spooled report"
    ):
        rows: Rows = json.loads(content)
        is_trial = schema.trials.name in rows
        if is_trial:
            rows = {schema.trials.name: list(map(todays_trial, rows[schema.trials.name]))}
        tables = (schema.trials,) if is_trial else DATA_TABLES
        is_whole = all(set(row) == set(table.c.keys()) for table in tables for row in rows[table.name])
        if is_whole and (
            is_trial or len(rows[schema.environments.name]) == len(rows[schema.models.name]) == 1
        ):
            return rows
    return None
