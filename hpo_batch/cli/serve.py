"""The ``serve`` command, which runs the dashboard."""

import re
from typing import Annotated

from typer import Option

from hpo_batch.cli import options, output
from hpo_batch.errors import UsageError
from hpo_batch.paths import unquoted
from hpo_batch.store.store import Store

_ADDRESS = re.compile(r"(?:https?://)?(?:\[([\w:.%]+)\]|([\w.-]+))(?::(\d{1,5}))?(?:/.*)?", re.IGNORECASE)
_BARE_IPV6 = re.compile(r"[\da-f]*:[\da-f]*:[\w:.%]*", re.IGNORECASE)


def serve(
    host: Annotated[str, Option(help="The address to listen on. There is no login.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name under which a proxy on this machine serves it.")
    ] = None,
    store: options.StoreUrl = None,
) -> None:
    """Serve a read-only dashboard of the store."""
    opened = Store(store)
    name, its_port = _split_address(host, "--host")
    if its_port not in (None, port):
        raise UsageError(f"--host takes no port. Write --host {name} --port {its_port}.")
    proxy_names = [_split_address(proxy, "--allow-host")[0] for proxy in allow_host or ()]
    try:
        from hpo_batch.web.server import Server
    except ModuleNotFoundError as error:
        raise UsageError(f"The dashboard needs {error.name}. Run `pip install 'hpo-batch[web]'`.") from None
    server = Server(opened, name, port, proxy_names)
    output.hint(f"Serving {opened.database} at {server.url} (Ctrl-C stops it)")
    if not server.is_private:
        output.hint("Anyone who can reach this address can read the store.")
    server.run()


def _split_address(typed: str, option: str) -> tuple[str, int | None]:
    """The host and the port of a name, an address or a URL."""
    if _BARE_IPV6.fullmatch(text := unquoted(typed)):
        return text, None
    if not (match := _ADDRESS.fullmatch(text)):
        raise UsageError(f"{option} takes one host's name or address, such as lab.example.org or 127.0.0.1.")
    return match[1] or match[2], int(match[3]) if match[3] else None
