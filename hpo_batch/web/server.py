"""The dashboard's web server."""

import ipaddress
import socket
from collections.abc import Iterable

import uvicorn

from hpo_batch.errors import UsageError
from hpo_batch.store.store import Store
from hpo_batch.web.app import create_app


class Server:
    """A server that binds at once, so that a port in use is an error of ours and port 0 has a URL."""

    def __init__(self, store: Store, host: str, port: int, proxy_names: Iterable[str] = ()) -> None:
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._socket = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            reason = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
            raise UsageError(
                f"Cannot listen on {host}:{port}: {reason}. Try another --port or --host."
            ) from None
        bound, port = self._socket.getsockname()[:2]
        self.is_private = ipaddress.ip_address(bound).is_loopback
        self.url = f"http://{f'[{bound}]' if ':' in bound else bound}:{port}/"
        names = {"localhost", "127.0.0.1", "::1", bound, host, *proxy_names}
        self._app = create_app(store, host_names=names if self.is_private else None)

    def run(self) -> None:
        config = uvicorn.Config(self._app, log_level="warning", lifespan="off", timeout_graceful_shutdown=5)
        with self._socket:
            uvicorn.Server(config).run([self._socket])
