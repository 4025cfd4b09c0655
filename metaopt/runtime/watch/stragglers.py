"""Decides from each rank's times which ranks the others wait for. It sends and measures nothing."""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from metaopt.runtime.watch.products import Kind
from metaopt.runtime.watch.timeline import Spent

LEAST_WINDOWS = 5
_RUNS = 16
"""Windows are averaged in so many runs, so that a stall in every few windows counts too."""
_LEAST_SHARE, _LEAST_SECONDS = 0.1, 0.0005
"""By which a straggler's window is longer than its work explains."""
_PRICE_OF_OTHER_WORK = 3.0
"""An operation of a kind that the other stage lacks may take up to so many times as long."""
_HEAD_AT_MOST, _HEAD_AT_LEAST = 3.25, 2.0
"""A head and its loss, with their backward, take so many times as long as their forward."""


@dataclass(frozen=True)
class RankTimes:
    """What one rank tells the others."""

    runs: Sequence[Spent]
    """The mean window of each of a few runs of windows."""
    stage: int = 0
    """Its place on the pipeline axis."""
    operations: float = 0.0
    """In a window."""
    in_kernels: float = 1.0
    """The share of its forward and backward that can be expected to grow with `operations`."""
    kinds: Mapping[Kind, float] = field(default_factory=dict)
    """Under a pipeline, the operations in the forward of one batch."""
    repeats: float = 3.0
    """Its operations, with backward and recomputation, for each of those in forward."""
    overhead: float = 0.0
    """The seconds of a window that the pipeline's own code may take more than on another stage."""
    shards: tuple[int, int] = (0, 0)
    """How many tensors, and how many elements, it updates."""


class Delay(NamedTuple):
    seconds: float
    """In each window, beyond what the rank's work explains."""
    share: float
    """Of the time that the rank should take."""
    phase: str
    """The one that has most of it."""


def runs_of(windows: Sequence[Spent]) -> list[Spent]:
    count = min(len(windows), _RUNS)
    bounds = [len(windows) * run // count for run in range(count + 1)] if count else []
    return [mean_of(windows[start:stop]) for start, stop in itertools.pairwise(bounds)]


def mean_of(windows: Sequence[Spent]) -> Spent:
    return Spent(*map(statistics.fmean, zip(*windows, strict=True)))


def median_of(windows: Sequence[Spent]) -> Spent:
    return Spent(*map(statistics.median_low, zip(*windows, strict=True)))


def find_delays(ranks: Sequence[RankTimes]) -> dict[int, Delay]:
    """Each rank is compared with the median one of its stage, or else with other stages."""
    if any(len(rank.runs) < LEAST_WINDOWS for rank in ranks):
        return {}
    stages = collections.defaultdict(list)
    for rank in sorted(ranks, key=_median_own):
        stages[rank.stage].append(rank)
    delays = {}
    for number, rank in enumerate(ranks):
        if len(peers := stages[rank.stage]) > 1:
            found = [_beside_peer(rank, peers[(len(peers) - 1) // 2])]
        else:
            others = (other for other in ranks if other is not rank)
            found = [_beside_stage(rank, other) for other in others]
        if 2 * len(sure := [delay for delay in found if delay]) > len(found):
            delays[number] = min(sure)
    return delays


def _beside_peer(rank: RankTimes, peer: RankTimes) -> Delay | None:
    work = 1 + (_times_as_much(rank.operations, peer.operations) - 1) * rank.in_kernels
    update = max(map(_times_as_much, rank.shards, peer.shards))
    return _delay(
        rank,
        peer,
        lambda run: Spent(*run[:4]),
        lambda run: Spent(run.data, run.forward * work, run.backward * work, run.update * update),
    )


def _beside_stage(rank: RankTimes, other: RankTimes) -> Delay | None:
    """Stages differ by design, so only their loaders and the speed of their blocks are compared."""

    def loading(run: Spent) -> Spent:
        return Spent(run.data)

    def between_batches(run: Spent) -> Spent:
        return Spent(run.data, update=run.update)

    # In a collective of the script's own, the stage with the shorter update waits for the other.
    delay = _delay(rank, other, loading, loading)
    if delay and _delay(rank, other, between_batches, between_batches):
        return delay
    shared = {k for k in rank.kinds if k.place == "blocks" and other.kinds.get(k)}
    if not shared or _median_own(rank) <= _median_own(other):
        return None
    doubt = 1 + (_PRICE_OF_OTHER_WORK - 1) * rank.in_kernels
    work = _priced(rank, shared, blocks=doubt, start=doubt * rank.in_kernels)
    work /= _priced(other, shared, blocks=1 / doubt)
    work *= _times_as_much(rank.repeats, other.repeats)

    def in_blocks(run: Spent, head: float, factor: float) -> Spent:
        backward = run.backward - (head - 1) * run.head
        return Spent(forward=factor * (run.forward - run.head), backward=factor * backward)

    def taken(run: Spent) -> Spent:
        return in_blocks(run, _HEAD_AT_MOST, 1)

    def allowed(run: Spent) -> Spent:
        return in_blocks(run, _HEAD_AT_LEAST, max(work, 1))

    # A head's share of backward is only a guess, which must not hide a slow forward.
    delay = _delay(rank, other, taken, allowed) or _delay(
        rank,
        other,
        lambda run: taken(run)._replace(backward=0),
        lambda run: allowed(run)._replace(backward=0),
    )
    return delay if delay and delay.seconds > rank.overhead else None


def _priced(rank: RankTimes, shared: Collection[Kind], **prices: float) -> float:
    """Its operations. Those of a kind that is not `shared` have a price by their place."""
    return sum(n * (1 if k in shared else prices.get(k.place, 0)) for k, n in rank.kinds.items())


def _times_as_much(own: float, other: float) -> float:
    """Never less than 1, since nobody waits for a rank that is slow with its smaller share."""
    return max(own / other, 1.0) if other else 1.0


def _median_own(rank: RankTimes) -> float:
    return statistics.median(run.own for run in rank.runs)


def _delay(
    rank: RankTimes,
    other: RankTimes,
    taken: Callable[[Spent], Spent],
    allowed: Callable[[Spent], Spent],
) -> Delay | None:
    """Compares what is `taken` in the rank's runs with what the other's runs have `allowed`."""
    own, due = list(map(taken, rank.runs)), list(map(allowed, other.runs))
    # Runs are compared in pairs, since what slows one rank down for a while often slows all.
    excess = [ours.own - theirs.own for ours, theirs in zip(own, due, strict=False)]
    low, seconds, _ = statistics.quantiles(excess)
    usual = max(_median_own(rank) - seconds, _LEAST_SECONDS)
    if low < _LEAST_SHARE / 2 * usual or seconds < max(_LEAST_SHARE * usual, _LEAST_SECONDS):
        return None
    more = [ours - theirs for ours, theirs in zip(median_of(own), median_of(due), strict=True)]
    return Delay(seconds, seconds / usual, Spent._fields[more.index(max(more))])
