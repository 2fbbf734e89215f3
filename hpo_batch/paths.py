"""Paths as people type them, also where no shell has read them first, as in Docker's ``--env-file``."""

import os
import re
from pathlib import Path

from hpo_batch.errors import UsageError

_QUOTED = re.compile(r"""(["'])(.*)\1""", re.DOTALL)
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_QUOTED_START = re.compile(r"""^(["'])(.*?)\1(?=/)""")  # "$HOME"/lab.db
# Each would otherwise be taken for a name in the working folder.
_NO_PATHS = {
    r"[\w.+-]+://": "is a URL, where the path of a file or a folder is needed",
    r"[\w.@-]{2,}:[/~]": "names another host, where a path on this one is needed",
    r"""["'\u2018\u201c]|[^"]*"$""": "has a quote that is curly or has no partner",
    r'.*"|.*\\ ': "has a quote or an escaped space inside it, which only a shell would remove",
    r".*\s# ": "ends in a comment, which only a shell would remove",
    r"`|.*\$[({]": "holds shell syntax that no shell has read: only $NAME and ${NAME} are expanded",
}
_WINDOWS_PATH = re.compile(r"[A-Za-z]:/|[^/]*\\|%\w+%(/|$)")


def unquoted(text: str) -> str:
    """``text`` without the white space and the pair of quotes around it."""
    match = _QUOTED.fullmatch(text.strip())
    return (match[2] if match else text).strip()


def parse_path(given: str | os.PathLike[str], source: str = "The path") -> Path:
    """The path that was meant. A string may hold quotes and variables; a path object only a leading ``~``.

    Args:
        source: What an error calls the path. It never quotes the text, which may be a mistyped URL.
    """
    text = os.fspath(given)
    if "\0" in text:
        raise UsageError(f"{source} holds a NUL character.")
    if isinstance(given, str):
        if not (text := _QUOTED_START.sub(r"\2", unquoted(text))):
            raise UsageError(f"{source} is empty.")
        unset = [name for name in _VARIABLE.findall(text) if not os.environ.get(name)]
        if unset and not os.path.lexists(text):
            raise UsageError(f"{source} uses ${unset[0]}, which is not set.")
        text = os.path.expandvars(text)
        for pattern, fault in _NO_PATHS.items():
            if re.match(pattern, text) and not os.path.lexists(text):
                raise UsageError(f"{source} {fault}.")
        if os.name != "nt" and _WINDOWS_PATH.match(text):
            raise UsageError(f"{source} is written for Windows, and this system's paths are like /data/lab.")
    if (text := os.path.expanduser(text)).startswith("~"):
        raise UsageError(f'{source} starts with "~" and a user who has no home folder here.')
    return Path(text)
