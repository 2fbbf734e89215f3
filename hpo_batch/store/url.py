"""Where a store is, read from a URL or a path as people type it, and how to name it without its password."""

import os
import re
import tempfile
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlencode

import platformdirs
from sqlalchemy import URL

from hpo_batch.errors import UsageError, tolerating
from hpo_batch.paths import parse_path, unquoted

Options = dict[str, Any]

_EXAMPLES = 'Give a file\'s path, "postgresql://user:password@host/database" or "mysql://user:password@host/database".'
# SQLAlchemy's MySQL dialect serves MariaDB too.
_BACKENDS = {"postgres": "postgresql", "postgresql": "postgresql", "mysql": "mysql", "mariadb": "mysql"}
_DRIVERS = {"postgresql": ("psycopg", "psycopg2"), "mysql": ("pymysql", "mysqldb")}
_SCHEME = re.compile(r"([a-z][a-z0-9]*)(?:\+(\w+))?://(.*)", re.IGNORECASE | re.DOTALL)
_MISTYPED_URL = re.compile(
    r"^(postgres(ql)?|mysql|mariadb|sqlite)(\+\w+)?(:|//)|://|^[^/\\]*:[^/\\]*@|(^|[\s?&;])password\s*=",
    re.IGNORECASE,
)
_HOST_ALONE = re.compile(
    r"""(?:[\w.-]+[@,])*(?:[\w.-]+|\[[\w:]+\]):\d+(?:[/,?]|$)  # db:5432/lab
    | [\w.-]+@[\w.-]+/[\w-]+(?:\?|$)             # lab@db/lab
    | file:                                      # SQLite's own URI
    | [\w.-]{2,}:/                               # node:/data/lab.db, as for scp
    | (?:localhost|\d+(?:\.\d+){3})(?:/|$)       # 10.0.0.5/lab
    | [\w-]+(?:\.[\w-]+)+\.[a-z]{2,}/[\w-]+(?:\?|$)  # db.example.org/lab
    | (?:host|hostaddr|port|dbname|user|service)=  # libpq's keywords""",
    re.VERBOSE,
)
_SERVER = re.compile(r"(?:\[([\w:.%]+)\]|([\w.%-]*))(?::(\d{1,5}))?(?:/([^?]*))?")
_QUERY_START = re.compile(r"\?(?=[\w-]+=)")
# MySQL's `ssl-mode`, which hosted databases put in their URLs, in the terms of PyMySQL.
_SSL_MODES = {
    "disabled": {"ssl_disabled": "true"},
    "preferred": {},
    "required": {"ssl_check_hostname": "false"},
    "verify_ca": {"ssl_check_hostname": "false"},
    "verify_identity": {"ssl_check_hostname": "true"},
}
_SECRET_OPTION = re.compile(r"pass|pwd|secret|token", re.IGNORECASE)


@dataclass(frozen=True, repr=False)
class Address:
    """A store's place. Its ``str`` and ``repr`` never hold a password."""

    url: URL

    @classmethod
    def parse(cls, location: object) -> "Address":
        """Read a URL or a path; for ``None``, ``$HPO_BATCH_STORE`` or else the default file. No I/O."""
        source = "store"
        if location is None:
            source = "$HPO_BATCH_STORE"
            location = os.environ.get("HPO_BATCH_STORE", "").strip()
            location = location or (_typed_cache_folder() or cache_folder()) / "store.db"
        if isinstance(location, URL):
            is_file = location.get_backend_name() == "sqlite"
            location = str(location) if is_file else cls(location).with_password()
        text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
        if not isinstance(text, str):
            raise UsageError(f"{source} must be a URL, a path or a Store, not a {type(location).__name__}.")
        try:
            return cls(_read(text, is_typed=isinstance(location, str)))
        except UsageError as error:
            reason = str(error).rstrip(".")
        # The text itself is never quoted: we cannot tell which part of a malformed URL is the password.
        raise UsageError(f"{source} is not a valid URL or path: {reason}. {_EXAMPLES}")

    @property
    def backend(self) -> str:
        """``"sqlite"``, ``"postgresql"`` or ``"mysql"``."""
        return self.url.get_backend_name()

    @property
    def path(self) -> Path | None:
        return Path(self.url.database or "") if self.backend == "sqlite" else None

    def mask(self, text: str) -> str:
        """``text`` without this address's passwords."""
        secrets = [str(value) for key, value in self.url.query.items() if _SECRET_OPTION.search(key)]
        for secret in filter(None, [self.url.password, *secrets]):
            for form in (secret, quote(secret, safe="")):
                # A very short password is also a piece of ordinary words.
                pattern = re.escape(form) if len(form) > 3 else rf"(?<![\w.]){re.escape(form)}(?![\w.])"
                text = re.sub(pattern, "***", text)
        return text

    def with_password(self) -> str:
        """The URL that :meth:`parse` reads back as this address."""
        place = f"sqlite:///{quote(str(self.path))}" if self.path else _server_text(self.url)
        return f"{place}?{urlencode(self.url.query, doseq=True, quote_via=quote)}".removesuffix("?")

    def __str__(self) -> str:
        if self.path:
            return str(self.path)
        place = {key: value for key, value in self.url.query.items() if key in ("host", "unix_socket")}
        return self.url.set(drivername=self.backend, query=place).render_as_string(hide_password=True)

    def __repr__(self) -> str:
        return f"Address({str(self)!r})"


def cache_folder() -> Path:
    """The user's cache folder, or a temporary one for a user who has no home."""
    with tolerating(KeyError, OSError, RuntimeError, UsageError, doing="finding the cache folder"):
        folder = _typed_cache_folder() or platformdirs.user_cache_path("hpo-batch", appauthor=False)
        if folder.is_absolute():
            return folder
    return temporary_folder()


def _typed_cache_folder() -> Path | None:
    """What ``$XDG_CACHE_HOME`` means, if it holds quotes, a ``~`` or a variable that no shell has read."""
    typed = os.environ.get("XDG_CACHE_HOME", "")
    if not unquoted(typed) or os.path.isabs(typed):
        return None
    root = parse_path(typed, "$XDG_CACHE_HOME")
    return root / "hpo-batch" if root.is_absolute() else None


def temporary_folder() -> Path:
    """This user's folder among the temporary files."""
    user = os.getuid() if hasattr(os, "getuid") else "user"
    with tolerating(OSError, doing="finding a writable temporary folder"):
        return Path(tempfile.gettempdir(), f"hpo-batch-{user}")
    return Path(os.sep, "tmp", f"hpo-batch-{user}")


def _server_text(url: URL) -> str:
    """A server's URL without its options. Early SQLAlchemy 2.0 would leave "%" and "?" unescaped."""
    user, password, host, database = (
        quote(str(part or ""), safe="") for part in (url.username, url.password, url.host, url.database)
    )
    host = f"[{url.host}]" if ":" in (url.host or "") else host
    return f"{url.drivername}://{user}:{password}@{host}{f':{url.port}' if url.port else ''}/{database}"


def _read(text: str, *, is_typed: bool) -> URL:
    if "\0" in text:
        raise UsageError("it holds a NUL character")
    # A URL's own dollar signs are its password's, but a variable may hold a whole URL.
    expanded = os.path.expandvars(unquoted(text)) if is_typed else text
    match = _SCHEME.fullmatch(unquoted(text)) or _SCHEME.fullmatch(expanded)
    if not match:
        if _MISTYPED_URL.search(expanded) or _HOST_ALONE.match(expanded):
            raise UsageError('it looks like a server, but does not start with a scheme and "://"')
        return _file(text if is_typed else Path(text), {})
    scheme, driver = match[1].lower(), (match[2] or "").lower()
    place, *query = _QUERY_START.split(match[3], maxsplit=1)
    # Unlike in a web form, a plus sign is no space.
    given = parse_qs("".join(query).replace("+", "%2B"))
    # PostgreSQL tries repeated hosts in turn, each at its own port or all at one.
    if len(hosts := given.get("host", [])) > 1 and len(ports := given.get("port", [])) in (1, len(hosts)):
        given["host"] = [f"{host}:{port}" for host, port in zip(hosts, cycle(ports))]
        del given["port"]
    # The drivers spell with underscores what MySQL's own client spells with hyphens.
    options: Options = {
        key.replace("-", "_"): tuple(values) if key == "host" and len(values) > 1 else values[-1]
        for key, values in given.items()
    }
    if scheme == "sqlite":
        if place and not place.startswith("/"):
            raise UsageError('an SQLite URL is "sqlite:///relative.db" or "sqlite:////absolute.db"')
        name = place[1:].removeprefix("file:") if options.pop("uri", None) else place[1:]
        # Variables are expanded first, so that "%24" stays a dollar sign.
        return _file(Path(unquote(str(parse_path(name, "it")))) if name else "", options)
    if scheme not in _BACKENDS:
        raise UsageError(f'its scheme "{scheme}" is none of sqlite, postgresql, mysql and mariadb')
    backend = _BACKENDS[scheme]
    if driver and driver not in _DRIVERS[backend]:
        raise UsageError(f'its driver "{driver}" is neither {" nor ".join(_DRIVERS[backend])}')
    return _server(f"{backend}+{driver or _DRIVERS[backend][0]}", place, options)


def _file(name: str | Path, options: Options) -> URL:
    if unquoted(str(name)) in ("", ":memory:"):
        raise UsageError("it names no file, and a store in memory would be shared with nobody")
    path = os.path.abspath(parse_path(name, "it"))
    return URL.create("sqlite", database="/" + path.lstrip("/") if path[0] == "/" else path, query=options)


def _server(drivername: str, place: str, options: Options) -> URL:
    # The last "@" ends the login, so that a password may hold one.
    login, _, server = place.rpartition("@")
    user, _, password = login.partition(":")
    hosts, slash, database = server.partition("/")
    matches = [_SERVER.fullmatch(f"{host}{slash}{database}") for host in hosts.split(",")]
    if not (match := matches[0]) or not all(each and 0 < int(each[3] or 1) < 2**16 for each in matches):
        raise UsageError(
            "its host is missing or misspelt, its port is not a number from 1 to 65535, "
            "or its password needs percent-encoding"
        )
    if not place and not options:
        raise UsageError("it names no host and no database")
    if drivername.startswith("mysql") and not match[4]:
        raise UsageError("it names no database")
    if len(matches) > 1 and drivername.startswith("mysql"):
        raise UsageError("it names several hosts, and MySQL's drivers take one")
    if drivername.endswith("pymysql") and (mode := options.pop("ssl_mode", "").lower().replace("-", "_")):
        if mode not in _SSL_MODES:
            raise UsageError(f"its ssl-mode is none of {', '.join(_SSL_MODES).upper()}")
        if mode.startswith("verify") and not options.keys() & {"ssl_ca", "ssl_capath"}:
            raise UsageError("its ssl-mode needs ssl-ca, the certificate to verify the server by")
        options |= _SSL_MODES[mode]
    in_query = [options.pop(key) for key in list(options) if key.lower() in ("password", "passwd")]
    url = URL.create(
        drivername,
        username=unquote(user) or None,
        password=in_query[-1] if in_query else unquote(password) or None,
        host=unquote(match[1] or match[2]) or None,
        port=int(match[3]) if match[3] else None,
        database=unquote(match[4] or "") or None,
        query=options,
    )
    if len(matches) > 1:  # SQLAlchemy takes several hosts only as options
        return url._replace(host=None, port=None).update_query_dict({"host": hosts.split(",")})
    return url
