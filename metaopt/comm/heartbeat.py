"""Tells which rank is dead or frozen, which a failed collective does not."""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch.distributed as dist

_SAW_FAULT = b"saw a fault"
_LEFT = b"left"
_REASON = "metaopt/reason_to_end"
_VERDICT = "metaopt/silent_ranks"
_FAREWELL_SECONDS = 60.0
_SILENT_BEATS = 3  # A rank that misses so many in a row is silent.
_ANSWER_BEATS = 8  # A store that takes longer is silent.
_SPARE_BEATS = 10


def beat_seconds(timeout: timedelta) -> float:
    return min(1.0, timeout.total_seconds() / 40)


def collective_timeout(timeout: timedelta) -> timedelta:
    """Leaves time to find the silent rank before the user's timeout is up."""
    return timeout - timedelta(seconds=_SPARE_BEATS * beat_seconds(timeout))


def name_silent(ranks: Sequence[int]) -> str:
    return f"Dead or frozen: {', '.join(f'rank {rank}' for rank in ranks[:16])}."


class Heartbeat:
    """Each rank counts up in the store, from a thread that runs while collectives block.

    Only that thread calls the store, because a call to a frozen store never returns.

    Args:
        watch: Called at every beat, with the timeout. It may return a reason to end the job.
        end: Called on every rank with the first such reason, and the seconds that the others may
            need to learn of it.
        on_gpu: A rank that waits for its GPU never hears from NCCL that another has died. So a
            silent rank is a reason to end the job too.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        world_size: int,
        timeout: timedelta,
        *,
        watch: Callable[[timedelta], str | None],
        end: Callable[[str, float], None],
        on_gpu: bool,
    ) -> None:
        self.timeout = timeout
        self._store = store
        self._keys = [f"metaopt/heartbeat/{r}" for r in range(world_size)]
        self._rank = rank
        self._watch, self._end, self._on_gpu = watch, end, on_gpu
        self._wake, self._answered = threading.Event(), threading.Event()
        self._asked = self._is_over = False
        self._own_reason: str | None = None
        self._silent: list[int] | None = None
        self.farewell = ""
        self._asking: Sequence[int] = ()
        self.farewells: list[str] = []
        """After `stop`, those of the ranks that this one asks and that have left."""
        self._next_count, self._seconds_unheard, self._last_look = b"", 0.0, time.monotonic()
        self._store.set(self._keys[rank], "0")
        self._thread = threading.Thread(target=self._run, name="metaopt-heartbeat", daemon=True)
        self._thread.start()

    def set_timeout(self, timeout: timedelta) -> None:
        """The next beat comes at once, or others would take the rest of a long one for silence."""
        self.timeout = timeout
        self._wake.set()

    def find_silent(self) -> list[int] | None:
        """The ranks that have stopped counting. `None` if the store itself does not answer.

        Several threads may ask at once, as training and a background save do.
        """
        self._asked = True
        self._stop_beating()
        self._answered.wait(_ANSWER_BEATS * beat_seconds(self.timeout))
        self._answered.set()
        return self._silent

    def end_others(self, reason: str) -> None:
        """End the job on the other ranks. It waits for them to hear, as the store may end too."""
        self._own_reason = reason
        time.sleep(_SILENT_BEATS * beat_seconds(self.timeout))

    def leave_with(self, farewell: str, asking: Sequence[int]) -> None:
        """As it stops, this rank will say `farewell`, and wait for that of the ranks `asking`."""
        self.farewell, self._asking = farewell, asking

    def stop(self) -> None:
        self._stop_beating()
        lingering = 2 * beat_seconds(self.timeout) * bool(self._silent)
        self._thread.join(1.0 + lingering + _FAREWELL_SECONDS * bool(self._asking))

    def _stop_beating(self) -> None:
        self._is_over = True
        self._wake.set()

    def _wait_for_beat(self) -> bool:
        self._wake.wait(beat_seconds(self.timeout))
        self._wake.clear()
        return not self._is_over

    def _run(self) -> None:
        with contextlib.suppress(RuntimeError):
            while self._wait_for_beat():
                self._beat()
            if self._asked:
                self._answer()
            else:
                self._leave()
        self._answered.set()

    def _leave(self) -> None:
        self._store.set(self._keys[self._rank], _LEFT.decode() + self.farewell)
        keys, deadline = [self._keys[r] for r in self._asking], time.monotonic() + _FAREWELL_SECONDS
        while len(self.farewells) < len(keys) and time.monotonic() < deadline:
            time.sleep(0.05)
            said = (each for each in self._store.multi_get(keys) if each.startswith(_LEFT))
            self.farewells = [each.removeprefix(_LEFT).decode() for each in said]

    def _beat(self) -> None:
        self._store.set(self._keys[self._rank], str(time.monotonic_ns()))
        self._read_verdict()
        reason = self._own_reason or self._watch(self.timeout)
        if reason := reason or (self._on_gpu and self._watch_next_rank()) or None:
            self._store.compare_set(_REASON, "", reason)
        if self._store.check([_REASON]) and not self._own_reason:
            reason = self._store.get(_REASON).decode()
            self._stop_beating()
            self._end(reason, _SILENT_BEATS * beat_seconds(self.timeout))

    def _watch_next_rank(self) -> str | None:
        """It waits nearly as long as NCCL's watchdog, since a rank that holds the GIL is silent."""
        rank, now = (self._rank + 1) % len(self._keys), time.monotonic()
        beat, count = beat_seconds(self.timeout), self._store.get(self._keys[rank])
        # Time in which this rank stood still does not count: the whole job may have been suspended.
        self._seconds_unheard += min(now - self._last_look, _SILENT_BEATS * beat)
        if count != self._next_count or count.startswith(_LEFT):
            self._seconds_unheard = 0.0
        self._next_count, self._last_look = count, now
        limit = self.timeout.total_seconds() - 2 * _SPARE_BEATS * beat
        return name_silent([rank]) if self._seconds_unheard > limit else None

    def _answer(self) -> None:
        # A rank that ends because of the fault must not be taken for its cause.
        self._store.set(self._keys[self._rank], _SAW_FAULT.decode())
        before = self._store.multi_get(self._keys)
        beat = beat_seconds(self.timeout)
        for _ in range(4 * _SILENT_BEATS):
            if self._read_verdict():
                break
            time.sleep(beat / 4)
        else:
            counts = enumerate(zip(before, self._store.multi_get(self._keys), strict=True))
            self._silent = [rank for rank, (old, new) in counts if old == new != _SAW_FAULT]
        if self._silent:
            self._store.compare_set(_VERDICT, "", json.dumps(self._silent))
            if self._on_gpu:
                self._store.compare_set(_REASON, "", name_silent(self._silent))
            self._answered.set()
            if self._rank == 0:  # The store may end with this rank, so the others must hear now.
                time.sleep(1.5 * beat)

    def _read_verdict(self) -> bool:
        """The first rank to find silent ones tells the others."""
        if not self._silent and self._store.check([_VERDICT]):
            self._silent = json.loads(self._store.get(_VERDICT))
        return bool(self._silent)
