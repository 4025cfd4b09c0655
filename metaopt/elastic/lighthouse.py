"""torchft's lighthouse, which alone decides who takes part in a meeting."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import threading
import time
from datetime import timedelta
from typing import Any

from metaopt.errors import ClusterError
from metaopt.options.environment import overridden

BEAT_SECONDS = 0.25
DEAD_AFTER_SECONDS = 3.0
"""Without a heartbeat. The others wait so long for a replica that has died."""
STRAGGLER_SECONDS = 30.0
"""For which a majority waits for a replica that is alive, but has not come to the meeting."""


def serve(address: str, dead_after: float = DEAD_AFTER_SECONDS) -> tuple[Any, int]:
    """A lighthouse that runs as long as the object does, and its port."""
    try:
        server = _coordination().LighthouseServer(
            address,
            min_replicas=1,  # Replicas count for themselves, so that they can say what is lacking.
            join_timeout_ms=int(1000 * STRAGGLER_SECONDS),
            quorum_tick_ms=50,
            heartbeat_timeout_ms=int(1000 * dead_after),
        )
    except RuntimeError as error:
        raise ClusterError(f"The lighthouse can't listen on {address}: {error}") from None
    return server, int(server.address().rpartition(":")[2])


class Client:
    """Keeps one replica alive in the lighthouse's eyes, and asks for quorums."""

    def __init__(self, address: str, name: str, timeout: float) -> None:
        self._address, self._name, self._timeout = address, name, timeout
        try:
            self._client = _coordination().LighthouseClient(
                f"http://{address}", timedelta(seconds=timeout)
            )
        except (RuntimeError, TimeoutError):
            raise self._gone() from None
        self._last_answer, self._closed = time.monotonic(), threading.Event()
        self._thread = threading.Thread(target=self._beat, name="metaopt-lighthouse", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def quorum(self, data: dict[str, Any], patience: float) -> list[dict[str, Any]]:
        """The `data` of each replica in the next quorum that has this one."""
        start = time.monotonic()
        while True:
            seconds = min(self._timeout, start + patience - time.monotonic())
            try:
                quorum = self._client.quorum(self._name, timedelta(seconds=seconds), data=data)
                return [each.data for each in quorum.participants]
            except (RuntimeError, TimeoutError):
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
        self._thread.join()  # It must not be inside torchft as the interpreter ends.
        atexit.unregister(self.close)

    def _beat(self) -> None:
        while not self._closed.wait(BEAT_SECONDS):
            with contextlib.suppress(RuntimeError, TimeoutError):
                self._client.heartbeat(self._name, timedelta(seconds=2))
                self._last_answer = time.monotonic()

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
            f"elastic needs torchft. Run pip install 'torch-metaopt[elastic]'. ({error})"
        ) from None
    return coordination
