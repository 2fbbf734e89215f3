"""Conversions from a report to rows, and from rows to measurements."""

import getpass
import json
import logging
import os
import socket
import time
import uuid
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, get_args

from sqlalchemy import Column, Connection, Table, select, type_coerce
from sqlalchemy.types import NullType

from hpo_batch.errors import tolerating
from hpo_batch.memory.curve import Curve
from hpo_batch.memory.safe_sizes import bears_on
from hpo_batch.records import Environment, Limit, Mode, Observation, Outcome
from hpo_batch.store import curve_format, schema, text
from hpo_batch.store.exchange import Check, Measurements, ProbeReport, TrialRecord
from hpo_batch.version import __version__

Row = Mapping[str, Any]
# By table name. All values are JSON's, so this is also what the spool holds.
Rows = Mapping[str, list[Row]]

MEASUREMENTS = ("peak_bytes", "tensor_bytes", "seconds")
OBSERVED = tuple(field.name for field in fields(Observation))


def rows_of(report: ProbeReport) -> Rows:
    """The rows of a report, with this process's provenance and the present time."""
    environment, description = report.environment, report.description
    model = {"signature": report.signature, "environment": environment.key}
    stamp = _stamp()
    trial = {
        "study": text.optional_label(report.origin.study),
        "trial": None if report.origin.trial is None else text.whole_number(report.origin.trial),
    }
    described = {
        "name": text.optional_label(description.name),
        "model_class": text.label(description.model_class),
        "parameter_count": text.whole_number(description.parameter_count),
        "optimizer": text.label(description.optimizer),
        "autocast": text.optional_label(description.autocast),
        "sample_shapes": text.text(description.sample_shapes),
        "created_us": stamp["created_us"],
    }
    return {
        schema.environments.name: [environment_row(environment)],
        schema.models.name: [model | described],
        schema.curves.name: [
            model
            | stamp
            | {"mode": mode, "variant": text.label(variant), "curve": curve_format.to_json(curve)}
            for (mode, variant), curve in report.learned.curves.items()
        ],
        schema.observations.name: [
            model | _observation(seen, stamp, trial) for seen in report.learned.observations
        ],
        schema.answers.name: [stamp | trial | _answer(report, report.limit)] if report.limit else [],
    }


def rows_of_trial(record: TrialRecord) -> Rows:
    row = _as_columns(record, schema.trials.c) | _stamp()
    checks = [_as_columns(check, schema.CHECK_COLUMNS.values()) for check in record.checks]
    row["id"], row["params"] = text.digest(record.run), text.json_text(record.params)
    row["checks"] = json.dumps(checks, ensure_ascii=False)
    return {schema.trials.name: [todays_trial(row)]}


def todays_trial(row: Row) -> dict[str, Any]:
    """A trial's row with the columns that release 0.2.0 did not write."""
    added = dict.fromkeys(("checks", "state", "error", "ended_us"))
    return {**added, **row, "first_us": row.get("first_us") or row["created_us"]}


def environment_row(environment: Environment) -> Row:
    return {
        "id": environment.key,
        "kind": environment.kind,
        "device": text.label(environment.device),
        "capacity_bytes": text.whole_number(environment.capacity_bytes),
        "settings": text.json_text(dict(sorted(environment.settings.items()))),
    }


def result_id(answer: Row) -> str:
    return text.digest(*(answer[name] for name in ("signature", "environment", "name", "budget_bytes")))


def select_rows(connection: Connection, table: Table, signature: str, keys: Collection[str]) -> list[Row]:
    """One signature's rows in these environments. They are unconverted, or a damaged flag would be true."""
    raw = select(*(type_coerce(column, NullType()).label(column.name) for column in table.c))
    query = raw.where(table.c.signature == signature, table.c.environment.in_(keys))
    return [dict(row) for row in connection.execute(query).mappings()]


def training_from(
    curves: Iterable[Row], observations: Iterable[Row]
) -> tuple[Curve | None, list[Observation]]:
    """The curve and the observations that bear on training with a whole batch."""
    known = measurements_from((row for row in curves if row["mode"] == "train"), observations)
    return known.curves.get(("train", "")), [seen for seen in known.observations if bears_on(seen, "train")]


def measurements_from(curves: Iterable[Row], observations: Iterable[Row]) -> Measurements:
    """One model's rows, merged across nodes. A damaged row is skipped, which can only cause a miss."""
    newest: dict[tuple[Mode, str], Curve] = {}
    dated = [row for row in curves if isinstance(row["created_us"], int) and row["mode"] in get_args(Mode)]
    for row in sorted(dated, key=lambda row: -row["created_us"]):
        if (row["mode"], row["variant"]) not in newest:
            with tolerating(ValueError, doing="reading a stored curve"):
                newest[row["mode"], row["variant"]] = curve_format.from_json(row["curve"])
    merged: dict[tuple[Any, ...], Observation] = {}
    for row in observations:
        if not _is_sound(row):
            logging.getLogger(__name__).debug("Skipping a damaged observation: %r", row)
            continue
        seen = replace(Observation(**{name: row[name] for name in OBSERVED}), exact=bool(row["exact"]))
        key = tuple(row[name] for name in OBSERVED if name not in MEASUREMENTS)
        other = merged.get(key, seen)
        merged[key] = replace(seen, **{name: max(row[name], getattr(other, name)) for name in MEASUREMENTS})
    return Measurements(curves=newest, observations=tuple(merged[key] for key in sorted(merged)))


def _as_columns(record: TrialRecord | Check, columns: Iterable[Column[Any]]) -> dict[str, Any]:
    """The plain fields of a record and of its grant, each as the column of that name holds it."""
    facts = {**vars(record), **(vars(record.grant) if record.grant else {}), "params": None, "checks": None}
    row: dict[str, Any] = {}
    for column in columns:
        value, kind = facts.get(column.name), column.type.python_type
        if value is None:
            row[column.name] = None
        elif kind is str:
            row[column.name] = text.text(value, getattr(column.type, "length", None) or text.TEXT_LENGTH)
        else:
            row[column.name] = text.whole_number(value) if kind is int else text.seconds(value)
    return row


def _stamp() -> dict[str, Any]:
    return {
        "host": text.label(socket.gethostname()),
        "username": text.label(_username()),
        "version": __version__,
        "created_us": time.time_ns() // 1000,
    }


def _observation(seen: Observation, stamp: Row, trial: Row) -> dict[str, Any]:
    is_late = seen.outcome == "late_oom"
    tried = {
        "mode": seen.mode,
        "variant": text.label(seen.variant),
        "batch_size": text.whole_number(seen.batch_size),
        "digest": text.label(seen.digest),
        "exact": bool(seen.exact),
        "outcome": seen.outcome,
        "allowed_bytes": text.whole_number(seen.allowed_bytes),
        "message": text.text(seen.message),
    }
    who = [stamp["host"], stamp["username"], stamp["version"]]
    return {
        **tried,
        **stamp,
        **(trial if is_late else dict.fromkeys(trial)),
        "id": uuid.uuid4().hex if is_late else text.digest(*tried.values(), *who),
        "peak_bytes": text.whole_number(seen.peak_bytes),
        "tensor_bytes": text.whole_number(seen.tensor_bytes),
        "seconds": text.seconds(seen.seconds),
    }


def _answer(report: ProbeReport, limit: Limit) -> dict[str, Any]:
    question = {
        "signature": report.signature,
        "environment": report.environment.key,
        "name": text.optional_label(report.description.name),
        "budget_bytes": text.whole_number(limit.budget_bytes),
    }
    return question | {
        "id": uuid.uuid4().hex,
        "result_id": result_id(question),
        "max_batch": text.whole_number(limit.max_batch),
        "bound": limit.bound,
        "eval_batch": None if limit.eval_batch is None else text.whole_number(limit.eval_batch),
        "peak_bytes": text.whole_number(limit.peak_bytes),
        **{name: text.whole_number(limit.breakdown[part]) for part, name in schema.BREAKDOWN_COLUMNS.items()},
        "message": text.text(limit.message),
        "hit": not limit.attempts,
        "attempts": json.dumps([int(size) for size in limit.attempts]),
        "seconds": text.seconds(report.seconds),
        "params": text.json_text(report.origin.params),
    }


def _is_sound(row: Row) -> bool:
    counts = [row[name] for name in ("batch_size", "allowed_bytes", "peak_bytes", "tensor_bytes")]
    return (
        row["mode"] in get_args(Mode)
        and row["outcome"] in get_args(Outcome)
        and row["exact"] in (0, 1)
        and all(isinstance(row[name], str) for name in ("variant", "digest", "message"))
        and all(isinstance(count, int) and count >= 0 for count in counts)
        and row["batch_size"] > 0
        and isinstance(row["seconds"], int | float)
    )


def _username() -> str:
    with tolerating(ImportError, KeyError, OSError, doing="naming the user"):  # a container's often has none
        return getpass.getuser()
    return f"uid {os.getuid()}" if hasattr(os, "getuid") else "unknown"
