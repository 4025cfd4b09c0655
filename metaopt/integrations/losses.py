"""Finds the optimizer that must run a loss's backward pass, where a trainer does not say which."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from metaopt.errors import MetaoptError
from metaopt.runtime.optimizer import ComposedOptimizer, driver_of


def takes_losses(optimizer: ComposedOptimizer) -> bool:
    """Whether it must run backward itself: to scale the loss, or for DeepSpeed's engine."""
    is_scaled = driver_of(optimizer).schedule().loss_scale is not None
    return is_scaled or optimizer.plan.strategy.engine == "deepspeed"


def optimizer_for(
    loss: torch.Tensor, optimizers: Sequence[ComposedOptimizer], *arguments: object
) -> ComposedOptimizer:
    """The one whose parameters `loss` reaches. `arguments` are those for `Tensor.backward`."""
    if arguments:
        raise MetaoptError(
            "Under float16, and with the DeepSpeed engine, backward takes a loss and no further "
            "arguments. Add the losses and call it once, or use bfloat16 and the native engine."
        )
    if len(optimizers) == 1:
        return optimizers[0]
    leaves = _leaves_of(loss)
    reached = [
        optimizer
        for optimizer in optimizers
        if any(p in leaves for group in optimizer.param_groups for p in group["params"])
    ]
    if len(reached) != 1:
        raise MetaoptError(
            "Under float16, and with the DeepSpeed engine, a loss belongs to one optimizer, but "
            f"this one reaches the parameters of {len(reached)}. Turn off requires_grad of the "
            "others before forward, or use bfloat16 and the native engine."
        )
    return reached[0]


def _leaves_of(loss: torch.Tensor) -> set[torch.Tensor]:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return {node.variable for node in nodes if hasattr(node, "variable")}
