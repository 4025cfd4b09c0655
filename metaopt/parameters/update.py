"""Runs the code of the user's optimizer on shards."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.optim import Optimizer

from metaopt.parameters.shard import Shard
from metaopt.parameters.shard_set import ShardSet
from metaopt.parameters.table import rebind

on_shards = contextvars.ContextVar("on_shards", default=False)
"""Whether it is metaopt that has called the user's optimizer."""


def step_on_shards(optimizer: Optimizer, shards: Sequence[Shard], shard_set: ShardSet) -> None:
    """Collective. Call `optimizer.step()` with gradients on `shards` and on nothing else."""
    with lending(optimizer, shards, {shard: shard.gradient for shard in shards}, shard_set):
        optimizer.step()


@contextlib.contextmanager
def lending(
    optimizer: Optimizer,
    shards: Sequence[Shard],
    gradients: Mapping[Shard, torch.Tensor],
    shard_set: ShardSet,
) -> Iterator[dict[Shard, torch.Tensor]]:
    """Collective. Inside, the optimizer has `shards` as its parameters, with these gradients."""
    with weights_for(shards, shard_set) as weights:
        for shard, weight in weights.items():
            if (gradient := gradients.get(shard)) is None:
                continue
            if gradient.shape != weight.shape:
                gradient = shard_set.unsplit(shard.param, gradient.to(shard.stored.device))
            weight.grad = gradient.to(weight)
        try:
            with holding(optimizer, weights):
                yield weights
        finally:
            for weight in weights.values():
                weight.grad = None


@contextlib.contextmanager
def weights_for(
    shards: Sequence[Shard], shard_set: ShardSet
) -> Iterator[dict[Shard, torch.Tensor]]:
    """Collective. The tensors that the optimizer is to see. Changes to them reach the shards."""
    weights = {shard: shard.weight for shard in shards}
    split = (shard for shard in shards if shard.param.placement.split)
    joined = [shard for shard in split if not shard_set.state_placement(shard)[0].split]
    for shard in joined:
        local = weights[shard]
        weights[shard] = shard_set.unsplit(shard.param, local.to(shard.stored.device)).to(local)
    yield weights
    for shard in joined:
        assert shard.param.placement.split is not None
        shard.weight.copy_(shard.param.placement.split.of(weights[shard]))


@contextlib.contextmanager
def holding(optimizer: Optimizer, weights: Mapping[Shard, torch.Tensor]) -> Iterator[None]:
    """Inside, the optimizer's groups and state have each weight in its parameter's place."""
    stand_ins = {s.param.tensor: w for s, w in weights.items() if w is not s.param.tensor}
    views = {weight: weight.detach() for weight in stand_ins.values()}
    if stand_ins:
        rebind(optimizer, stand_ins)
    token = on_shards.set(True)
    try:
        yield
    finally:
        on_shards.reset(token)
        if stand_ins:
            rebind(optimizer, {weight: tensor for tensor, weight in stand_ins.items()})
    for weight, view in views.items():
        if weight.data_ptr() != view.data_ptr():  # The optimizer assigned to `.data`.
            view.copy_(weight)
