"""Fills the templates. Users' text stays text: tags are escaped, and control characters spelled out."""

import re
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse, Response
from markupsafe import Markup

from hpo_batch import formatting
from hpo_batch.units import format_bytes
from hpo_batch.version import __version__
from hpo_batch.web import chart, timeline

# A change of the filters or of the order starts at the first page.
_PLACE = ("page", "cursor", "offset")
_COMMAND = re.compile(r"`((?:hpo-batch|pip|CREATE|GRANT) [^`]*)`")


def _shown(value: object) -> object:
    if value is None:
        return ""
    return formatting.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _with_code(message: str) -> Markup:
    """Set our commands as code. A backtick in a user's name for something stays what it is."""
    parts = _COMMAND.split(formatting.printable(message))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part for index, part in enumerate(parts)
    )


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=_shown,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(
    formatting=formatting, format_bytes=format_bytes, version=__version__, chart=chart, timeline=timeline
)
_templates.filters["count"] = "{:,}".format
_templates.filters["with_code"] = _with_code


def render(request: Request, template: str, **values: object) -> Response:
    # Links are relative, so that the dashboard works under any prefix of a proxy.
    depth = request.scope.get("raw_path", b"/").partition(b"?")[0].count(b"/") - 1
    context = {
        "root": "../" * depth or "./",
        "query": [
            (name, value)
            for name, value in request.query_params.multi_items()
            if value and name not in _PLACE
        ],
        "notices": getattr(request.state, "notices", []),
        "link": partial(changed_query, request),
    }
    return HTMLResponse(_templates.get_template(template).render(context | values))


def changed_query(request: Request, without: tuple[str, str] | None = None, **changes: object) -> str:
    """A link to this address, with some parameters changed, and those that are ``None`` left out."""
    pairs = request.query_params.multi_items()
    kept = [pair for pair in pairs if pair[1] and pair != without and pair[0] not in (*changes, *_PLACE)]
    return f"?{urlencode([*kept, *((name, value) for name, value in changes.items() if value is not None)])}"
