"""Adds the stretches of time between readings of a clock up, by phase and by window."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

from metaopt.runtime.watch.clocks import Clock


class Spent(NamedTuple):
    """Seconds. The first four leave out what `waiting` has."""

    data: float = 0.0
    forward: float = 0.0
    backward: float = 0.0
    update: float = 0.0
    waiting: float = 0.0
    """For other ranks."""
    other: float = 0.0
    """In calls of the model that need no gradient, as for evaluation, and between them."""
    no_core: float = 0.0
    """In the first four phases, the time in which the rank was ready to run and had no core."""
    head: float = 0.0
    """The part of `forward` that comes after the last block of a pipeline, with the loss."""

    @property
    def own(self) -> float:
        return self.data + self.forward + self.backward + self.update

    @property
    def total(self) -> float:
        return self.own + self.waiting + self.other + self.no_core


DATA, FORWARD, BACKWARD, UPDATE, WAITING, OTHER, NO_CORE, HEAD = range(len(Spent._fields))
UNKNOWN, UNTIMED = -1, -2
"""A stretch that belongs to the next phase that is marked, and one that belongs to none."""

KEPT_WINDOWS = 1024
_MARKS_IN_A_FOLD = 2048
"""Adding many up at once is cheaper, since a step leaves nothing of ours in the caches."""
_MOST_MARKS = 50_000
"""Of one micro-batch. Beyond so many, a wait counts as a part of its phase."""


class Timeline:
    """A mark ends a stretch of time and names its phase. `fold` adds up those that are over."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.seconds = [0.0] * len(Spent._fields)
        """So far, by phase."""
        self.windows = collections.deque[Spent](maxlen=KEPT_WINDOWS)
        """The latest. In these, the first four phases also leave out what `no_core` has."""
        self.folded_windows = self.readings = 0
        self._next_fold = _MARKS_IN_A_FOLD
        self._marks: list[tuple[int, Any]] = []
        self._pending = collections.deque[tuple[list[tuple[int, Any]], float, bool]]()
        self._last, self._window = clock.read(), [0.0] * len(Spent._fields)
        self._unknown = self._unknown_no_core = self._loading = 0.0

    def mark(self, phase: int) -> None:
        self._marks.append((phase, self.clock.read()))

    def mark_wait(self, has_ended: bool) -> None:
        if len(self._marks) < _MOST_MARKS:
            self._marks.append((WAITING if has_ended else UNKNOWN, self.clock.read()))

    def move_to_data(self, seconds: float) -> None:
        """At most so much of this micro-batch's forward was spent in the loader."""
        self._loading += seconds

    def end_micro_batch(self, ends_window: bool) -> None:
        self.readings += len(self._marks)
        self._pending.append((self._marks, self._loading, ends_window))
        self._marks, self._loading = [], 0.0
        if self.readings >= self._next_fold:
            self._next_fold = self.readings + _MARKS_IN_A_FOLD
            self.fold()

    def fold(self) -> None:
        pending, clock = self._pending, self.clock
        while pending and clock.has_reached(pending[0][0][-1][1]):
            marks, loading, ends_window = pending.popleft()
            before = self._window[FORWARD]
            self._add(marks)
            if loading := min(loading, self._window[FORWARD] - before):
                for sums in (self.seconds, self._window):
                    sums[DATA] += loading
                    sums[FORWARD] -= loading
            if ends_window:
                self.windows.append(Spent(*self._window))
                self._window = [0.0] * len(self._window)
                self.folded_windows += 1

    def _add(self, marks: list[tuple[int, Any]]) -> None:
        between, totals, window = self.clock.between, self.seconds, self._window
        for phase, reading in marks:
            seconds, no_core = between(self._last, reading)
            self._last = reading
            if phase == WAITING:
                totals[phase] += seconds
                window[phase] += seconds
                continue
            self._unknown += seconds
            self._unknown_no_core += no_core
            if phase == UNKNOWN:
                continue
            if phase != UNTIMED:
                no_core = 0.0 if phase == OTHER else self._unknown_no_core
                if phase == HEAD:
                    window[HEAD] += self._unknown - no_core
                    phase = FORWARD
                totals[phase] += self._unknown
                window[phase] += self._unknown - no_core
                window[NO_CORE] += no_core
            self._unknown = self._unknown_no_core = 0.0
