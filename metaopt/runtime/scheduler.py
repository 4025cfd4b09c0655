"""A learning-rate schedule on the clock of updates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from metaopt.torch_private import never_compiled


class WrappedScheduler:
    """Call `step` after every `optimizer.step()`. Other attributes are the scheduler's own."""

    def __init__(self, scheduler: Any, clock: Callable[[], int]) -> None:
        self.scheduler = scheduler
        self._clock = clock
        self._seen = clock()

    def __getattr__(self, name: str) -> Any:
        if name == "scheduler":  # Only while a copy is being made.
            raise AttributeError(name)
        return getattr(self.scheduler, name)

    @never_compiled
    def step(self) -> None:
        """Advance once for each tick of the clock since the last call."""
        while self._seen < self._clock():
            self._seen += 1
            self.scheduler.step()

    def _skip_to_now(self) -> None:
        self._seen = self._clock()

    def _behind(self) -> int:
        return self._clock() - self._seen

    def _fall_behind(self, ticks: int) -> None:
        self._seen = self._clock() - ticks

    def _resume(self, behind: int) -> None:
        """A save may come between the optimizer's step and ours, which the resumed loop skips.

        A scheduler that is more than one update behind was abandoned, so it does not advance.
        """
        self._fall_behind(behind)
        if behind == 1:
            self.step()
