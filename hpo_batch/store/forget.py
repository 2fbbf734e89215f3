"""Removes rows, and with them every answer that rested on them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Table, and_, bindparam, case, delete, select, true, union

from hpo_batch.store import results
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.filters import Condition, Provenance
from hpo_batch.store.queries.results import same_model
from hpo_batch.store.results import Model
from hpo_batch.store.schema import answers, curves, environments, models, observations, parameters

COUNTS = ("observations", "answers", "curves")
_DESCRIBED = ("signature", "name", "model_class", "device")
FORGOTTEN_FIELDS = (*_DESCRIBED, *COUNTS, "other_names")

_SIGNATURES_AT_ONCE = 200
# Beside its key, what is read of each row to decide its fate.
_READ = {observations: ("mode", "outcome", "batch_size"), answers: ("max_batch", "name"), curves: ()}


@dataclass
class _Loss:
    """One model's rows, as those that go and those that stay."""

    model: Any
    gone: dict[Table, list[Any]] = field(default_factory=lambda: defaultdict(list))
    kept: dict[Table, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def follow_through(self) -> None:
        if self.gone[observations]:
            # Another node's hit may repeat a measurement that is now gone.
            ran = [row for row in self.kept[observations] if row.outcome == "fits" and row.mode != "eval"]
            proven = max((row.batch_size for row in ran), default=0 if self.kept[observations] else -1)
            self.gone[answers] += [row for row in self.kept[answers] if row.max_batch > proven]
            self.kept[answers] = [row for row in self.kept[answers] if row.max_batch <= proven]
        if not self.kept[observations] and not self.kept[answers]:
            self.gone[curves] += self.kept.pop(curves, [])
            self.gone[models] = [self.model]


def forget(
    connection: Connection, of_models: Sequence[Condition], written: Provenance, *, dry_run: bool
) -> list[AttrDict]:
    """What goes, a record for each model and GPU. A dry run takes the same path, and only reads."""
    affected = select(models.c.signature, models.c.environment).where(*of_models)
    if written.conditions(answers):
        selects = [
            affected.join(table, same_model(table, models)).where(*written.conditions(table))
            for table in _READ
        ]
        rows = connection.execute(union(*selects))
    else:
        rows = connection.execute(affected)
    found = []
    for group in _groups([(row.signature, row.environment) for row in rows]):
        losses = _losses(connection, group, written, lock=not dry_run)
        if not dry_run:
            _remove(connection, losses)
            results.rebuild(connection, group)
        found += [_record(loss) for loss in losses]
    return found


def _groups(affected: list[Model]) -> Iterator[list[Model]]:
    affected.sort()
    for start in range(0, len(affected), _SIGNATURES_AT_ONCE):
        yield affected[start : start + _SIGNATURES_AT_ONCE]


def _losses(connection: Connection, group: list[Model], written: Provenance, *, lock: bool) -> list[_Loss]:
    signatures = sorted({signature for signature, _ in group})
    device = select(environments.c.device).where(environments.c.id == models.c.environment).scalar_subquery()
    query = select(models, device.label("device")).where(models.c.signature.in_(signatures))
    query = query.order_by(*models.primary_key)
    # A writer holds its model's row, so with that lock no report lands between our reading and removing.
    held = connection.execute(query.with_for_update() if lock else query)
    wanted = set(group)
    losses = {model: _Loss(row) for row in held if (model := (row.signature, row.environment)) in wanted}
    for table, extra in _READ.items():
        names = dict.fromkeys(["signature", "environment", *table.primary_key.c.keys(), *extra])
        goes = case((and_(true(), *written.conditions(table)), 1), else_=0).label("goes")
        rows = select(*(table.c[name] for name in names), goes).where(table.c.signature.in_(signatures))
        for row in connection.execute(rows):
            if loss := losses.get((row.signature, row.environment)):
                (loss.gone if row.goes else loss.kept)[table].append(row)
    for loss in losses.values():
        loss.follow_through()
    return list(losses.values())


def _remove(connection: Connection, losses: Sequence[_Loss]) -> None:
    for table in (*_READ, models):
        key = table.primary_key.c.keys()
        gone = [{name: getattr(row, name) for name in key} for loss in losses for row in loss.gone[table]]
        if gone:
            connection.execute(delete(table).where(*(table.c[name] == bindparam(name) for name in key)), gone)
        if gone and table is answers:
            connection.execute(delete(parameters).where(parameters.c.answer_id == bindparam("id")), gone)


def _record(loss: _Loss) -> AttrDict:
    described = {name: getattr(loss.model, name) for name in _DESCRIBED}
    counts = {name: len(loss.gone[table]) for name, table in zip(COUNTS, _READ, strict=True)}
    others = {row.name for row in loss.gone[answers] if row.name} - {loss.model.name}
    return AttrDict(described | counts, other_names=sorted(others))
