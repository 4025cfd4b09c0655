"""Runs the user's optimizer on shards."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch.optim import Optimizer

from metaopt.parameters.shard import Shard
from metaopt.parameters.table import rekey


def step_on_shards(optimizer: Optimizer, shards: Sequence[Shard]) -> None:
    """Call `optimizer.step()` with gradients on `shards` and on nothing else."""
    weights = [shard.weight for shard in shards]
    slices = {
        shard.slot.parameter: weight
        for shard, weight in zip(shards, weights, strict=True)
        if weight is not shard.slot.parameter
    }
    for shard, weight in zip(shards, weights, strict=True):
        gradient = shard.gradient
        weight.grad = gradient if gradient.dtype is weight.dtype else gradient.to(weight.dtype)
    try:
        with _holding(optimizer, slices) if slices else contextlib.nullcontext():
            optimizer.step()
    finally:
        for weight in weights:
            weight.grad = None


@contextlib.contextmanager
def _holding(optimizer: Optimizer, slices: dict[torch.Tensor, torch.Tensor]) -> Iterator[None]:
    """Inside, the optimizer's groups and state have each slice in its parameter's place."""
    lists = [group["params"] for group in optimizer.param_groups]
    views = {part: part.detach() for part in slices.values()}
    for group in optimizer.param_groups:
        group["params"] = [slices.get(parameter, parameter) for parameter in group["params"]]
    rekey(optimizer.state, slices)
    try:
        yield
    finally:
        for group, parameters in zip(optimizer.param_groups, lists, strict=True):
            group["params"] = parameters
        rekey(optimizer.state, {part: parameter for parameter, part in slices.items()})
    for part, view in views.items():
        if part.data_ptr() != view.data_ptr():  # The optimizer assigned to `.data`.
            view.copy_(part)
