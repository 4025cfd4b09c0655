"""A quick and hopeful guess at a layout's cost, from a rehearsal of the model on one rank.

A search has time to rehearse only some dozens of its thousands of layouts. The guess decides which
come first, and is never shown: every figure that a user sees comes from a layout's own rehearsal.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from metaopt.comm.rehearsal import Collective, Kind
from metaopt.planning.layouts import PLAIN, Layout, Split
from metaopt.planning.line import Line
from metaopt.planning.prices import Prices
from metaopt.topology import DATA_AXES

_HIDDEN = 0.8
"""The share of a collective that work beside it can hide."""
_UNSPLIT = 0.3
"""The share of activations that the tensor axis leaves whole, without sequence parallel."""


class Sample(NamedTuple):
    """Of the whole model on one rank. Sizes are in bytes."""

    blocks: int
    row_seconds: Line
    """The device's, for each row of a forward and a backward pass."""
    pass_seconds: Line
    """The device's, for such a pass whatever its rows."""
    launch_seconds: Line
    """The host's, for such a pass."""
    update_seconds: float
    row_activations: Line
    row_stream: float
    """What one block gives the next."""
    weights: Line
    trained: float
    """The share of the weights that gets gradients."""
    gradients: float
    """For each byte of the weights."""
    state: float
    """Likewise."""
    experts: float
    """Their share of a block's weights."""


class _Groups(NamedTuple):
    """The ranks with which rank 0 exchanges."""

    tensor: tuple[int, ...]
    context: tuple[int, ...]
    expert: tuple[int, ...]
    sharers: tuple[int, ...]
    copies: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Screening:
    sample: Sample
    prices: Prices

    def memory(self, layout: Layout) -> float:
        sample, split, stage = self.sample, layout.split, layout.stage
        whole, sharded = self._weights(layout)
        parts = (sample.state, sample.gradients, 1.0)
        resting = sum(parts[:stage]) * sharded + sum(parts[stage:]) * whole

        block, ends = sample.row_activations
        unsplit = 0.0 if split.sequence_parallel else _UNSPLIT
        block *= unsplit + (1 - unsplit) / split.tensor
        parted = split.tensor if split.sequence_parallel else 1
        kept = (1 - layout.recompute) * block + layout.recompute * sample.row_stream / parted
        each = layout.schedule[1]
        in_flight = min(layout.passes, layout.pipeline + (layout.pipeline - 1) * (each > 1) / each)
        blocks = (kept * in_flight * self._blocks(layout) + block) / split.context
        return float(resting + layout.rows * (blocks + ends / parted))

    def seconds(self, layout: Layout) -> float:
        sample, groups, split = self.sample, self._groups_of(layout), layout.split
        again, blocks = layout.recompute, self._blocks(layout)
        if layout.schedule[1] == 1:  # The first blocks are recomputed, which are the first rank's.
            again = min(again * layout.pipeline, 1.0)
        runs = blocks * (1 + again / 3)
        whole, sharded = self._weights(layout)
        parted = split.tensor if split.sequence_parallel else 1
        work = layout.rows * sample.row_seconds.at(runs / split.tensor / split.context, 1 / parted)
        work += sample.pass_seconds.at(sample.blocks) * whole / sample.weights.at(sample.blocks)

        stream = sample.row_stream * layout.rows / split.context
        exchanges = (
            2 * self._transit("all_reduce", stream, groups.tensor)
            + 4 * self._transit("all_to_all", stream / split.tensor, groups.context)
            + 4 * self._transit("all_to_all", stream, groups.expert)
        )
        one_pass = max(work + (2 + again) * blocks * exchanges, sample.launch_seconds.at(runs))

        trained, bulk = sample.trained * whole, functools.partial(self._transit, bulky=True)
        reducing = bulk("reduce_scatter", trained, groups.sharers)
        reducing += bulk("all_reduce", trained / len(groups.sharers), groups.copies)
        if layout.stage == 3:
            reducing += 2 * bulk("all_gather", whole, groups.sharers)
        closing = bulk("all_gather", trained, groups.sharers) * (layout.stage < 3)
        if layout.stage > 1:
            one_pass = _beside(one_pass, reducing)
        else:
            closing += _beside(one_pass, reducing) - one_pass

        idle = max((layout.pipeline - 1) / layout.schedule[1], layout.pipeline - layout.passes)
        update = sample.update_seconds * sharded / sample.weights.at(sample.blocks)
        return float((layout.passes + idle) * one_pass + closing + update)

    def _blocks(self, layout: Layout) -> int:
        """On the rank of the pipeline axis that has most."""
        return -(-self.sample.blocks // layout.pipeline)

    def _weights(self, layout: Layout) -> tuple[float, float]:
        """Those of that rank, and its shard of them."""
        experts, split = self.sample.experts, layout.split
        blocks, ends = self._blocks(layout), 0.5 if layout.pipeline > 1 else 1.0
        own = self.sample.weights.at(blocks * (1 - experts + experts / split.expert), ends)
        sharers = len(self._groups_of(layout).sharers)
        sharded = min(own, self.sample.weights.at(blocks, ends) / sharers)
        return own / split.tensor, sharded / split.tensor

    def _groups_of(self, layout: Layout) -> _Groups:
        degree = layout.sharding_degree if layout.stage else 1
        return _groups(len(self.prices.setting.hosts), layout.split, layout.pipeline, degree)

    def _transit(
        self, kind: Kind, size: float, ranks: tuple[int, ...], bulky: bool = False
    ) -> float:
        return _seconds(self, kind, size, ranks, bulky) if len(ranks) > 1 else 0.0


@functools.lru_cache(2**14)
def _seconds(
    screening: Screening, kind: Kind, size: float, ranks: tuple[int, ...], bulky: bool
) -> float:
    transit = screening.prices.collective(Collective(kind, size, ranks, bulky))
    return max(transit.seconds, transit.device)


@functools.lru_cache(2**12)
def _groups(ranks: int, split: Split, pipeline: int, degree: int | None) -> _Groups:
    grid = PLAIN._replace(split=split, pipeline=pipeline).grid(ranks)
    axes = [grid.partition(axis) for axis in ("tensor", "context", "expert")]
    shared = grid.subdivide(degree or grid.size(*DATA_AXES))
    return _Groups(*(tuple(parts[0]) for parts in (*axes, *shared)))


def _beside(work: float, transit: float) -> float:
    """The time of both, where the shorter hides behind the longer."""
    return work + transit - _HIDDEN * min(work, transit)
