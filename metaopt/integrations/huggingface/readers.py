"""Has Accelerate share out data, and gather results, by batches where it would go by ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import recursively_apply  # type: ignore[import-untyped]

from metaopt.errors import StrategyError
from metaopt.runtime.replaced import replaced
from metaopt.topology import Grid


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
