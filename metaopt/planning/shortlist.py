"""The layouts that a search has yet to rehearse, the most promising first."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from metaopt.planning.layouts import Layout, Split
from metaopt.planning.screening import Screening


class Guess(NamedTuple):
    overflow: float
    """How many times the limit it needs at the least, or 1 if it may fit."""
    seconds: float
    layout: Layout


class _Error(NamedTuple):
    """How many times its guess a layout's time and memory have turned out to be."""

    seconds: float = math.inf
    memory: float = math.inf


class Shortlist:
    """It corrects the guesses for each `Split` by what that split's rehearsals have shown.

    `shares` has, for each layout, the shares of recomputed blocks to choose from, in rising order.
    """

    def __init__(
        self, shares: Mapping[Layout, Sequence[float]], screening: Screening, limit: float
    ) -> None:
        self._shares, self._screening, self._limit = shares, screening, limit
        self._errors: dict[Split, _Error] = {}
        by_split = collections.defaultdict(list)
        for layout in shares:
            by_split[layout.split].append(layout)
        self._queues = {split: self._in_order(layouts) for split, layouts in by_split.items()}

    def pop(self) -> Guess | None:
        """A split that has not been tried is taken to be as good as the best that has."""
        least = min((error.seconds for error in self._errors.values()), default=1.0)

        def corrected(guess: Guess) -> Guess:
            error = self._errors.get(guess.layout.split)
            return guess._replace(seconds=guess.seconds * (error.seconds if error else least))

        firsts = [corrected(queue[0]) for queue in self._queues.values() if queue]
        if (best := min(firsts, key=lambda guess: guess[:2], default=None)) is not None:
            del self._queues[best.layout.split][0]
        return best

    def learn(self, layout: Layout, seconds: float, memory: float) -> None:
        known = self._errors.get(split := layout.split, _Error())
        self._errors[split] = _Error(
            min(known.seconds, seconds / self._screening.seconds(layout)),
            min(known.memory, memory / self._screening.memory(layout)),
        )
        self._queues[split] = self._in_order([guess.layout for guess in self._queues[split]])

    def drop(self, is_unwanted: Callable[[Layout], bool]) -> None:
        for queue in self._queues.values():
            queue[:] = [guess for guess in queue if not is_unwanted(guess.layout)]

    def _in_order(self, layouts: Sequence[Layout]) -> list[Guess]:
        return sorted(map(self._guess, layouts), key=lambda guess: guess[:2])

    def _guess(self, layout: Layout) -> Guess:
        """It recomputes as little as may fit."""
        error = self._errors[layout.split].memory if layout.split in self._errors else 1.0
        for share in self._shares[layout]:
            trial = layout._replace(recompute=share)
            if (overflow := error * self._screening.memory(trial) / self._limit) <= 1:
                break
        return Guess(max(overflow, 1.0), self._screening.seconds(trial), layout)
