"""torchft's lighthouse, which alone decides who takes part in a meeting.

torchft asks nobody for a key, and has a route that kills a replica. So its server listens on
loopback, and replicas reach it through one of ours, which passes on two kinds of request.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import math
import os
import threading
import time
from datetime import timedelta
from http import HTTPStatus
from typing import Any

from metaopt.cluster import network
from metaopt.elastic.signed_http import Answer, Connection, OtherKey, SignedServer
from metaopt.errors import ClusterError
from metaopt.options import job_key
from metaopt.options.environment import overridden
from metaopt.options.job_key import JobKey

BEAT_SECONDS = 0.25
DEAD_AFTER_SECONDS = 3.0
"""Without a heartbeat. The others wait so long for a replica that has died."""
STRAGGLER_SECONDS = 30.0
"""For which a majority waits for a replica that is alive, but has not come to the meeting."""

_NAME = "lighthouse"
_ANSWER_SECONDS = 2.0
_NO_ANSWER = (OSError, http.client.HTTPException)


class Lighthouse(SignedServer):
    """It serves until it is closed."""

    def __init__(self, address: str, key: JobKey, dead_after: float = DEAD_AFTER_SECONDS) -> None:
        coordination = _coordination()
        host, _, port = address.rpartition(":")
        try:
            super().__init__(host.strip("[]"), int(port), key, silence=10.0)
        except OSError as error:
            raise ClusterError(f"The lighthouse can't listen on {address}: {error}") from None
        self.name = _NAME  # Replicas know it by several addresses.
        self._torchft = coordination.LighthouseServer(
            f"{network.LOOPBACK}:0",
            min_replicas=1,  # Replicas count for themselves, so that they can say what is lacking.
            join_timeout_ms=int(1000 * STRAGGLER_SECONDS),
            quorum_tick_ms=50,
            heartbeat_timeout_ms=int(1000 * dead_after),
        )
        inner = f"http://{network.LOOPBACK}:{self._torchft.address().rpartition(':')[2]}"
        self._client = coordination.LighthouseClient(inner, timedelta(seconds=60))
        self._calls, self._idle = 0, threading.Condition()
        self.start()

    def answer(self, path: str, body: bytes) -> Answer:
        request = json.loads(body)
        with self._idle:
            if self._torchft is None:
                return HTTPStatus.SERVICE_UNAVAILABLE, ()
            self._calls += 1
        try:
            name, timeout = request["name"], timedelta(seconds=request["seconds"])
            if path == "heartbeat":
                reports = self._client.heartbeat(name, timeout)
            else:
                reports = self._quorum(name, timeout, request["report"])
            return HTTPStatus.OK, [memoryview(json.dumps(reports).encode())]
        except (RuntimeError, TimeoutError):
            return HTTPStatus.GATEWAY_TIMEOUT, ()
        finally:
            with self._idle:
                self._calls -= 1
                self._idle.notify_all()

    def close(self) -> None:
        """No thread may be inside torchft as the interpreter ends."""
        super().close()
        with self._idle:
            self._torchft = None  # Freeing the server ends the calls that wait for a quorum.
            self._idle.wait_for(lambda: not self._calls, _ANSWER_SECONDS)

    def _quorum(self, name: str, timeout: timedelta, report: str) -> list[str]:
        """Reports are signed, since any user of this host can reach torchft's own port."""
        data = {"report": report, "signature": self.key.sign("report", name, report)}
        members = self._client.quorum(name, timeout, data=data).participants
        return [
            each.data["report"]
            for each in members
            if isinstance(each.data, dict)
            and self.key.has_signed(
                each.data.get("signature"), "report", each.replica_id, each.data.get("report", "")
            )
        ]


class Client:
    """Keeps one replica alive in the lighthouse's eyes, and asks for quorums."""

    def __init__(self, address: str, key: JobKey, name: str, timeout: float) -> None:
        self._address, self._name, self._timeout = address, name, timeout
        self._beats, self._quorums = (Connection(address, key, _NAME) for _ in range(2))
        self._last_answer, self._closed = time.monotonic(), threading.Event()
        self._wait_for_lighthouse()
        self._thread = threading.Thread(target=self._beat, name="metaopt-lighthouse", daemon=True)
        self._thread.start()

    def quorum(self, report: dict[str, Any], patience: float) -> list[dict[str, Any]]:
        """The `report` of each replica in the next quorum that has this one."""
        start, text = time.monotonic(), json.dumps(report)
        while True:
            seconds = min(self._timeout, start + patience - time.monotonic())
            with contextlib.suppress(*_NO_ANSWER):
                reports = self._ask(self._quorums, "quorum", max(seconds, 0), report=text)
                return list(map(json.loads, reports))
            time.sleep(BEAT_SECONDS)
            if time.monotonic() - max(start, self._last_answer) > self._timeout:
                raise self._gone()
            if time.monotonic() - start > patience - BEAT_SECONDS:
                raise ClusterError(
                    f"The lighthouse gave no quorum in {math.ceil(patience)} seconds. Other "
                    "replicas are stuck, or it needs more replicas than there are."
                )

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._beats.close()
        self._quorums.close()

    def _wait_for_lighthouse(self) -> None:
        while time.monotonic() - self._last_answer <= self._timeout:
            try:
                self._ask(self._beats, "heartbeat", _ANSWER_SECONDS)
                return
            except OtherKey:
                raise ClusterError(
                    f"The lighthouse at {self._address} refuses this replica, whose "
                    f"{job_key.VARIABLE} is not that of the job there. To join that job, set its "
                    "key. For a job of your own, start another lighthouse."
                ) from None
            except _NO_ANSWER:
                time.sleep(BEAT_SECONDS)
        raise self._gone()

    def _beat(self) -> None:
        while not self._closed.wait(BEAT_SECONDS):
            with contextlib.suppress(*_NO_ANSWER):
                self._ask(self._beats, "heartbeat", _ANSWER_SECONDS)

    def _ask(self, connection: Connection, path: str, seconds: float, **more: str) -> Any:
        body = json.dumps({"name": self._name, "seconds": seconds, **more}).encode()
        try:
            response = connection.request(path, body, seconds + BEAT_SECONDS)
            if response.status != HTTPStatus.OK:
                raise TimeoutError
            answer = json.loads(response.read())
        except BaseException:
            connection.close()
            raise
        self._last_answer = time.monotonic()
        return answer

    def _gone(self) -> ClusterError:
        return ClusterError(
            f"The lighthouse at {self._address} has not answered for {self._timeout:g} seconds."
        )


def _coordination() -> Any:
    try:
        # By default it logs every request.
        with overridden({"RUST_LOG": os.environ.get("RUST_LOG", "error")}):
            from torchft import coordination
    except ImportError as error:
        raise ClusterError(
            f"The lighthouse needs torchft. Run pip install 'torch-metaopt[elastic]'. ({error})"
        ) from None
    return coordination
