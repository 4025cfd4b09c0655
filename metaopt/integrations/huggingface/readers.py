"""Has Accelerate share out data, and gather results, by batches where it would go by ranks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from accelerate.utils import recursively_apply  # type: ignore[import-untyped]
from torch import nn

from metaopt.errors import StrategyError
from metaopt.plugin import Context, registry
from metaopt.runtime.replaced import replaced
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


def follow_grid(accelerator: Any, args: Any, grid: Grid, rank: int) -> None:
    """For a job in which several ranks read each batch."""
    for name, is_set in {
        "dispatch_batches": accelerator.dispatch_batches,
        "eval_use_gather_object": args.eval_use_gather_object,
        "batch_rebalance": getattr(args, "train_sampling_strategy", None) == "batch_rebalance",
    }.items():
        if is_set:
            raise StrategyError(
                f"{name} gives each rank data of its own, but under this strategy several ranks "
                "read each batch. Turn it off."
            )
    accelerator.dataloader_config.dispatch_batches = False
    prepare, gather, readers = accelerator.prepare_data_loader, accelerator.gather, grid.readers

    def prepare_data_loader(*args: Any, **kwargs: Any) -> Any:
        place = {"num_processes": len(readers), "process_index": grid.data_rank(rank)}
        with replaced(accelerator.state, **place):
            return prepare(*args, **kwargs)

    def of_readers(rows: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(rows, 0, (len(grid.ranks), -1))[readers].flatten(0, 1)

    accelerator.prepare_data_loader = prepare_data_loader
    accelerator.gather = lambda tensors: recursively_apply(of_readers, gather(tensors))


def without_gathering(accelerator: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    """Only a pipeline's last stage gets past the model, so metrics taken there stay its own."""

    @functools.wraps(call)
    def alone(*args: Any) -> Any:
        with replaced(accelerator, gather=lambda tensors: tensors):
            return call(*args)

    return alone
