"""The dashboard and its JSON routes. Every route only reads."""

from collections.abc import Awaitable, Callable, Collection
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

import jinja2
from fastapi import APIRouter, Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.exceptions import HTTPException

from hpo_batch import formatting
from hpo_batch.errors import Error, UsageError
from hpo_batch.store.database import NoStore
from hpo_batch.store.queries import filters
from hpo_batch.store.queries.lookup import AmbiguousModel, UnknownModel, explain_no_match
from hpo_batch.store.store import Store
from hpo_batch.units import format_bytes
from hpo_batch.version import __version__
from hpo_batch.web import chart

_PAGE_ROWS = 50
_MOST_API_ROWS = 10_000
_MOST_ENVIRONMENTS = len(chart.COLOURS)
_LINK_FILTERS = ("name", "gpu", "signature", "param", "study", "host", "user", "version", "since", "until")
_STATUS: dict[type[Exception], int] = {UnknownModel: 404, NoStore: 404, AmbiguousModel: 409, UsageError: 400}
_HEADERS = {
    # No script at all, and nothing from anywhere. The styles are inline, as are the chart's.
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(
    formatting=formatting, format_bytes=format_bytes, version=__version__, colours=chart.COLOURS
)
_routes = APIRouter()


def create_app(store: Store, *, host_names: Collection[str] | None = None) -> FastAPI:
    """The dashboard of a store. With ``host_names`` it refuses other names, which stops DNS rebinding."""
    # FastAPI's own documentation pages load their scripts from elsewhere.
    app = FastAPI(title="hpo-batch", version=__version__, docs_url=None, redoc_url=None)
    app.state.store = store
    app.include_router(_routes)
    for kind in (Error, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _failure)

    @app.middleware("http")
    async def guard(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
        if host_names is not None and request.url.hostname not in {name.lower() for name in host_names}:
            return PlainTextResponse("Unknown host name. To allow it, serve with --allow-host NAME.", 400)
        response = await respond(request)
        response.headers.update(_HEADERS)
        return response

    return app


def _store(request: Request) -> Store:
    store: Store = request.app.state.store
    return store


def _provenance(
    study: str | None = None,
    host: str | None = None,
    user: str | None = None,
    version: str | None = None,
    since: str | None = None,
    until: str | None = None,
) -> dict[str, Any]:
    given = {"study": study, "host": host, "user": user, "version": version, "since": since, "until": until}
    return {name: value for name, value in given.items() if value}


Provenance = Annotated[dict[str, Any], Depends(_provenance)]


def _filters(
    provenance: Provenance,
    q: str = "",
    name: str = "",
    gpu: str = "",
    signature: str = "",
    param: Annotated[list[str] | None, Query()] = None,
    late_oom: bool = False,
    sort: str = "-date",
) -> dict[str, Any]:
    given = {"search": q, "name": name, "gpu": gpu, "signature": signature, "late_oom": late_oom}
    given["params"] = filters.split_params(param)
    return provenance | {name: value for name, value in given.items() if value} | {"sort": sort}


OpenStore = Annotated[Store, Depends(_store)]
Filters = Annotated[dict[str, Any], Depends(_filters)]


@_routes.get("/", include_in_schema=False)
def index(
    request: Request, store: OpenStore, wanted: Filters, page: Annotated[int, Query(ge=1)] = 1
) -> Response:
    found = store.results(**wanted, limit=_PAGE_ROWS + 1, offset=(page - 1) * _PAGE_ROWS)
    labels = {"name": wanted.get("search") or wanted.get("name")}
    # The filters that a link brought, and that the search form has no field for.
    narrowed = [pair for pair in request.query_params.multi_items() if pair[1] and pair[0] in _LINK_FILTERS]

    def link(**changes: object) -> str:
        kept = [pair for pair in request.query_params.multi_items() if pair[0] not in (*changes, "page")]
        return f"?{urlencode([*kept, *changes.items()])}"

    return _page(
        request,
        "index.html",
        results=found[:_PAGE_ROWS],
        has_more=len(found) > _PAGE_ROWS,
        advice=None if found else explain_no_match(store.database, "No result matches.", labels),
        page=page,
        wanted=wanted,
        narrowed=narrowed,
        link=link,
    )


@_routes.get("/models/{model:path}", include_in_schema=False)
def model_page(
    request: Request, store: OpenStore, model: str, batch_size: Annotated[int | None, Query(ge=1)] = None
) -> Response:
    found = store.show(model, limit=_MOST_ENVIRONMENTS + 1)
    shown = found[:_MOST_ENVIRONMENTS]
    return _page(
        request,
        "model.html",
        shown=shown,
        has_more=len(found) > len(shown),
        charts=chart.draw(shown),
        batch_size=batch_size,
        gpus=store.fits(model, batch_size) if batch_size else None,
    )


@_routes.get("/stats", include_in_schema=False)
def stats_page(request: Request, store: OpenStore, provenance: Provenance) -> Response:
    return _page(request, "stats.html", total=store.stats(**provenance))


@_routes.get("/api/results")
def results(
    store: OpenStore,
    wanted: Filters,
    limit: Annotated[int, Query(ge=1, le=_MOST_API_ROWS)] = 1000,
    offset: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    """What `hpo-batch list` prints."""
    return JSONResponse(store.results(**wanted, limit=limit, offset=offset))


@_routes.get("/api/models/{model:path}")
def show(
    store: OpenStore, model: str, gpu: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Response:
    """What `hpo-batch show` prints."""
    return JSONResponse(store.show(model, gpu=gpu, limit=limit))


@_routes.get("/api/fits")
def fits(store: OpenStore, model: str, batch_size: int) -> Response:
    """What `hpo-batch fits` prints."""
    return JSONResponse(store.fits(model, batch_size))


@_routes.get("/api/stats")
def stats(store: OpenStore, provenance: Provenance) -> Response:
    """What `hpo-batch stats` prints."""
    return JSONResponse(store.stats(**provenance))


@_routes.get("/health")
def health(store: OpenStore) -> Response:
    """200 when the store answers or is yet to be made, else 503."""
    try:
        with store.database.reading():
            return JSONResponse({"status": "ok", "store": "ready"})
    except NoStore:
        return JSONResponse({"status": "ok", "store": "empty"})
    except Error as error:
        return JSONResponse({"status": "failing", "error": str(error)}, 503)


def _failure(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, f"{error.detail}.", error.headers
    elif isinstance(error, RequestValidationError):
        status, message = 400, " ".join(f"{fault['loc'][-1]}: {fault['msg']}." for fault in error.errors())
    else:
        status, message = _STATUS.get(type(error), 503), str(error)
    if request.url.path.startswith("/api/"):
        return JSONResponse({"error": message}, status, headers)
    response = _page(request, "error.html", message=message)
    response.status_code = status
    response.headers.update(headers or {})
    return response


def _page(request: Request, template: str, **values: object) -> Response:
    # Links are relative, so that the dashboard works under any prefix of a proxy.
    depth = request.scope.get("raw_path", b"/").partition(b"?")[0].count(b"/") - 1
    return HTMLResponse(_templates.get_template(template).render(root="../" * depth or "./", **values))
