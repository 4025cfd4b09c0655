"""All the ways to lay one global batch out over a job's ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from metaopt.topology import Grid

SCHEDULES = (("1F1B", 1), ("Interleaved1F1B", 2), ("ZeroBubble", 2), ("Interleaved1F1B", 4))
"""Each with the number of stages on a rank. GPipe is never faster or smaller than 1F1B."""

_MOST_TENSOR = 16
_RECOMPUTE_STEPS = 8


class Split(NamedTuple):
    """How the ranks divide the work inside a block."""

    tensor: int = 1
    sequence_parallel: bool = False
    """Whether the tensor axis also splits the sequence between its layers, and the logits."""
    context: int = 1
    expert: int = 1


class Layout(NamedTuple):
    split: Split
    pipeline: int
    schedule: tuple[str, int]
    stage: int
    """Of sharding, or 0 for none."""
    sharding_degree: int | None
    rows: int
    """In one forward pass."""
    passes: int
    """Forward passes for one update."""
    recompute: float = 0.0
    """The share of the blocks."""

    @property
    def batch_size(self) -> int:
        """What a rank's loader gives. A pipeline cuts that up, and needs no accumulation."""
        return self.rows * (self.passes if self.pipeline > 1 else 1)

    def grid(self, ranks: int) -> Grid:
        tensor, _, context, expert = self.split
        sizes = {"pipeline": self.pipeline, "context": context, "tensor": tensor, "expert": expert}
        return Grid(tuple(range(ranks)), sizes)

    def toggles(self) -> dict[str, dict[str, Any] | None]:
        """The options of each toggle that a layout decides, or `None` to turn it off."""
        tensor, splits_more, context, expert = self.split
        more = {"sequence_parallel": splits_more, "loss_parallel": splits_more}
        mode, each = self.schedule
        schedule = {"schedule_mode": mode} | ({"virtual_stages": each} if each > 1 else {})
        stages = {"degree": self.pipeline, "micro_batches": self.passes, **schedule}
        sharding = {"stage": self.stage, "sharding_degree": self.sharding_degree}
        accumulates = self.pipeline == 1 and self.passes > 1
        return {
            "pipeline": stages if self.pipeline > 1 else None,
            "context_parallel": {"degree": context} if context > 1 else None,
            "tensor_parallel": {"degree": tensor, **more} if tensor > 1 else None,
            "expert_parallel": {"degree": expert} if expert > 1 else None,
            "sharding": sharding if self.stage else None,
            "recompute": {"share": self.recompute} if self.recompute else None,
            "gradient_accumulation": {"k_steps": self.passes} if accumulates else None,
        }


PLAIN = Layout(Split(), 1, SCHEDULES[0], 0, None, rows=1, passes=1)
"""Data parallel alone."""


def all_layouts(
    hosts: Sequence[str], global_batch: int, *, blocks: int, experts: int, length: int | None
) -> Iterator[Layout]:
    """Those that keep the batch, with nothing recomputed. A model may still refuse some.

    `experts` is the number in a layer, and `length` that of a row's tokens.
    """
    ranks, node = len(hosts), hosts.count(hosts[0])
    for pipeline, tensor, context in itertools.product(_divisors(ranks), repeat=3):
        readers, left_over = divmod(ranks, pipeline * tensor * context)
        if left_over or global_batch % readers or tensor > _MOST_TENSOR:
            continue
        if context > 1 and not (blocks and length and length % context == 0):
            continue
        own_rows, sharers = global_batch // readers, readers * context
        schedules = [each for each in SCHEDULES if pipeline * each[1] <= blocks]
        for splits_more, expert, schedule, (stage, degree), rows in itertools.product(
            (True, False) if tensor > 1 and length else (False,),
            _divisors(math.gcd(experts or 1, sharers)),
            schedules if pipeline > 1 else SCHEDULES[:1],
            _shardings(sharers, node // tensor),
            _divisors(own_rows),
        ):
            if stage > 1 and schedule[1] > 1:  # Each of a rank's stages would reduce for all.
                continue
            split = Split(tensor, splits_more, context, expert)
            yield Layout(split, pipeline, schedule, stage, degree, rows, own_rows // rows)


def recompute_shares(blocks: int) -> list[float]:
    """From none to all, in steps that each add a block or more."""
    shares = [step / _RECOMPUTE_STEPS for step in range(_RECOMPUTE_STEPS + 1)]
    by_count = {math.ceil(share * blocks): share for share in shares}
    return list(by_count.values()) if blocks else [0.0]


def _shardings(ranks: int, in_node: int) -> list[tuple[int, int | None]]:
    """Each stage, over all the ranks that reduce together and over those of one node."""
    degrees = [None, in_node] if 1 < in_node < ranks and ranks % in_node == 0 else [None]
    return [(0, None), *(itertools.product((1, 2, 3), degrees) if ranks > 1 else ())]


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
