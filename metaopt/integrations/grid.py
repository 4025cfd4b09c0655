"""Finds which ranks read one batch, for trainers that share out data before `compose`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import nn

from metaopt.cluster import Cluster
from metaopt.cluster.generators import generator_states, restore_generators
from metaopt.errors import StrategyError
from metaopt.plugin import Context, registry
from metaopt.runtime.optimizer import ComposedOptimizer
from metaopt.strategy import DistributedStrategy
from metaopt.topology import Grid


def grid_for(strategy: DistributedStrategy, hosts: Sequence[str]) -> Grid:
    """The axes that decide which ranks read one batch. They need no model and no optimizer."""
    context = Context.of(nn.Module(), [], strategy, hosts=hosts, device=torch.device("cpu"))
    members = [member for member in registry.members() if getattr(strategy, member.name)]
    grid = context.grid
    for claim in filter(None, (member.claim_axis(context) for member in members)):
        grid = grid.claim(*claim) if len(hosts) > 1 else grid
    if len(hosts) % grid.least_replica:
        raise StrategyError(
            f"The strategy splits the model over {grid.least_replica} ranks, which does not divide "
            f"{len(hosts)} ranks."
        )
    context = dataclasses.replace(context, grid=grid)
    replicas = (m for m in members if m.tier == "replica" and m.can_apply(context))
    return next((member.narrow(context).grid for member in replicas), grid)


def require_same_readers(optimizer: ComposedOptimizer, grid: Grid) -> None:
    if optimizer.topology.grid.readers != grid.readers:
        raise StrategyError(
            "A toggle that was left out has changed which ranks read one batch, after the data was "
            f"shared out. Turn it off: {dict(optimizer.plan.disabled)}"
        )


def share_generators(cluster: Cluster, grid: Grid) -> None:
    """Collective. Ranks that read one batch will shuffle, augment and add noise to it alike."""
    if len(grid.readers) < cluster.world_size:
        states = cluster.everyone.gather_objects(generator_states(cluster.device))
        restore_generators(states[grid.readers[grid.data_rank(cluster.rank)]], cluster.device)
