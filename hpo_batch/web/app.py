"""The dashboard: its routes, its headers and its errors."""

import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from starlette.exceptions import HTTPException

from hpo_batch.errors import Error, UsageError
from hpo_batch.store.queries.lookup import AmbiguousModel, UnknownModel
from hpo_batch.store.queries.trials import UnknownStudy
from hpo_batch.store.store import Store
from hpo_batch.version import __version__
from hpo_batch.web import api, pages
from hpo_batch.web.reader import StoreDown, StoreHistory
from hpo_batch.web.render import render

_STATUS: dict[type[Exception], int] = {
    UnknownModel: 404,
    UnknownStudy: 404,
    AmbiguousModel: 409,
    UsageError: 400,
}
_HEADERS = {
    # No script at all, and nothing from anywhere. The styles are inline, as are the chart's.
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


def create_app(store: Store, *, host_names: Collection[str] | None = None) -> FastAPI:
    """The dashboard of a store. With ``host_names`` it refuses other names, which stops DNS rebinding."""
    # FastAPI's own documentation pages load their scripts from elsewhere.
    app = FastAPI(title="hpo-batch", version=__version__, docs_url=None, redoc_url=None)
    app.state.history = StoreHistory(store.database)
    app.include_router(pages.routes)
    app.include_router(api.routes)
    for kind in (Error, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _failure)

    @app.middleware("http")
    async def guard(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
        # Not `request.url`, which raises on a malformed name in older versions of Starlette.
        host = re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]").lower()
        if host_names is not None and host not in {name.lower() for name in host_names}:
            return PlainTextResponse("Unknown host name. To allow it, serve with --allow-host NAME.", 400)
        response = await respond(request)
        response.headers.update(_HEADERS)
        return response

    return app


def _bad_parameter(fault: Mapping[str, Any]) -> str:
    name = fault["loc"][-1]
    if fault["type"] == "missing":
        return f"The address needs {name}=... in its query."
    if fault["type"] == "int_parsing":
        return f"{name} must be a whole number in digits, not {fault['input']!r}."
    return f"{name}: {fault['msg']}."


# Not on the pool of threads, where it would queue behind requests that wait for a frozen store.
async def _failure(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, f"{error.detail}.", error.headers
    elif isinstance(error, RequestValidationError):
        status, message = 400, " ".join(map(_bad_parameter, error.errors()))
    else:
        status, message = _STATUS.get(type(error), 503), str(error)
    if request.url.path.startswith("/api/"):
        state = {"store": error.state} if isinstance(error, StoreDown) else {}
        return JSONResponse({"error": message, **state}, status, headers)
    if isinstance(error, StoreDown):
        response = render(request, "down.html", down=error)
    elif isinstance(error, AmbiguousModel):
        response = render(
            request, "architectures.html", name=error.cause, candidates=error.candidates, batch_size=None
        )
    else:
        response = render(request, "error.html", message=message)
    response.status_code = status
    response.headers.update(headers or {})
    return response
