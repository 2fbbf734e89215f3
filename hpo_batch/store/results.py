"""Keeps ``results``, the table of current answers, in step with the answers and the late OOMs."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, delete, insert, select

from hpo_batch.memory.evidence import first_unsafe_after_late_oom
from hpo_batch.store.rows import Row
from hpo_batch.store.schema import answers, observations, results

Model = tuple[str, str]  # a signature and an environment's key

_MODELS_AT_ONCE = 200
_COPIED = [name for name in results.c.keys() if name not in ("id", "answer_id", "late_oom_batch")]  # noqa: SIM118


def admit(connection: Connection, model: Model, new_answers: Sequence[Row]) -> None:
    """Take in what was just merged for one model. Without a late OOM, its history is not read."""
    late = select(observations.c.id).where(*is_model(observations, model), _is("late_oom")).limit(1)
    if connection.scalar(late):
        rebuild(connection, [model])
        return
    for result in map(_as_result, new_answers):
        held = connection.execute(select(results).where(results.c.id == result["id"])).mappings().first()
        if held is None:
            connection.execute(insert(results), result)
        elif _merit(result) > _merit(dict(held)):
            connection.execute(results.update().where(results.c.id == result["id"]), result)


def rebuild(connection: Connection, models: Iterable[Model]) -> None:
    """Derive these models' results afresh, as is needed after an import or a removal."""
    ordered = sorted(set(models))
    for start in range(0, len(ordered), _MODELS_AT_ONCE):
        by_environment = defaultdict(list)
        for signature, environment in ordered[start : start + _MODELS_AT_ONCE]:
            by_environment[environment].append(signature)
        for environment, signatures in by_environment.items():
            _rebuild(connection, environment, signatures)


def is_model(table: Table, model: Model) -> tuple[ColumnElement[bool], ColumnElement[bool]]:
    return table.c.signature == model[0], table.c.environment == model[1]


def _is(outcome: str) -> ColumnElement[bool]:
    # The idle concatenation keeps SQLite from walking the index on `outcome`, which spans all models.
    return observations.c.outcome + "" == outcome


def _rebuild(connection: Connection, environment: str, signatures: Collection[str]) -> None:
    def rows(table: Table, *conditions: ColumnElement[bool]) -> Iterable[Any]:
        query = select(table).where(table.c.signature.in_(signatures), table.c.environment == environment)
        return connection.execute(query.where(*conditions)).mappings()

    late_ooms, given = defaultdict(list), defaultdict(list)
    for seen in rows(observations, _is("late_oom"), observations.c.mode != "eval"):
        late_ooms[seen["signature"]].append(seen)
    fits = list(rows(observations, _is("fits"), observations.c.signature.in_(late_ooms))) if late_ooms else []
    for answer in rows(answers):
        given[answer["result_id"]].append(_as_result(answer))
    fresh = [_current(rivals, late_ooms[rivals[0]["signature"]], fits) for rivals in given.values()]
    # By id: a range would be read through the index on `environment`, which spans all models.
    stale = select(results.c.id, results.c.environment).where(results.c.signature.in_(signatures))
    ids = [row.id for row in connection.execute(stale) if row.environment == environment]
    for start in range(0, len(ids), _MODELS_AT_ONCE):
        connection.execute(delete(results).where(results.c.id.in_(ids[start : start + _MODELS_AT_ONCE])))
    if fresh:
        connection.execute(insert(results), fresh)


def _current(rivals: list[dict[str, Any]], late_ooms: list[Row], fits: list[Row]) -> dict[str, Any]:
    best = max(rivals, key=_merit)
    if not late_ooms:
        return best
    unsafe, failed = min(
        (
            first_unsafe_after_late_oom(seen["batch_size"], seen["allowed_bytes"], best["budget_bytes"]),
            seen["batch_size"],
        )
        for seen in late_ooms
    )
    standing = [rival for rival in rivals if rival["max_batch"] < unsafe]
    if len(standing) == len(rivals):
        return best
    if informative := [rival for rival in standing if rival["bound"] != "ceiling"]:
        return max(informative, key=_merit) | {"late_oom_batch": failed}
    # A size that failed late had passed its probe, so under a much larger budget it counts too.
    measured = [
        (seen["batch_size"], seen["peak_bytes"])
        for seen in (*fits, *late_ooms)
        if (seen["signature"], seen["mode"]) == (best["signature"], "train")
        and seen["batch_size"] < unsafe
        and seen["peak_bytes"] <= best["budget_bytes"]
    ]
    answered = [(rival["max_batch"], rival["peak_bytes"]) for rival in standing]
    size, peak_bytes = max(measured + answered, default=(0, best["peak_bytes"]))
    resident = best["weights_bytes"] + best["gradients_bytes"] + best["optimizer_bytes"]
    rest = max(peak_bytes - resident, 0)
    other = min(best["other_bytes"], rest)
    return best | {
        "max_batch": size,
        "bound": "memory",
        "message": "",
        "late_oom_batch": failed,
        "peak_bytes": peak_bytes,
        "activations_bytes": rest - other,
        "other_bytes": other,
    }


def _as_result(answer: Row) -> dict[str, Any]:
    copied = {name: answer[name] for name in _COPIED}
    return copied | {"id": answer["result_id"], "answer_id": answer["id"], "late_oom_batch": None}


def _merit(result: Row) -> tuple[Any, ...]:
    """A true limit beats "at least", a higher "at least" beats a lower, and then the newer wins."""
    is_ceiling = result["bound"] == "ceiling"
    return not is_ceiling, result["max_batch"] if is_ceiling else 0, result["created_us"], result["answer_id"]
