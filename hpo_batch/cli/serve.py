"""The ``serve`` command, which runs the dashboard."""

from typing import Annotated

from typer import Option

from hpo_batch.cli import options, output
from hpo_batch.errors import UsageError
from hpo_batch.store.store import Store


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
    try:
        from hpo_batch.web.server import Server
    except ModuleNotFoundError as error:
        raise UsageError(f"The dashboard needs {error.name}. Run `pip install 'hpo-batch[web]'`.") from None
    server = Server(opened, host, port, allow_host or ())
    output.hint(f"Serving {opened.database} at {server.url} (Ctrl-C stops it)")
    if not server.is_private:
        output.hint("Anyone who can reach this address can read the store.")
    server.run()
