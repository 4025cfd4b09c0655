"""Each rank offers bytes over HTTP, and fetches what it needs from its twins in other replicas.

A process group would have to be made anew for each membership, and would wait out its timeout for
a frozen peer. A fetch ends as soon as the peer falls silent, and spoils only its own buffer.
"""

from __future__ import annotations

import contextlib
import http.client
import socket
import socketserver
import threading
import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

import torch

from metaopt.cluster import network

_POLL_SECONDS = 0.25


class PeerLost(Exception):
    """It is dead, frozen or out of reach, or has given up the exchange."""


class Server(socketserver.ThreadingTCPServer):
    """Offers the parts of one exchange at a time. Its name is known only to the quorum.

    Anybody gets the `greeting`.
    """

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, lighthouse: str, greeting: bytes, silence: float) -> None:
        host = _facing(lighthouse.rpartition(":")[0])
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), _Handler)
        self.address = f"{f'[{host}]' if ':' in host else host}:{self.server_address[1]}"
        self.silence = silence
        """Seconds after which a peer that sends nothing is lost."""
        self._greeting, self._changed = memoryview(greeting), threading.Condition()
        self._exchange, self._has_failed = "", False
        self._offers: dict[str, Sequence[memoryview]] = {}
        threading.Thread(target=self.serve_forever, name="metaopt-replica", daemon=True).start()

    def open(self, exchange: str) -> None:
        with self._changed:
            self._exchange, self._has_failed, self._offers = exchange, False, {}
            self._changed.notify_all()

    def offer(self, key: str, parts: Sequence[memoryview]) -> None:
        with self._changed:
            self._offers[key] = parts
            self._changed.notify_all()

    def give_up(self) -> None:
        """What has not been offered yet will not come."""
        with self._changed:
            self._has_failed = True
            self._changed.notify_all()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def look_up(self, path: str) -> tuple[HTTPStatus, Sequence[memoryview]]:
        exchange, _, key = path.lstrip("/").partition("/")

        def is_settled() -> bool:
            return exchange == self._exchange and (key in self._offers or self._has_failed)

        if not key:
            return HTTPStatus.OK, [self._greeting]
        with self._changed:
            if self._changed.wait_for(is_settled, _POLL_SECONDS):
                return HTTPStatus(200 if key in self._offers else 410), self._offers.get(key, ())
            return HTTPStatus.ACCEPTED if exchange == self._exchange else HTTPStatus.NOT_FOUND, ()

    def handle_error(self, request: object, client_address: object) -> None:
        """A peer that goes away in the middle of an answer is no news."""

    @contextlib.contextmanager
    def get(self, address: str, path: str, patience: float) -> Iterator[http.client.HTTPResponse]:
        """Wait up to `patience` for a peer that says that the answer is yet to come."""
        start = time.monotonic()
        limits = {HTTPStatus.ACCEPTED: patience, HTTPStatus.NOT_FOUND: self.silence}
        while True:
            connection = http.client.HTTPConnection(address, timeout=self.silence)
            try:
                connection.request("GET", f"/{path}")
                if (response := connection.getresponse()).status == HTTPStatus.OK:
                    yield response
                    return
            except (OSError, http.client.HTTPException) as error:
                raise PeerLost(f"{address}: {error!r}") from error
            finally:
                connection.close()
            if time.monotonic() - start >= limits.get(HTTPStatus(response.status), 0):
                raise PeerLost(f"{address} has left the exchange")

    def fetch(self, address: str, path: str, into: Sequence[memoryview], patience: float) -> None:
        with self.get(address, path, patience) as response:
            if response.length != sum(map(len, into)):
                raise PeerLost(f"{address} offers {response.length} bytes, which do not fit")
            if any(response.readinto(part) != len(part) for part in into):
                raise PeerLost(f"{address} broke off")

    def is_alive(self, address: str) -> bool:
        with contextlib.suppress(PeerLost), self.get(address, "", 0):
            return True
        return False


class _Handler(BaseHTTPRequestHandler):
    server: Server
    disable_nagle_algorithm = True

    def setup(self) -> None:
        super().setup()
        self.connection.settimeout(self.server.silence)

    def do_GET(self) -> None:
        status, parts = self.server.look_up(self.path)
        self.send_response_only(status)
        self.send_header("Content-Length", str(sum(map(len, parts))))
        self.end_headers()
        for part in parts:
            while part:  # `sendall` would have one time limit for all of it.
                part = part[self.connection.send(part) :]

    def log_message(self, *_: object) -> None:
        pass


def memory_of(flat: torch.Tensor) -> memoryview:
    """The bytes of a flat tensor on the CPU."""
    return flat.view(torch.uint8).numpy().data if len(flat) else memoryview(bytearray())


def _facing(host: str) -> str:
    """This host's address on the lighthouse's network. Loopback only if the lighthouse names it."""
    address = network.source_towards(host)
    is_local = host == "localhost" or host.strip("[]") in network.resolve(host)
    if network.is_loopback(address) and not is_local:  # Many hosts resolve their own name so.
        return next(iter(network.outward_addresses()), address)
    return address
