"""HTTP in which each side shows that it has the job's key, without sending the key.

A request is signed together with the name of the server that it is meant for, so whoever gets one
by taking over a dead replica's port can't use it elsewhere. Nothing is encrypted.
"""

from __future__ import annotations

import abc
import hashlib
import http.client
import secrets
import socket
import socketserver
import threading
import time
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from metaopt.options.job_key import JobKey

MAX_REQUEST_BYTES = 1 << 20
IDLE_SECONDS = 60.0
"""After which a server closes a connection that nobody uses."""

Answer = tuple[HTTPStatus, Sequence[memoryview]]

_NONCE, _SIGNATURE = "Metaopt-Nonce", "Metaopt-Signature"


class OtherKey(http.client.HTTPException):
    """The server does not have this key."""


class SignedServer(socketserver.ThreadingTCPServer, abc.ABC):
    """Whoever has no key gets status 403 and nothing else."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 1024

    def __init__(self, host: str, port: int, key: JobKey, silence: float) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.port: int = self.server_address[1]
        self.name = f"{f'[{host}]' if ':' in host else host}:{self.port}"
        """What requests must be signed for. By default it is the address."""
        self.key = key
        self.silence = silence
        """Seconds after which a peer that sends nothing is lost."""

    @abc.abstractmethod
    def answer(self, path: str, body: bytes) -> Answer: ...

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, name="metaopt-server", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: object, client_address: object) -> None:
        """A peer that goes away in the middle of an answer is no news."""


class Connection:
    """One thread's way to a `SignedServer`. Close it after a failure, and it connects again."""

    def __init__(self, address: str, key: JobKey, server_name: str) -> None:
        self._http = http.client.HTTPConnection(address)
        self._key, self._server_name = key, server_name
        self._last_use = time.monotonic()

    def request(self, path: str, body: bytes, timeout: float) -> http.client.HTTPResponse:
        if time.monotonic() - self._last_use > IDLE_SECONDS / 2:
            self.close()
        self._http.timeout = timeout
        if self._http.sock is not None:
            self._http.sock.settimeout(timeout)
        nonce = secrets.token_hex(16)
        signature = self._key.sign(*_signed_parts(self._server_name, path, nonce, body))
        self._http.request("POST", f"/{path}", body, {_NONCE: nonce, _SIGNATURE: signature})
        response = self._http.getresponse()
        self._last_use = time.monotonic()
        if self._key.has_signed(response.headers[_SIGNATURE], "answer", signature):
            return response
        if response.status == HTTPStatus.FORBIDDEN:
            raise OtherKey
        raise http.client.HTTPException("the answer is not signed with this job's key")

    def close(self) -> None:
        self._http.close()


class _Handler(BaseHTTPRequestHandler):
    server: SignedServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self) -> None:
        super().setup()
        self.connection.settimeout(self.server.silence)

    def do_POST(self) -> None:
        server, path, signature = self.server, self.path[1:], self.headers[_SIGNATURE]
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length) if 0 <= length <= MAX_REQUEST_BYTES else b""
        signed = _signed_parts(server.name, path, self.headers.get(_NONCE, ""), body)
        if not server.key.has_signed(signature, *signed):
            self.send_error(HTTPStatus.FORBIDDEN)
            return
        self.connection.settimeout(server.silence)
        status, parts = server.answer(path, body)
        self.send_response_only(status)
        self.send_header(_SIGNATURE, server.key.sign("answer", signature))
        self.send_header("Content-Length", str(sum(map(len, parts))))
        self.end_headers()
        for part in parts:
            while part:  # `sendall` would have one time limit for all of it.
                part = part[self.connection.send(part) :]
        self.connection.settimeout(IDLE_SECONDS)

    do_GET = do_POST

    def log_message(self, *_: object) -> None:
        pass


def _signed_parts(server_name: str, path: str, nonce: str, body: bytes) -> list[str]:
    return ["request", server_name, path, nonce, hashlib.sha256(body).hexdigest()]
