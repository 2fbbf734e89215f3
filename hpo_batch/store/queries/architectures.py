"""Which signatures are one model. Each GPU may run a step with other kernels, and so give it another."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations

from sqlalchemy import Connection, or_, select

from hpo_batch.formatting import shaping, title
from hpo_batch.store.environments import is_equivalent, is_same_gpu
from hpo_batch.store.queries import lookup
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.filters import Condition, same_model
from hpo_batch.store.queries.results import DEVICE_FIELDS, MODEL_FIELDS, Selection, find
from hpo_batch.store.rows import Row
from hpo_batch.store.schema import answers, environments, models, results


def rows_meant(connection: Connection, model: str) -> list[Row]:
    """The rows of a name, or those of a signature and then of the same model on other GPUs."""
    rows = _model_rows(connection, lookup.models_meant(connection, model))
    if len({row["signature"] for row in rows}) > 1:
        return rows
    others = _by_signature(_namesakes(connection, rows)).values()
    with_namesakes = rows + [row for theirs in others if not _differ([*rows, *theirs]) for row in theirs]
    return rows if _clash(with_namesakes) or _differ(with_namesakes) else with_namesakes


def lookalikes(connection: Connection, rows: Sequence[Row]) -> list[Row]:
    """The rows that may be this model on GPUs where it is not known, although nothing says which."""
    others = _by_signature(_namesakes(connection, rows)).values()
    possible = [row for theirs in others if not _clash([*rows, *theirs]) for row in theirs]
    return [row for row in possible if not any(is_same_gpu(row, own) for own in rows)]


def architectures(rows: Iterable[Row]) -> list[list[Row]]:
    """The rows of each model. Signatures are one model if they are described alike and never meet."""
    alike: dict[object, list[Row]] = defaultdict(list)
    for its_rows in _by_signature(rows).values():
        alike[tuple(its_rows[0][name] for name in MODEL_FIELDS)] += its_rows
    return [
        one
        for same in alike.values()
        for one in (_by_signature(same).values() if _clash(same) or _differ(same) else [same])
    ]


def summaries(connection: Connection, model: str, found: Sequence[Sequence[Row]]) -> list[AttrDict]:
    """A record for each architecture of a name, smallest first, with its ``results``."""
    meant = select(models.c.signature).where(lookup.models_meant(connection, model))
    listed = _by_signature(find(connection, Selection(sort="device"), results.c.signature.in_(meant)))
    records = []
    for rows in found:
        its_results = [result for signature in _by_signature(rows) for result in listed[signature]]
        described = {name: rows[0][name] for name in ("signature", "name", *MODEL_FIELDS)}
        record = AttrDict(described, results=its_results, params={})
        if its_results:
            record.update(params=its_results[0]["params"], version=its_results[0]["version"])
        if any(result["name"] == model for result in its_results):
            record["name"] = model
        records.append(record)
    return sorted(records, key=lambda record: (record.parameter_count, record.signature))


def shares_its_title(connection: Connection, shown: Sequence[Row]) -> bool:
    """Whether other architectures go by this one's name or, if it has none, by its class."""
    meant = lookup.models_meant(connection, title(shown[0]))
    is_other = models.c.signature.not_in({row["signature"] for row in shown})
    return connection.scalar(select(1).where(meant, is_other).limit(1)) is not None


def _model_rows(connection: Connection, *conditions: Condition) -> list[Row]:
    """Rows of ``models`` with their environments, newest first. Equivalent environments count as one."""
    params = select(answers.c.params).where(same_model(answers, models)).order_by(answers.c.created_us)
    query = (
        select(models, *(environments.c[field] for field in (*DEVICE_FIELDS, "settings")))
        .add_columns(params.limit(1).label("params"))
        .join(environments, environments.c.id == models.c.environment)
        .where(*conditions)
        .order_by(models.c.created_us.desc(), *models.primary_key)
    )
    found: list[Row] = []
    by_signature: dict[str, list[Row]] = defaultdict(list)
    for row in map(dict, connection.execute(query).mappings()):
        if not any(is_equivalent(row, newer) for newer in by_signature[row["signature"]]):
            by_signature[row["signature"]].append(row)
            found.append(row)
    return found


def _namesakes(connection: Connection, rows: Sequence[Row]) -> list[Row]:
    """Other signatures that are described like these, and share a name with them or the lack of one."""
    signatures = {row["signature"] for row in rows}
    names = {row["name"] for row in rows}
    names.update(connection.scalars(select(results.c.name).where(results.c.signature.in_(signatures))))
    answered = select(results.c.signature).where(or_(*(results.c.name == name for name in names)))
    return _model_rows(
        connection,
        models.c.signature.not_in(signatures),
        *(models.c[field] == rows[0][field] for field in MODEL_FIELDS),
        or_(models.c.signature.in_(answered), *(models.c.name == name for name in names)),
    )


def _clash(rows: Sequence[Row]) -> bool:
    """One model never has two signatures in one environment."""
    return any(is_equivalent(left, right) for left, right in combinations(rows, 2))


def _differ(rows: Sequence[Row]) -> bool:
    """Whether nameless rows differ in a hyperparameter, such as `checkpointing`, and so are two models."""
    asked = [
        (row["signature"], shaping(json.loads(row["params"] or "{}"))) for row in rows if not row["name"]
    ]
    return any(
        signature != other and any(theirs.get(name, value) != value for name, value in ours.items())
        for (signature, ours), (other, theirs) in combinations(asked, 2)
    )


def _by_signature(rows: Iterable[Row]) -> dict[str, list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[row["signature"]].append(row)
    return found
