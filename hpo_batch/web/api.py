"""The JSON routes. Every route only reads."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import JSONResponse, Response
from sqlalchemy import Connection, select

from hpo_batch.store import schema
from hpo_batch.store.queries import fits as fitting
from hpo_batch.store.queries import model as stored_model
from hpo_batch.store.queries import studies as stored_studies
from hpo_batch.store.queries.late_ooms import late_oom_page
from hpo_batch.store.queries.paging import Page
from hpo_batch.store.queries.results import find_page
from hpo_batch.store.queries.stats import summarize
from hpo_batch.store.queries.stored_trials import stored_trials
from hpo_batch.store.queries.trial_table import in_order, matching, parameter_names
from hpo_batch.store.queries.trials import one_run, trials_of
from hpo_batch.units import typed_count
from hpo_batch.web.parameters import MOST_ROWS, Asked, OpenStore, Wanted
from hpo_batch.web.reader import StoreDown
from hpo_batch.web.render import changed_query

Rows = Annotated[int, Query(ge=1, le=10_000)]

routes = APIRouter()


@routes.get("/api/results")
def results(
    request: Request,
    store: OpenStore,
    wanted: Wanted,
    limit: Rows = 1000,
    offset: Annotated[int, Query(ge=0)] = 0,
    cursor: str | None = None,
) -> Response:
    """What `hpo-batch list` prints."""
    skipped = min(offset, MOST_ROWS)
    return _paged(
        request, store.ask(lambda connection: find_page(connection, wanted, limit, skipped, cursor))[0]
    )


@routes.get("/api/models/{model:path}")
def show(
    store: OpenStore, model: str, gpu: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Response:
    """What `hpo-batch show` prints."""
    return JSONResponse(store.ask(lambda connection: stored_model.show(connection, model, gpu, limit)))


@routes.get("/api/fits")
def fits(store: OpenStore, model: str, batch_size: str) -> Response:
    """What `hpo-batch fits` prints."""
    size = typed_count(batch_size, "batch_size")
    return JSONResponse(store.ask(lambda connection: fitting.fits(connection, model, size)))


@routes.get("/api/stats")
def stats(store: OpenStore, asked: Asked) -> Response:
    """What `hpo-batch stats` prints."""
    return JSONResponse(store.ask(lambda connection: summarize(connection, asked)))


@routes.get("/api/studies")
def studies(
    request: Request, store: OpenStore, q: str = "", limit: Rows = 100, cursor: str | None = None
) -> Response:
    """The studies, with their trials' outcomes."""
    return _paged(
        request,
        store.ask(lambda connection: stored_studies.studies(connection, q, cursor=cursor, size=limit)),
    )


@routes.get("/api/trials")
def trials(store: OpenStore, study: str, run: str = "", q: str = "", sort: str = "") -> Response:
    """A study's trials: what each asked for, what it got and why."""
    found = store.ask(lambda connection: trials_of(connection, study))
    if run:
        number = one_run(found, run)
        found = [trial for trial in found if trial.run == number]
    names, found = parameter_names(found), matching(found, q)
    return JSONResponse(in_order(found, sort, names) if sort else found)


@routes.get("/api/ooms")
def ooms(
    request: Request, store: OpenStore, asked: Asked, limit: Rows = 1000, cursor: str | None = None
) -> Response:
    """Each OOM in training, newest first."""
    page = store.ask(lambda connection: late_oom_page(connection, asked, cursor=cursor, size=limit))
    return _paged(request, page)


@routes.get("/health")
def health(store: OpenStore) -> Response:
    """200 when the store answers, or when its database does and has no tables yet. Else 503."""
    try:
        store.ask(_read_each_table)
    except StoreDown as down:
        if down.state == "empty":
            return JSONResponse({"status": "ok", "store": down.state, "advice": str(down)})
        return JSONResponse({"status": "failing", "store": down.state, "error": str(down)}, 503)
    return JSONResponse({"status": "ok", "store": "ready"})


def _read_each_table(connection: Connection) -> None:
    """A lock on any one of them holds up a page."""
    tables = (schema.environments, schema.models, schema.curves, schema.observations, schema.results)
    for table in (*tables, schema.parameters, schema.answers, stored_trials(connection)):
        connection.execute(select(1).select_from(table).limit(1))


def _paged(request: Request, page: Page) -> Response:
    onward = {"Link": f'<{changed_query(request, cursor=page.next)}>; rel="next"'} if page.next else {}
    return JSONResponse(page.records, headers=onward)
