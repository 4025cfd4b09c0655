"""The cost of a deep model, put together from rehearsals of shallow copies with no pipeline.

Every figure of such a copy is a cost for each block, plus one for the model's ends. A rank of a
pipeline has its share of both, and follows the real timetable.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from metaopt.comm.rehearsal import Collective
from metaopt.meta.pipeline.schedule import Action
from metaopt.meta.pipeline.timetable import Exchange
from metaopt.planning.line import Line
from metaopt.planning.peak import Stage
from metaopt.planning.prices import Prices
from metaopt.planning.timeline import INDEX, Hop, Spent, Step, seconds_to_send, steps_of, window_of
from metaopt.planning.trace import Phase
from metaopt.runtime.rehearsal.cut import PipelineRank
from metaopt.runtime.rehearsal.training import Recording
from metaopt.runtime.rehearsal.whole import Rehearsal

_PHASES: tuple[Phase, ...] = ("forward", "backward", "last forward", "last backward", "update")
_KEEPS = {"forward": 1.0, "backward": -1.0, "inputs": 0.5, "weights": -1.5}
"""What each action of a pipeline does to the activations that its stage holds.

Between the halves of a backward pass, it also holds the gradient of each product's output.
"""
_FOR_WEIGHTS = 0.5
"""The share of a backward pass's matrix products that gives the gradients of weights."""


class Copy(NamedTuple):
    """One variant of the model at two depths, such as that with every block recomputed."""

    shares: Sequence[float]
    """Of the blocks of each stage, those that behave as this variant's do."""
    depths: tuple[int, int]
    recordings: tuple[Recording, Recording]

    def line(self, measure: Callable[[Recording], Any]) -> Line:
        (few, more), (low, high) = self.depths, map(measure, self.recordings)
        block = (high - low) / (more - few)
        return Line(block, low - few * block)


@dataclass(frozen=True)
class AbridgedRehearsal(Rehearsal):
    copies: Sequence[Copy]
    blocks: Sequence[int]
    ranks: Sequence[PipelineRank]
    """These two are a `Cut`."""
    splits_backward: bool

    def line(self, measure: Callable[[Recording], Any]) -> Line:
        return self._lines(measure)[0]

    def _lines(self, measure: Callable[[Recording], Any]) -> list[Line]:
        """One for each stage."""
        lines = np.array([copy.line(measure) for copy in self.copies])
        shares = np.array([copy.shares for copy in self.copies])
        return [Line(*each) for each in np.tensordot(shares, lines, (0, 0))]

    def _of_rank(self, lines: Sequence[Line], rank: int) -> Any:
        own = range(rank, len(self.blocks), len(self.ranks))
        blocks = sum(lines[stage].at(self.blocks[stage], 0.0) for stage in own)
        return blocks + lines[rank].at(0, self.ranks[rank].ends)

    @property
    def _stages_of_a_rank(self) -> int:
        """With several, sharding stages 2 and 3 cost more than they would with no pipeline.

        Each backward pass reduces all of the rank's gradients, and nothing hides those of its other
        stages. And since one pass differs from the next, stage 3 gathers no block ahead of its use.
        """
        return len(self.blocks) // len(self.ranks)

    def _is_last(self, stage: int) -> bool:
        return stage == len(self.blocks) - 1

    def _send(self, source: int, target: int) -> Collective:
        ranks = tuple(self.ranks[stage % len(self.ranks)].number for stage in (source, target))
        return Collective("send", self.copies[0].recordings[0].block_output, ranks)

    # Memory

    def stages(self) -> Sequence[Stage]:
        actions = [entry for entry in self.ranks[0].timetable if isinstance(entry, Action)]
        passes = self.micro_batches * len({action.part for action in actions})
        sizes = self._lines(lambda each: _sizes(each, passes, self._stages_of_a_rank))
        kept = [
            float(line.at(self.blocks[stage], self._is_last(stage)))
            for stage, line in enumerate(self._lines(lambda each: each.activations))
        ]
        return [self._stage(rank, sizes, kept) for rank in range(len(self.ranks))]

    def _stage(self, rank: int, sizes: Sequence[Line], kept: Sequence[float]) -> Stage:
        """`kept` are the activations that one forward pass of each stage leaves."""
        weights, before_forward, after_backward, in_update, sent = self._of_rank(
            sizes, rank
        ).tolist()
        timetable = self.ranks[rank].timetable
        actions = [entry for entry in timetable if isinstance(entry, Action)]
        keeps = _KEEPS if self.splits_backward else _KEEPS | {"inputs": -1.0, "weights": 0.0}
        activations = max(itertools.accumulate(keeps[a.kind] * kept[a.stage] for a in actions))
        # Temporaries don't grow with depth, so they are taken as they were seen. Backward starts
        # at the rank's last block, and ends at its first. Recomputed blocks come first.
        own = [c for c in self.copies if any(c.shares[rank :: len(self.ranks)])]
        early, in_block, _ = _temporaries(own[0].recordings[1])
        late = _temporaries(own[-1].recordings[1]).late
        stages = range(rank, len(self.blocks), len(self.ranks))
        temporaries = max(early if self._is_last(stage) else in_block for stage in stages)
        in_pass = before_forward + activations + temporaries
        messages = [m for entry in timetable if isinstance(entry, Exchange) for m in entry.sends]
        sent += self.micro_batches * len(messages) * self._send(0, 0).bytes
        return Stage(weights, activations, max(in_pass, after_backward + late, in_update), sent)

    # Time

    def spent(self, prices: Prices) -> Spent:
        lines = self._lines(functools.partial(_spent_by_phase, prices=prices))
        if len(self.ranks) > 1:
            transits = self._lines(functools.partial(_transits, prices=prices))
            ranks = [self._steps(rank, lines, transits, prices) for rank in range(len(self.ranks))]
        else:
            phases = zip(_PHASES, self._of_rank(lines, 0).clip(0), strict=True)
            ranks = [{phase: [spent] for phase, spent in phases}]
        return window_of(ranks, self.micro_batches)

    def _steps(
        self, rank: int, lines: Sequence[Line], transits: Sequence[Line], prices: Prices
    ) -> dict[Phase, list[Step]]:
        _, timetable, ends = self.ranks[rank]

        @functools.cache
        def action(kind: str, stage: int) -> Any:
            # Of the ends, the head and the loss compute, while the weights of both travel.
            shares = np.full(len(INDEX), float(self._is_last(stage)))
            shares[INDEX["communication"]] = ends * (stage in (0, len(self.blocks) - 1))
            forward, backward, *_ = lines[stage].at(self.blocks[stage], shares).clip(0)
            part = INDEX["communication"]
            if (
                self._stages_of_a_rank == 1
            ):  # Nothing hides a stage's first gather or last reduction.
                gather, regather, reduction = transits[stage].block
                forward[part] += gather * (stage > 0)
                backward[part] += regather * (not self._is_last(stage)) + reduction * (stage > 0)
            else:
                own = transits[stage].at(self.blocks[stage], shares[part])
                forward[part] += own[0]
                backward[part] += own[1] + self._of_rank(transits, rank)[2] - own[2]
            weights = np.zeros_like(backward)
            weights[INDEX["products"]] = _FOR_WEIGHTS * self.splits_backward
            share = {"inputs": 1 - weights, "weights": weights}.get(kind, 1.0)
            return forward if kind == "forward" else backward * share

        @functools.cache
        def transit(source: int, target: int) -> float:
            return seconds_to_send([self._send(source, target)], prices)

        batch: list[Step] = [
            action(entry.kind, entry.stage)
            if isinstance(entry, Action)
            else Hop({m: transit(m.source, m.target) for m in entry.sends}, entry.receives)
            for entry in timetable
        ]
        forward, backward, last_forward, last_backward, update = self._of_rank(lines, rank)
        closing = (last_forward + last_backward - forward - backward + update).clip(0)
        return {"forward": batch, "last forward": batch, "update": [closing]}


@dataclass(frozen=True)
class LongPipeline(Rehearsal):
    """Once a pipeline is full, each further round of micro-batches adds the same."""

    shorter: Rehearsal
    longer: Rehearsal
    """It has one round more."""
    further_rounds: int

    def stages(self) -> Sequence[Stage]:
        low, high = (np.array(each.stages()) for each in (self.shorter, self.longer))
        return [Stage(*row) for row in self._continued(low, high).tolist()]

    def spent(self, prices: Prices) -> Spent:
        return self._continued(self.shorter.spent(prices), self.longer.spent(prices))

    def line(self, measure: Callable[[Recording], Any]) -> Line:
        return self.longer.line(measure)

    def _continued(self, low: Spent, high: Spent) -> Spent:
        continued: Spent = high + self.further_rounds * (high - low).clip(0)
        return continued


def _spent_by_phase(recording: Recording, prices: Prices) -> Spent:
    """A row for each of `_PHASES`. With one micro-batch in a window, the last stands for any."""
    steps: Any = steps_of(recording.trace, prices)
    return np.array([sum(steps.get(phase) or steps[f"last {phase}"]) for phase in _PHASES])


def _of_weights(recording: Recording, phase: Phase, gathers: bool) -> list[Collective]:
    """The collectives that gather weights, or reduce gradients."""
    found = (each for each in recording.trace.get(phase, ()) if isinstance(each, Collective))
    return [each for each in found if each.bulky and (each.kind == "all_gather") == gathers]


def _transits(recording: Recording, prices: Prices) -> Any:
    """Seconds on the links: for the gathers of forward, those of backward, and its reductions."""
    kinds: Any = (("forward", True), ("backward", True), ("backward", False))
    return np.array([seconds_to_send(_of_weights(recording, *each), prices) for each in kinds])


def _sizes(recording: Recording, passes: int, stages: int) -> Any:
    """Bytes: of weights; held before forward, after backward and at most in the update; sent."""
    held = recording.held
    reduced = sum(each.sent for each in _of_weights(recording, "backward", gathers=False))
    again = passes * (stages - 1) * reduced
    moments = (held["last forward"][0], held["update"][0], max(held["update"]))
    return np.array([recording.weights, *moments, recording.sent(passes) + again])


class _Temporaries(NamedTuple):
    early: int
    """The most bytes above those at the start of backward, near that start."""
    in_block: int
    """The most by which memory rises in the middle of backward, where only blocks run.

    At stage 3 it includes the two blocks that are gathered all that time.
    """
    late: int
    """The most bytes above those at the end of backward, in its second half."""


def _temporaries(recording: Recording) -> _Temporaries:
    forward, backward = recording.held["last forward"], recording.held["last backward"]
    half, quarter = len(backward) // 2, len(backward) // 4
    middle = np.array(backward[quarter : quarter + half + 1])
    gathers = [each.bytes for each in _of_weights(recording, "last forward", gathers=True)]
    return _Temporaries(
        max(forward[len(forward) // 2 :] + backward[: half + 1]) - backward[0],
        int(max(middle - np.minimum.accumulate(middle)) + 2 * np.median(gathers or [0])),
        max(backward[half:]) - recording.held["update"][0],
    )
