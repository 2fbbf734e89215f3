"""The order of the results: by what the table shows, whatever its case, and steady while studies write."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, and_, case, func, null, select

from hpo_batch.errors import UsageError
from hpo_batch.formatting import short_device
from hpo_batch.store.environments import stored_environments
from hpo_batch.store.queries.filters import Condition, has_late_oom, same_model
from hpo_batch.store.queries.paging import FIRST_US
from hpo_batch.store.schema import answers, environments, models, observations, results
from hpo_batch.store.text import LARGEST_INT, label

SORT_KEYS: dict[str, Column[Any]] = {
    "date": results.c.created_us,
    "name": results.c.name,
    "signature": results.c.signature,
    "device": environments.c.device,
    "max_batch": results.c.max_batch,
    "peak": results.c.peak_bytes,
    "budget": results.c.budget_bytes,
    "weights": models.c.parameter_count,
}
# A record's own field names work too.
_SYNONYMS = {"created_at": "date", "gpu": "device", "batch": "max_batch"}
_SYNONYMS |= dict.fromkeys(("parameters", "parameter_count"), "weights")
# Each is two values in a statement, and a database takes only so many.
_MOST_FOLDED_NAMES = 2000


def sort_order(sort: str) -> tuple[Column[Any], bool]:
    """The column for a key such as ``"peak"`` or ``"-date"``, and whether it descends."""
    key = str(sort).lower().removeprefix("-").replace("-", "_").removesuffix("_bytes")
    column = SORT_KEYS.get(_SYNONYMS.get(key, key))
    if column is None:
        raise UsageError(f"Cannot sort by {sort!r}. Choose from {', '.join(SORT_KEYS)}; a minus reverses.")
    return column, str(sort).startswith("-")


def sort_key(
    connection: Connection, column: Column[Any], of_study: Sequence[Condition], as_of_us: int | None
) -> ColumnElement[Any]:
    """What to order the results by.

    Args:
        of_study: What one study's answers meet, if the rows are to show those.
        as_of_us: A row that has changed since then keeps the place that it had. If it had none, or a late
            OOM hides which, its key is NULL.
    """
    if column is results.c.name:
        return _title(connection)
    if column is environments.c.device:
        shown = {row["id"]: short_device(row["device"]).casefold() for row in stored_environments(connection)}
        return case(shown, value=results.c.environment) if shown else results.c.environment
    if column.name not in ("created_us", "max_batch", "peak_bytes"):
        return column
    is_date = column is results.c.created_us
    known = [*of_study, *([] if as_of_us is None else [answers.c.created_us <= as_of_us])]
    answered = best_answer(answers.c[column.name], known)
    if of_study and is_date:
        return answered
    key: ColumnElement[Any] = column
    if of_study:
        is_lowered = and_(
            results.c.late_oom_batch.is_not(None),
            best_answer(answers.c.max_batch, known) > results.c.max_batch,
        )
        key = case((is_lowered, column), else_=answered)
    if as_of_us is None:
        return key
    has_changed = (results.c.created_us > as_of_us) | and_(
        results.c.late_oom_batch.is_not(None), has_late_oom(observations.c.created_us > as_of_us)
    )
    was_lowered = has_late_oom(observations.c.created_us <= as_of_us)
    earlier = answered if is_date else case((was_lowered, null()), else_=answered)
    return case((has_changed, earlier), else_=key)


def with_study_first(
    connection: Connection, time: ColumnElement[int], study: str, as_of_us: int | None
) -> ColumnElement[int]:
    """A key for the newest first, with the results of the study that has exactly this name before all."""
    known = [] if as_of_us is None else [answers.c.created_us <= as_of_us]
    its_results = select(answers.c.result_id).where(answers.c.study == label(study), *known)
    if connection.scalar(its_results.limit(1)) is None:
        return time
    return time + case((results.c.id.in_(its_results), FIRST_US), else_=0)


def best_answer(column: Column[Any], conditions: Sequence[Condition]) -> ColumnElement[Any]:
    """A column of a result's most informative answer among some, ranked as ``store.results`` ranks all."""
    informative = case((answers.c.bound == "ceiling", answers.c.max_batch), else_=LARGEST_INT)
    given = select(column).where(answers.c.result_id == results.c.id, *conditions).correlate(results)
    ranked = given.order_by(informative.desc(), answers.c.created_us.desc(), answers.c.id.desc())
    return ranked.limit(1).scalar_subquery()


def latest_us(connection: Connection) -> int:
    """The time of the last write that can have changed a result."""
    late_ooms = select(func.max(observations.c.created_us)).where(observations.c.outcome == "late_oom")
    return max(connection.scalar(query) or 0 for query in (select(func.max(answers.c.created_us)), late_ooms))


def _title(connection: Connection) -> ColumnElement[Any]:
    # Under our collations, SQL's `lower` knows only ASCII.
    names = connection.scalars(select(results.c.name).where(results.c.name.is_not(None)).distinct())
    others = sorted(name for name in names if not name.isascii() and name != name.casefold())
    name: ColumnElement[Any] = func.lower(func.nullif(results.c.name, ""))
    if others:
        folded = {other: other.casefold() for other in others[:_MOST_FOLDED_NAMES]}
        name = case(folded, value=results.c.name, else_=name)
    its_class = select(func.lower("(" + models.c.model_class)).where(same_model(models, results))
    return func.coalesce(name, its_class.correlate(results).scalar_subquery())
