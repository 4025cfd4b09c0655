"""Puts a trace on a clock: the host launches, the device computes, and the links carry messages."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from metaopt.comm.rehearsal import Collective, Wait
from metaopt.planning.prices import Prices
from metaopt.planning.timing import PARTS
from metaopt.planning.trace import Kernel, Meeting, Phase, Trace

Spent = npt.NDArray[np.float64]
"""Seconds in each of `PARTS`."""

INDEX = {part: index for index, part in enumerate(PARTS)}
_PART_OF = {"product": "products", "attention": "attention"}


class Hop(NamedTuple):
    """A `Meeting`, with the seconds that each message takes once both its ends have come."""

    sends: Mapping[Hashable, float]
    receives: Sequence[Hashable] = ()


Step = Spent | Hop


def nothing_spent() -> Spent:
    return np.zeros(len(PARTS))


def steps_of(trace: Trace, prices: Prices) -> dict[Phase, list[Step]]:
    """What one rank does in each phase, if no other rank of its pipeline keeps it waiting."""
    clock, steps = _Clock(prices), dict[Phase, list[Step]]()
    for phase, events in trace.items():
        steps[phase] = own = []
        for event in events:
            match event:
                case Kernel():
                    clock.run(event, in_update=phase == "update")
                case Collective():
                    clock.start(event)
                case Wait():
                    clock.wait(event.collective)
                case Meeting():
                    sends = {m: seconds_to_send(each, prices) for m, each in event.sends.items()}
                    own += [clock.read(), Hop(sends, event.receives)]
        own.append(clock.read())
    return steps


def seconds_to_send(sends: Sequence[Collective], prices: Prices) -> float:
    return sum(max(transit.seconds, transit.device) for transit in map(prices.collective, sends))


class _Clock:
    """The times until which the host, the device and each link are busy."""

    def __init__(self, prices: Prices) -> None:
        self._prices, self._host, self._device = prices, 0.0, 0.0
        self._links = {False: 0.0, True: 0.0}
        self._arrivals: dict[Collective, float] = {}
        self._spent = dict.fromkeys(PARTS, 0.0)

    def run(self, kernel: Kernel, in_update: bool) -> None:
        host, device = self._prices.kernel(kernel, in_update)
        self._host += host
        self._go_to(self._host, "launches")
        part = "update" if in_update else _PART_OF.get(kernel.kind, "other_kernels")
        self._go_to(self._device + device, part)

    def start(self, collective: Collective) -> None:
        seconds, link, device = self._prices.collective(collective)
        arrival = max(self._device, self._links[link]) + seconds
        self._links[link] = self._arrivals[collective] = arrival
        self._go_to(self._device + device, "communication")

    def wait(self, collective: Collective) -> None:
        self._go_to(self._arrivals.pop(collective, 0.0), "communication")

    def read(self) -> Spent:
        """The time since the last reading."""
        spent, self._spent = self._spent, dict.fromkeys(PARTS, 0.0)
        return np.array(list(spent.values()))

    def _go_to(self, time: float, part: str) -> None:
        if time > self._device:
            self._spent[part] += time - self._device
            self._device = time


def run_together(ranks: Sequence[Sequence[Step]]) -> Spent:
    """The mean over a pipeline's ranks, which start together and wait for each other at the end."""
    todo, times = [collections.deque(steps) for steps in ranks], [0.0] * len(ranks)
    sent: dict[Hashable, tuple[float, float]] = {}
    expected: dict[Hashable, float] = {}
    total, has_moved = nothing_spent(), True
    while has_moved:
        before = len(sent) + len(expected) - sum(map(len, todo))
        for rank, steps in enumerate(todo):
            while steps:
                if isinstance(step := steps[0], Hop):
                    sent |= {message: (times[rank], s) for message, s in step.sends.items()}
                    expected |= dict.fromkeys(step.receives, times[rank])
                    messages = (*step.sends, *step.receives)
                    if not all(each in sent and each in expected for each in messages):
                        break
                    times[rank] = max(max(sent[m][0], expected[m]) + sent[m][1] for m in messages)
                else:
                    times[rank] += step.sum()
                    total += step
                steps.popleft()
        has_moved = len(sent) + len(expected) - sum(map(len, todo)) != before
    assert not any(todo), "a timetable lets every exchange end"
    total /= len(ranks)
    total[INDEX["pipeline"]] = max(max(times) - total.sum(), 0.0) if len(ranks) > 1 else 0.0
    return total


def window_of(ranks: Sequence[Mapping[Phase, Sequence[Step]]], micro_batches: int) -> Spent:
    """The time of one update, from the steps of each rank of the pipeline axis."""

    def together(*phases: Phase) -> Spent:
        return run_together([[s for p in phases for s in steps.get(p, ())] for steps in ranks])

    earlier = together("forward", "backward") if micro_batches > 1 else nothing_spent()
    last = together("last forward", "last backward", "update")
    return (micro_batches - 1) * earlier + last
