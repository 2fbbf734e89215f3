"""The table of current answers, ``results``, which follows from the answers and the late OOMs."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache, partial
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, delete, insert, select

from hpo_batch.memory.safe_sizes import first_unsafe, pass_for
from hpo_batch.records import Observation
from hpo_batch.store.environments import equivalent_keys
from hpo_batch.store.rows import Row, select_rows, training_from
from hpo_batch.store.schema import answers, observations, results

Model = tuple[str, str]  # a signature and an environment's key

_MODELS_AT_ONCE = 200
_COPIED = [name for name in results.c.keys() if name not in ("id", "answer_id", "late_oom_batch")]  # noqa: SIM118


def update(connection: Connection, model: Model, new_answers: Sequence[Row]) -> None:
    """Take in what was just merged for one model. Without a late OOM, its history is not read."""
    signature, keys = model[0], equivalent_keys(connection, model[1])
    if _with_late_ooms(connection, [signature], keys):
        rebuild(connection, [model])
        return
    for result in map(_as_result, new_answers):
        held = connection.execute(select(results).where(results.c.id == result["id"])).mappings().first()
        if held is None:
            connection.execute(insert(results), result)
        elif _rank(result) > _rank(dict(held)):
            connection.execute(results.update().where(results.c.id == result["id"]), result)


def rebuild(connection: Connection, models: Iterable[Model]) -> None:
    """Derive these models' results afresh, as is needed after an import or a removal."""
    keys_of = cache(partial(equivalent_keys, connection))
    ordered = sorted({(signature, key) for signature, environment in models for key in keys_of(environment)})
    for start in range(0, len(ordered), _MODELS_AT_ONCE):
        by_environment = defaultdict(list)
        for signature, environment in ordered[start : start + _MODELS_AT_ONCE]:
            by_environment[environment].append(signature)
        for environment, signatures in by_environment.items():
            _rebuild(connection, signatures, environment, keys_of(environment))


def is_model(table: Table, model: Model) -> tuple[ColumnElement[bool], ColumnElement[bool]]:
    return table.c.signature == model[0], table.c.environment == model[1]


def _with_late_ooms(connection: Connection, signatures: Collection[str], keys: Collection[str]) -> set[str]:
    # The idle concatenation keeps SQLite from walking the index on `outcome`, which spans all models.
    late = select(observations.c.signature).where(observations.c.outcome + "" == "late_oom")
    is_asked = observations.c.signature.in_(signatures), observations.c.environment.in_(keys)
    return set(connection.scalars(late.where(*is_asked)))


def _rebuild(connection: Connection, signatures: Collection[str], environment: str, keys: list[str]) -> None:
    """Derive the results in one environment, from its answers and the observations in all of ``keys``."""
    history = {
        signature: training_from([], select_rows(connection, observations, signature, keys))[1]
        for signature in _with_late_ooms(connection, signatures, keys)
    }
    given = defaultdict(list)
    query = select(answers).where(answers.c.signature.in_(signatures), answers.c.environment == environment)
    for answer in connection.execute(query).mappings():
        given[answer["result_id"]].append(_as_result(dict(answer)))
    fresh = [
        _current(candidates, history.get(candidates[0]["signature"], [])) for candidates in given.values()
    ]
    # By id: a range would be read through the index on `environment`, which spans all models.
    stale = select(results.c.id, results.c.environment).where(results.c.signature.in_(signatures))
    ids = [row.id for row in connection.execute(stale) if row.environment == environment]
    for start in range(0, len(ids), _MODELS_AT_ONCE):
        connection.execute(delete(results).where(results.c.id.in_(ids[start : start + _MODELS_AT_ONCE])))
    if fresh:
        connection.execute(insert(results), fresh)


def _current(candidates: list[dict[str, Any]], history: Sequence[Observation]) -> dict[str, Any]:
    """The best of the answers to one question, lowered if a late OOM rules any of them out."""
    best = max(candidates, key=_rank)
    budget_bytes, late_ooms = best["budget_bytes"], [seen for seen in history if seen.outcome == "late_oom"]
    limits = [(first_unsafe(seen, budget_bytes, caching=False), seen.batch_size) for seen in late_ooms]
    unsafe, failed = min(limits, default=(math.inf, None))
    standing = [candidate for candidate in candidates if candidate["max_batch"] < unsafe]
    if len(standing) == len(candidates):
        return best
    if informative := [candidate for candidate in standing if candidate["bound"] != "ceiling"]:
        return max(informative, key=_rank) | {"late_oom_batch": failed}
    passes = (pass_for(size, history, budget_bytes, None) for size in {seen.batch_size for seen in history})
    measured = [(seen.batch_size, seen.peak_bytes) for seen in passes if seen]
    answered = [(candidate["max_batch"], candidate["peak_bytes"]) for candidate in standing]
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


def _rank(result: Row) -> tuple[Any, ...]:
    """A sort key: a true limit beats "at least", a higher "at least" a lower, and then the newer wins."""
    is_ceiling = result["bound"] == "ceiling"
    return not is_ceiling, result["max_batch"] if is_ceiling else 0, result["created_us"], result["answer_id"]
