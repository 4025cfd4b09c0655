"""Each rank offers bytes over HTTP, and fetches what it needs from its twins in other replicas.

A process group would have to be made anew for each membership, and would wait out its timeout for
a frozen peer. A fetch ends as soon as the peer falls silent, and spoils only its own buffer.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import threading
import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any

import torch

from metaopt.cluster import network
from metaopt.elastic.signed_http import Answer, Connection, SignedServer
from metaopt.options.job_key import JobKey

_POLL_SECONDS = 0.25


class PeerLost(Exception):
    """It is dead, frozen or out of reach, or has given up the exchange."""


class Server(SignedServer):
    """Offers the parts of one exchange at a time, and posts that belong to no exchange."""

    def __init__(self, lighthouse: str, key: JobKey, silence: float) -> None:
        super().__init__(_facing(lighthouse.rpartition(":")[0]), 0, key, silence)
        self._changed = threading.Condition()
        self._exchange, self._has_failed = "", False
        self._offers: dict[str, Sequence[memoryview]] = {}
        self._posts: dict[str, Sequence[memoryview]] = {}
        self.start()

    def post(self, name: str, parts: Sequence[memoryview]) -> None:
        self._posts[name] = parts

    def withdraw(self, name: str) -> None:
        self._posts.pop(name, None)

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

    def answer(self, path: str, body: bytes) -> Answer:
        exchange, _, key = path.partition("/")

        def is_settled() -> bool:
            return exchange == self._exchange and (key in self._offers or self._has_failed)

        if not key:
            posted = self._posts.get(path)
            return (HTTPStatus.GONE, ()) if posted is None else (HTTPStatus.OK, posted)
        with self._changed:
            if self._changed.wait_for(is_settled, _POLL_SECONDS):
                return HTTPStatus(200 if key in self._offers else 410), self._offers.get(key, ())
            return HTTPStatus.ACCEPTED if exchange == self._exchange else HTTPStatus.NOT_FOUND, ()

    @contextlib.contextmanager
    def get(self, address: str, path: str, patience: float) -> Iterator[http.client.HTTPResponse]:
        """Wait up to `patience` for a peer that says that the answer is yet to come."""
        start = time.monotonic()
        limits = {HTTPStatus.ACCEPTED: patience, HTTPStatus.NOT_FOUND: self.silence}
        while True:
            connection = Connection(address, self.key, address)
            try:
                if (
                    response := connection.request(path, b"", self.silence)
                ).status == HTTPStatus.OK:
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

    def read_json(self, address: str, post: str) -> Any:
        """What a peer has posted, or `None` if it is lost."""
        with contextlib.suppress(PeerLost), self.get(address, post, 0) as response:
            return json.loads(response.read())
        return None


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
