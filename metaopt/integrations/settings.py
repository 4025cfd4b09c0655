"""Reconciles a trainer's settings and loop with a strategy and its optimizer."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from metaopt.errors import StrategyError
from metaopt.plugin import Context
from metaopt.runtime.optimizer import ComposedOptimizer, driver_of
from metaopt.strategy import DistributedStrategy


def own_copy(strategy: DistributedStrategy | None) -> DistributedStrategy:
    strategy = DistributedStrategy.from_env() if strategy is None else strategy
    if not isinstance(strategy, DistributedStrategy):
        raise StrategyError(
            f"strategy must be a DistributedStrategy, but got {strategy!r:.80}. For a file or a "
            "preset, use DistributedStrategy.load."
        )
    if strategy.elastic:
        raise StrategyError(
            "A trainer keeps its own count of steps and its own place in the data, which a replica "
            "that joins would not get. Under elastic, use a loop of your own."
        )
    return copy.deepcopy(strategy)


def adopt(strategy: DistributedStrategy, setting: str, toggle: str, **options: Any) -> None:
    """Turn `toggle` on with `options`, as the trainer's `setting` asks. They must not conflict."""
    configs = getattr(strategy, f"{toggle}_configs")
    if getattr(strategy, toggle):
        for key, value in options.items():
            if configs[key] not in (value, "auto"):
                raise StrategyError(
                    f"The trainer has {setting}, but strategy.{toggle}_configs[{key!r}] is "
                    f"{configs[key]!r}. Set it in one place."
                )
    setattr(strategy, toggle, True)
    configs.update(options)


def k_steps(strategy: DistributedStrategy) -> int:
    configs = strategy.gradient_accumulation_configs
    return int(configs["k_steps"]) if strategy.gradient_accumulation else 1


def half_dtype(strategy: DistributedStrategy, device: torch.device) -> torch.dtype:
    """The one in which `amp` runs, if it is on."""
    name = strategy.amp_configs["dtype"]
    context = Context.of(nn.Module(), [], strategy, hosts=["here"], device=device)
    is_bfloat16 = name == "bfloat16" or (name == "auto" and context.has_bfloat16)
    return torch.bfloat16 if is_bfloat16 else torch.float16


def require_window(optimizer: ComposedOptimizer, setting: str, micro_batches: int) -> None:
    """The trainer counts steps by its own windows, so the stack's must be the same ones."""
    if (ours := k_steps(optimizer.plan.strategy)) != micro_batches:
        raise StrategyError(
            f"The trainer has {setting}={micro_batches}, but the optimizer's windows have {ours} "
            "micro-batches. The number can't change once training has begun."
        )


def holds_schedule(optimizer: ComposedOptimizer) -> bool:
    """Whether schedulers should sit out the latest window. Replicas never do, to keep one rate."""
    return not optimizer.last_step.applied and optimizer.topology.size("replica") == 1


def synchronize(optimizer: ComposedOptimizer | None) -> None:
    """Collective. Give all ranks one model to evaluate. Inside `averaged_weights` they have one."""
    if optimizer is not None and not driver_of(optimizer).holds_averages:
        optimizer.synchronize()
