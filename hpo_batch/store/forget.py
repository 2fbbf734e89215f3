"""Removal of measurements, and of every answer that rested on them. The trials of studies stay."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from sqlalchemy import Connection, Table, and_, bindparam, case, delete, select, true, union

from hpo_batch.memory.safe_sizes import pass_for
from hpo_batch.store import results, text, upsert
from hpo_batch.store.database import require_migrated
from hpo_batch.store.environments import equivalent_keys
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.filters import Condition, Provenance, same_model
from hpo_batch.store.queries.trials import message_of, trials_from_answers
from hpo_batch.store.results import Model
from hpo_batch.store.rows import OBSERVED, Row, select_rows, training_from
from hpo_batch.store.schema import (
    NO_RUN,
    answers,
    curves,
    environments,
    models,
    observations,
    parameters,
    trials,
)

COUNTS = ("observations", "answers", "curves")
_DESCRIBED = ("signature", "name", "model_class", "device")
FORGOTTEN_FIELDS = (*_DESCRIBED, *COUNTS, "other_names")

_SIGNATURES_AT_ONCE = 200
# Beside its key, what is read of each row to decide whether it goes.
_READ = {observations: OBSERVED, answers: ("max_batch", "budget_bytes", "name", "study"), curves: ()}


@dataclass
class _Removal:
    """One model's rows, as those that go and those that stay."""

    model: Any
    gone: dict[Table, list[Any]] = field(default_factory=lambda: defaultdict(list))
    kept: dict[Table, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def drop_unsupported_answers(self, curve_rows: list[Row], observations_left: list[Row]) -> None:
        """Let go the answers that no observation left supports, such as another node's hits."""
        curve, history = training_from(curve_rows, observations_left)
        probed = [seen for seen in history if seen.outcome != "late_oom"]  # those only lower `results`
        curve = curve and curve.corrected(probed)
        questions = {(row["max_batch"], row["budget_bytes"]) for row in self.kept[answers]}
        stands = {
            (size, budget_bytes): pass_for(size, probed, budget_bytes, curve) if size else observations_left
            for size, budget_bytes in questions
        }
        for row in self.kept.pop(answers):
            (self.kept if stands[row["max_batch"], row["budget_bytes"]] else self.gone)[answers].append(row)


def forget(
    connection: Connection, of_models: Sequence[Condition], written: Provenance, *, dry_run: bool
) -> list[AttrDict]:
    """Remove the matching rows, and count them for each model and GPU. A dry run only reads."""
    matching = select(models.c.signature, models.c.environment).where(*of_models)
    selects = [
        matching.join(table, same_model(table, models)).where(*written.conditions(table)) for table in _READ
    ]
    rows = connection.execute(union(*selects) if written.conditions(answers) else matching)
    # All environments of a signature are planned together, since equivalent ones share their rows.
    affected = defaultdict(set)
    for signature, environment in rows:
        affected[signature].add((signature, environment))
    signatures = sorted(affected)
    found: list[AttrDict] = []
    for start in range(0, len(signatures), _SIGNATURES_AT_ONCE):
        group = {
            model
            for signature in signatures[start : start + _SIGNATURES_AT_ONCE]
            for model in affected[signature]
        }
        removals = _plan(connection, group, written, lock=not dry_run)
        if not dry_run:
            _keep_trials(connection, removals)
            _remove(connection, removals)
            results.rebuild(connection, group)
        found += map(_counts, removals)
    return found


def _plan(connection: Connection, group: set[Model], written: Provenance, *, lock: bool) -> list[_Removal]:
    signatures = sorted({signature for signature, _ in group})
    device = select(environments.c.device).where(environments.c.id == models.c.environment).scalar_subquery()
    query = select(models, device.label("device")).where(models.c.signature.in_(signatures))
    query = query.order_by(*models.primary_key)
    # A writer holds its model's row, so with that lock no report lands between our reading and removing.
    held = connection.execute(query.with_for_update() if lock else query).mappings()
    removals = {(row["signature"], row["environment"]): _Removal(row) for row in held}
    for table, extra in _READ.items():
        names = dict.fromkeys(["signature", "environment", *table.primary_key.c.keys(), *extra])
        matches = case((and_(true(), *written.conditions(table)), 1), else_=0).label("matches")
        rows = select(*(table.c[name] for name in names), matches).where(table.c.signature.in_(signatures))
        for row in connection.execute(rows).mappings():
            if removal := removals.get(model := (row["signature"], row["environment"])):
                (removal.gone if row["matches"] and model in group else removal.kept)[table].append(row)
    keys_of = cache(partial(equivalent_keys, connection))
    for (signature, environment), removal in removals.items():
        sharing = [removals[signature, key] for key in keys_of(environment) if (signature, key) in removals]
        if removal.kept[answers] and any(one.gone[observations] for one in sharing):
            left = [row for one in sharing for row in one.kept[observations]]
            removal.drop_unsupported_answers(
                select_rows(connection, curves, signature, keys_of(environment)), left
            )
    touched = [removal for model, removal in removals.items() if model in group or removal.gone[answers]]
    for removal in touched:
        if not removal.kept[observations] and not removal.kept[answers]:
            removal.gone[curves] += removal.kept[curves]
            removal.gone[models] = [removal.model]
    return touched


def _keep_trials(connection: Connection, removals: Sequence[_Removal]) -> None:
    """Release 0.1.0 left only answers to tell of its trials. Give those trials rows before the answers go."""
    names = sorted({row["study"] for removal in removals for row in removal.gone[answers]} - {None})
    for start in range(0, len(names), _SIGNATURES_AT_ONCE):
        query = trials_from_answers(
            connection, [answers.c.study.in_(names[start : start + _SIGNATURES_AT_ONCE])]
        )
        rows = [
            {name: row[name] for name in trials.c.keys()}  # noqa: SIM118
            | {"id": NO_RUN + text.digest(row["username"], row["version"])[1:], "message": message_of(row)}
            for row in map(dict, connection.execute(query).mappings())
        ]
        if rows:
            require_migrated(connection)
            upsert.merge(connection, trials, rows)


def _remove(connection: Connection, removals: Sequence[_Removal]) -> None:
    for table in (*_READ, models):
        key = table.primary_key.c.keys()
        gone = [{name: row[name] for name in key} for removal in removals for row in removal.gone[table]]
        if gone:
            connection.execute(delete(table).where(*(table.c[name] == bindparam(name) for name in key)), gone)
        if gone and table is answers:
            connection.execute(delete(parameters).where(parameters.c.answer_id == bindparam("id")), gone)


def _counts(removal: _Removal) -> AttrDict:
    described = {name: removal.model[name] for name in _DESCRIBED}
    counts = {name: len(removal.gone[table]) for name, table in zip(COUNTS, _READ, strict=True)}
    others = {row["name"] for row in removal.gone[answers]} - {removal.model["name"], None, ""}
    return AttrDict(described | counts, other_names=sorted(others))
