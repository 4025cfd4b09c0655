"""Tells which rank is dead or frozen, which a failed collective does not."""

from __future__ import annotations

import contextlib
import threading
import time
from datetime import timedelta

import torch.distributed as dist

_SAW_FAULT = b"saw a fault"
_SILENT_BEATS = 3  # A rank that misses so many in a row is silent.
_ANSWER_BEATS = 8  # A store that takes longer is silent.
_SPARE_BEATS = 10


def beat_seconds(timeout: timedelta) -> float:
    return min(1.0, timeout.total_seconds() / 40)


def collective_timeout(timeout: timedelta) -> timedelta:
    """Leaves time to find the silent rank before the user's timeout is up."""
    return timeout - timedelta(seconds=_SPARE_BEATS * beat_seconds(timeout))


class Heartbeat:
    """Each rank counts up in the store, from a thread that runs while collectives block.

    Only that thread calls the store, because a call to a frozen store never returns.
    """

    def __init__(self, store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> None:
        self.timeout = timeout
        self._store = store
        self._keys = [f"metaopt/heartbeat/{r}" for r in range(world_size)]
        self._rank = rank
        self._wake, self._answered = threading.Event(), threading.Event()
        self._asked = False
        self._silent: list[int] | None = None
        self._store.set(self._keys[rank], "0")
        self._thread = threading.Thread(target=self._run, name="metaopt-heartbeat", daemon=True)
        self._thread.start()

    def find_silent(self) -> list[int] | None:
        """The ranks that have stopped counting. `None` if the store itself does not answer.

        Several threads may ask at once, as training and a background save do.
        """
        self._asked = True
        self._wake.set()
        self._answered.wait(_ANSWER_BEATS * beat_seconds(self.timeout))
        self._answered.set()
        return self._silent

    def stop(self) -> None:
        self._wake.set()
        self._thread.join(1.0)

    def _run(self) -> None:
        with contextlib.suppress(RuntimeError):
            while not self._wake.wait(beat_seconds(self.timeout)):
                self._store.set(self._keys[self._rank], str(time.monotonic_ns()))
            if self._asked:
                # A rank that ends because of the fault must not be taken for its cause.
                self._store.set(self._keys[self._rank], _SAW_FAULT.decode())
                before = self._store.multi_get(self._keys)
                time.sleep(_SILENT_BEATS * beat_seconds(self.timeout))
                counts = enumerate(zip(before, self._store.multi_get(self._keys), strict=True))
                self._silent = [rank for rank, (old, new) in counts if old == new != _SAW_FAULT]
        self._answered.set()
