"""The dashboard's pages. Each asks the store once, so one deadline bounds it."""

import math
from collections import Counter
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import Response
from sqlalchemy import Connection

from hpo_batch.errors import UsageError
from hpo_batch.formatting import title
from hpo_batch.store.queries import architectures, lookup, studies, trial_table
from hpo_batch.store.queries.fits import fits
from hpo_batch.store.queries.late_ooms import late_oom_page
from hpo_batch.store.queries.model import show
from hpo_batch.store.queries.results import find_page
from hpo_batch.store.queries.stats import summarize
from hpo_batch.store.queries.trials import OUTCOMES, one_run, trials_of
from hpo_batch.units import typed_count
from hpo_batch.web.parameters import MOST_ROWS, Asked, OpenStore, Wanted
from hpo_batch.web.render import render

_PAGE_ROWS = 50
_STUDIES_OFFERED = 5

routes = APIRouter(include_in_schema=False)


@routes.get("/")
def results_page(
    request: Request,
    store: OpenStore,
    wanted: Wanted,
    page: Annotated[int, Query(ge=1)] = 1,
    cursor: str | None = None,
) -> Response:
    def ask(connection: Connection) -> dict[str, Any]:
        offset = min((page - 1) * _PAGE_ROWS, MOST_ROWS)
        found, its_studies = find_page(connection, wanted, _PAGE_ROWS, offset, cursor)
        named = (
            studies.studies(connection, wanted.search, size=_STUDIES_OFFERED).records if wanted.search else []
        )
        advice = ""
        if not found.records:
            labels = {"search": wanted.search, "name": wanted.name, "study": wanted.asked.study}
            advice = f"No result matches. {lookup.explain_typo(connection, labels)}"
            if lookup.is_empty(connection):
                advice = f"The store {store.database} is empty. {lookup.HOW_TO_FILL}"
        return {"found": found, "its_studies": its_studies, "named": named, "advice": advice}

    return render(request, "results.html", wanted=wanted, number=page, **store.ask(ask))


@routes.get("/studies")
def studies_page(request: Request, store: OpenStore, q: str = "", cursor: str | None = None) -> Response:
    def ask(connection: Connection) -> dict[str, Any]:
        found = studies.studies(connection, q, cursor=cursor, size=_PAGE_ROWS)
        return {
            "found": found,
            "advice": "" if found.records else lookup.explain_typo(connection, {"study": q}),
        }

    return render(request, "studies.html", search=q, cursor=cursor, **store.ask(ask))


@routes.get("/trials")
def study_page(
    request: Request,
    store: OpenStore,
    study: str,
    run: str = "",
    user: str = "",
    outcome: str = "",
    trial: int | None = None,
    q: str = "",
    sort: str = "trial",
    page: Annotated[int, Query(ge=1)] = 1,
    cursor: str | None = None,
) -> Response:
    stored = store.ask(lambda connection: trials_of(connection, study))
    number = one_run(stored, run, user, trial)
    trials = [one for one in stored if one.run == number]
    names, advice = trial_table.parameter_names(trials), ""
    try:
        wanted = trial_table.matching(trials, q)
    except UsageError as error:  # the page stays, so that the filter can be corrected
        wanted, advice = [], str(error)
    wanted = [one for one in wanted if outcome in ("", one.outcome) and trial in (None, one.trial)]
    counts = Counter(one.outcome for one in trials)
    return render(
        request,
        "study.html",
        study=study,
        runs=list({one.run: one for one in reversed(stored)}.values()),
        trials=trials,
        counts={name: counts[name] for name in OUTCOMES},
        names=names,
        outcome=outcome,
        number=trial,
        search=q,
        sort=sort,
        advice=advice,
        found=trial_table.trial_page(wanted, sort, names, _PAGE_ROWS, (page - 1) * _PAGE_ROWS, cursor),
        total=len(wanted),
        page=page,
        last_page=math.ceil(len(wanted) / _PAGE_ROWS),
    )


@routes.get("/models/{model:path}")
def model_page(
    request: Request,
    store: OpenStore,
    model: str,
    name: str = "",
    batch_size: str = "",
) -> Response:
    model = model or name  # not every name can be part of a path
    size = typed_count(batch_size, "The batch size") if batch_size else None

    def ask(connection: Connection) -> dict[str, Any]:
        found = architectures.architectures(architectures.rows_meant(connection, model))
        if len(found) > 1:
            candidates = architectures.summaries(connection, model, found)
            return {"template": "architectures.html", "name": model, "candidates": candidates}
        shown = show(connection, model, None, None, known_as=name)
        shown.sort(key=lambda one: title(one) != (name or model))  # the page's title is the first one's
        ooms = {(one.signature, one.device): one.late_ooms for one in shown}
        return {
            "template": "model.html",
            "shown": shown,
            "ooms": [(device, oom) for (_, device), its in ooms.items() for oom in its],
            "gpus": fits(connection, model, size) if size else None,
            "has_others": architectures.shares_its_title(connection, shown),
            "studies": studies.studies_of(connection, {one.signature for one in shown}),
        }

    return render(request, batch_size=size, **store.ask(ask))


@routes.get("/stats")
def stats_page(request: Request, store: OpenStore, asked: Asked) -> Response:
    return render(request, "stats.html", total=store.ask(lambda connection: summarize(connection, asked)))


@routes.get("/ooms")
def ooms_page(request: Request, store: OpenStore, asked: Asked, cursor: str | None = None) -> Response:
    found = store.ask(lambda connection: late_oom_page(connection, asked, cursor=cursor, size=_PAGE_ROWS))
    return render(request, "ooms.html", found=found, cursor=cursor)
