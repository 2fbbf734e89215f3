"""The models that a name or the start of a signature means, with suggestions for a typo."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Column, Connection, select

from hpo_batch.errors import StoreError, UsageError
from hpo_batch.formatting import SHORT_SIGNATURE, title, traits, weights_in_words
from hpo_batch.store import text
from hpo_batch.store.database import Database, NoStore
from hpo_batch.store.queries import filters
from hpo_batch.store.schema import answers, environments, models, parameters, results

HOW_TO_FILL = "A study or `hpo-batch probe` fills it, and --store names another."
_LABELS = {
    "name": results.c.name,
    "gpu": environments.c.device,
    "study": answers.c.study,
    "host": answers.c.host,
    "user": answers.c.username,
    "version": answers.c.version,
    "parameter": parameters.c.name,
}
_SHORTEST_PREFIX = 4
_MOST_COMPARED = 5000
_MOST_LISTED = 8


class UnknownModel(StoreError):
    """No stored model has this name or signature."""


class AmbiguousModel(StoreError):
    """Several stored models answer to it. The message lists these ``candidates``."""

    def __init__(self, cause: str, candidates: Sequence[Mapping[str, Any]] = ()) -> None:
        self.cause, self.candidates = cause, candidates
        length = SHORT_SIGNATURE
        while len({one["signature"][:length] for one in candidates}) < len(candidates):
            length += 2
        lines = [
            f"  {one['signature'][:length]}  {title(one)!r}, {weights_in_words(one)} {' '.join(own)}".rstrip()
            for one, own in zip(candidates, traits(candidates), strict=True)
        ]
        super().__init__("\n".join([f"{cause}. Give one of these signatures:", *lines]) if lines else cause)


def models_meant(connection: Connection, model: str) -> filters.Condition:
    """A condition on ``models``: by name, else by signature, else by the class of a nameless model."""
    if not isinstance(model, str) or not model:
        raise UsageError(f"A model is given by its name or the start of its signature, not by {model!r}.")
    named = select(results.c.signature).where(results.c.name == text.label(model))
    if connection.scalar(named.limit(1)):
        return models.c.signature.in_(named) | (models.c.name == text.label(model))
    if len(model.strip()) >= _SHORTEST_PREFIX:
        starts = filters.starts_with(models.c.signature, model)
        signatures = connection.scalars(select(models.c.signature).where(starts).distinct().limit(2)).all()
        if len(signatures) > 1:
            rows = connection.execute(select(models).where(starts).order_by(models.c.signature)).mappings()
            candidates = {row["signature"]: {**row, "params": {}} for row in rows}
            raise AmbiguousModel(f"Several signatures start with {model!r}", list(candidates.values()))
        if signatures:
            return models.c.signature.in_(signatures)
    nameless = select(results.c.signature).where(results.c.name.is_(None))
    for condition in (
        models.c.name == text.label(model),  # one that has given no answer yet
        (models.c.name.is_(None) | models.c.signature.in_(nameless))
        & (models.c.model_class == text.label(model.strip("()"))),
    ):
        if connection.scalar(select(models.c.signature).where(condition).limit(1)):
            return condition
    rest = ", or a signature that starts so"
    if len(model.strip()) < _SHORTEST_PREFIX:
        rest = f", and a signature needs {_SHORTEST_PREFIX} characters or more"
    raise UnknownModel(
        f"No model has the name {model!r}{rest}. "
        f"{suggestion(connection, results.c.name, model) or '`hpo-batch list` shows what is stored.'}"
    )


def explain_no_match(
    database: Database, lead: str, labels: Mapping[str, str | None], params: Iterable[str] = ()
) -> str:
    """Why a query came back empty: there is no store, it has no rows, or a label is mistyped."""
    try:
        with database.reading() as connection:
            if is_empty(connection):
                return f"The store {database} is empty. {HOW_TO_FILL}"
            return f"{lead} {explain_typo(connection, labels, params)}".strip()
    except NoStore as error:
        return f"{error} {HOW_TO_FILL}"


def is_empty(connection: Connection) -> bool:
    return not connection.scalar(select(models.c.signature).limit(1))


def explain_typo(connection: Connection, labels: Mapping[str, str | None], params: Iterable[str] = ()) -> str:
    """What the store has in place of the first label that it lacks. A ``search`` may be a name or a study."""
    for label, wanted in [*labels.items(), *(("parameter", name) for name in params)]:
        if not wanted or (label == "gpu" and filters.environments_of(connection, wanted)):
            continue
        if label == "search":
            offers = [suggestion(connection, _LABELS[kind], wanted) for kind in ("name", "study")]
            if close := [offer for offer in offers if offer.endswith("?")]:
                return close[0]
        elif advice := suggestion(connection, _LABELS[label], wanted):
            return f"There is no {label} {wanted!r}. {advice}"
    return ""


def suggestion(connection: Connection, column: Column[Any], wanted: str) -> str:
    """A sentence on what the column holds in place of ``wanted``; empty if it holds that, or nothing."""
    if "*" in wanted or connection.scalar(select(1).where(filters.matches(column, wanted)).limit(1)):
        return ""
    distinct = select(column).where(column.is_not(None)).distinct()
    alike = filters.matches(column, f"*{wanted}*")
    known: list[str] = list(connection.scalars(distinct.where(alike).order_by(column).limit(3)))
    if not known:
        known = list(connection.scalars(distinct.order_by(column).limit(_MOST_COMPARED)))
        by_lower = {value.lower(): value for value in known}
        close = difflib.get_close_matches(wanted.lower()[:255], by_lower)
        if not close:
            more = " and more" if len(known) > _MOST_LISTED else ""
            return f"The store has {_quoted(known[:_MOST_LISTED], ', ')}{more}." if known else ""
        known = [by_lower[value] for value in close]
    return f"Did you mean {_quoted(known, ' or ')}?"


def _quoted(values: Sequence[str], separator: str) -> str:
    return separator.join(map(repr, values))
