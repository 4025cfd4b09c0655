"""Under `elastic` with no member of the `replica` tier: the live replicas' gradients meet."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from metaopt.comm.exchange import Message, Received
from metaopt.comm.layout import flat_view
from metaopt.parameters.shard import Shard
from metaopt.parameters.shard_set import ShardSet
from metaopt.reduce.reducer import Reduced, Totals

Meet = Callable[[Message], Received | None]


def mean_of_replicas(
    meet: Meet, shards: ShardSet, totals: Totals, reduced: Reduced | None
) -> tuple[Totals, Reduced]:
    """Collective. Each replica's gradient counts by its weight, which may be 0.

    A replica that turns out to be behind gets no weight at all.
    """
    params, by_dtype = shards.table.params, collections.defaultdict(list)
    for shard in shards.all:
        by_dtype[shards.masters.sum_dtype(shard.param)].append(shard)
    counts = torch.tensor(
        [totals.weight, *(param in totals.used for param in params)], dtype=torch.float64
    )
    terms = []
    for dtype, members in by_dtype.items():
        terms.append(members[0].stored.new_zeros(sum(map(_size, members)), dtype=dtype))
        if reduced is not None:
            for shard, place in _places(terms[-1], members).items():
                if shard in reduced.gradients:
                    torch.mul(reduced.gradients[shard], reduced.factor * totals.weight, out=place)
        elif totals.weight:  # The gradient was dropped for holding inf or NaN.
            terms[-1].fill_(math.nan)

    if (received := meet(Message([*terms, counts]))) is None:
        return replace(totals, weight=0.0, used=set()), Reduced({}, [], 1.0)
    *sums, counts = received.sums
    weight, *flags = counts.tolist()
    used = set(itertools.compress(params, flags))
    gradients = {
        shard: place
        for flat, members in zip(sums, by_dtype.values(), strict=True)
        for shard, place in _places(flat, members).items()
        if shard.param in used
    }
    return replace(totals, weight=weight, used=used), Reduced(gradients, sums, 1 / (weight or 1))


def _size(shard: Shard) -> int:
    return len(shard.elements)


def _places(flat: torch.Tensor, shards: list[Shard]) -> dict[Shard, torch.Tensor]:
    """Views that are laid out like the shards."""
    parts = zip(shards, flat_view(flat).split(list(map(_size, shards))), strict=True)
    return {s: part.as_strided(s.stored.shape, s.stored.stride()) for s, part in parts}
